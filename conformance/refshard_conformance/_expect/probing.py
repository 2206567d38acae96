"""Derivatives of a small body, had by running it in float64 with its arguments nudged (OP-22)."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refshard._internals import Array, kind_of
from refshard._internals import collectives as model
from refshard_backends import Body
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._case.values import DTYPES
from refshard_conformance._expect.program import Function
from refshard_conformance._expect.types import Scope, ValueType
from refshard_conformance._expect.values import Value
from refshard_conformance._ops.bounds import Bounded, as_float, is_exact, is_floating

_DERIVATIVES = ("vjp", "jvp")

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


def _depth(function: Function) -> int:
    """How many derivatives the body takes, one inside another."""
    return max(
        (
            _depth(inner) + (1 if site.step.op in _DERIVATIVES else 0)
            for site in function.sites
            for inner in site.bodies
        ),
        default=0,
    )


class _Probe:
    """A body in float64, and the arguments around which it is run."""

    def __init__(
        self, function: Function, types: Sequence[ValueType], arguments: Sequence[Value]
    ) -> None:
        dtypes = [x.dtype for site in function.all_sites() for x in (*site.operands, *site.results)]
        if _depth(function) > 1 or any(is_floating(each) and each.itemsize < 4 for each in dtypes):
            raise InvalidCase("a probed derivative is a first or second one, of float32 or float64")
        if any(site.step.op == "bitcast_convert_type" for site in function.all_sites()):
            raise InvalidCase("a bitcast has no derivative")
        wide_types = [replace(x, dtype=np.dtype(_widened(x.dtype.name))) for x in types]
        self._function = Function(_widened(function.body), replace(function.scope, probing=True))
        self._function.check(wide_types)
        self._sites = list(self._function.all_sites())
        self.centre = [
            np.stack(x.arrays).astype(kind.dtype)  # a row for each device
            for kind, x in zip(wide_types, arguments, strict=True)
        ]
        _, self._met = self._observed({})

    def _observed(self, shifts: Mapping[int, Array]) -> tuple[list[Array], Array]:
        """With these arguments shifted: the results, and every number that the run meets."""
        for site in self._sites:
            site.evaluations.clear()
        rows = (x + shifts[at] if at in shifts else x for at, x in enumerate(self.centre))
        results = self._function(*(Value.exactly(*each) for each in rows))
        met = [x for site in self._sites for each in site.evaluations for x in each]
        numbers = np.concatenate([[], *(a.ravel() for x in (*met, *results) for a in x.arrays)])
        return [np.array(x.arrays) for x in results], numbers

    def along(self, direction: Mapping[int, Array]) -> tuple[list[Array], float]:
        """The slope of each result, and the steepest of any value on the way.

        Raises `InvalidCase` at a tie or a jump.
        """
        shares = (abs(d) / np.maximum(1, abs(self.centre[at])) for at, d in direction.items())
        step = _NUDGE / (max(each.max(initial=0) for each in shares) or 1)
        (highs, above), (lows, below) = (
            self._observed({at: by * d for at, d in direction.items()}) for by in (step, -step)
        )
        met = self._met
        if not above.shape == met.shape == below.shape:
            raise InvalidCase("the body takes another path close by, so it has no derivative")
        with np.errstate(all="ignore"):
            # Infinities that stay, such as padding for a maximum, have no slope.
            right, left = (np.where(each == met, 0, each - met) / step for each in (above, below))
            steepest = float(np.abs([right, left]).max(initial=0))
            if not (abs(right + left) <= _TOLERANCE * np.maximum(abs(right), steepest / 64)).all():
                raise InvalidCase("the body has a tie or a jump here, so it has no derivative")
            return [(a - b) / (2 * step) for a, b in zip(highs, lows, strict=True)], steepest


def _bounded(values: Array, errors: Array, kind: ValueType) -> Value:
    """A derivative of this type, from a row of values and of errors for each device."""
    with np.errstate(over="ignore"):
        narrow = values.astype(kind.dtype)
    if not np.isfinite(narrow).all():
        raise InvalidCase("the derivative is not finite")
    return Value([Bounded(narrow[at, ...], errors[at, ...]) for at in range(len(values))])


def probed_tangents(
    function: Function,
    types: Sequence[ValueType],
    arguments: Sequence[Value],
    tangents: Mapping[int, Value],
) -> list[Value]:
    """The results' tangents, given those of some arguments, by their numbers."""
    if not (function.scope.probing or all(is_exact(each.blocks) for each in tangents.values())):
        raise InvalidCase("a derivative is taken along tangents that were not rounded")
    direction = {at: as_float(np.stack(each.arrays)) for at, each in tangents.items()}
    slopes, steepest = _Probe(function, types, arguments).along(direction)
    return [
        _bounded(slope, np.full(slope.shape, _TOLERANCE * steepest), kind)
        for slope, kind in zip(slopes, function.results, strict=True)
    ]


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
    sharers = _sharers(scope, x)
    if len(sharers) * x.size > _MOST_ELEMENTS:
        raise InvalidCase(f"a gradient is probed in at most {_MOST_ELEMENTS} elements")
    probe, shape = _Probe(function, types, arguments), (scope.points, *x.shape)
    gradient, inherited = np.zeros((2, scope.points, x.size))
    largest_term = 0.0
    for points, element in itertools.product(sharers, range(x.size)):
        direction = np.zeros(gradient.shape)
        direction[points, element] = 1
        slopes, steepest = probe.along({wrt: direction.reshape(shape)})
        terms = np.concatenate([(a * b).ravel() for a, b in zip(slopes, weights, strict=True)])
        gradient[points, element] = terms.sum()
        inherited[points, element] = sum(map(np.vdot, map(abs, slopes), margins))
        largest_term = max(largest_term, abs(terms).sum(), steepest * heaviest)
    errors = inherited + _TOLERANCE * largest_term
    return _bounded(gradient.reshape(shape), errors.reshape(shape), x)
