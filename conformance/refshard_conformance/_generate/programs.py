"""Building a program of random ops, one step at a time, that is exact wherever it can be."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from refshard._internals import Array
from refshard_backends import Body, Mesh, Output, Sharding, Step
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._case.values import make_values
from refshard_conformance._generate.sampling import divides, random_sharding, sharding_for
from refshard_conformance._generate.work import Probe
from refshard_conformance._ops import DESCRIPTIONS, draw
from refshard_conformance._ops.bounds import Bounded, Params, is_exact
from refshard_conformance._ops.description import Use, Wanted

_ATTEMPTS = 4
_MOST_PROBED = 64  # elements: the gradient of an op that computes takes a pass for each


@dataclass(frozen=True, eq=False)
class Variable:
    """An input or a result in a program being built. It gets its number when that is finished."""

    array: Array
    is_input: bool = False
    error: Array | None = None  # the bound on each element's error; None if it is exact


def results_of(name: str, operands: Sequence[Variable], params: Params) -> Sequence[Bounded]:
    """The op's results; or nothing, if there are none or rounding could have been avoided."""
    description, given = DESCRIPTIONS[name], [Bounded(x.array, x.error) for x in operands]
    try:
        results = description.evaluate(given, params)
    except InvalidCase:
        return ()
    return results if description.rounds or not is_exact(given) or is_exact(results) else ()


def _ignores(name: str, operands: Sequence[Variable], use: Use) -> bool:
    """Whether the use takes nothing from the given operand, as when an update covers it."""
    if use.position is None or not DESCRIPTIONS[name].moves:
        return False
    return Probe(name, [each.array for each in operands], use.params).ignores(use.position)


def vjp_params(op: str, operands: int, wrt: int, **params: Any) -> dict[str, Any]:
    """The parameters of the step that differentiates one op of so many operands."""
    return {"body": Body((Step(op, tuple(range(operands)), params),)), "wrt": wrt}


def with_outputs(case: Case, outputs: Sequence[Output]) -> Case:
    """The case with these outputs: as ``out`` where that can say it, since every backend has it."""
    last = len(case.inputs) + sum(step.results for step in case.steps) - 1
    if [each.value for each in outputs] == [last]:
        return case.replace(out=outputs[0].sharding, outputs=())
    return case.replace(out=None, outputs=tuple(outputs))


class ProgramBuilder:
    """A program in the making, on one mesh. Inputs may be added at any time."""

    def __init__(self, rng: Random, mesh: Mesh) -> None:
        self.rng = rng
        self.mesh = mesh
        self.inputs: list[Operand] = []
        self.variables: list[Variable] = []
        self._steps: list[tuple[str, Sequence[Variable], Params, int]] = []

    def sharding(self, shape: Sequence[int]) -> Sharding:
        """A sharding that divides ``shape``: often that of an input, as in real programs."""
        fitting = [
            each.sharding
            for each in self.inputs
            if each.sharding and len(each.sharding.spec) == len(shape)
            if divides(self.mesh, each.sharding, shape)
        ]
        if fitting and self.rng.random() < 0.4:
            return self.rng.choice(fitting)
        return sharding_for(self.rng, self.mesh, shape)

    def _input(self, operand: Operand, later: int = 0) -> Variable:
        number = len(self.inputs) + later
        return Variable(make_values(operand.dtype, operand.shape, operand.fill, number), True)

    def add_input(self, operand: Operand) -> Variable:
        self.variables.append(self._input(operand))
        self.inputs.append(operand)
        return self.variables[-1]

    def random_input(self, dtype: str, rank: int, fill: str = "position") -> Variable:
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

    def add_step(
        self,
        op: str,
        args: Sequence[Variable],
        results: Sequence[Array | Bounded],
        /,
        **params: Any,
    ) -> list[Variable]:
        """Any step, given the whole arrays that it yields."""
        bounded = (each if isinstance(each, Bounded) else Bounded(each) for each in results)
        added = [Variable(each.value, error=each.error) for each in bounded]
        self.variables += added
        self._steps.append((op, args, params, len(added)))
        return added

    def apply(self, name: str, *operands: Variable, **params: Any) -> list[Variable]:
        """Appends this use of an op and gives its results, if `results_of` has any."""
        results = results_of(name, operands, params)
        return self.add_step(name, operands, results, **params) if results else []

    def draw_use(self, name: str, x: Variable) -> tuple[list[Variable], dict[str, Any]] | None:
        """Operands and parameters for a valid use of the op on ``x``, adding the inputs needed."""
        for attempt in range(_ATTEMPTS):
            use = DESCRIPTIONS[name].sample(self.rng, x.array.shape, x.array.dtype)
            if use is None:
                return None
            fill = "small" if attempt else self.rng.choice(("position", "shuffled"))
            further: list[Variable] = []
            new: dict[Variable, Operand] = {}
            for wanted in use.further:
                variable = self._earlier(wanted, x)
                if variable is None:
                    shape, dtype, values = wanted
                    operand = Operand(dtype.name, shape, self.sharding(shape), values or fill)
                    variable = self._input(operand, len(new))
                    new[variable] = operand
                further.append(variable)
            operands = use.arrange(x, further)
            if results_of(name, operands, use.params) and not _ignores(name, operands, use):
                self.variables += new.keys()
                self.inputs += new.values()
                return operands, use.params
        return None

    def _earlier(self, wanted: Wanted, x: Variable) -> Variable | None:
        """Often a value of the program, if one fits: branches that meet again confuse compilers."""
        fitting = [
            each
            for each in self.variables
            if Wanted(each.array.shape, each.array.dtype) == wanted
            if each is not x or not x.is_input
        ]
        return self.rng.choice(fitting) if fitting and self.rng.random() < 0.6 else None

    def add_op(self, name: str, x: Variable) -> list[Variable]:
        """Appends a random use of the op on ``x`` and gives its results; or nothing, if none."""
        drawn = self.draw_use(name, x)
        if drawn is None:
            return []
        operands, params = drawn
        results = self.apply(name, *operands, **params)
        # An op without operands makes an array like ``x``, which only ``x`` can have sharded.
        return results if operands else self.apply("add", x, *results)

    def add_gradient(self, name: str, x: Variable) -> list[Variable]:
        """Appends the gradient of a random use of the op, in one of its data; or nothing."""
        description = DESCRIPTIONS[name]
        drawn = self.draw_use(name, x)
        if drawn is None:
            return []
        operands, params = drawn
        wrt = self.rng.choice(description.op.data_positions(len(operands)))
        if not description.moves and operands[wrt].array.size > _MOST_PROBED:
            return []
        shape = description.op.result_shape(*(each.array.shape for each in operands), **params)
        fill = self.rng.choice(("position", "small"))
        cotangent = self.add_input(Operand(x.array.dtype.name, shape, self.sharding(shape), fill))
        try:
            primals = [Bounded(each.array, each.error) for each in operands]
            gradient = description.transpose(Bounded(cotangent.array), primals, wrt, params)
        except InvalidCase:
            return []
        step = vjp_params(name, len(operands), wrt, **params)
        return self.add_step("vjp", [cotangent, *operands], [gradient.value], **step)

    def add_constraint(self, x: Variable, to: Sharding | None = None) -> list[Variable]:
        """Appends a sharding constraint. A random one need not, half the time, divide the shape."""
        if to is None:
            shape, even = x.array.shape, self.rng.random() < 0.5
            to = self.sharding(shape) if even else random_sharding(self.rng, self.mesh, len(shape))
        return self.add_step("with_sharding_constraint", [x], [Bounded(x.array, x.error)], to=to)

    def case(self, outputs: Sequence[Variable], shardings: Sequence[Sharding | None] = ()) -> Case:
        """The compiled program with these outputs. The backend places those without a sharding."""
        inputs_first = sorted(self.variables, key=lambda each: not each.is_input)
        numbers = {each: number for number, each in enumerate(inputs_first)}
        steps = tuple(
            Step(op, tuple(numbers[each] for each in args), params, results)
            for op, args, params, results in self._steps
        )
        wanted = [
            Output(numbers[each], to) for each, to in itertools.zip_longest(outputs, shardings)
        ]
        return with_outputs(Case((self.mesh,), tuple(self.inputs), steps, jit=True), wanted)
