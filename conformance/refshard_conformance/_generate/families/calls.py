"""Compiled functions that are called again, that donate inputs, and that must leave others be."""

from __future__ import annotations

from dataclasses import replace
from random import Random

from refshard_conformance._case.case import Case
from refshard_conformance._case.features import CORNERS, EMPTY
from refshard_conformance._generate.family import Family, Target
from refshard_conformance._generate.programs import ProgramBuilder
from refshard_conformance._generate.sampling import random_split_mesh

# Ops whose result can take the place of their operand, as a compiler would like it to.
_IN_PLACE = ("add", "neg", "mul", "select", "dynamic_update_slice", "scatter_add", "rev", "roll")


def _sample(rng: Random, target: Target) -> Case | None:
    """An update and a move of one array. Each input is then donated, or else looked at again."""
    program = ProgramBuilder(rng, random_split_mesh(rng, target.devices))
    x = program.random_input(rng.choice(("float32", "int32")), rng.choice((1, 2, 2)))
    own = program.inputs[0].sharding
    if own is None or program.mesh.ways(own.axes) == 1 or not x.array.size:
        return None
    updated = program.add_op(rng.choice(_IN_PLACE), x)
    outputs = rng.choice((updated, [x], [*updated, x], [x, *updated], [*updated, *updated]))
    if not outputs:
        return None
    shardings = [
        own
        if each.array.shape == x.array.shape and rng.random() < 0.6
        else program.sharding(each.array.shape)
        for each in outputs
    ]
    case, inputs = program.case(outputs, shardings), []
    for number, operand in enumerate(case.inputs):
        varies = isinstance(operand.fill, str) and (number == 0 or rng.random() < 0.5)
        donated = rng.random() < (0.3 if number else 0.6)
        later = ("negative", "small") if varies else ()
        inputs.append(replace(operand, later=later, donated=donated, kept=not donated))
    return case.replace(inputs=tuple(inputs))


_COVERS = CORNERS - {EMPTY} | {"program:results", "program:donation"}

FAMILIES = [Family("calls", _sample, 20, covers=_COVERS, pooled=True)]
