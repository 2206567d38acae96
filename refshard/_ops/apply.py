"""The table of operations, by name: their results, and their shardings in Explicit mode."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refshard._core.dtypes import as_array
from refshard._core.errors import ShardingError, listing, wrong_type
from refshard._core.limits import Shape, as_sequence, as_shape
from refshard._core.sharding import NamedSharding
from refshard._core.spec import PartitionSpec, entry_axes
from refshard._ops import OPS, Op
from refshard._ops.explicit import UNSETTLED, Ruling, Type
from refshard._ops.op import Params, require


def _find(name: str) -> Op:
    if not isinstance(name, str):
        raise wrong_type("op", "a name, such as 'pad'", name)
    if name not in OPS:
        near = difflib.get_close_matches(name, OPS) or sorted(OPS)
        raise ShardingError("OP-2", f"there is no op {name!r}; try {listing(near, len(near))}")
    return OPS[name]


def _plain(value: Any, name: str) -> Any:
    """A parameter as the table takes it: tuples for sequences, Python's numbers, dtype names."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if name == "padding_value":
        require(isinstance(value, int | float | complex), f"{name} is a number, not {value!r}")
        return value
    if isinstance(value, np.dtype | type):
        return np.dtype(value).name
    if isinstance(value, tuple | list | range):
        return tuple(_plain(entry, name) for entry in value)
    require(isinstance(value, int | str | None), f"{name} cannot hold {value!r}; use integers")
    return value


def plain_params(given: Params) -> Params:
    return {name: _plain(value, name) for name, value in given.items()}


def apply_op(op: str, /, *arrays: ArrayLike, **params: Any) -> Any:
    """The unsharded result of an op, of which each device must hold its block.

    It is an array; or, for an op of several results such as ``sort_key_val``, a tuple of arrays.
    """
    results = _find(op).apply(list(map(as_array, arrays)), plain_params(params))
    return results[0] if len(results) == 1 else results


def type_of(shape: Shape, sharding: NamedSharding) -> Type:
    sharding.check_compatible_aval(shape)
    sharding.shard_shape(shape)
    explicit = sharding.mesh.explicit_axes
    entries = [*sharding.spec, *[None] * (len(shape) - len(sharding.spec))]
    dims = tuple(tuple(a for a in entry_axes(entry) if a in explicit) for entry in entries)
    return Type(shape, dims, sharding.mesh.shape)


def explicit_ruling(
    op: Op, shapes: Sequence[Shape], shardings: Sequence[NamedSharding], /, **params: Any
) -> Ruling:
    """The op's own rule, then the checks that every result must pass."""
    result = op.result_shape(*shapes, **params)
    types = list(map(type_of, shapes, shardings))
    if any(sharding.spec.unreduced or sharding.spec.reduced for sharding in shardings):
        return Ruling(UNSETTLED, None, "an operand is unreduced or reduced")
    if op.explicit is None:
        if any(any(each.dims) for each in types):
            return Ruling(UNSETTLED, None, "an operand is split")
        return Ruling(UNSETTLED, ((),) * len(result))
    ruling = op.explicit(*types, **params)
    if ruling.dims is None or not types:
        return ruling
    uses = Counter(axis for axes in ruling.dims for axis in axes)
    if repeated := [axis for axis, count in uses.items() if count > 1]:
        return ruling._replace(dims=None, why=f"{listing(repeated)} would split two dimensions")
    for extent, axes in zip(result, ruling.dims, strict=True):
        if extent % types[0].ways(axes):
            why = f"an extent of {extent} does not divide among {types[0].ways(axes)} devices"
            return ruling._replace(dims=None, why=why).unsettled_if(extent == 1)
    return ruling


def explicit_sharding(
    op: str, shapes: Sequence[Sequence[int]], shardings: Sequence[NamedSharding], /, **params: Any
) -> NamedSharding:
    """The sharding that Explicit mode gives the op's result, with an entry for each dimension.

    Auto axes are no part of a type, so they are ignored in the operands and absent from the result.
    """
    found, extents = _find(op), list(map(as_shape, as_sequence(shapes, "shapes", "shapes")))
    shardings = as_sequence(shardings, "shardings", "NamedShardings")
    for sharding in shardings:
        if not isinstance(sharding, NamedSharding):
            raise wrong_type("each sharding", "a NamedSharding", sharding)
    meshes = {sharding.mesh.abstract_mesh for sharding in shardings}
    if len(extents) != len(shardings) or len(meshes) != 1:
        raise ShardingError(
            "EXPL-10",
            f"got {len(extents)} shapes, and {len(shardings)} shardings on {len(meshes)} meshes; "
            "give a shape and a sharding for each operand, all on one mesh",
        )
    ruling = explicit_ruling(found, extents, shardings, **plain_params(params))
    if ruling.dims is None:
        given = ", ".join(f"{list(n)} as {s.spec}" for n, s in zip(extents, shardings, strict=True))
        raise ShardingError(
            ruling.rule,
            f"{op} of {given} has no sharding in Explicit mode: {ruling.why}; "
            "reshard the operands first",
        )
    return NamedSharding(shardings[0].mesh, PartitionSpec(*ruling.dims))
