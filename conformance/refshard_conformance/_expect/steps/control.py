"""Control flow."""

from __future__ import annotations

import numpy as np

from refshard_backends import Body
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._expect.notes import Notes
from refshard_conformance._expect.program import Definition, Site
from refshard_conformance._expect.steps.ops import note_computation
from refshard_conformance._expect.types import ValueType
from refshard_conformance._expect.values import Value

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
        if not in_range or scope.is_explicit or not scope.question.jit:
            raise InvalidCase(f"a loop needs jit, Auto axes and 0 to {_MOST_ITERATIONS} iterations")
        carries = [x.unplaced() for x in operands[:carried]]
        results = site.check_body(
            self.body, [ValueType((), _COUNTER), *carries, *operands[carried:]]
        )
        if [(x.shape, x.dtype) for x in results] != [(x.shape, x.dtype) for x in carries]:
            raise InvalidCase("a loop's body must keep the shape and dtype of each carry")
        if scope.checked and [x.varying for x in results] != [x.varying for x in carries]:
            raise InvalidCase("under check_vma, a loop's carry must keep varying as it does")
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
