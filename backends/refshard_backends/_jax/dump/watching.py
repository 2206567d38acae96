"""The steps of a dump with their values on both sides: the first wrong one, and that one alone."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refshard_backends._jax.check.arrays import Input, placement_text
from refshard_backends._jax.check.excerpts import MOST_NEIGHBOURS, Excerpt, stays_constant
from refshard_backends._jax.check.watching import gap_of, is_guilty
from refshard_backends._jax.dump.lifting import CONSTRAINT, Lifted, lifted, sharding_of
from refshard_backends._jax.dump.rewriting import (
    TEST,
    TURNS,
    attribute,
    name_of,
    ops_in,
    place_of,
    steps_of,
)
from refshard_backends._jax.interpreter import dtype_of
from refshard_backends._jax.shardy_partitioner import main_of
from refshard_backends._protocol.subject import CannotCheck, Held, Suspect
from refshard_backends._record.target import is_users

_UNPROMISED = {
    "stablehlo.rng": "the numbers that it draws may depend on the sharding",
    "stablehlo.rng_bit_generator": "the numbers that it draws may depend on the sharding",
    "@ApproxTopK": "its result is approximate",
}
_PLACE = re.compile(r'"([^"]+\.(?:py|ipynb))":(\d+)')


def blocks_of(held: Held) -> Iterator[tuple[tuple[slice, ...], NDArray[Any]]]:
    for shard in held.shards:
        yield tuple(slice(*each) for each in shard.index or ()), shard.data.numpy()


def whole(held: Held) -> NDArray[Any]:
    """The value as its last replicas hold it."""
    value = np.zeros(held.shape, held.shards[0].data.numpy().dtype)
    for box, data in blocks_of(held):
        value[box] = data
    return value


def values_of(code: Any) -> list[Any]:
    """The arguments of ``main``, and then the results of its steps."""
    return [*main_of(code).arguments, *(x for op in steps_of(code) for x in op.results)]


def _excuse(op: Any, indices: NDArray[Any] | None) -> str:
    """Why nothing promises the result of this step, or of one inside it."""
    for each in (op, *ops_in(op)):
        name = name_of(each)
        if name in _UNPROMISED:
            return _UNPROMISED[name]
        if (
            name == "stablehlo.sort"
            and len(each.operands) > 1
            and "is_stable = true" not in str(each)
        ):
            return "a sort that is not stable may put equal keys in any order"
    if name_of(op) == "stablehlo.scatter" and indices is not None and indices.ndim > 1:
        overwrites = len(ops_in(op)) == 1 or "unique_indices = true" in str(op)
        rows = indices.reshape(-1, indices.shape[-1])
        if overwrites and len(np.unique(rows, axis=0)) < len(rows):
            return "several updates go to one element, and any of them may win"
    return ""


class Watch:
    """It lasts as long as ``code``. The runs hold the first of its `values_of`, perhaps not all."""

    def __init__(
        self, code: Any, mesh: Any, plain: Sequence[Held], sharded: Sequence[Held]
    ) -> None:
        self.steps, self._mesh = steps_of(code)[:-1], mesh
        self._makers = {x: op for op in self.steps for x in op.results}
        runs = list(zip(values_of(code), plain, sharded, strict=False))
        self._right = {x: whole(right) for x, right, got in runs if not got.unchecked}
        self._got = {x: got for x, _, got in runs if not got.unchecked}

    def first_guilty(self, wide: bool, epsilon: float) -> int | None:
        gaps = {
            x: [each.max(initial=0) for each in gap_of(right, blocks_of(self._got[x]))]
            for x, right in self._right.items()
        }
        for number, op in enumerate(self.steps):
            if TEST in op.attributes and not self._right[op.results[0]]:
                return None  # the loop is over before this turn
            read = [x for each in (op, *ops_in(op)) for x in each.operands]
            operands, results = ([gaps[x] for x in xs if x in gaps] for xs in (read, op.results))
            if is_guilty(operands, results, wide, epsilon):
                return number
        return None

    def _sharding(self, value: Any) -> Any:
        return sharding_of(self._got[value].shards, self._mesh) if value in self._got else None

    def _described(self, value: Any) -> str:
        if value not in self._got:
            return str(value.type)
        placement = placement_text(self._sharding(value), value.type.rank)
        return f"{dtype_of(value.type)}{value.type.shape} {placement}"

    def suspect(self, number: int) -> Suspect:
        op = self.steps[number]
        places = _PLACE.findall(place_of(op))
        file, line = next(
            (each for each in places if is_users(each[0])), places[0] if places else (None, 0)
        )
        within = ["the gradient"] if "transpose(" in place_of(op) else []
        turns = attribute(op, TURNS, ())
        within += [f"turn {turn + 1} of a loop" for turn in turns]
        return Suspect(
            op=name_of(op).removeprefix("stablehlo."),
            file=file,
            line=int(line) or None,
            within=", in ".join(within),
            operands=tuple(map(self._described, op.operands)),
            results=tuple(map(self._described, op.results)),
            excuse=_excuse(op, self._right.get(op.operands[1]) if len(op.operands) > 1 else None),
        )

    def _is_constant(self, value: Any, depth: int = 8) -> bool:
        op = self._makers.get(value)
        if op is None or depth == 0 or len(op.regions):
            return False
        return all(self._is_constant(each, depth - 1) for each in op.operands)

    def _neighbourhood(self, number: int, with_producers: bool) -> list[Lifted]:
        """The step, a constraint on its result, and perhaps the steps that lead up to it."""
        own = lifted(self.steps[number], self._mesh)
        if own is None:
            raise CannotCheck(f"a {name_of(self.steps[number])} cannot be run alone")
        chosen = [own]
        for step in chosen if with_producers else ():  # which grows
            for value in step.operands:
                is_new = value in self._makers and all(each.result != value for each in chosen)
                if is_new and len(chosen) <= MOST_NEIGHBOURS and not self._is_constant(value):
                    chosen += filter(None, [lifted(self._makers[value], self._mesh)])
        constraints = (use.owner for use in own.result.uses if name_of(use.owner) == CONSTRAINT)
        chosen += [*filter(None, (lifted(op, self._mesh) for op in constraints))][:1]
        order = {x: at for at, x in enumerate(self._makers)}
        return sorted(chosen, key=lambda step: order.get(step.result, len(order)))

    def excerpt(self, number: int, with_producers: bool) -> Excerpt:
        """A step as a subject of its own."""
        chosen = self._neighbourhood(number, with_producers)
        made = [step.result for step in chosen]
        taken = list(dict.fromkeys(x for step in chosen for x in step.operands if x not in made))
        if any(x not in self._right for x in taken):
            raise CannotCheck("the step's operands could not be watched")
        numbers = {x: at for at, x in enumerate([*taken, *made])}
        calls = [(step.call, [numbers[x] for x in step.operands]) for step in chosen]
        arrays = [self._right[x].astype(dtype_of(x.type)) for x in taken]
        inputs: Mapping[int, Input] = {
            at: Input(arrays[at], self._sharding(x))
            for at, x in enumerate(taken)
            if not (stays_constant(arrays[at]) and self._is_constant(x))
        }

        def steps(*given: Any) -> list[Any]:
            placed = dict(zip(inputs, given, strict=True))
            values = [placed.get(at, constant) for at, constant in enumerate(arrays)]
            for call, operands in calls:
                values.append(call(*(values[at] for at in operands)))
            return values[-1:]

        return Excerpt.of(steps, [*inputs.values()], [self._sharding(made[-1])])
