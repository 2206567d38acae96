"""Edits of a case. They know nothing of what ops mean: the model says if the result is valid."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refshard_backends import Body, Buffer, Input, Question, Sharding, Step
from refshard_conformance._case.case import Case, Operand


def outline(case: Case) -> Question:
    """The question without its data, for listing its parts."""
    inputs = tuple(
        Input(Buffer(each.dtype, each.shape, b""), each.sharding) for each in case.inputs
    )
    return Question(case.meshes, inputs, case.steps, case.out)


def renumbered(steps: Sequence[Step], numbers: Mapping[int, int]) -> tuple[Step, ...]:
    return tuple(replace(step, args=tuple(numbers[arg] for arg in step.args)) for step in steps)


def _live(steps: Sequence[Step], arity: int, result: int) -> list[int]:
    live = {result}
    for value in range(result, arity - 1, -1):
        if value in live:
            live.update(steps[value - arity].args)
    return sorted(live)


def without_dead_code(case: Case, result: int | None = None) -> Case:
    """Only what value number ``result`` needs. By default that is the last."""
    arity = len(case.inputs)
    live = _live(case.steps, arity, arity + len(case.steps) - 1 if result is None else result)
    steps = [case.steps[value - arity] for value in live if value >= arity]
    return case.replace(
        inputs=tuple(case.inputs[value] for value in live if value < arity),
        steps=renumbered(steps, {old: new for new, old in enumerate(live)}),
    )


def bypasses(steps: Sequence[Step], arity: int) -> Iterator[tuple[Step, ...]]:
    """The steps, with one's result replaced by one of its operands, and what that leaves dead."""
    last = arity + len(steps) - 1
    for value, step in enumerate(steps, arity):
        for arg in dict.fromkeys(step.args):
            rewired = renumbered(steps, {n: arg if n == value else n for n in range(last + 1)})
            result = arg if value == last else last
            kept = [n for n in _live(rewired, arity, result) if n >= arity]
            numbers = {old: new for new, old in enumerate([*range(arity), *kept])}
            if kept or result == arity - 1:
                yield renumbered([rewired[n - arity] for n in kept], numbers)


def with_input_for(case: Case, value: int, operand: Operand, hint: Sharding | None = None) -> Case:
    """A new input in place of a step's result, under a sharding constraint if there is a hint."""
    arity = len(case.inputs)
    numbers = {n: n + (n >= arity) for n in range(arity + len(case.steps))}
    last = numbers[arity + len(case.steps) - 1]
    steps = list(renumbered(case.steps, numbers if hint else numbers | {value: arity}))
    if hint:
        steps[value - arity] = Step("with_sharding_constraint", (arity,), {"to": hint})
    elif numbers[value] == last:
        last = arity
    return without_dead_code(case.replace(inputs=(*case.inputs, operand), steps=tuple(steps)), last)


def with_params(step: Step, **changes: Any) -> Step:
    return replace(step, params={**step.params, **changes})


def map_steps(case: Case, edit: Callable[[Step], Step]) -> Case:
    """Edits every step, those of bodies too."""

    def edited(step: Step) -> Step:
        if isinstance(body := step.params.get("body"), Body):
            step = with_params(step, body=Body(tuple(map(edited, body.steps))))
        return edit(step)

    return case.replace(steps=tuple(map(edited, case.steps)))


def map_params(case: Case, edit: Callable[[str, Any], Any]) -> Case:
    return map_steps(
        case, lambda step: replace(step, params={n: edit(n, v) for n, v in step.params.items()})
    )


def map_shardings(case: Case, edit: Callable[[Sharding], Sharding]) -> Case:
    def edited(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(edited, value))
        return edit(value) if isinstance(value, Sharding) else value

    inputs = tuple(replace(each, sharding=edited(each.sharding)) for each in case.inputs)
    mapped = map_params(case, lambda name, value: edited(value))
    return mapped.replace(inputs=inputs, out=edited(case.out))


def each_step_edit(case: Case, edits: Callable[[Step], Iterator[Step]]) -> Iterator[Case]:
    """Every case that differs by one edit of one step, which may be in a body."""

    def variants(steps: tuple[Step, ...]) -> Iterator[tuple[Step, ...]]:
        for at, step in enumerate(steps):
            body = step.params.get("body")
            inner = variants(body.steps) if isinstance(body, Body) else ()
            for new in (*edits(step), *(with_params(step, body=Body(each)) for each in inner)):
                yield put(steps, at, new)

    return (case.replace(steps=steps) for steps in variants(case.steps))


def put(items: Sequence[Any], at: int, *new: Any) -> tuple[Any, ...]:
    """The items with one replaced, or removed."""
    return (*items[:at], *new, *items[at + 1 :])


def without_axis(sharding: Sharding, axis: str) -> Sharding:
    def rest(axes: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(each for each in axes if each != axis)

    spec = tuple(axes and rest(axes) for axes in sharding.spec)
    return replace(
        sharding, spec=spec, unreduced=rest(sharding.unreduced), reduced=rest(sharding.reduced)
    )


def resized(operand: Operand, shape: Sequence[int]) -> Operand:
    """An input of another shape and the same rank. Literal values keep their places."""
    fill = operand.fill
    if isinstance(fill, tuple):
        box: tuple[Any, ...] = (*map(slice, shape), ...)
        kept = np.array(fill, object).reshape(operand.shape)[box]
        fill = tuple(kept.ravel()) if kept.shape == tuple(shape) else "position"
    return replace(operand, shape=tuple(shape), fill=fill)
