"""The shape and dtype that a collective gives each device, worked out without data."""

from __future__ import annotations

from typing import Any

import numpy as np

from refshard._core.errors import ShardingError
from refshard._core.limits import Shape
from refshard._per_device.collectives import KERNELS, REDUCTIONS, CollectiveCall


def _dimension(dim: int, rank: int) -> int:
    if not -rank <= dim < rank:
        raise ShardingError("COLL-18", f"there is no dimension {dim} in rank {rank}")
    return dim % rank


def _cut(shape: Shape, dim: int, members: int, tiled: bool) -> Shape:
    """One member's part of dimension ``dim``, which goes unless ``tiled``."""
    dim = _dimension(dim, len(shape))
    if shape[dim] % members or not (tiled or shape[dim] == members):
        raise ShardingError("COLL-18", f"an extent of {shape[dim]} does not fit {members} devices")
    part = (shape[dim] // members,) if tiled else ()
    return (*shape[:dim], *part, *shape[dim + 1 :])


def _joined(shape: Shape, dim: int, members: int, tiled: bool) -> Shape:
    """The members' parts, concatenated along dimension ``dim`` if ``tiled``, or stacked there."""
    if tiled:
        dim = _dimension(dim, len(shape))
        return (*shape[:dim], shape[dim] * members, *shape[dim + 1 :])
    dim = _dimension(dim, len(shape) + 1)
    return (*shape[:dim], members, *shape[dim:])


def collective_type(
    call: CollectiveCall, shape: Shape, dtype: np.dtype[Any], members: int
) -> tuple[Shape, np.dtype[Any]]:
    """For a block of this shape and dtype, in a group of so many members."""
    options, tiled = call.options, call.options.get("tiled", False)
    nothing = [np.empty(0, dtype)]  # on which a kernel checks and promotes the dtype
    if call.name in REDUCTIONS:
        dtype = KERNELS[call.name](nothing)[0].dtype
    elif call.name == "psum_scatter":
        KERNELS[call.name](nothing, tiled=True)
        shape = _cut(shape, options.get("scatter_dimension", 0), members, tiled)
    elif call.name == "all_gather":
        shape = _joined(shape, options.get("axis", 0), members, tiled)
    elif call.name == "all_to_all":
        part = _cut(shape, options["split_axis"], members, tiled)
        shape = _joined(part, options["concat_axis"], members, tiled)
    elif call.name == "pswapaxes":
        _cut(shape, options["axis"], members, False)
    return shape, dtype
