"""Gradients of a body."""

from __future__ import annotations

from refshard._internals import UNSETTLED, kind_of
from refshard_backends import Body, Sharding
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._expect.notes import Notes
from refshard_conformance._expect.probing import probed_gradient
from refshard_conformance._expect.program import Definition, Site
from refshard_conformance._expect.steps.ops import (
    TableOp,
    explicit_dims,
    note_computation,
    sharding_of,
)
from refshard_conformance._expect.steps.placement import note_blocks, note_layout
from refshard_conformance._expect.types import ValueType
from refshard_conformance._expect.values import Value
from refshard_conformance._ops import DESCRIPTIONS


def _gradient_sharding(x: ValueType) -> Sharding:
    """In Explicit mode a gradient lies as its operand does, unreduced where that is reduced."""
    if x.sharding is None:
        raise InvalidCase("on Explicit axes, a gradient is taken in an array that is placed")
    reduced = [axis for axis in x.sharding.mesh.axis_names if axis in x.sharding.spec.reduced]
    return sharding_of(explicit_dims(x), tuple(map(str, reduced)))


class Vjp(Definition, ops="vjp"):
    """The gradients of ``body`` in its arguments number ``wrt``: one number, or several.

    The operands are a cotangent for each result of the body, then the body's arguments.
    """

    body: Body
    wrt: int | tuple[int, ...]

    @property
    def chosen(self) -> tuple[int, ...]:
        return (self.wrt,) if isinstance(self.wrt, int) else self.wrt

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
            if scope.is_explicit and (given.layout is None or given.layout != result.layout):
                raise InvalidCase("on Explicit axes, a cotangent must be sharded as its result is")
            if scope.checked and given.varying != result.varying:
                raise InvalidCase("under check_vma, a cotangent must vary as its result does")
        if not set(self.chosen) <= set(range(len(arguments))) or len(set(self.chosen)) < len(
            self.chosen
        ):
            raise InvalidCase(f"wrt must number distinct arguments of the body, not {self.wrt}")
        chosen = [arguments[number] for number in self.chosen]
        if any(kind_of(x.dtype) != "f" for x in (*chosen, *cotangents)):
            raise InvalidCase("a gradient is of real floats, in real floats")
        if scope.is_explicit:
            return [scope.placed(x, _gradient_sharding(x)) for x in chosen]
        return [x.unplaced() for x in chosen]

    def _only_linear_op(self, site: Site) -> TableOp | None:
        """The body's step, if it is one linear op on all the arguments in order."""
        steps, count = self.body.steps, len(site.operands) - self.cotangents
        whole_body = len(steps) == 1 and self.body.returned(count) == (count,)
        if not whole_body or steps[0].args != tuple(range(count)) or site.scope.per_device:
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
        note_computation(notes, "OP-17")
        if not (site.scope.is_explicit and site.results):
            return
        only = self._only_linear_op(site)
        if only is None or only.out_sharding is None:  # a transposed op may have no rule
            notes.allow_refusal(UNSETTLED)
        for number, result in zip(self.chosen, site.results, strict=True):
            to = _gradient_sharding(site.operands[self.cotangents + number])
            note_layout(notes, site.scope, result.shape, to)
            note_blocks(notes, result.layout)
            if to.unreduced:
                notes.tag("vjp:unreduced")
                notes.define_by("OP-20")
