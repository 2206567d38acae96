"""The moves by which a random program grows, each of one step or a few."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

import refshard as rs
from refshard._internals import OPS, ArrayType, kind_of
from refshard_backends import Body, Mesh, Sharding, Step
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._expect.expectation import values_of
from refshard_conformance._generate.programs import ProgramBuilder, Variable
from refshard_conformance._generate.sampling import (
    block_shape,
    divides,
    random_sharding,
    sharding_for,
    whole_shape,
)
from refshard_conformance._generate.sampling_per_device import (
    COLLECTIVES,
    BodyBuilder,
    random_shard_map,
    randomly_nested,
)
from refshard_conformance._ops import DESCRIPTIONS, draw
from refshard_conformance._ops.bounds import Bounded
from refshard_conformance._ops.description import Role
from refshard_conformance._shrink.edits import Flow

MOST_STEPS = 6


class RandomProgram(ProgramBuilder):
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

    def constrain(self, kind: str, x: Variable) -> list[Variable]:
        """Appends a constraint that is "whole", "even" or, if one is found, "uneven"."""
        shape = x.array.shape
        if kind != "uneven":
            return self.add_constraint(x, self.sharding(shape) if kind == "even" else Sharding())
        drawn = (random_sharding(self.rng, self.mesh, len(shape)) for _ in range(8))
        return self.add_constraint(
            x, next((s for s in drawn if not divides(self.mesh, s, shape)), None)
        )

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

    def resume(self, case: Case) -> Variable:
        """Takes over a case on the same mesh, and gives the variable of its first output."""
        values = values_of(case)
        for each in case.inputs:
            self.add_input(each)
        for step, results in Flow.of_case(case).numbered():
            args = [self.variables[number] for number in step.args]
            self.add_step(
                step.op,
                args,
                list(filter(None, values[results.start : results.stop])),
                **step.params,
            )
        return self.variables[case.outline.wanted[0].value]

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
        self.variables[-count:] = [
            Variable(each.value, error=each.error) for each in values if each
        ]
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
        return self.add_step(
            "reshard", [x], [Bounded(x.array, x.error)], to=self.sharding(x.array.shape)
        )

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


_Move = Callable[[RandomProgram, Variable], list[Variable]]

# Each move, the features that it needs, and its weight.
MOVES: tuple[tuple[_Move, set[str], int], ...] = (
    (RandomProgram.op, set(), 60),
    (RandomProgram.fork, set(), 6),
    (RandomProgram.splice, {"op:concatenate"}, 5),
    (RandomProgram.reshard, {"op:reshard"}, 5),
    (RandomProgram.add_constraint, {"op:with_sharding_constraint"}, 12),
    (RandomProgram.per_device, {"op:shard_map"}, 5),
    (RandomProgram.op_per_device, {"op:shard_map", "program:bodies"}, 5),
    (RandomProgram.gradient, {"op:vjp"}, 12),
    (RandomProgram.loop, {"op:fori_loop"}, 3),
)
