"""What the steps that transform a body share: slicing, stacking, and what they pass on."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from refshard._internals import UNSETTLED
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._expect.notes import Notes
from refshard_conformance._expect.program import Site
from refshard_conformance._expect.steps.ops import explicit_dims, sharding_of
from refshard_conformance._expect.types import Scope, ValueType
from refshard_conformance._expect.values import Value
from refshard_conformance._ops.bounds import Bounded, is_exact

_KEEP_THEIR_SHARDINGS = {
    *("add", "sub", "mul", "max", "min", "neg", "abs", "lt", "eq", "convert_element_type"),
    *("transpose", "broadcast_in_dim", "reshape", "rev", "concatenate", "iota", "reshard"),
    *("reduce_sum", "reduce_max", "reduce_min", "cumsum", "sort", "dot_general", "einsum"),
    *("vjp", "jvp", "vmap", "remat"),
}


def passed_on(site: Site, values: Sequence[ValueType]) -> list[ValueType]:
    """The types of values that enter or leave a body. Only Explicit axes keep them in place."""
    if not site.scope.question.jit or any(x.pending or x.holds_terms for x in values):
        raise InvalidCase(f"{site.step.op} needs jit, and takes no unreduced value")
    return [x if site.scope.is_explicit else x.unplaced() for x in values]


def require_alike(
    scope: Scope, these: Sequence[ValueType], those: Sequence[ValueType], what: str
) -> None:
    """Raises `InvalidCase` unless the types are equal, as far as a tracer sees them."""
    if [(x.shape, x.dtype) for x in these] != [(x.shape, x.dtype) for x in those]:
        raise InvalidCase(f"{what} must have the same shapes and dtypes")
    if scope.checked and [x.varying for x in these] != [x.varying for x in those]:
        raise InvalidCase(f"under check_vma, {what} must vary along the same axes")
    if scope.is_explicit and list(map(explicit_dims, these)) != list(map(explicit_dims, those)):
        raise InvalidCase(f"on Explicit axes, {what} must be sharded alike")


def inner_ops(site: Site) -> set[str]:
    """The ops in a step's bodies, at any depth."""
    return {inner.step.op for function in site.bodies for inner in function.all_sites()}


def note_transform(site: Site, notes: Notes, rule: str) -> None:
    """It does not count as computing: around collectives alone, it has no unsharded twin."""
    notes.define_by(rule)
    notes.as_numbers = True
    notes.tag_traits(
        {"of-shard-map": "shard_map" in inner_ops(site), "per-device": site.scope.per_device}
    )
    if site.scope.is_explicit:
        notes.cite("EXPL-12")


def _is_rewritten(site: Site) -> bool:
    """Whether, batched or differentiated, the step may become ops that Explicit mode refuses."""
    op, params = site.step.op, site.step.params
    if "out_sharding" in params or op in _KEEP_THEIR_SHARDINGS:
        return False
    if op == "conv_general_dilated":
        dims, batch = explicit_dims(site.operands[0]), params["dimension_numbers"][0][0]
        grouped = params["feature_group_count"] * params["batch_group_count"] > 1
        return grouped or any(axes for dim, axes in enumerate(dims) if dim != batch)
    return True


def note_rewriting(site: Site, notes: Notes) -> None:
    """For a transform that rewrites its body: on Explicit axes, EXPL-12 binds only some bodies."""
    inner = (each for function in site.bodies for each in function.all_sites())
    if site.scope.is_explicit and any(map(_is_rewritten, inner)):
        notes.allow_refusal(UNSETTLED)


def slice_type(scope: Scope, x: ValueType, dim: int) -> ValueType:
    """The type of ``x`` at one index of a dimension."""
    if not 0 <= dim < len(x.shape):
        raise InvalidCase(f"an array of shape {x.shape} has no dimension {dim} to go along")
    sliced = ValueType((*x.shape[:dim], *x.shape[dim + 1 :]), x.dtype, varying=x.varying)
    dims = explicit_dims(x)
    return scope.placed(sliced, sharding_of((*dims[:dim], *dims[dim + 1 :]))) if dims else sliced


def stack_type(
    scope: Scope, x: ValueType, dim: int, extent: int, axes: tuple[Any, ...] = ()
) -> ValueType:
    """The type of so many values like ``x``, along a new dimension split over Explicit ``axes``."""
    if not 0 <= dim <= len(x.shape):
        raise InvalidCase(f"arrays of shape {x.shape} cannot be stacked along dimension {dim}")
    stacked = ValueType((*x.shape[:dim], extent, *x.shape[dim:]), x.dtype, varying=x.varying)
    if x.sharding is None:
        return stacked
    dims = explicit_dims(x)
    return scope.placed(stacked, sharding_of((*dims[:dim], axes, *dims[dim:])))


def common_extent(site: Site, extents: Sequence[int]) -> int:
    if len(set(extents)) != 1 or not extents[0]:
        raise InvalidCase(f"{site.step.op} goes along one extent above 0, not {tuple(extents)}")
    return extents[0]


def slice_of(x: Value, dim: int, index: int) -> Value:
    return Value([block.part([*[slice(None)] * dim, index]) for block in x.blocks])


def stack_of(values: Sequence[Value], dim: int) -> Value:
    def stacked(parts: Sequence[Bounded]) -> Bounded:
        error = None if is_exact(parts) else np.stack([each.margin for each in parts], dim)
        return Bounded(np.stack([each.value for each in parts], dim), error)

    return Value([stacked(parts) for parts in zip(*(x.blocks for x in values), strict=True)])
