"""A distribution strategy's reduce."""

from __future__ import annotations

import numpy as np

import refshard as rs
from refshard import replica
from refshard._internals import Array, kind_of, widened
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._case.values import exact_limit
from refshard_conformance._expect.comparison import NUMBERS, within_ulps
from refshard_conformance._expect.evaluation import Evaluation, step

BATCH = replica.DEFAULT_BATCH_MESH_DIM_NAME


def _check_required(run: Evaluation, x: object, axis: object) -> None:
    """Outside REPLICA-4 and REPLICA-5 strategies differ, so there is no one answer."""
    if not (isinstance(x, rs.ShardedArray) and [m.axis_names for m in run.meshes] == [(BATCH,)]):
        raise InvalidCase(f"replica_reduce takes an array on a mesh whose one axis is {BATCH}")
    if tuple(x.sharding.spec)[:1] != (BATCH,) or kind_of(x.dtype) not in "iuf":
        raise InvalidCase("replica_reduce takes real numbers that are split along dimension 0")
    if axis is not None and (type(axis) is not int or not -x.ndim <= axis < x.ndim):
        raise InvalidCase("replica_reduce takes one dimension of a component, or none")


@step("replica_reduce")
def replica_reduce(run: Evaluation, x: rs.ShardedArray, op: str, axis: int | None) -> Array:
    """``op`` is SUM or MEAN. Whatever the dtype of a mean of integers, it is cast to float64."""
    _check_required(run, x, axis)
    strategy = replica.MirroredStrategy(run.meshes[0])
    numbers = widened(np.asarray(x)).astype(np.float64)
    magnitudes = replica.PerReplica(np.split(abs(numbers), x.sharding.mesh.size))
    bound = strategy.reduce("SUM", magnitudes, axis)
    if (numbers % 1).any() or not (bound <= exact_limit(x.dtype)).all():
        raise InvalidCase(f"the sum is not exact in {x.dtype}")
    if op not in ("SUM", "MEAN"):
        raise InvalidCase("replica_reduce takes op=SUM or op=MEAN")

    run.test("REPLICA-4" if axis is None else "REPLICA-5")
    run.tag(
        f"reduce:{op}", f"reduce:{'no' if axis is None else 'negative' if axis < 0 else 'an'}-axis"
    )
    run.compare(NUMBERS)
    result = strategy.reduce(op, x, axis)
    if op == "SUM":
        return result
    # Negative terms could cancel, and magnify the roundings of a mean of means.
    if not x.size or (numbers < 0).any():
        raise InvalidCase("a mean needs elements, none of them negative")
    if kind_of(x.dtype) == "f":
        run.compare(within_ulps(2))
        return result
    if (result % 1).any():
        raise InvalidCase("the rounding of a mean of integers is free")
    run.test("REPLICA-6")
    if axis is not None and any(
        (each.mean(axis) % 1).any() for each in replica.DTensorDistributedValue(x).values
    ):
        run.tag("reduce:fractional-replica-mean")
    return result.astype(np.float64)
