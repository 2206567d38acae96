"""`shard_map` on one device: its body under `vmap`, and each collective from its definition."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from refshard_backends._jax.check.arrays import entries_of

Sizes = Mapping[Any, int]  # of manual axes, in the mesh's order

_REDUCTIONS = {
    **dict.fromkeys(("psum", "psum2", "psum_invariant", "unreduced_psum"), jnp.add),
    **dict.fromkeys(("pmax", "unreduced_pmax"), jnp.maximum),
    **dict.fromkeys(("pmin", "unreduced_pmin"), jnp.minimum),
}
_GATHERS = ("all_gather", "all_gather_invariant", "all_gather_reduced")
_SCATTERS = ("reduce_scatter", "unreduced_reduce_scatter")
COLLECTIVES = (*_REDUCTIONS, *_GATHERS, *_SCATTERS, "all_to_all", "ppermute", "axis_index")


def _index(axes: Sequence[Any]) -> Any:
    """This device's place along the axes, the first of which is major."""
    index = np.int32(0)
    for axis in axes:
        index = index * np.int32(lax.axis_size(axis)) + lax.axis_index(axis)
    return index


def _group(x: Any, axes: Sequence[Any], groups: Any) -> tuple[Any, Any]:
    """The blocks of this device's group, stacked, and its own place among them."""
    blocks = x[None]
    for axis in reversed(axes):
        gathered = lax.all_gather(blocks, axis)
        blocks = gathered.reshape(gathered.shape[0] * gathered.shape[1], *x.shape)
    if groups is None:
        return blocks, _index(axes)
    table = np.array(groups)
    row, place = np.divmod(np.argsort(table.ravel()), table.shape[1])
    return blocks[jnp.asarray(table[row])[_index(axes)]], jnp.asarray(place)[_index(axes)]


def _combined(blocks: Any, combine: Any) -> Any:
    total = blocks[0]
    for at in range(1, len(blocks)):
        total = combine(total, blocks[at])
    return total


def _piece(x: Any, dimension: int, place: Any, count: int) -> Any:
    size = x.shape[dimension] // count
    start = jnp.asarray(place, int) * size  # which may pass int32
    return lax.dynamic_slice_in_dim(x, start, size, dimension)


def _exchange(name: str, x: Any, axes: Sequence[Any], params: Mapping[str, Any]) -> Any:
    groups = params.get("axis_index_groups")
    if groups and name in _REDUCTIONS:  # these groups may differ in size
        blocks, place = _group(x, axes, None)
        totals = [_combined(blocks[np.array(group)], _REDUCTIONS[name]) for group in groups]
        owners = {
            member: total for group, total in zip(groups, totals, strict=True) for member in group
        }
        return jnp.stack([owners[member] for member in range(len(blocks))])[place]
    blocks, place = _group(x, axes, groups)
    count = len(blocks)
    if name in _REDUCTIONS:
        return _combined(blocks, _REDUCTIONS[name])
    if name in _GATHERS:
        join = jnp.concatenate if params["tiled"] else jnp.stack
        return join(list(blocks), params["all_gather_dimension"])
    if name in _SCATTERS:
        dimension = params["scatter_dimension"]
        piece = _piece(_combined(blocks, jnp.add), dimension, place, count)
        return piece if params["tiled"] else piece.squeeze(dimension)
    if name == "all_to_all":  # the primitive is always tiled
        pieces = _piece(blocks, params["split_axis"] + 1, place, count)
        return jnp.concatenate(list(pieces), params["concat_axis"])
    sources = np.full(count, count)  # past the blocks stands one of zeros
    for source, target in params["perm"]:
        sources[target] = source
    return jnp.concatenate([blocks, jnp.zeros_like(blocks[:1])])[jnp.asarray(sources)[place]]


def collective(name: str, operands: Sequence[Any], params: Mapping[str, Any]) -> list[Any]:
    given = params.get("axes", params.get("axis_name"))
    axes = given if isinstance(given, tuple | list) else (given,)
    if name == "axis_index":
        return [_index(axes)]
    named = [axis for axis in axes if not isinstance(axis, int)]
    results = [_exchange(name, jnp.asarray(x), named, params) for x in operands]
    for dimension in sorted(set(axes) - set(named), reverse=True):  # `vmap` leaves these
        results = [_combined(jnp.moveaxis(x, dimension, 0), _REDUCTIONS[name]) for x in results]
    return results


def group_size(params: Mapping[str, Any]) -> Any:
    """The size of this device's group in a `psum`: by definition, the divisor of a `pmean`."""
    return collective("psum", [np.int32(1)], params)[0]


def block_of(x: Any, spec: Any, sizes: Sizes) -> Any:
    """This device's block of a whole array. Of a pending sum, the first device has it all."""
    for dimension, entry in enumerate(entries_of(spec, np.ndim(x))):
        if axes := [axis for axis in entry if axis in sizes]:
            x = _piece(x, dimension, _index(axes), math.prod(sizes[axis] for axis in axes))
    if pending := [axis for axis in spec.unreduced if axis in sizes]:
        x = jnp.where(_index(pending) == 0, x, jnp.zeros_like(x))
    return x


def assembled(blocks: Any, spec: Any, sizes: Sizes) -> Any:
    """The whole array, from blocks that have a leading dimension for each manual axis."""
    block = blocks.shape[len(sizes) :]
    entries = [[a for a in entry if a in sizes] for entry in entries_of(spec, len(block))]
    kept = [axis for axis in sizes if any(axis in entry for entry in entries)]
    for at, axis in reversed(list(enumerate(sizes))):
        if axis in spec.unreduced:
            blocks = blocks.sum(at, dtype=blocks.dtype)
        elif axis not in kept:  # the spec says that these are copies
            blocks = lax.index_in_dim(blocks, 0, at, keepdims=False)
    order = [
        at
        for dimension, entry in enumerate(entries)
        for at in (*map(kept.index, entry), len(kept) + dimension)
    ]
    shape = [
        n * math.prod(sizes[a] for a in entry) for n, entry in zip(block, entries, strict=True)
    ]
    return blocks.transpose(order).reshape(shape)


def on_each_device(body: Callable[[], Any], sizes: Sizes) -> Any:
    """What the body returns, with a leading dimension for each manual axis."""

    def mapped(inner: Callable[[], Any], axis: Any) -> Callable[[], Any]:
        over_axis = jax.vmap(lambda _: inner(), axis_name=axis)
        return lambda: over_axis(np.zeros(sizes[axis], bool))

    for axis in reversed(list(sizes)):
        body = mapped(body, axis)
    return body()
