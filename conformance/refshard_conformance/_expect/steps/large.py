"""A look at a few elements of a vector that nobody holds in memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from refshard_backends import Body, Sharding
from refshard_conformance._case.errors import InvalidCase, MalformedCase
from refshard_conformance._expect.notes import Notes
from refshard_conformance._expect.program import Definition, Site, numbered
from refshard_conformance._expect.steps.ops import note_computation
from refshard_conformance._expect.steps.placement import note_sharding
from refshard_conformance._expect.types import ValueType
from refshard_conformance._expect.values import Value
from refshard_conformance._ops.bounds import is_exact
from refshard_conformance._ops.pointwise import Lazy, lazily


class Peek(Definition, ops="peek"):
    """The elements at ``offsets`` in each block of the vector that ``body`` gives under ``to``.

    They are joined block by block, and a negative offset counts from a block's end. The body's
    vectors may be of any length, so a backend that would have to hold them declines.
    """

    stands = "outside"
    body: Body
    to: Sharding
    offsets: tuple[int, ...]

    def _vector(self, arguments: Sequence[Lazy]) -> Lazy:
        values = list(arguments)
        for step in self.body.steps:
            operands = [numbered(values, number) for number in step.args]
            if step.op == "with_sharding_constraint":
                values += operands
            else:
                values.append(lazily(step.op, operands, step.params))
        (returned,) = self.body.returned(len(arguments))
        return numbered(values, returned)

    def _places(self, site: Site, length: int) -> list[int]:
        blocks = site.scope.question.meshes[self.to.mesh].ways(self.to.axes)
        size, uneven = divmod(length, blocks)
        if uneven or not self.offsets or not all(-size <= at < size for at in self.offsets):
            raise MalformedCase(
                f"{length} elements have no {blocks} equal blocks with {self.offsets}"
            )
        return [block * size + at % size for block in range(blocks) for at in self.offsets]

    def types(self, site: Site, *operands: ValueType) -> list[ValueType]:
        scope = site.scope
        if not scope.question.jit or scope.is_explicit or len(scope.meshes) > 1:
            raise InvalidCase("peek needs jit, and one mesh of Auto axes")
        if any(len(x.shape) > 1 for x in operands):
            raise InvalidCase("peek takes vectors and scalars")
        for step in self.body.steps:
            if step.op == "with_sharding_constraint":
                scope.sharding(step.params["to"]).check_compatible_aval((0,))
        vector = self._vector([Lazy.of(x.stand_in()) for x in operands])
        scope.sharding(self.to).check_compatible_aval(vector.type.shape)
        if not vector.type.shape:
            raise MalformedCase("the body of a peek gives a vector")
        return [ValueType((len(self._places(site, vector.length)),), vector.type.dtype)]

    def values(self, site: Site, *operands: Value) -> list[Value]:
        if not is_exact([x.whole for x in operands]):
            raise InvalidCase("peek takes operands that were not rounded")
        vector = self._vector([Lazy.of(x.whole.value) for x in operands])
        return [
            Value.exactly(np.stack([vector.at(at) for at in self._places(site, vector.length)]))
        ]

    def note(self, site: Site, notes: Notes) -> None:
        note_computation(notes, "SPECIAL-12")
        note_sharding(notes, site.scope, self.to)
        notes.tag(*(f"peek:{step.op}" for step in self.body.steps))
        notes.needs.update(f"dtype:{each.dtype}" for each in site.results)
