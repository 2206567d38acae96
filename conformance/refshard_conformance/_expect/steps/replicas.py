"""A distribution strategy's reduce."""

from __future__ import annotations

from typing import Any

import numpy as np

from refshard import replica
from refshard._internals import kind_of
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._case.values import exact_limit
from refshard_conformance._expect.notes import Notes
from refshard_conformance._expect.program import Definition, Site
from refshard_conformance._expect.types import ValueType
from refshard_conformance._expect.values import Value, in_model
from refshard_conformance._ops.bounds import Bounded, as_float, ulps

BATCH = replica.DEFAULT_BATCH_MESH_DIM_NAME


class ReplicaReduce(Definition, ops="replica_reduce"):
    """A strategy's reduce of the replicas' components of ``x``, and of their dimension ``axis``.

    ``op`` is SUM or MEAN. Whatever the dtype of a mean of integers, it is cast to float64.
    """

    stands = "outside"
    op: str
    axis: int | None

    def _is_mean_of_integers(self, x: ValueType) -> bool:
        return self.op == "MEAN" and kind_of(x.dtype) != "f"

    def types(self, site: Site, x: ValueType) -> list[ValueType]:
        # Outside REPLICA-4 and REPLICA-5 strategies differ, so there is no one answer.
        rank, axis = len(x.shape), self.axis
        axes = [mesh.axis_names for mesh in site.scope.meshes]
        if x.sharding is None or x.layout is None or axes != [(BATCH,)]:
            raise InvalidCase(f"replica_reduce takes an array on a mesh whose one axis is {BATCH}")
        if tuple(x.sharding.spec)[:1] != (BATCH,) or kind_of(x.dtype) not in "iuf":
            raise InvalidCase("replica_reduce takes real numbers that are split along dimension 0")
        if axis is not None and (type(axis) is not int or not -rank <= axis < rank):
            raise InvalidCase("replica_reduce takes one dimension of a component, or none")
        if self.op not in ("SUM", "MEAN"):
            raise InvalidCase("replica_reduce takes op=SUM or op=MEAN")
        component = x.layout.shard_shape
        shape = tuple(n for dim, n in enumerate(component) if axis is None or dim != axis % rank)
        return [ValueType(shape, np.dtype(np.float64) if self._is_mean_of_integers(x) else x.dtype)]

    def values(self, site: Site, x: Value) -> list[Value]:
        mesh, kind = site.scope.meshes[0], site.operands[0]
        strategy, numbers = replica.MirroredStrategy(mesh), as_float(x.whole.value)
        magnitudes = replica.PerReplica(np.split(abs(numbers), mesh.size))
        fits = (strategy.reduce("SUM", magnitudes, self.axis) <= exact_limit(kind.dtype)).all()
        if x.whole.error is not None or (numbers % 1).any() or not fits:
            raise InvalidCase(f"the sum is not exact in {kind.dtype}")
        result = np.asarray(strategy.reduce(self.op, in_model(kind, x), self.axis))
        if self.op == "SUM":
            return [Value.exactly(result)]
        # Negative terms could cancel, and magnify the roundings of a mean of means.
        if not kind.size or (numbers < 0).any():
            raise InvalidCase("a mean needs elements, none of them negative")
        if not self._is_mean_of_integers(kind):
            return [Value([Bounded(result, ulps(result, 2))])]
        if (result % 1).any():
            raise InvalidCase("the rounding of a mean of integers is free")
        return [Value.exactly(result.astype(np.float64))]

    def note(self, site: Site, notes: Notes) -> None:
        axis = self.axis
        notes.define_by("REPLICA-4" if axis is None else "REPLICA-5")
        notes.as_numbers = True
        which = "no" if axis is None else "negative" if axis < 0 else "an"
        notes.tag(f"reduce:{self.op}", f"reduce:{which}-axis")
        if self._is_mean_of_integers(site.operands[0]):
            notes.define_by("REPLICA-6")
            for (x,) in site.evaluations:
                components: Any = np.split(x.whole.value, site.scope.meshes[0].size)
                if axis is not None and any((each.mean(axis) % 1).any() for each in components):
                    notes.tag("reduce:fractional-replica-mean")
