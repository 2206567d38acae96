"""NumPy's functions and methods as uses of the ops' Explicit-mode rules.

Each entry of `RULES` takes the result's shape and then NumPy's own arguments. It gives the
operands, and a rule of their types; or None, for a use that has no rule.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from refshard._core.limits import Shape
from refshard._ops import explicit
from refshard._ops.contractions import dot_as_einsum
from refshard._ops.explicit import Axes, Ruling, Type

Use = tuple[Sequence[Any], Callable[..., Ruling]] | None


def _with_dims(ruling: Ruling, change: Callable[[list[Axes]], list[Axes]]) -> Ruling:
    return ruling if ruling.dims is None else ruling._replace(dims=tuple(change(list(ruling.dims))))


def _elementwise(shape: Shape, *operands: Any, **_: Any) -> Use:
    return operands, explicit.elementwise


def _where(shape: Shape, *operands: Any) -> Use:
    return _elementwise(shape, *operands) if len(operands) == 3 else None


def _reduction(shape: Shape, a: Any, axis: Any = None, *_: Any, **__: Any) -> Use:
    rank = np.ndim(a)
    axes = range(rank) if axis is None else normalize_axis_tuple(axis, rank)

    def rule(x: Type) -> Ruling:
        if len(shape) < rank:
            return explicit.reduction(x, axes=axes)
        return Ruling("EXPL-5", tuple(() if dim in axes else x.dims[dim] for dim in range(rank)))

    return [a], rule


def _second_axis(shape: Shape, a: Any, q: Any = None, axis: Any = None, *_: Any, **__: Any) -> Use:
    """A reduction whose axis follows a parameter. Several quantiles add a dimension."""
    return None if np.ndim(q) else _reduction(shape, a, axis)


def _reshape(result: Shape, /, a: Any, *_: Any, order: str = "C", **__: Any) -> Use:
    return ([a], partial(explicit.reshape, new_sizes=result)) if order == "C" else None


def _squeeze(shape: Shape, a: Any, axis: Any = None) -> Use:
    ones = [dim for dim, extent in enumerate(np.shape(a)) if extent == 1]
    return _reduction(shape, a, ones if axis is None else axis)


def _transpose(shape: Shape, a: Any, *given: Any, axes: Any = None) -> Use:
    axes = given[0] if len(given) == 1 else given or axes
    rank = len(shape)
    order = range(rank)[::-1] if axes is None else normalize_axis_tuple(axes, rank)
    return [a], partial(explicit.transpose, permutation=order)


def _moving(function: Callable[..., Any]) -> Callable[..., Use]:
    """For a function that permutes dimensions, which a probe with extents 0, 1, ... reveals."""

    def use(shape: Shape, a: Any, *args: Any, **kwargs: Any) -> Use:
        probe = np.empty(tuple(range(len(shape))))
        return _transpose(shape, a, function(probe, *args, **kwargs).shape)

    return use


def _broadcast_to(result: Shape, /, array: Any, *_: Any, **__: Any) -> Use:
    dims = range(len(result) - np.ndim(array), len(result))
    return [array], partial(explicit.broadcast_in_dim, shape=result, broadcast_dimensions=dims)


def _concatenate(shape: Shape, arrays: Any, axis: Any = 0, *_: Any, **__: Any) -> Use:
    return (
        (arrays, explicit.alike) if isinstance(arrays, list | tuple) and axis is not None else None
    )


def _stack(shape: Shape, arrays: Any, axis: int = 0, *_: Any, **__: Any) -> Use:
    at = normalize_axis_index(axis, len(shape))

    def rule(*types: Type) -> Ruling:
        return _with_dims(explicit.alike(*types), lambda dims: [*dims[:at], (), *dims[at:]])

    return (arrays, rule) if isinstance(arrays, list | tuple) else None


def _joined(grown: Callable[[Any], Any]) -> Callable[..., Use]:
    """For ``hstack`` and its kin, which first add dimensions of extent 1 as ``grown`` does."""

    def use(shape: Shape, arrays: Any, **_: Any) -> Use:
        def rule(*types: Type) -> Ruling:
            probe = grown(np.empty((0,) * np.ndim(arrays[0]))).shape
            return _with_dims(
                explicit.alike(*types), lambda dims: [() if n else dims.pop(0) for n in probe]
            )

        return (arrays, rule) if len({np.ndim(each) for each in arrays}) == 1 else None

    return use


def _array(shape: Shape, a: Any, **_: Any) -> Use:
    if not isinstance(a, list | tuple):
        return _elementwise(shape, a) if np.ndim(a) == len(shape) else _reshape(shape, a)
    return None if any(isinstance(each, list | tuple) for each in a) else _stack(shape, a)


def _tile(shape: Shape, a: Any, *_: Any, **__: Any) -> Use:
    added: list[Axes] = [()] * (len(shape) - np.ndim(a))
    return [a], lambda x: Ruling("EXPL-4", (*added, *x.dims))


def _kept(shape: Shape, a: Any, *_: Any, **__: Any) -> Use:
    return ([a], explicit.kept) if np.ndim(a) == len(shape) else None


# Products. A dimension's label is a letter, or for a batch dimension its place from the right.


def _product(operands: Sequence[Any], inputs: Sequence[Sequence[Any]], output: Any) -> Use:
    return operands, partial(explicit.einsum, inputs=inputs, output=output)


def _matmul(shape: Shape, a: Any, b: Any, **options: Any) -> Use:
    left, right = np.ndim(a), np.ndim(b)
    rows, columns = ("i" if left > 1 else ""), ("j" if right > 1 else "")
    inputs = [*range(2 - left, 0), *rows, "k"], [*range(2 - right, 0), "k", *columns]
    output = [*range(2 - max(left, right), 0), *rows, *columns]
    return None if "axes" in options else _product((a, b), inputs, output)


def _tensordot(shape: Shape, a: Any, b: Any, axes: Any = 2) -> Use:
    left, right = np.ndim(a), np.ndim(b)
    pair = (range(-axes, 0), range(axes)) if isinstance(axes, int | np.integer) else axes
    contracting = normalize_axis_tuple(pair[0], left), normalize_axis_tuple(pair[1], right)
    return _product((a, b), **dot_as_einsum((left, right), (contracting, ((), ()))))


def _dot(shape: Shape, a: Any, b: Any, *_: Any, **__: Any) -> Use:
    if not (np.ndim(a) and np.ndim(b)):
        return _elementwise(shape, a, b)
    return _tensordot(shape, a, b, (-1, max(np.ndim(b) - 2, 0)))


def _outer(shape: Shape, a: Any, b: Any, **_: Any) -> Use:
    return _tensordot(shape, a, b, 0) if np.ndim(a) + np.ndim(b) == len(shape) else None


def _inner(shape: Shape, a: Any, b: Any) -> Use:
    return _tensordot(shape, a, b, (-1, -1))


def _vecdot(shape: Shape, a: Any, b: Any) -> Use:
    return _einsum(shape, "...k,...k", a, b)


def _einsum(shape: Shape, subscripts: Any, *operands: Any, **_: Any) -> Use:
    if not isinstance(subscripts, str):
        return None

    def labels(term: str, rank: int) -> list[Any]:
        before, _, after = term.partition("...")
        return [*before, *range(len(before) + len(after) - rank, 0), *after]

    terms, arrow, output = subscripts.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(c for c in terms if c.isalpha() and terms.count(c) == 1))
    inputs = list(map(labels, terms.split(","), map(np.ndim, operands)))
    return _product(operands, inputs, labels(output, len(shape)))


# Indexing


def _take(shape: Shape, a: Any, indices: Any, axis: Any = None, *_: Any, **__: Any) -> Use:
    if axis is None:
        return None
    return (a, indices), partial(explicit.take, axis=normalize_axis_index(axis, np.ndim(a)))


def _is_integer(index: Any) -> bool:
    try:
        operator.index(index)
    except TypeError:
        return False
    return not isinstance(index, bool)


def _index(shape: Shape, a: Any, index: Any) -> Use:
    entries = list(index) if isinstance(index, tuple) else [index]
    used = sum(entry is not None and entry is not ... for entry in entries)
    at = next((k for k, entry in enumerate(entries) if entry is ...), len(entries))
    entries[at : at + 1] = [slice(None)] * (np.ndim(a) - used)
    others = [k for k, entry in enumerate(entries) if not isinstance(entry, slice)]
    if all(entries[k] is None or _is_integer(entries[k]) for k in others):
        return [a], partial(_sliced, entries=entries)
    is_lookup = len(others) == 1 and np.asarray(entries[others[0]]).dtype.kind in "iu"
    return _take(shape, a, entries[others[0]], others[0]) if is_lookup else None


def _sliced(x: Type, *, entries: Sequence[Any]) -> Ruling:
    """A slice keeps its dimension's axes, an integer drops them, and None adds a dimension."""
    source, dims = iter(x.dims), []
    for entry in entries:
        axes = () if entry is None else next(source)
        if entry is None or isinstance(entry, slice):
            dims.append(axes)
    return Ruling("EXPL-4", tuple(dims))


_REDUCTIONS = """
    sum mean min max amin amax all any prod std var argmax argmin median ptp average count_nonzero
    nansum nanmean nanmin nanmax nanprod nanstd nanvar nanargmax nanargmin nanmedian
"""
_RESHAPES = "reshape ravel flatten expand_dims atleast_1d atleast_2d atleast_3d"
_ALONG_AN_AXIS = """
    view pad split array_split hsplit vsplit repeat diff delete append take_along_axis rfft irfft
"""

RULES: dict[str, Callable[..., Use]] = {
    **dict.fromkeys(_REDUCTIONS.split(), _reduction),
    **dict.fromkeys(("norm", "quantile", "percentile"), _second_axis),
    **dict.fromkeys(_RESHAPES.split(), _reshape),
    **dict.fromkeys(_ALONG_AN_AXIS.split(), _kept),
    **{
        name: _moving(getattr(np, name))
        for name in ("swapaxes", "moveaxis", "rollaxis", "matrix_transpose", "rot90")
    },
    "ufunc.reduce": lambda shape, a, axis=0, *_, **__: _reduction(shape, a, axis),
    "unstack": lambda shape, a, axis=0: _reduction(shape, a, axis),
    "hstack": _joined(np.atleast_1d),
    "vstack": _joined(np.atleast_2d),
    "dstack": _joined(np.atleast_3d),
    "column_stack": _joined(lambda x: np.column_stack([x])),
    "array": _array,
    "tile": _tile,
    "outer": _outer,
    "ufunc.outer": _outer,
    "inner": _inner,
    "vecdot": _vecdot,
    "elementwise": _elementwise,
    "where": _where,
    "squeeze": _squeeze,
    "transpose": _transpose,
    "broadcast_to": _broadcast_to,
    "concatenate": _concatenate,
    "stack": _stack,
    "matmul": _matmul,
    "rmatmul": lambda shape, b, a: _matmul(shape, a, b),
    "dot": _dot,
    "tensordot": _tensordot,
    "einsum": _einsum,
    "take": _take,
    "index": _index,
}
