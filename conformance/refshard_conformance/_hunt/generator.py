"""Random programs, made of what a backend declares. Case n depends on the seed and on n alone."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

import refshard as rs
from refshard._internals import OPS, ArrayType, kind_of
from refshard_backends import Body, Description, Mesh, Output, Sharding, Step
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._case.errors import InvalidCase, SetupError
from refshard_conformance._expect.expectation import Expectation, expect, values_of
from refshard_conformance._generate.family import Target
from refshard_conformance._generate.profiles import families
from refshard_conformance._generate.programs import ProgramBuilder, Variable, with_outputs
from refshard_conformance._generate.sampling import (
    ALL_DTYPES,
    block_shape,
    divides,
    random_mesh,
    random_rank,
    random_sharding,
    shape_for,
    sharding_for,
    whole_shape,
)
from refshard_conformance._generate.sampling_per_device import (
    COLLECTIVES,
    BodyBuilder,
    out_specs_of,
    random_shard_map,
    randomly_nested,
)
from refshard_conformance._ops import DESCRIPTIONS, draw
from refshard_conformance._ops.description import Role
from refshard_conformance._shrink.edits import Flow, without_dead_code

FAMILY = "hunt"
MOST_STEPS = 6

_ATTEMPTS = 2000
_DTYPES = (
    *("float32", "int32") * 8,
    *("float64", "int64", "bfloat16", "float16", "int8", "uint8", "uint32", "complex64", "bool"),
)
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


class _Program(ProgramBuilder):
    """A program that keeps to a backend's features.

    Each move appends steps that go on from a variable, and gives their results; or none.
    """

    def __init__(self, rng: Random, mesh: Mesh, features: frozenset[str]) -> None:
        super().__init__(rng, mesh)
        self.features = features
        self.several_results = "program:results" in features
        self.ops = [name for name in OPS if f"op:{name}" in features]
        self.constrains = "op:with_sharding_constraint" in features
        self.policies = [name for name in ("pad", "nested") if f"uneven:{name}" in features]

    @property
    def room(self) -> int:
        return MOST_STEPS - len(self._steps)

    def sharding(self, shape: Sequence[int]) -> Sharding:
        if self.policies and self.rng.random() < 0.5:
            free = random_sharding(self.rng, self.mesh, len(shape))
            if not divides(self.mesh, free, shape):
                return replace(free, uneven=self.rng.choice(self.policies))
        return super().sharding(shape)

    def start(self, dtype: str, rank: int, fill: str) -> Variable:
        """An input; or, as often as the backend can have it so, one whose shards are uneven."""
        uneven_share = 0.5 if self.policies else 0.25 if self.constrains else 0
        if self.rng.random() >= uneven_share:
            return self.random_input(dtype, rank, fill)
        longest = (1, 19, 11, 6, 4)[rank]
        shape = tuple(self.rng.randint(1, longest) for _ in range(rank))
        x = self.add_input(Operand(dtype, shape, self.sharding(shape), fill))
        return x if self.policies else self._hinted(x)

    def _hinted(self, x: Variable) -> Variable:
        """Under a constraint that takes no account of the shape."""
        return self.add_constraint(x, random_sharding(self.rng, self.mesh, x.array.ndim))[0]

    def _seldom_hinted(self, x: Variable, room: int) -> Variable:
        possible = self.constrains and x.array.ndim and self.room > room
        return self._hinted(x) if possible and self.rng.random() < 0.15 else x

    def draw_use(self, name: str, x: Variable) -> tuple[list[Variable], dict[str, Any]] | None:
        if (drawn := super().draw_use(name, x)) is None:
            return None
        return [each if each is x else self._seldom_hinted(each, 3) for each in drawn[0]], drawn[1]

    def apply(self, name: str, *operands: Variable, **params: Any) -> list[Variable]:
        possible = self.room > 0 and name in self.ops
        return super().apply(name, *operands, **params) if possible else []

    def pick(self) -> str:
        return self.rng.choices(self.ops, [DESCRIPTIONS[name].weight for name in self.ops])[0]

    def _join(self, a: Variable, b: Variable) -> list[Variable]:
        if a.array.shape == b.array.shape and self.rng.random() < 0.75:
            return self.apply(self.rng.choice(("add", "sub", "max")), a, b)
        dims = draw.shuffled(self.rng, range(a.array.ndim))
        joined = (self.apply("concatenate", a, b, dimension=dim) for dim in dims)
        return next(filter(None, joined), [])

    def _ask_model(self, step: Step, *args: Variable) -> list[Variable]:
        """Appends a step that is no op of the table. Raises `InvalidCase` if it has no result."""
        count = step.results
        added = self.add_step(step.op, args, [np.zeros(())] * count, **step.params)
        try:
            values = values_of(self.case(added))[-count:]
        except rs.ShardingError as error:
            raise InvalidCase(f"the model refuses this {step.op}") from error
        self.variables[-count:] = [Variable(each.value) for each in values if each]
        return self.variables[-count:]

    def _mapped(self, step: Step, *args: Variable) -> list[Variable]:
        """Appends a shard_map; seldom, if it is over the whole mesh, as two nested ones."""
        nests = {"program:bodies", "shard_map:partial"} <= self.features and len(
            self.mesh.shape
        ) > 1
        if nests and "axis_names" not in step.params and self.rng.random() < 0.15:
            step = randomly_nested(self.rng, self.mesh, step)
        return self._ask_model(step, *args)

    # Moves

    def op(self, x: Variable) -> list[Variable]:
        return [self._seldom_hinted(each, 0) for each in self.add_op(self.pick(), x)]

    def reshard(self, x: Variable) -> list[Variable]:
        return self.add_step("reshard", [x], [x.array], to=self.sharding(x.array.shape))

    def fork(self, x: Variable) -> list[Variable]:
        """Two uses of one value that meet again, so that a compiler shares work between them."""
        name = self.pick()
        first = self.add_op(name, x) if self.room >= 3 else []
        second = first and self.add_op(draw.seldom(self.rng, name, self.pick()), x)
        return second and (self._join(first[-1], second[-1]) or second)

    def splice(self, x: Variable) -> list[Variable]:
        """Pieces of one value, end to end: compilers look for rotations and paddings in these."""
        shape, rng = x.array.shape, self.rng
        if not shape or 0 in shape or self.room < 3:
            return []
        dim = rng.randrange(len(shape))
        n, by_pad = shape[dim], rng.random() < 0.3
        cuts = [draw.between(rng, 1, n)] * 2 if rng.random() < 0.6 else rng.choices(range(n), k=2)
        pieces = []
        for start, stop in draw.shuffled(rng, [(cuts[0], n), (0, cuts[1])]):
            box = [(start, stop) if at == dim else (0, size) for at, size in enumerate(shape)]
            if by_pad:
                config = tuple((-a, b - size, 0) for (a, b), size in zip(box, shape, strict=True))
                pieces += self.apply("pad", x, padding_value=0, padding_config=config)
            else:
                starts, limits = zip(*box, strict=True)
                bounds = {"start_indices": starts, "limit_indices": limits}
                pieces += self.apply("slice", x, **bounds, strides=(1,) * len(shape))
        if rng.random() < 0.25:
            pieces.insert(1, x)
        return self.apply("concatenate", *pieces, dimension=dim)

    def loop(self, x: Variable) -> list[Variable]:
        """An op that keeps the shape, several times over. The count serves as a run-time start."""
        name = self.pick()
        drawn = self.draw_use(name, x)
        if drawn is None or x not in drawn[0]:
            return []
        operands, params = drawn
        fixed = [each for each in operands if each is not x]
        args = [1 if each is x else 2 + fixed.index(each) for each in operands]
        if any(None in params[each] for each in DESCRIPTIONS[name].with_role(Role.STARTS)):
            args[-1] = 0
        body, count = Body((Step(name, tuple(args), params),)), self.rng.choice((1, 2, 3, 5))
        return self._ask_model(Step("fori_loop", (), {"count": count, "body": body}), x, *fixed)

    def gradient(self, x: Variable) -> list[Variable]:
        description = DESCRIPTIONS[self.pick()]
        possible = kind_of(x.array.dtype) == "f" and (description.moves or description.linear)
        return self.add_gradient(description.name, x) if possible else []

    def per_device(self, x: Variable) -> list[Variable]:
        partial = None if "shard_map:partial" in self.features else False
        if partial is None and self.rng.random() < 0.3:
            partial = True
        two = self.several_results and "program:bodies" in self.features and self.rng.random() < 0.2
        shape, dtype = x.array.shape, x.array.dtype.name
        step = random_shard_map(self.rng, self.mesh, shape, dtype, partial=partial, two_results=two)
        return [] if step is None else self._mapped(step, x)

    def op_per_device(self, x: Variable) -> list[Variable]:
        """An op on each device's blocks, and often a collective on its result."""
        rng, mesh, name = self.rng, self.mesh, self.pick()
        spec = sharding_for(rng, mesh, x.array.shape)
        block = ArrayType(block_shape(mesh, spec, x.array.shape), x.array.dtype)
        use = DESCRIPTIONS[name].sample(rng, *block)
        if use is None or use.position is None:
            return []
        further, specs = [], []
        for shape, dtype, values in use.further:
            specs.append(Sharding() if values else random_sharding(rng, mesh, len(shape)))
            whole = whole_shape(mesh, specs[-1], shape)
            further.append(self.add_input(Operand(dtype.name, whole, specs[-1], values or "small")))
        in_specs = use.arrange(spec, specs)
        types = use.arrange(block, [ArrayType(each.shape, each.dtype) for each in use.further])
        varying = frozenset(axis for each in in_specs for axis in each.axes)
        body = BodyBuilder(mesh.shape, block.shape, block.dtype.name, varying, varying, len(types))
        body.add_op(name, types, use.params)
        if rng.random() < 0.6:
            body.add_collective(rng, rng.choice(COLLECTIVES))
        return self._mapped(body.finish(rng, range(len(types)), in_specs), *use.arrange(x, further))


_Move = Callable[[_Program, Variable], list[Variable]]

# Each move, the features that it needs, and its weight.
_MOVES: tuple[tuple[_Move, set[str], int], ...] = (
    (_Program.op, set(), 60),
    (_Program.fork, set(), 6),
    (_Program.splice, {"op:concatenate"}, 5),
    (_Program.reshard, {"op:reshard"}, 5),
    (_Program.add_constraint, {"op:with_sharding_constraint"}, 12),
    (_Program.per_device, {"op:shard_map"}, 5),
    (_Program.op_per_device, {"op:shard_map", "program:bodies"}, 5),
    (_Program.gradient, {"op:vjp"}, 12),
    (_Program.loop, {"op:fori_loop"}, 3),
)


class Generator:
    """It draws on no regression case and no known failure."""

    def __init__(self, backend: Description, seed: int) -> None:
        self._backend, self._seed, self._target = backend, seed, Target.of(backend)
        has = backend.features
        self._moves = [(move, weight) for move, needed, weight in _MOVES if needed <= has]
        # Single ops add nothing to `_chain`, and a family that is not pooled compiles nothing.
        self._samplers = [
            family.sample
            for name, family in sorted(families().items())
            if family.sample and family.pooled and name.removeprefix("op-") not in OPS
        ]
        self._kinds = {
            self._chain: 62 if any(f"op:{name}" in has for name in OPS) else 0,
            self._collectives: 22 if "op:shard_map" in has else 0,
            self._reshards: 6,
            self._from_family: 10,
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
        rng = Random(f"{FAMILY}/{self._seed}/{number}")
        config = {
            name: rng.choice(values[1:])
            for name, values in sorted(self._backend.settings.items())
            if len(values) > 1 and rng.random() < 0.3
        }
        for _ in range(_ATTEMPTS):
            (kind,) = rng.choices(list(self._kinds), list(self._kinds.values()))
            with contextlib.suppress(InvalidCase):
                case = kind(rng)
                if case and (found := self.admit(case.replace(family=FAMILY, config=config))):
                    return found
        raise SetupError(f"{self._backend.name} declares too few features to run any program")

    def _program(self, rng: Random) -> _Program:
        """The mesh seldom has one device, and often two axes that split: these interfere."""
        meshes = [random_mesh(rng, self._target.devices) for _ in range(2)]
        wanted = rng.choice((1, 2))
        mesh = max(meshes, key=lambda each: min(wanted, sum(size > 1 for size in each.sizes)))
        return _Program(rng, mesh, self._backend.features)

    def _dtype(self, rng: Random, names: Sequence[str]) -> str:
        declared = [name for name in names if f"dtype:{name}" in self._backend.features]
        return rng.choice(declared or names)

    def _chain(self, rng: Random) -> Case | None:
        program = self._program(rng)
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

    def _collectives(self, rng: Random) -> Case | None:
        program = self._program(rng)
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

    def _reshards(self, rng: Random) -> Case:
        program, rank = self._program(rng), random_rank(rng)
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

    def _from_family(self, rng: Random) -> Case | None:
        return rng.choice(self._samplers)(rng, self._target)
