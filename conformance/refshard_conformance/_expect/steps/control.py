"""Control flow, and rematerialisation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from refshard_backends import Body
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._expect.notes import Notes
from refshard_conformance._expect.program import Definition, Site
from refshard_conformance._expect.steps.collectives import RULES
from refshard_conformance._expect.steps.ops import explicit_dims, note_computation
from refshard_conformance._expect.steps.transform import (
    common_extent,
    inner_ops,
    note_transform,
    passed_on,
    require_alike,
    slice_of,
    slice_type,
    stack_of,
    stack_type,
)
from refshard_conformance._expect.types import ValueType
from refshard_conformance._expect.values import Value

_Item = TypeVar("_Item")

_MOST_ITERATIONS = 1000
_COUNTER = np.dtype(np.int32)


class ForiLoop(Definition, ops="fori_loop"):
    """Runs ``body`` ``count`` times, on the int32 iteration number and then the operands.

    The first operands are carried: one for each result of the body. The others stay fixed.
    """

    count: int
    body: Body

    def types(self, site: Site, *operands: ValueType) -> list[ValueType]:
        scope, carried = site.scope, site.step.results
        in_range = type(self.count) is int and 0 <= self.count <= _MOST_ITERATIONS
        if not in_range or scope.is_explicit:
            raise InvalidCase(f"a loop needs Auto axes and 0 to {_MOST_ITERATIONS} iterations")
        carries = passed_on(site, operands[:carried])
        results = site.check_body(
            self.body, [ValueType((), _COUNTER), *carries, *operands[carried:]]
        )
        require_alike(scope, carries, results, "a loop's carries and its body's results")
        return carries

    def values(self, site: Site, *operands: Value) -> list[Value]:
        carried = site.step.results
        carries = [Value(x.blocks) for x in operands[:carried]]
        for number in range(self.count or 1):  # a body that never runs still has its features
            counter = Value.exactly(*[np.array(number, _COUNTER)] * site.scope.points)
            results = site.bodies[0](counter, *carries, *operands[carried:])
            if self.count:
                carries = [Value(x.blocks) for x in results]
        return carries

    def note(self, site: Site, notes: Notes) -> None:
        note_computation(notes, "OP-16")
        notes.tag(
            f"fori_loop:{('no-iteration', 'one-iteration', 'iterations')[min(self.count, 2)]}"
        )


class Scan(Definition, ops="scan"):
    """Runs ``body`` on each row of the ``scanned`` operands, from the last if ``reverse``.

    The operands, and so the body's arguments, are the ``carried`` ones, the scanned ones, and any
    that stay fixed. The body gives the next carries, then a row of each further result.
    ``unroll`` is a hint.
    """

    body: Body
    carried: int
    scanned: int
    reverse: bool = False
    unroll: int = 1

    def _parts(self, operands: Sequence[_Item]) -> tuple[Sequence[_Item], ...]:
        fixed = self.carried + self.scanned
        return operands[: self.carried], operands[self.carried : fixed], operands[fixed:]

    def types(self, site: Site, *operands: ValueType) -> list[ValueType]:
        scope = site.scope
        carries, scanned, fixed = self._parts(passed_on(site, operands))
        if (len(carries), len(scanned)) != (self.carried, self.scanned) or self.unroll < 1:
            raise InvalidCase("a scan counts operands that it has, and unrolls at least once")
        rows = [slice_type(scope, x, 0) for x in scanned]
        length = common_extent(site, [x.shape[0] for x in scanned])
        if any(axes for x in scanned for axes in explicit_dims(x)[:1]):
            raise InvalidCase("on Explicit axes, a scan goes along a dimension that is whole")
        results = passed_on(site, site.check_body(self.body, [*carries, *rows, *fixed]))
        require_alike(scope, carries, results[: self.carried], "a scan's carries, in and out")
        return [*carries, *(stack_type(scope, y, 0, length) for y in results[self.carried :])]

    def values(self, site: Site, *operands: Value) -> list[Value]:
        carries, scanned, fixed = self._parts(operands)
        order = range(site.operands[self.carried].shape[0])
        rows = {}
        for index in reversed(order) if self.reverse else order:
            results = site.bodies[0](*carries, *(slice_of(x, 0, index) for x in scanned), *fixed)
            carries, rows[index] = results[: self.carried], results[self.carried :]
        outputs = zip(*(rows[index] for index in order), strict=True)
        return [*carries, *(stack_of(each, 0) for each in outputs)]

    def note(self, site: Site, notes: Notes) -> None:
        note_transform(site, notes, "TRANS-4")
        notes.tag_traits(
            {
                "carry": self.carried,
                "outputs": site.step.results > self.carried,
                "reverse": self.reverse,
                "unrolled": self.unroll > 1,
            }
        )


def _check_predicate(site: Site, predicate: ValueType, results: Sequence[ValueType]) -> None:
    if (predicate.shape, predicate.dtype) != ((), np.dtype(bool)):
        raise InvalidCase(f"the predicate of {site.step.op} is one boolean")
    if site.scope.checked and not all(predicate.varying <= x.varying for x in results):
        raise InvalidCase(f"under check_vma, {site.step.op}'s results vary as its predicate does")


def _decisions(site: Site, predicate: Value) -> list[bool]:
    """Each device's. Devices that part ways could not meet in a collective."""
    decisions = [bool(each) for each in predicate.arrays]
    if len(set(decisions)) > 1 and inner_ops(site) & {*RULES, "shard_map"}:
        raise InvalidCase(f"the devices disagree on a {site.step.op} that holds a collective")
    return decisions


def _selected(
    decisions: Sequence[bool], on_true: Sequence[Value], on_false: Sequence[Value]
) -> list[Value]:
    return [
        Value([(a if holds else b).blocks[point] for point, holds in enumerate(decisions)])
        for a, b in zip(on_true, on_false, strict=True)
    ]


class Cond(Definition, ops="cond"):
    """Runs ``body`` on the other operands if ``predicate`` holds, and ``otherwise`` if not."""

    body: Body
    otherwise: Body

    def types(self, site: Site, predicate: ValueType, *operands: ValueType) -> list[ValueType]:
        arguments = passed_on(site, operands)
        on_true, on_false = (
            passed_on(site, site.check_body(each, arguments))
            for each in (self.body, self.otherwise)
        )
        require_alike(site.scope, on_true, on_false, "the results of a cond's branches")
        _check_predicate(site, predicate, on_true)
        return on_true

    def values(self, site: Site, predicate: Value, *operands: Value) -> list[Value]:
        # Both branches must have an answer, since a backend that batches them runs both.
        on_true, on_false = (branch(*operands) for branch in site.bodies)
        return _selected(_decisions(site, predicate), on_true, on_false)

    def note(self, site: Site, notes: Notes) -> None:
        note_transform(site, notes, "TRANS-5")
        taken = {bool(each) for operands in site.evaluations for each in operands[0].arrays}
        notes.tag_traits({"both-branches": len(taken) > 1})


class WhileLoop(Definition, ops="while_loop"):
    """Runs ``body`` for as long as ``condition`` holds. Both take all the operands.

    The first operands are carried: one for each result of the body. The others stay fixed.
    """

    condition: Body
    body: Body

    def types(self, site: Site, *operands: ValueType) -> list[ValueType]:
        arguments = passed_on(site, operands)
        carries = arguments[: site.step.results]
        (predicate,) = site.check_body(self.condition, arguments)
        results = passed_on(site, site.check_body(self.body, arguments))
        require_alike(site.scope, carries, results, "a loop's carries and its body's results")
        _check_predicate(site, predicate, carries)
        return carries

    def values(self, site: Site, *operands: Value) -> list[Value]:
        condition, body = site.bodies
        carries, fixed = list(operands[: site.step.results]), operands[site.step.results :]
        for turn in range(_MOST_ITERATIONS):
            going_on = _decisions(site, *condition(*carries, *fixed))
            if turn and not any(going_on):  # a body that never runs still has its features
                return carries
            carries = _selected(going_on, body(*carries, *fixed), carries)
        raise InvalidCase(f"a loop must end within {_MOST_ITERATIONS} iterations")

    def note(self, site: Site, notes: Notes) -> None:
        note_transform(site, notes, "TRANS-6")


class Remat(Definition, ops="remat"):
    """Runs ``body``, whose values a gradient computes again instead of keeping them.

    With a ``policy``, it may keep the results of contractions ("dots") or of "everything".
    """

    body: Body
    policy: str = "nothing"

    def types(self, site: Site, *operands: ValueType) -> list[ValueType]:
        if self.policy not in ("nothing", "dots", "everything"):
            raise InvalidCase(f"remat saves nothing, dots or everything, not {self.policy}")
        return passed_on(site, site.check_body(self.body, passed_on(site, operands)))

    def values(self, site: Site, *operands: Value) -> list[Value]:
        return site.bodies[0](*operands)

    def note(self, site: Site, notes: Notes) -> None:
        note_transform(site, notes, "TRANS-7")
        notes.tag_traits({"policy": self.policy != "nothing"})
