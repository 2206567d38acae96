"""Building a program of random ops, one step at a time, that is valid by construction."""

from __future__ import annotations

import math
from collections.abc import Sequence
from random import Random
from typing import Any, NamedTuple

from refshard._internals import OPS, Array, Op, draw
from refshard._internals import Operand as WantedOperand
from refshard_backends import Mesh, Sharding, Step
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._case.values import make_values
from refshard_conformance._generate.sampling import random_sharding, sharding_for

_ATTEMPTS = 4


class Value(NamedTuple):
    """An input or a step's result, by its number among those, and what it holds."""

    is_input: bool
    number: int
    array: Array


class Draft:
    """A program in the making, on one mesh. Inputs may be added at any time."""

    def __init__(self, rng: Random, mesh: Mesh) -> None:
        self.rng = rng
        self.mesh = mesh
        self.inputs: list[Operand] = []
        self.values: list[Value] = []
        self._steps: list[tuple[str, Sequence[Value], dict[str, Any]]] = []

    def sharding(self, shape: Sequence[int]) -> Sharding:
        """A sharding that divides ``shape``: often that of an input, as in real programs."""
        fitting = [
            each.sharding
            for each in self.inputs
            if each.sharding and len(each.sharding.spec) == len(shape)
            if not any(
                n % self.mesh.ways(a) for n, a in zip(shape, each.sharding.spec, strict=True)
            )
        ]
        if fitting and self.rng.random() < 0.4:
            return self.rng.choice(fitting)
        return sharding_for(self.rng, self.mesh, shape)

    def _input(self, operand: Operand, later: int = 0) -> Value:
        number = len(self.inputs) + later
        return Value(True, number, make_values(operand.dtype, operand.shape, operand.fill, number))

    def add_input(self, operand: Operand) -> Value:
        self.values.append(self._input(operand))
        self.inputs.append(operand)
        return self.values[-1]

    def random_input(self, dtype: str, rank: int, fill: str = "position") -> Value:
        """A sharded input of at most a few hundred elements."""
        rng = self.rng
        sharding = random_sharding(rng, self.mesh, rank)
        ways = [self.mesh.ways(axes) for axes in sharding.spec]
        while True:
            shape = [
                n * rng.choice((1, 1, 2, 2, 3)) if n > 1 else draw.extent(rng, 1) for n in ways
            ]
            if math.prod(shape) <= max(256, math.prod(ways)):
                break
        if rank and rng.random() < 0.04:
            shape[rng.randrange(rank)] = 0
        return self.add_input(Operand(dtype, tuple(shape), sharding, fill))

    def add_step(self, op: str, args: Sequence[Value], result: Array, /, **params: Any) -> Value:
        """Any step, given the whole value that it yields."""
        self.values.append(Value(False, len(self._steps), result))
        self._steps.append((op, args, params))
        return self.values[-1]

    def draw_use(self, op: Op, x: Value) -> tuple[list[Value], dict[str, Any]] | None:
        """Operands and parameters for an exact use of ``op`` on ``x``, adding the inputs needed."""
        for attempt in range(_ATTEMPTS):
            use = op.sample(self.rng, x.array.shape, x.array.dtype)
            if use is None:
                return None
            fill = "small" if attempt else self.rng.choice(("position", "shuffled"))
            further, new = [], list[Operand]()
            for wanted in use.further:
                value = self._earlier(wanted, x)
                if value is None:
                    sharding = self.sharding(wanted.shape)
                    new.append(
                        Operand(wanted.dtype.name, wanted.shape, sharding, wanted.values or fill)
                    )
                    value = self._input(new[-1], len(new) - 1)
                further.append(value)
            operands = use.arrange(x, further)
            if op.is_exact(*(each.array for each in operands), **use.params):
                for operand in new:
                    self.add_input(operand)
                return operands, use.params
        return None

    def _earlier(self, wanted: WantedOperand, x: Value) -> Value | None:
        """Often a value of the program, if one fits: branches that meet again confuse compilers."""
        fitting = [
            each
            for each in self.values
            if (each.array.shape, each.array.dtype, None) == wanted
            if each is not x or not x.is_input
        ]
        return self.rng.choice(fitting) if fitting and self.rng.random() < 0.6 else None

    def add_op(self, name: str, x: Value) -> Value | None:
        """Appends a random use of the op on ``x``; or, if it has none, changes nothing."""
        drawn = self.draw_use(OPS[name], x)
        if drawn is None:
            return None
        operands, params = drawn
        result = OPS[name](*(each.array for each in operands), **params)
        return self.add_step(name, operands, result, **params)

    def add_random_op(self, x: Value, names: Sequence[str] = tuple(OPS)) -> Value | None:
        """Appends a random one of the ops that apply to ``x``."""
        added = (self.add_op(name, x) for name in draw.shuffled(self.rng, names))
        return next((value for value in added if value is not None), None)

    def add_constraint(self, x: Value) -> Value:
        """Appends a sharding constraint, which half the time need not divide the shape."""
        shape, rng = x.array.shape, self.rng
        even = rng.random() < 0.5
        to = self.sharding(shape) if even else random_sharding(rng, self.mesh, len(shape))
        return self.add_step("with_sharding_constraint", [x], x.array, to=to)

    def case(self, out: Sharding | None = None) -> Case:
        """The compiled program whose result is the last step's."""
        first = len(self.inputs)
        steps = tuple(
            Step(op, tuple(each.number + (0 if each.is_input else first) for each in args), params)
            for op, args, params in self._steps
        )
        return Case((self.mesh,), tuple(self.inputs), steps, out, jit=True)
