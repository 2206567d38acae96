"""Steps whose result JAX does not promise, so that two runs may differ through no defect."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from refshard_backends._jax.check.arrays import on_one_device


def _out_of_bounds(eqn: Any, operand: Any, indices: Any) -> bool:
    numbers = eqn.params["dimension_numbers"]
    if eqn.primitive.name == "gather":
        sizes = eqn.params["slice_sizes"]
        limits = [operand.shape[dim] - sizes[dim] for dim in numbers.start_index_map]
    else:
        limits = [operand.shape[dim] - 1 for dim in numbers.scatter_dims_to_operand_dims]
    return bool(((indices < 0) | (indices > np.array(limits))).any())


def _collides(eqn: Any, operand: Any, indices: Any, updates: Any) -> bool:
    zeros, ones = np.zeros(operand.shape, np.int32), np.ones(updates.shape, np.int32)
    numbers, mode = eqn.params["dimension_numbers"], eqn.params["mode"]
    with on_one_device():
        counts = lax.scatter_add(zeros, indices, ones, numbers, mode=mode)
    return bool((np.asarray(counts) > 1).any())


def broken_promise(eqn: Any, operands: Sequence[Any]) -> str:
    """Why a step has no one right result for these operands; empty if it has one."""
    name, params = eqn.primitive.name, eqn.params
    if name in ("rng_bit_generator", "rng_uniform") or "rbg" in str(
        eqn.invars[:1] and eqn.invars[0].aval
    ):
        return "the numbers that this generator draws may depend on the sharding"
    if name in ("empty", "empty2"):
        return "its result is uninitialised memory"
    if name == "approx_top_k":
        return "its result is approximate"
    if name == "sort" and not params["is_stable"] and len(operands) > params["num_keys"]:
        keys = np.sort(operands[0].astype(complex), params["dimension"])
        if (np.diff(keys, axis=params["dimension"]) == 0).any():
            return "a sort that is not stable may put equal keys in any order"
    if name != "gather" and not name.startswith("scatter"):
        return ""
    if params["mode"] == lax.GatherScatterMode.PROMISE_IN_BOUNDS and _out_of_bounds(
        eqn, *operands[:2]
    ):
        return "an index is out of bounds; give the mode 'clip' or 'fill' to define the result"
    if (
        name != "gather"
        and (name == "scatter" or params["unique_indices"])
        and _collides(eqn, *operands)
    ):
        return "several updates go to one element, and any of them may win"
    return ""
