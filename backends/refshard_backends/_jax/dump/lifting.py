"""Steps of a dump as calls of `jax.lax`, so that they can be shrunk, scripted and made a case.

It has the ops that a partitioner treats specially. Each call is lowered to that op again.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from refshard_backends._jax.dump.rewriting import attribute, name_of, ops_in
from refshard_backends._jax.interpreter import dtype_of
from refshard_backends._protocol.backend import Shard

Call = Callable[..., Any]  # of a step's operands

CONSTRAINT = "sdy.sharding_constraint"
_PRIME_FACTORS = (2, 3, 5, 7)
# By the one op of a reducer: the reduction, the function of a window, and the scatter.
_COMBINERS: dict[str, tuple[Call | None, Call | None, Call | None]] = {
    "": (None, None, lax.scatter),
    "add": (lax.reduce_sum, lax.add, lax.scatter_add),
    "multiply": (lax.reduce_prod, None, lax.scatter_mul),
    "maximum": (lax.reduce_max, lax.max, lax.scatter_max),
    "minimum": (lax.reduce_min, lax.min, lax.scatter_min),
    "and": (lax.reduce_and, None, None),
    "or": (lax.reduce_or, None, None),
}


def _ints(op: Any, name: str, default: Sequence[int] = ()) -> tuple[int, ...]:
    return tuple(attribute(op, name, default))


def _padding(op: Any, rank: int) -> list[tuple[int, int]]:
    given = attribute(op, "padding", 0)
    return [(low, high) for low, high in np.broadcast_to(np.array(given), (rank, 2)).tolist()]


def _fields(numbers: Any, *names: str) -> list[tuple[int, ...]]:
    return [tuple(getattr(numbers, name)) for name in names]


def _combiner(op: Any, kind: int) -> Call | None:
    body = " ".join(name_of(each).removeprefix("stablehlo.") for each in ops_in(op)[:-1])
    return _COMBINERS[body][kind] if body in _COMBINERS else None


def _window(op: Any) -> Call | None:
    ones, combine = (1,) * op.operands[0].type.rank, _combiner(op, 1)
    window = _ints(op, "window_dimensions"), _ints(op, "window_strides", ones)
    dilations = _ints(op, "base_dilations", ones), _ints(op, "window_dilations", ones)
    padding = _padding(op, len(ones))
    return combine and (
        lambda x, initial: lax.reduce_window(x, initial, combine, *window, padding, *dilations)
    )


def _pool_gradient(op: Any, padding: Sequence[tuple[int, int]] = ()) -> Call:
    ones = (1,) * op.operands[0].type.rank
    params = {
        "select_prim": lax.ge_p if "GE" in str(ops_in(op)[0]) else lax.le_p,
        "window_dimensions": _ints(op, "window_dimensions"),
        "window_strides": _ints(op, "window_strides", ones),
        "padding": tuple(padding or _padding(op, len(ones))),
    }
    return lambda x, source, _: lax.select_and_scatter_add_p.bind(source, x, **params)


def _convolution(op: Any) -> Call:
    dims = stablehlo.ConvDimensionNumbers(op.attributes["dimension_numbers"])
    ones = (1,) * len(dims.input_spatial_dimensions)
    kernel = dims.kernel_output_feature_dimension, dims.kernel_input_feature_dimension
    numbers = lax.ConvDimensionNumbers(
        (dims.input_batch_dimension, dims.input_feature_dimension, *dims.input_spatial_dimensions),
        (*kernel, *dims.kernel_spatial_dimensions),
        (
            dims.output_batch_dimension,
            dims.output_feature_dimension,
            *dims.output_spatial_dimensions,
        ),
    )
    return functools.partial(
        lax.conv_general_dilated,
        window_strides=_ints(op, "window_strides", ones),
        padding=_padding(op, len(ones)),
        lhs_dilation=_ints(op, "lhs_dilation", ones),
        rhs_dilation=_ints(op, "rhs_dilation", ones),
        dimension_numbers=numbers,
        feature_group_count=op.attributes["feature_group_count"].value,
        batch_group_count=op.attributes["batch_group_count"].value,
    )


def _product(op: Any) -> Call:
    dims = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    numbers = tuple(
        tuple(_fields(dims, f"lhs_{kind}_dimensions", f"rhs_{kind}_dimensions"))
        for kind in ("contracting", "batching")
    )
    dtype = dtype_of(op.result.type)
    return functools.partial(
        lax.dot_general, dimension_numbers=numbers, preferred_element_type=dtype
    )


def _gather(op: Any) -> Call:
    dims = stablehlo.GatherDimensionNumbers(op.attributes["dimension_numbers"])
    numbers = lax.GatherDimensionNumbers(*_fields(dims, *lax.GatherDimensionNumbers._fields))
    sizes = _ints(op, "slice_sizes")
    return lambda x, indices: lax.gather(x, indices, numbers, sizes, mode="promise_in_bounds")


def _scatter(op: Any) -> Call | None:
    dims = stablehlo.ScatterDimensionNumbers(op.attributes["scatter_dimension_numbers"])
    names = "update_window_dims", "inserted_window_dims", "scattered_dims_to_operand_dims"
    fields = _fields(dims, *names, "input_batching_dims", "scatter_indices_batching_dims")
    numbers, scatter = lax.ScatterDimensionNumbers(*fields), _combiner(op, 2)
    return scatter and functools.partial(scatter, dimension_numbers=numbers, mode="drop")


def _reduction(op: Any) -> Call | None:
    reduce, axes = _combiner(op, 0), _ints(op, "dimensions")
    return reduce and (lambda x, _: reduce(x, axes))


def _pad(op: Any) -> Call:
    names = "edge_padding_low", "edge_padding_high", "interior_padding"
    config = list(zip(*(_ints(op, name) for name in names), strict=True))
    return functools.partial(lax.pad, padding_config=config)


def _fft(op: Any) -> Call:
    kind = lax.FftType[re.findall(r"\w*FFT", str(op.attributes["fft_type"]))[0]]
    return functools.partial(lax.fft, fft_type=kind, fft_lengths=_ints(op, "fft_length"))


def _with(function: Call, *settings: Any) -> Call:
    return lambda x: function(x, *settings)


def _joining(dimension: int) -> Call:
    return lambda *arrays: lax.concatenate(arrays, dimension)


def _slicing(sizes: tuple[int, ...]) -> Call:
    return lambda x, *starts: lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)


def _update(x: Any, update: Any, *starts: Any) -> Any:
    return lax.dynamic_update_slice(x, update, starts, allow_negative_indices=False)


_CALLS: dict[str, Callable[[Any], Call | None]] = {
    "broadcast_in_dim": lambda op: _with(
        lax.broadcast_in_dim, op.result.type.shape, _ints(op, "broadcast_dimensions")
    ),
    "concatenate": lambda op: _joining(op.attributes["dimension"].value),
    "convolution": _convolution,
    "dot_general": _product,
    "dynamic_slice": lambda op: _slicing(_ints(op, "slice_sizes")),
    "dynamic_update_slice": lambda op: _update,
    "fft": _fft,
    "gather": _gather,
    "pad": _pad,
    "reduce": _reduction,
    "reduce_window": _window,
    "reshape": lambda op: _with(lax.reshape, op.result.type.shape),
    "reverse": lambda op: _with(lax.rev, _ints(op, "dimensions")),
    "scatter": _scatter,
    "select_and_scatter": _pool_gradient,
    "slice": lambda op: _with(
        lax.slice, *(_ints(op, name) for name in ("start_indices", "limit_indices", "strides"))
    ),
    "transpose": lambda op: _with(lax.transpose, _ints(op, "permutation")),
}


class Lifted(NamedTuple):
    """``call`` holds nothing of the module, and so outlives it."""

    call: Call
    operands: Sequence[Any]
    result: Any


def _padded_pool_gradient(op: Any) -> Lifted | None:
    """For a CPU or a GPU, JAX lowers this one step to a pad, the op and a slice."""
    pad, users = op.operands[0].owner, [use.owner for use in op.result.uses]
    if isinstance(pad, ir.Block) or name_of(pad) != "stablehlo.pad" or len(users) != 1:
        return None
    if name_of(users[0]) != "stablehlo.slice" or users[0].results[0].type != pad.operands[0].type:
        return None
    padding = zip(_ints(pad, "edge_padding_low"), _ints(pad, "edge_padding_high"), strict=True)
    operands = [pad.operands[0], *list(op.operands)[1:]]
    return Lifted(_pool_gradient(op, [*padding]), operands, users[0].results[0])


def _constraint(op: Any, mesh: Any) -> Call | None:
    text = str(op.attributes["sharding"])
    dims = [tuple(re.findall(r'"(.*?)"', each)) for each in re.findall(r"{(.*?)}", text)]
    spec = [axes or None for axes in dims[: op.result.type.rank]]
    if not {axis for axes in dims for axis in axes} <= {*mesh.axis_names}:
        return None
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec))
    return _with(lax.with_sharding_constraint, sharding)


def lifted(op: Any, mesh: Any) -> Lifted | None:
    """None if there is no call for the step."""
    name = name_of(op).removeprefix("stablehlo.")
    if name == "select_and_scatter" and (whole := _padded_pool_gradient(op)):
        return whole
    make = functools.partial(_constraint, mesh=mesh) if name == CONSTRAINT else _CALLS.get(name)
    call = make(op) if make and len(op.results) == 1 else None
    return Lifted(call, list(op.operands), op.results[0]) if call else None


def mesh_of(text: str, devices: Sequence[Any]) -> Any:
    """The mesh that a dump names. One for GSPMD names none, and gets an axis for each factor."""
    named = re.search(r"sdy\.mesh @\S+ = <\[(\".*?)\]", text)
    sizes = {name: int(n) for name, n in re.findall(r'"(.*?)"=(\d+)', named[1] if named else "")}
    if np.prod([*sizes.values()]) != len(devices):
        factors, left = list[int](), len(devices)
        for prime in _PRIME_FACTORS:
            while left % prime == 0:
                factors, left = [*factors, prime], left // prime
        sizes = {f"x{at}": n for at, n in enumerate([*factors, left]) if n > 1}
    return jax.sharding.Mesh(np.reshape(devices, [*sizes.values()]), tuple(sizes))


def sharding_of(shards: Sequence[Shard], mesh: Any) -> Any:
    """A dimension is split over each axis along which its blocks move, the farthest move first."""
    starts = np.array([[start for start, _ in each.index or ()] for each in shards])
    grid = starts.reshape(*mesh.axis_sizes, starts.shape[1])
    moves = {
        name: grid[tuple(int(other == name and size > 1) for other in mesh.axis_names)] - starts[0]
        for name, size in mesh.shape.items()
    }
    spec = (
        tuple(sorted((a for a in moves if moves[a][dim]), key=lambda a: -moves[a][dim])) or None
        for dim in range(starts.shape[1])
    )
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*spec))
