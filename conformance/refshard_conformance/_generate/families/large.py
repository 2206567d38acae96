"""Extents past 2^31, where an offset that is kept in 32 bits wraps (SPECIAL-12)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from refshard_backends import Body, Mesh, Sharding, Step
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._generate.family import Family, Target
from refshard_conformance._generate.sampling import mesh_of, sharding_of

_ENDS = (0, 1, -1)
_WHOLE = Sharding(((),))


def _start(place: int) -> Operand:
    return Operand("int64", (), Sharding(), (place,))


def _cases(mesh: Mesh, split: Sharding, length: int) -> Iterator[Case]:
    """Each begins with an iota of this length, split, and applies one op to it."""
    blocks = mesh.ways(split.axes)
    last_block = length - length // blocks

    def case(
        op: str | None, *inputs: Operand, dtype: str = "int64", to: Sharding = split, **params: Any
    ) -> Case:
        given = tuple(range(len(inputs)))
        steps = [Step("iota", (), {"dtype": dtype, "shape": (length,), "dimension": 0})]
        if op:
            steps.append(Step("with_sharding_constraint", (len(given),), {"to": split}))
            steps.append(Step(op, (len(given) + 1, *given), params))
        body = Body(tuple(steps), len(given), (len(given) + len(steps) - 1,))
        peek = Step("peek", given, {"body": body, "to": to, "offsets": _ENDS})
        return Case((mesh,), inputs, (peek,), to, jit=True)

    def update(size: int) -> Operand:
        return Operand("int64", (size,), _WHOLE, (-7, -8)[:size])

    places = (2**31 - 1, 2**31, last_block + 1)
    yield case(None)
    yield case(None, dtype="uint64")
    yield case("rev", dimensions=(0,))
    yield case("pad", padding_value=-1, padding_config=((0, blocks, 0),))
    yield case("slice", start_indices=(0,), limit_indices=(length - blocks,), strides=(1,))
    yield case("take", Operand("int64", (3,), _WHOLE, places), to=_WHOLE, axis=0)
    yield case(
        "dynamic_slice", _start(last_block), to=_WHOLE, start_indices=(None,), slice_sizes=(3,)
    )
    yield case("dynamic_update_slice", update(1), _start(last_block), start_indices=(None,))
    yield case("dynamic_update_slice", update(2), start_indices=(last_block,))


def _listed(target: Target) -> Iterator[Case]:
    # Blocks that 32 bits can index, though the vector is too long; then blocks too long as well.
    yield from _cases(mesh_of([4]), sharding_of("x"), 2**32)
    if target.profile != "smoke":
        yield from _cases(mesh_of([2]), sharding_of("x"), 2**33)
    if target.profile == "full":
        yield from _cases(mesh_of([2, 3]), sharding_of("yx"), 3 * 2**31)


FAMILIES = [Family("large", listed=_listed, covers=frozenset())]
