"""Derivatives of a small body, had by running it in float64 with one element nudged (OP-22)."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from refshard._internals import Array, kind_of
from refshard._internals import collectives as model
from refshard_backends import Body
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._case.values import DTYPES
from refshard_conformance._expect.program import Function
from refshard_conformance._expect.types import Scope, ValueType
from refshard_conformance._expect.values import Value
from refshard_conformance._ops.bounds import Bounded, as_float, is_floating

_MOST_ELEMENTS = 1024  # in the argument that is probed; each costs two runs
_NUDGE = 2.0**-17  # as a share of the element, or of 1 if that is more
# As a share of the largest term. It is far above the rounding of float32 and the error of
# probing, and far below what a lost or repeated term does.
_TOLERANCE = 2.0**-12

_WIDER = {
    name: "complex128" if kind_of(np.dtype(name)) == "c" else "float64"
    for name in DTYPES.values()
    if is_floating(np.dtype(name))
}


class Slope(NamedTuple):
    """How a body responds to one element of an argument, on the devices that share it."""

    points: Sequence[int]
    element: int
    results: list[Array]  # of each result, with a row for each device
    steepest: float  # of any value on the way


def _widened(param: Any) -> Any:
    """A parameter, or a whole body, with every float dtype that it names made 64 bits wide."""
    if isinstance(param, Body):
        steps = (
            replace(step, params={name: _widened(each) for name, each in step.params.items()})
            for step in param.steps
        )
        return replace(param, steps=tuple(steps))
    if isinstance(param, tuple):
        return tuple(map(_widened, param))
    return _WIDER.get(param, param) if isinstance(param, str) else param


def _sharers(scope: Scope, x: ValueType) -> list[list[int]]:
    """The sets of points whose blocks are one and the same variable, as `check_vma` sees it."""
    invariant = [name for name, _ in scope.grid if scope.checked and name not in x.varying]
    lines: list[list[int]] = model.lines_of(scope.grid, invariant).tolist()
    return lines


def _observed(function: Function, arguments: Sequence[Value]) -> tuple[list[Array], Array]:
    """The results, and every number that the run meets."""
    for site in function.all_sites():
        site.evaluations.clear()
    results = function(*arguments)
    met = [x for site in function.all_sites() for each in site.evaluations for x in each]
    numbers = [as_float(array).ravel() for x in (*met, *results) for array in x.arrays]
    return [as_float(np.stack(x.arrays)) for x in results], np.concatenate(numbers)


def slopes(
    function: Function, types: Sequence[ValueType], arguments: Sequence[Value], wrt: int
) -> Iterator[Slope]:
    """One for each element of argument ``wrt``. Raises `InvalidCase` at a tie or a jump."""
    dtypes = [x.dtype for site in function.all_sites() for x in (*site.operands, *site.results)]
    if function.scope.probing or any(is_floating(each) and each.itemsize < 4 for each in dtypes):
        raise InvalidCase(
            "a probed derivative is of float32 or float64, and of no other derivative"
        )
    sharers = _sharers(function.scope, types[wrt])
    if len(sharers) * types[wrt].size > _MOST_ELEMENTS:
        raise InvalidCase(f"a derivative is probed in at most {_MOST_ELEMENTS} elements")
    wide_types = [replace(x, dtype=np.dtype(_widened(x.dtype.name))) for x in types]
    wide = Function(_widened(function.body), replace(function.scope, probing=True))
    wide.check(wide_types)
    centre = [
        Value.exactly(*(array.astype(kind.dtype) for array in x.arrays))
        for kind, x in zip(wide_types, arguments, strict=True)
    ]

    def nudged(points: Sequence[int], element: int, by: float) -> tuple[list[Array], Array]:
        blocks = [array.copy() for array in centre[wrt].arrays]
        for point in points:
            blocks[point].flat[element] += by
        return _observed(wide, [*centre[:wrt], Value.exactly(*blocks), *centre[wrt + 1 :]])

    _, met = _observed(wide, centre)
    for points in sharers:
        for element, number in enumerate(centre[wrt].arrays[points[0]].flat):
            step = _NUDGE * max(1.0, abs(number))
            (highs, above), (lows, below) = (nudged(points, element, by) for by in (step, -step))
            if not above.shape == met.shape == below.shape:
                raise InvalidCase("the body takes another path close by, so it has no derivative")
            with np.errstate(all="ignore"):
                # Infinities that stay, such as padding for a maximum, have no slope.
                right, left = (
                    np.where(each == met, 0, each - met) / step for each in (above, below)
                )
            steepest = float(np.abs([right, left]).max(initial=0))
            if not (abs(right + left) <= _TOLERANCE * np.maximum(abs(right), steepest / 64)).all():
                raise InvalidCase("the body has a tie or a jump here, so it has no derivative")
            results = [(high - low) / (2 * step) for high, low in zip(highs, lows, strict=True)]
            yield Slope(points, element, results, steepest)


def probed_gradient(
    function: Function,
    types: Sequence[ValueType],
    arguments: Sequence[Value],
    wrt: int,
    cotangents: Sequence[Value],
) -> Value:
    """The gradient in argument ``wrt`` of a body that has been checked for these ``types``."""
    scope, x = function.scope, types[wrt]
    # A result that several devices share counts once.
    shares = [len(_sharers(scope, each)) / scope.points for each in function.results]
    weights = [as_float(np.stack(c.arrays)) * n for c, n in zip(cotangents, shares, strict=True)]
    margins = [np.stack([block.margin for block in c.blocks]) for c in cotangents]
    heaviest = max(abs(each).max(initial=0) for each in weights)
    gradient, inherited = np.zeros((2, scope.points, x.size))
    largest_term = 0.0
    for points, element, results, steepest in slopes(function, types, arguments, wrt):
        terms = np.concatenate([(a * b).ravel() for a, b in zip(results, weights, strict=True)])
        gradient[points, element] = terms.sum()
        inherited[points, element] = sum(map(np.vdot, map(abs, results), margins))
        largest_term = max(largest_term, abs(terms).sum(), steepest * heaviest)
    if not np.isfinite(gradient).all():
        raise InvalidCase("the gradient is not finite")
    values = gradient.reshape(scope.points, *x.shape).astype(x.dtype)
    errors = (inherited + _TOLERANCE * largest_term).reshape(values.shape)
    return Value([Bounded(values[at, ...], errors[at, ...]) for at in range(scope.points)])
