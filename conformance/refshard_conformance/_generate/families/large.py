"""Extents past 2^31, where an offset that is kept in 32 bits wraps (SPECIAL-12)."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from refshard_backends import Body, Mesh, Sharding, Step
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._generate.family import Family, Target
from refshard_conformance._generate.sampling import mesh_of, sharding_of

_ENDS = (0, 1, -1)  # of an iota; XLA fuses the other ops only if one element is read
_WHOLE = Sharding(((),))


def _start(place: int) -> Operand:
    return Operand("int64", (), Sharding(), (place,))


def _cases(mesh: Mesh, split: Sharding) -> Iterator[Case]:
    """Each begins with a split iota. The ops get one of uint32, which no wrapped offset spoils."""
    blocks = mesh.ways(split.axes)
    length = 2**32 // blocks * blocks
    last_block = length - length // blocks

    def case(
        op: str | None, *inputs: Operand, dtype: str = "uint32", to: Sharding = split, **params: Any
    ) -> Case:
        given = tuple(range(len(inputs)))
        steps = [Step("iota", (), {"dtype": dtype, "shape": (length,), "dimension": 0})]
        if op:
            steps.append(Step("with_sharding_constraint", (len(given),), {"to": split}))
            steps.append(Step(op, (len(given) + 1, *given), params))
        body = Body(tuple(steps), len(given), (len(given) + len(steps) - 1,))
        peek = Step("peek", given, {"body": body, "to": to, "offsets": (0,) if op else _ENDS})
        return Case((mesh,), inputs, (peek,), to, jit=True)

    def update(size: int) -> Operand:
        return Operand("uint32", (size,), _WHOLE, (7, 8)[:size])

    places = Operand("int64", (1,), _WHOLE, (last_block + 1,))
    yield case(None)
    yield case(None, dtype="int64")
    yield case("convert_element_type", new_dtype="int64")
    yield case("take", places, to=_WHOLE, axis=0)
    yield case(
        "dynamic_slice", _start(last_block), to=_WHOLE, start_indices=(None,), slice_sizes=(3,)
    )
    yield case(
        "slice",
        to=_WHOLE,
        start_indices=(last_block,),
        limit_indices=(last_block + 3,),
        strides=(1,),
    )
    yield case("dynamic_update_slice", update(1), _start(last_block), start_indices=(None,))
    yield case("dynamic_update_slice", update(1), start_indices=(last_block,))
    yield case("dynamic_update_slice", update(2), start_indices=(last_block,))
    yield case("rev", dimensions=(0,))
    yield case("pad", padding_value=5, padding_config=((1, -1, 0),))
    yield case("roll", shift=1, axis=0)


def _listed(target: Target) -> Iterator[Case]:
    yield from _cases(mesh_of([4]), sharding_of("x"))
    if target.profile == "full":
        yield from _cases(mesh_of([2]), sharding_of("x"))  # each block has 2^31 elements too
        yield from _cases(mesh_of([2, 3]), sharding_of("yx"))


FAMILIES = [Family("large", listed=_listed, covers=frozenset())]
