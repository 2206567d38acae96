"""Derivatives of a body, in reverse and forward mode."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from refshard._internals import kind_of
from refshard_backends import Body, Sharding
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._expect.notes import Notes
from refshard_conformance._expect.probing import probed_gradient, probed_tangents
from refshard_conformance._expect.program import Definition, Site
from refshard_conformance._expect.steps.ops import (
    TableOp,
    explicit_dims,
    sharding_of,
)
from refshard_conformance._expect.steps.placement import note_blocks, note_layout
from refshard_conformance._expect.steps.transform import (
    note_rewriting,
    note_transform,
    passed_on,
    require_alike,
)
from refshard_conformance._expect.types import ValueType
from refshard_conformance._expect.values import Value
from refshard_conformance._ops import DESCRIPTIONS


def _gradient_sharding(x: ValueType) -> Sharding:
    """In Explicit mode a gradient lies as its operand does, unreduced where that is reduced."""
    if x.sharding is None:
        raise InvalidCase("on Explicit axes, a gradient is taken in an array that is placed")
    reduced = [axis for axis in x.sharding.mesh.axis_names if axis in x.sharding.spec.reduced]
    return sharding_of(explicit_dims(x), tuple(map(str, reduced)))


def _may_lack_derivative(site: Site, reverse: bool) -> bool:
    """Whether TRANS-9 lets a backend decline to differentiate this step."""
    op, params = site.step.op, site.step.params
    if op == "reduce_window" and params["computation"] != "add":
        dilated = {*params["base_dilation"], *params["window_dilation"]} - {1}
        return bool(dilated) or any(n < 0 for pair in params["padding"] for n in pair)
    lacking = ("pmax", "pmin", "scatter_mul", "variadic_reduce_window")
    return op in lacking or (reverse and op == "while_loop")


def _pool_traits(params: Mapping[str, Any]) -> dict[str, bool]:
    """Those of a `reduce_window` that is differentiated. Dense windows overlap, with stride 1."""
    pools = params["computation"] != "add"
    slides = zip(params["window_dimensions"], params["window_strides"], strict=True)
    dense = any(size > stride == 1 for size, stride in slides)
    return {"max-pool": pools, "dense-max-pool": pools and dense}


class _Derivative(Definition):
    body: Body
    wrt: int | tuple[int, ...]

    @property
    def chosen(self) -> tuple[int, ...]:
        return (self.wrt,) if isinstance(self.wrt, int) else self.wrt

    def primals(self, site: Site, arguments: Sequence[ValueType]) -> list[ValueType]:
        """The arguments that ``wrt`` numbers. The body must have been checked."""
        numbers = set(self.chosen)
        if not numbers or len(numbers.intersection(range(len(arguments)))) < len(self.chosen):
            raise InvalidCase(f"wrt must number distinct arguments of the body, not {self.wrt}")
        primals = [arguments[number] for number in self.chosen]
        if any(kind_of(x.dtype) != "f" for x in (*primals, *site.bodies[0].results)):
            raise InvalidCase("a derivative is of real floats, in real floats")
        return primals

    def note_derivative(self, site: Site, notes: Notes, rule: str) -> None:
        note_transform(site, notes, rule)
        note_rewriting(site, notes)
        op = site.step.op
        inner = [each for function in site.bodies for each in function.all_sites()]
        if any(_may_lack_derivative(each, op == "vjp") for each in inner):
            notes.allow_refusal("TRANS-9")
        for each in inner:
            if each.step.op == "reduce_window":
                notes.tag_traits(_pool_traits(each.step.params))


class Jvp(_Derivative, ops="jvp"):
    """The tangents of the results of ``body``, given those of its arguments number ``wrt``.

    The operands are a tangent for each of those arguments, then all the body's arguments.
    """

    def types(self, site: Site, *operands: ValueType) -> list[ValueType]:
        given, count = passed_on(site, operands), len(self.chosen)
        results = site.check_body(self.body, given[count:])
        primals = self.primals(site, given[count:])
        require_alike(site.scope, given[:count], primals, "tangents and their arguments")
        return passed_on(site, results)

    def values(self, site: Site, *operands: Value) -> list[Value]:
        count, (function,) = len(self.chosen), site.bodies
        function(*operands[count:])  # the results must have an answer too
        tangents = dict(zip(self.chosen, operands, strict=False))
        return probed_tangents(function, site.operands[count:], operands[count:], tangents)

    def note(self, site: Site, notes: Notes) -> None:
        self.note_derivative(site, notes, "TRANS-8")


class Vjp(_Derivative, ops="vjp"):
    """The gradients of ``body`` in its arguments number ``wrt``: one number, or several.

    The operands are a cotangent for each result of the body, then the body's arguments.
    """

    @property
    def cotangents(self) -> int:
        return len(self.body.results or [None])

    def types(self, site: Site, *operands: ValueType) -> list[ValueType]:
        scope = site.scope
        cotangents, arguments = operands[: self.cotangents], operands[self.cotangents :]
        for given, result in zip(cotangents, site.check_body(self.body, arguments), strict=True):
            if (given.shape, given.dtype) != (result.shape, result.dtype) or given.pending:
                raise InvalidCase(
                    "a cotangent has its result's shape and dtype, and no pending sum"
                )
            if scope.is_explicit and result.layout not in (None, given.layout):
                raise InvalidCase("on Explicit axes, a cotangent must be sharded as its result is")
            if scope.checked and given.varying != result.varying:
                raise InvalidCase("under check_vma, a cotangent must vary as its result does")
        chosen = self.primals(site, arguments)
        if scope.is_explicit:
            return [scope.placed(x, _gradient_sharding(x)) for x in chosen]
        return [x.unplaced() for x in chosen]

    def _only_linear_op(self, site: Site) -> TableOp | None:
        """The body's step, if it is one linear op on all the arguments in order."""
        steps, count = self.body.steps, len(site.operands) - self.cotangents
        whole_body = len(steps) == 1 and self.body.returned(count) == (count,)
        plain = not (site.scope.per_device or site.scope.probing)
        if not (whole_body and plain) or steps[0].args != tuple(range(count)):
            return None
        only = site.bodies[0].sites[0].definition
        linear = isinstance(only, TableOp) and DESCRIPTIONS[steps[0].op].is_linear(only.params)
        return only if linear and isinstance(only, TableOp) else None

    def values(self, site: Site, *operands: Value) -> list[Value]:
        cotangents, arguments = operands[: self.cotangents], operands[self.cotangents :]
        site.bodies[0](*arguments)  # the results must have an answer too
        if (only := self._only_linear_op(site)) is None:
            types = site.operands[self.cotangents :]
            function = site.bodies[0]
            return [probed_gradient(function, types, arguments, n, cotangents) for n in self.chosen]
        transpose = DESCRIPTIONS[self.body.steps[0].op].transpose
        arrays = [x.whole for x in arguments]
        return [Value([transpose(operands[0].whole, arrays, n, only.params)]) for n in self.chosen]

    def note(self, site: Site, notes: Notes) -> None:
        self.note_derivative(site, notes, "OP-17")
        if not (site.scope.is_explicit and site.results):
            return
        for number, result in zip(self.chosen, site.results, strict=True):
            to = _gradient_sharding(site.operands[self.cotangents + number])
            note_layout(notes, site.scope, result.shape, to)
            note_blocks(notes, result.layout)
            if to.unreduced:
                notes.tag("vjp:unreduced")
                notes.define_by("OP-20")
