"""Random programs, made of what a backend declares. Case n depends on the seed and on n alone."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from random import Random

import numpy as np

import refshard as rs
from refshard._internals import OPS, kind_of
from refshard_backends import Description, Mesh, Output, Step
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._case.errors import InvalidCase, SetupError
from refshard_conformance._expect.expectation import Expectation, expect
from refshard_conformance._generate.family import Target
from refshard_conformance._generate.profiles import families
from refshard_conformance._generate.programs import with_outputs
from refshard_conformance._generate.sampling import (
    ALL_DTYPES,
    random_mesh,
    random_rank,
    random_sharding,
    shape_for,
)
from refshard_conformance._generate.sampling_per_device import (
    out_specs_of,
)
from refshard_conformance._generate.transforming import (
    TRANSFORMS,
    is_nonlinear,
    small_operand,
    step_of,
    with_random_outputs,
)
from refshard_conformance._hunt.moves import MOST_STEPS, MOVES, RandomProgram
from refshard_conformance._hunt.tour import Stop, Tour
from refshard_conformance._ops import DESCRIPTIONS
from refshard_conformance._shrink.edits import Flow, without_dead_code

FAMILY = "hunt"
BLOCK = 16  # consecutive cases that share a mesh and settings, and so can share a compile

_ATTEMPTS = 2000
_DTYPES = (
    *("float32", "int32") * 8,
    *("float64", "int64", "bfloat16", "float16", "int8", "uint8", "uint32", "complex64", "bool"),
)
_TOURING = 4  # one case in so many is a stop of the tour
_ATTEMPTS_AT_A_STOP = 4
_WEIGHTS = {"vjp": 5, "vmap": 5, "scan": 3, "jvp": 2, "shard_map": 2}  # of transforms; else 1
_IEEE = ("bfloat16", "float16", "float32", "float64")


def _pinned(case: Case) -> Case:
    """Outputs ask for the sharding that their values have: on Auto axes, nothing else binds."""
    if not case.jit or "auto" not in case.meshes[0].types:
        return case
    placed = {number: each.sharding for number, each in enumerate(case.inputs)}
    for step, results in Flow.of_case(case).numbered():
        if step.op == "reshard":
            placed[results.start] = step.params["to"]
        elif step.op == "shard_map" and "axis_names" not in step.params:
            placed.update(zip(results, out_specs_of(step), strict=True))
    wanted = case.outline.wanted
    return with_outputs(case, [Output(o.value, o.sharding or placed.get(o.value)) for o in wanted])


_Kind = Callable[[Random, Mesh], Case | None]


class Generator:
    """It draws on no regression case and no known failure."""

    def __init__(self, backend: Description, seed: int) -> None:
        self._backend, self._seed, self._target = backend, seed, Target.of(backend)
        has = backend.features
        self._moves = [(move, weight) for move, needed, weight in MOVES if needed <= has]
        self._ops = [name for name in OPS if f"op:{name}" in has]
        self._nonlinear = [name for name in self._ops if is_nonlinear(name)]
        self._transforms = [
            name for name in TRANSFORMS if {f"op:{step_of(name)}", "program:bodies"} <= has
        ]
        self._tour = Tour([*self._ops, *self._transforms], Random(f"{FAMILY}/{seed}/tour"))
        # Single ops add nothing to `_chain`, and a family that is not pooled compiles nothing.
        self._samplers = [
            family.sample
            for name, family in sorted(families().items())
            if family.sample and family.pooled and name.removeprefix("op-") not in OPS
        ]
        self._kinds: dict[_Kind, int] = {
            self._chain: 40 if self._ops else 0,
            self._transformed: 24 if self._ops and self._transforms else 0,
            self._gradient: 8 if self._nonlinear and "vjp" in self._transforms else 0,
            self._collectives: 16 if "op:shard_map" in has else 0,
            self._reshards: 5,
            self._from_family: 7,
        }

    def admit(self, case: Case) -> Expectation | None:
        """The expectation, if the case is a valid program with one right result on this backend."""
        try:
            expectation = expect(_pinned(case), self._target.processes)
        except InvalidCase:
            return None
        if expectation.refusal or expectation.missing_from(self._backend):
            return None
        return expectation

    def case(self, number: int) -> Expectation:
        mesh, config = self._shared(number // BLOCK)
        rng = Random(f"{FAMILY}/{self._seed}/{number}")
        for attempt in range(_ATTEMPTS):
            with contextlib.suppress(InvalidCase, rs.ShardingError):
                if self._ops and number % _TOURING == 0 and attempt < _ATTEMPTS_AT_A_STOP:
                    case: Case | None = self._pair(rng, mesh, self._tour[number // _TOURING])
                else:
                    (kind,) = rng.choices(list(self._kinds), list(self._kinds.values()))
                    case = kind(rng, mesh)
                if case is None:
                    continue
                case = case.replace(family=FAMILY, config=config if case.jit else {})
                # A derivative that a backend need not have shows nothing.
                if (found := self.admit(case)) and "TRANS-9" not in found.rules:
                    return found
        raise SetupError(f"{self._backend.name} declares too few features to run any program")

    def _shared(self, block: int) -> tuple[Mesh, dict[str, str]]:
        """The mesh seldom has one device, and often two axes that split: these interfere."""
        rng = Random(f"{FAMILY}/{self._seed}/block/{block}")
        meshes = [random_mesh(rng, self._target.devices) for _ in range(2)]
        wanted = rng.choice((1, 2))
        mesh = max(meshes, key=lambda each: min(wanted, sum(size > 1 for size in each.sizes)))
        settings = sorted(self._backend.settings.items())
        others = [{name: value} for name, values in settings for value in values[1:]]
        return mesh, rng.choice(others) if others and rng.random() < 0.2 else {}

    def _program(self, rng: Random, mesh: Mesh) -> RandomProgram:
        return RandomProgram(rng, mesh, self._backend.features)

    def _dtype(self, rng: Random, names: Sequence[str]) -> str:
        declared = [name for name in names if f"dtype:{name}" in self._backend.features]
        return rng.choice(declared or names)

    def _chain(self, rng: Random, mesh: Mesh) -> Case | None:
        program = self._program(rng, mesh)
        fill = rng.choice(("position", "position", "shuffled", "small"))
        x = first = program.start(
            self._dtype(rng, _DTYPES), rng.choice((1, 1, 2, 2, 2, 3, 3, 4)), fill
        )
        left = rng.choice((1, 1, 1, 1, 1, 2, 2, 2, 3, 3, 4, 6))
        moves, weights = zip(*self._moves, strict=True)
        for move in rng.choices(moves, weights, k=4 * left):
            if left and program.room > 0 and (results := move(program, x)):
                x, left = rng.choice(results), left - 1
        if x.is_input:
            return None
        # An update usually leaves an array where it was, and a partitioner has short cuts for that.
        in_place = x.array.shape == first.array.shape and rng.random() < 0.5
        out = program.inputs[0].sharding if in_place else program.sharding(x.array.shape)
        outputs, shardings = [x], [out]
        if program.several_results:  # a value that is returned too may not be fused or overwritten
            others = [each for each in program.variables if not each.is_input and each is not x]
            outputs += [each for each in others if rng.random() < 0.15]
            shardings += [program.sharding(each.array.shape) for each in outputs[1:]]
        case = without_dead_code(program.case(outputs, shardings if rng.random() < 0.8 else ()))
        if len(case.steps) > MOST_STEPS:
            return None
        eager = all(step.op in (*OPS, "reshard") for step in case.steps) and rng.random() < 0.05
        return case.replace(jit=not eager)

    def _of_steps(self, rng: Random, mesh: Mesh, names: Sequence[str]) -> Case:
        """Each name is an op or a kind of constraint to append, or a transform of all so far."""
        program, probed = self._program(rng, mesh), not {"vjp", "jvp"}.isdisjoint(names)
        first = DESCRIPTIONS[names[0]]
        dtypes = ("float32",) if probed else _DTYPES
        fitting = [name for name in dtypes if kind_of(np.dtype(name)) in first.op.kinds]
        dtype, rank = self._dtype(rng, fitting or dtypes), rng.choice(first.ranks)
        x = program.add_input(small_operand(rng, mesh, dtype, rank, 24 if probed else 96))
        case = None  # the program so far, while that ends in a transform
        for name in names:
            if name in TRANSFORMS:
                case = TRANSFORMS[name](rng, case or program.case([x]))
                continue
            if case is not None:
                program = self._program(rng, mesh)
                x, case = program.resume(case), None
            results = program.add_op(name, x) if name in OPS else program.constrain(name, x)
            if not results:
                raise InvalidCase(f"{name} does not suit the value")
            x = rng.choice(results)
        return with_random_outputs(rng, case or program.case([x]))

    def _pair(self, rng: Random, mesh: Mesh, stop: Stop) -> Case:
        body = [self._program(rng, mesh).pick()] if stop.first in TRANSFORMS else []
        constrains = (
            stop.between != "free" and "op:with_sharding_constraint" in self._backend.features
        )
        between = [stop.between] if constrains and stop.second != "shard_map" else []
        return self._of_steps(rng, mesh, [*body, stop.first, *between, stop.second])

    def _transformed(self, rng: Random, mesh: Mesh) -> Case:
        """Up to three transforms around a few ops, with further ops between them."""
        program = self._program(rng, mesh)
        names: list[str] = []
        weights = [_WEIGHTS.get(name, 1) for name in self._transforms]
        for transform in rng.choices(self._transforms, weights, k=rng.choice((1, 1, 1, 2, 2, 3))):
            for _ in range(rng.choice((0, 0, 1) if names else (1, 1, 2))):
                names.append(program.pick())
                if program.constrains and rng.random() < (0.7 if "spmd" in transform else 0.15):
                    names.append(rng.choice(("even", "uneven")))
            names.append(transform)
        return self._of_steps(rng, mesh, names)

    def _gradient(self, rng: Random, mesh: Mesh) -> Case:
        """Of an op that is not linear. `_chain` has those of the others."""
        weights = [DESCRIPTIONS[name].weight for name in self._nonlinear]
        return self._of_steps(rng, mesh, [*rng.choices(self._nonlinear, weights), "vjp"])

    def _collectives(self, rng: Random, mesh: Mesh) -> Case | None:
        program = self._program(rng, mesh)
        dtype = self._dtype(rng, _DTYPES if rng.random() < 0.8 else ALL_DTYPES)
        rank = rng.choice((1, 1, 2, 2, 3))
        sharding = random_sharding(rng, program.mesh, rank)
        shape = shape_for(rng, rank, [program.mesh], [sharding], empty=0.2)
        fill: str | tuple[float, ...] = rng.choice(("position", "small", "edge"))
        if dtype in _IEEE and math.prod(shape) <= 64 and rng.random() < 0.5:
            # The `edge` fill has subnormals too, with which no reduction has one right result.
            fill = tuple(
                rng.choice((math.nan, math.nan, math.inf, -math.inf)) if rng.random() < 0.2 else n
                for n in range(math.prod(shape))
            )
        x = program.add_input(Operand(dtype, shape, sharding, fill))
        results = program.per_device(x)
        return program.case(results) if results else None

    def _reshards(self, rng: Random, mesh: Mesh) -> Case:
        program, rank = self._program(rng, mesh), random_rank(rng)
        count = rng.choice((1, 2, 2, 3, 4)) if "op:reshard" in self._backend.features else 1
        shardings = [random_sharding(rng, program.mesh, rank) for _ in range(count)]
        shape = shape_for(rng, rank, [program.mesh], shardings)
        if program.policies and rng.random() < 0.7:
            shape = tuple(rng.randint(1, 11) for _ in shape)
            shardings = [program.sharding(shape) for _ in shardings]
        fill = rng.choice(("position", "position", "edge"))
        operand = Operand(self._dtype(rng, ALL_DTYPES), shape, shardings[0], fill)
        steps = tuple(Step("reshard", (at,), {"to": to}) for at, to in enumerate(shardings[1:]))
        return Case((program.mesh,), (operand,), steps, jit=bool(steps) and rng.random() < 0.7)

    def _from_family(self, rng: Random, mesh: Mesh) -> Case | None:
        return rng.choice(self._samplers)(rng, self._target)
