"""The ops that DTensor can partition, each as the call that a TensorFlow user would write."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refshard_backends._protocol.question import Body, Sharding
from refshard_backends._record.params import Ints, Pullback, equation
from refshard_backends._record.program import packed
from refshard_backends._record.steps import within
from refshard_backends._tensorflow.program import STEPS, Program, Typed, step

# An op's function in `tf.math`, and the one for booleans if that is another.
_ELEMENTWISE = {
    "add": ("add",),
    "sub": ("subtract",),
    "mul": ("multiply",),
    "max": ("maximum", "logical_or"),
    "min": ("minimum", "logical_and"),
    "lt": ("less",),
    "eq": ("equal",),
    "neg": ("negative",),
    "abs": ("abs",),
    "div": ("divide",),
    **{name: (name,) for name in ("exp", "log", "rsqrt")},
}
_REDUCTIONS = {
    **{f"reduce_{name}": f"reduce_{name}" for name in ("sum", "prod", "max", "min")},
    "reduce_and": "reduce_all",
    "reduce_or": "reduce_any",
}


def _elementwise(names: Sequence[str], p: Program, *operands: Typed) -> Any:
    name = names[-1] if operands[0].dtype == "bool" else names[0]
    return getattr(p.tf.math, name)(*(each.tensor for each in operands))


def _reduction(name: str, p: Program, x: Typed, axes: Ints) -> Any:
    within("bitwise-reduction", x.dtype == "bool" or name not in ("reduce_all", "reduce_any"))
    if x.dtype == "bool":
        name = {"reduce_max": "reduce_any", "reduce_min": "reduce_all"}.get(name, name)
    return getattr(p.tf, name)(x.tensor, list(axes))


for _op, _names in _ELEMENTWISE.items():
    STEPS.add(_op, functools.partial(_elementwise, _names))
for _op, _name in _REDUCTIONS.items():
    STEPS.add(_op, functools.partial(_reduction, _name))


@step("select")
def select(p: Program, pred: Typed, on_true: Typed, on_false: Typed) -> Any:
    return p.tf.where(pred.tensor, on_true.tensor, on_false.tensor)


@step("convert_element_type")
def convert_element_type(p: Program, x: Typed, new_dtype: str) -> Any:
    return p.tf.cast(x.tensor, getattr(p.tf, new_dtype))


# Shapes


def _transposed(p: Program, tensor: Any, order: Ints) -> Any:
    return tensor if list(order) == sorted(order) else p.tf.transpose(tensor, list(order))


def _inverse(order: Ints) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


@step("transpose")
def transpose(p: Program, x: Typed, permutation: Ints) -> Any:
    return p.tf.transpose(x.tensor, list(permutation))


@step("reshape")
def reshape(p: Program, x: Typed, new_sizes: Ints) -> Any:
    return p.tf.reshape(x.tensor, list(new_sizes))


def _broadcast(p: Program, tensor: Any, shape: Ints, kept: Ints) -> Any:
    for dim in range(min(kept, default=len(shape)), len(shape)):
        if dim not in kept:
            tensor = p.tf.expand_dims(tensor, dim - kept[0])
    return p.tf.broadcast_to(tensor, list(shape))


@step("broadcast_in_dim")
def broadcast_in_dim(p: Program, x: Typed, shape: Ints, broadcast_dimensions: Ints) -> Any:
    return _broadcast(p, x.tensor, shape, broadcast_dimensions)


@step("iota")
def iota(p: Program, dtype: str, shape: Ints, dimension: int) -> Any:
    return _broadcast(
        p, p.tf.cast(p.tf.range(shape[dimension]), getattr(p.tf, dtype)), shape, [dimension]
    )


@step("concatenate")
def concatenate(p: Program, *parts: Typed, dimension: int) -> Any:
    return p.tf.concat([part.tensor for part in parts], dimension)


@step("slice")
def slice_(p: Program, x: Typed, start_indices: Ints, limit_indices: Ints, strides: Ints) -> Any:
    return p.tf.strided_slice(x.tensor, list(start_indices), list(limit_indices), list(strides))


@step("pad")
def pad(p: Program, x: Typed, padding_value: float, padding_config: Sequence[Ints]) -> Any:
    within("padding", all(min(lo, hi) >= 0 and not inner for lo, hi, inner in padding_config))
    widths = [[low, high] for low, high, _ in padding_config]
    if not padding_value:
        return p.tf.pad(x.tensor, widths)
    filler = p.tf.constant(np.asarray(padding_value).astype(x.dtype))
    return p.tf.pad(x.tensor, widths, constant_values=filler)


# Along a dimension


@step("argmax")
def argmax(p: Program, x: Typed, axis: int) -> Any:
    return p.tf.argmax(x.tensor, axis, p.tf.int32)


@step("cumsum")
def cumsum(p: Program, x: Typed, axis: int, reverse: bool) -> Any:
    return p.tf.math.cumsum(x.tensor, axis, reverse=reverse)


@step("top_k")
def top_k(p: Program, x: Typed, k: int, output: str) -> Any:
    return getattr(p.tf.math.top_k(x.tensor, k), output)


# Indices. TensorFlow does not clamp them, so the program does where it may have to.


def _in_range(indices: Typed, lasts: Ints) -> bool:
    return indices.given is not None and bool(
        ((indices.given >= 0) & (indices.given <= np.array(lasts))).all()
    )


def _clamped(p: Program, indices: Typed, lasts: Ints) -> Any:
    if _in_range(indices, lasts):
        return indices.tensor
    last = lasts[0] if len(lasts) == 1 else list(lasts)
    return p.tf.minimum(p.tf.maximum(indices.tensor, 0), last)


@step("dynamic_slice")
def dynamic_slice(
    p: Program, x: Typed, *scalars: Typed, start_indices: Sequence[int | None], slice_sizes: Ints
) -> Any:
    run_time, begin = iter(scalars), []
    for n, size, start in zip(x.shape, slice_sizes, start_indices, strict=True):
        if start is not None:
            begin.append(min(max(start + n if start < 0 else start, 0), n - size))
        elif _in_range(scalar := next(run_time), [n - size]):
            begin.append(scalar.tensor)
        else:
            wrapped = p.tf.where(scalar.tensor < 0, scalar.tensor + n, scalar.tensor)
            begin.append(p.tf.minimum(p.tf.maximum(wrapped, 0), n - size))
    return p.tf.slice(x.tensor, p.tf.stack(begin) if scalars else begin, list(slice_sizes))


@step("take")
def take(p: Program, x: Typed, indices: Typed, axis: int) -> Any:
    return p.tf.gather(x.tensor, _clamped(p, indices, [x.shape[axis] - 1]), axis=axis)


def _as_nd(
    p: Program, x: Typed, indices: Typed, numbers: Sequence[Ints], window: Ints, mode: str
) -> tuple[list[int], Any, list[int]]:
    """For `gather_nd` and its kin: the operand's order, the indices, and the windows' order."""
    window_dims, collapsed, indexed, batching, _ = numbers
    spanned = [dim for dim in range(x.rank) if dim not in indexed]
    lasts = [x.shape[dim] - 1 for dim in indexed]
    whole = list(window) == [x.shape[dim] for dim in spanned]
    within("windows", whole and not batching and set(collapsed) == set(indexed))
    within("stray-indices", mode == "clip" or _in_range(indices, lasts))
    batch = [dim for dim in range(indices.rank - 1 + len(spanned)) if dim not in window_dims]
    return [*indexed, *spanned], _clamped(p, indices, lasts), [*batch, *window_dims]


@step("gather")
def gather(
    p: Program,
    x: Typed,
    indices: Typed,
    dimension_numbers: Sequence[Ints],
    slice_sizes: Ints,
    mode: str,
) -> Any:
    window = [n for dim, n in enumerate(slice_sizes) if dim not in dimension_numbers[1]]
    order, vectors, windows = _as_nd(p, x, indices, dimension_numbers, window, mode)
    gathered = p.tf.gather_nd(_transposed(p, x.tensor, order), vectors)
    return _transposed(p, gathered, _inverse(windows))


def _scatter(
    name: str,
    p: Program,
    x: Typed,
    indices: Typed,
    updates: Typed,
    dimension_numbers: Sequence[Ints],
    mode: str,
) -> Any:
    window = [updates.shape[dim] for dim in dimension_numbers[0]]
    order, vectors, windows = _as_nd(p, x, indices, dimension_numbers, window, mode)
    within("windows", indices.rank > 1)
    scattered = getattr(p.tf, name)(
        _transposed(p, x.tensor, order), vectors, _transposed(p, updates.tensor, windows)
    )
    return _transposed(p, scattered, _inverse(order))


STEPS.add("scatter", functools.partial(_scatter, "tensor_scatter_nd_update"))
STEPS.add("scatter_add", functools.partial(_scatter, "tensor_scatter_nd_add"))


# Contractions


@step("einsum")
def einsum(p: Program, *operands: Typed, inputs: Sequence[Ints], output: Ints) -> Any:
    return p.tf.einsum(equation(inputs, output), *(each.tensor for each in operands))


@step("dot_general")
def dot_general(
    p: Program, lhs: Typed, rhs: Typed, dimension_numbers: Sequence[Sequence[Ints]]
) -> Any:
    (left, right), (left_batch, right_batch) = dimension_numbers
    leading = tuple(range(lhs.rank - 2))
    matrices = lhs.rank == rhs.rank >= 2 and left_batch == right_batch == leading
    if matrices and len(left) == 1:
        flipped = {"transpose_a": left[0] == lhs.rank - 2, "transpose_b": right[0] == rhs.rank - 1}
        return p.tf.matmul(lhs.tensor, rhs.tensor, **{k: True for k, on in flipped.items() if on})
    partner = dict(zip((*right_batch, *right), (*left_batch, *left), strict=True))
    labels = range(lhs.rank), [partner.get(dim, lhs.rank + dim) for dim in range(rhs.rank)]
    free = [label for each in labels for label in each if label not in partner.values()]
    return einsum(p, lhs, rhs, inputs=labels, output=[*left_batch, *free])


def _same_padding(extent: int, size: int, stride: int) -> tuple[int, int]:
    total = max((-(-extent // stride) - 1) * stride + size - extent, 0)
    return total // 2, total - total // 2


@step("conv_general_dilated")
def convolution(
    p: Program,
    lhs: Typed,
    rhs: Typed,
    dimension_numbers: Sequence[Ints],
    window_strides: Ints,
    padding: Sequence[Ints],
    **counts: Any,
) -> Any:
    (batch, feature, *spatial), (outputs, inputs, *taps), out = dimension_numbers
    factors = {*counts.pop("lhs_dilation"), *counts.pop("rhs_dilation"), *counts.values()}
    within("convolution", factors == {1} and len(spatial) <= 2)
    within("padding", min(map(min, padding)) >= 0)
    sizes = [(lhs.shape[a], rhs.shape[b]) for a, b in zip(spatial, taps, strict=True)]
    room = (n + sum(pads) - size for (n, size), pads in zip(sizes, padding, strict=True))
    within("convolution", min(room) >= 0)
    image = _transposed(p, lhs.tensor, [batch, *spatial, feature])
    same = [
        _same_padding(*pair, stride) for pair, stride in zip(sizes, window_strides, strict=True)
    ]
    scheme = "SAME" if any(map(any, padding)) and list(padding) == same else "VALID"
    if scheme == "VALID" and any(map(any, padding)):
        image = p.tf.pad(image, [[0, 0], *map(list, padding), [0, 0]])
    # DTensor takes a replicated kernel only.
    kernel = _transposed(p, p.relayout(rhs, Sharding()), [*taps, inputs, outputs])
    result = p.tf.nn.convolution(image, kernel, list(window_strides), scheme)
    return _transposed(p, result, _inverse([out[0], *out[2:], out[1]]))


# Gradients


def _tensors(values: Sequence[Typed]) -> Any:
    return packed([each.tensor for each in values])


@step("vjp")
def vjp(p: Program, *operands: Typed, body: Body, wrt: int | Ints) -> Any:
    pullback = Pullback(operands, body, wrt)
    # Copies, since the same tensor may be another operand too.
    primals = [
        replace(x, tensor=p.stage.let("x", p.tf.identity(x.tensor))) for x in pullback.primals
    ]
    tape = p.stage.let("tape", p.tf.GradientTape())
    with tape:
        p.stage.do(tape.watch(_tensors(primals)))
        results = p.evaluate(body, pullback.arguments(primals))
    returned = tape.gradient(
        *map(_tensors, (results, primals, pullback.cotangents)), unconnected_gradients="zero"
    )
    gradients = p.stage.unpack(["gradient" for _ in primals], returned)
    return packed([p.tf.convert_to_tensor(each) for each in gradients])
