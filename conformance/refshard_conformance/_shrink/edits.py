"""Edits of a case. They know nothing of what ops mean: the model says if the result is valid."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from refshard_backends import Body, Output, Sharding, Step
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._case.values import Fill
from refshard_conformance._generate.programs import with_outputs
from refshard_conformance._generate.sampling_per_device import out_specs_of, with_specs
from refshard_conformance._ops import DESCRIPTIONS
from refshard_conformance._ops.description import Role

# Like `OpDescription.roles`, for the steps that are no op of the model's table.
_OTHER_ROLES = {
    **dict.fromkeys(("axis", "split_axis", "concat_axis", "scatter_dimension"), Role.DIMENSIONS),
    **dict.fromkeys(
        ("count", "source", "seed", "tiled", "in_axes", "out_axis", "out_axes"), Role.AMOUNTS
    ),
    "shape": Role.EXTENTS,
}
# Steps that have one result for each of their bodies'.
_SEPARABLE = ("shard_map", "vmap", "scan", "cond", "remat", "jvp")


def put(items: Sequence[Any], at: int, *new: Any) -> tuple[Any, ...]:
    """The items with one replaced, or removed."""
    return (*items[:at], *new, *items[at + 1 :])


# Steps and the values between them


def bodies_of(step: Step) -> list[str]:
    """The names of the parameters that are bodies."""
    return [name for name, value in step.params.items() if isinstance(value, Body)]


def _arity(step: Step) -> int:
    """How many arguments the step gives a body. But for a loop's count, they are its last."""
    if step.op == "vjp":
        return len(step.args) - len(step.params["body"].results or [None])
    if step.op == "jvp":
        return len(step.args) - np.size(step.params["wrt"])
    return len(step.args) + {"fori_loop": 1, "cond": -1}.get(step.op, 0)


@dataclass(frozen=True)
class Flow:
    """A case's program or a step's body, with its arguments and results spelt out."""

    steps: tuple[Step, ...]
    arity: int
    results: tuple[int, ...]

    @classmethod
    def of_case(cls, case: Case) -> Flow:
        return cls(case.steps, len(case.inputs), tuple(out.value for out in case.outline.wanted))

    @classmethod
    def of_body(cls, step: Step, name: str = "body") -> Flow:
        body, arity = step.params[name], _arity(step)
        return cls(body.steps, arity, body.returned(arity))

    @property
    def body(self) -> Body:
        """In the plainer form, which declares nothing, if that means the same."""
        plain = Body(self.steps)
        same = plain.returned(self.arity) == self.results
        return plain if same else Body(self.steps, self.arity, self.results)

    def numbered(self) -> Iterator[tuple[Step, range]]:
        """Each step, and the numbers of its results."""
        first = self.arity
        for step in self.steps:
            yield step, range(first, first + step.results)
            first += step.results

    def renumbered(self, number: Callable[[int], int]) -> Flow:
        """With every use of a value changed to a use of another."""
        steps = tuple(replace(step, args=tuple(map(number, step.args))) for step in self.steps)
        return Flow(steps, self.arity, tuple(map(number, self.results)))

    def redirected(self, old: int, new: int) -> Flow:
        return self.renumbered(lambda value: new if value == old else value)

    def live(self) -> set[int]:
        """The values that the results need, and the other results of their steps."""
        live = set(self.results)
        for step, results in reversed(list(self.numbered())):
            if not live.isdisjoint(results):
                live.update(results, step.args)
        return live

    def only(self, values: set[int]) -> Flow:
        """Less the arguments and steps that give other values."""
        steps = tuple(step for step, results in self.numbered() if results.start in values)
        arity = sum(value < self.arity for value in values)
        return Flow(steps, arity, self.results).renumbered(sorted(values).index)

    def pruned(self) -> Flow:
        """Less the steps that the results do not need."""
        return self.only(self.live().union(range(self.arity)))

    def bypasses(self) -> Iterator[Flow]:
        """With one result of a step replaced by one of its operands, or each by its own operand."""
        for step, results in self.numbered():
            for value, arg in itertools.product(results, dict.fromkeys(step.args)):
                yield self.redirected(value, arg).pruned()
            if 1 < len(results) <= len(step.args):
                flow = self
                for value, arg in zip(results, step.args, strict=False):
                    flow = flow.redirected(value, arg)
                yield flow.pruned()


def with_flow(case: Case, flow: Flow) -> Case:
    """The case with another program, less what that does not need. Outputs keep their shardings."""
    live = flow.live()
    inputs = tuple(each for value, each in enumerate(case.inputs) if value in live)
    flow, shardings = flow.only(live), (each.sharding for each in case.outline.wanted)
    outputs = list(map(Output, flow.results, shardings))
    return with_outputs(case.replace(inputs=inputs, steps=flow.steps), outputs)


def without_dead_code(case: Case, outputs: Sequence[Output] = ()) -> Case:
    """Only what these outputs need, which are by default the case's own."""
    case = with_outputs(case, outputs) if outputs else case
    return with_flow(case, Flow.of_case(case))


def with_input_for(case: Case, value: int, operand: Operand, hint: Sharding | None = None) -> Case:
    """A new input in place of a step's result, under a sharding constraint if there is a hint."""
    arity = len(case.inputs)
    added = (Step("with_sharding_constraint", (arity,), {"to": hint}),) if hint else ()
    new = arity + len(added)
    flow = Flow.of_case(case).renumbered(
        lambda old: new if old == value else old if old < arity else old + 1 + len(added)
    )
    longer = Flow((*added, *flow.steps), arity + 1, flow.results)
    return with_flow(case.replace(inputs=(*case.inputs, operand)), longer)


def _without_result(step: Step, place: int) -> Step | None:
    """The step with one result fewer, if it is of a kind that can lose that one."""
    params, fewer = step.params, replace(step, results=step.results - 1)
    if step.op == "vjp":
        wrt = put(params["wrt"], place)
        return with_params(fewer, wrt=wrt if len(wrt) > 1 else wrt[0])
    if step.op not in _SEPARABLE or place < params.get("carried", 0):
        return None
    flows = {name: Flow.of_body(step, name) for name in bodies_of(step)}
    bodies = {n: replace(f, results=put(f.results, place)).pruned().body for n, f in flows.items()}
    if step.op == "shard_map":
        return with_specs(step, bodies["body"], params["in_specs"], put(out_specs_of(step), place))
    out_axes = {"out_axes": put(params["out_axes"], place)} if step.op == "vmap" else {}
    return with_params(fewer, **bodies, **out_axes)


def without_unused_results(flow: Flow) -> Iterator[Flow]:
    """With one result fewer from a step that has a body, at any depth, where nothing uses it."""
    used = {*flow.results, *(arg for step in flow.steps for arg in step.args)}
    for at, (step, results) in enumerate(flow.numbered()):
        for name in bodies_of(step):
            for smaller in without_unused_results(Flow.of_body(step, name)):
                edited = with_params(step, **{name: smaller.body})
                yield replace(flow, steps=put(flow.steps, at, edited))
        for place, value in enumerate(results if len(results) > 1 else ()):
            if value not in used and (fewer := _without_result(step, place)):
                narrower = replace(flow, steps=put(flow.steps, at, fewer))
                yield narrower.renumbered(lambda old: old - 1 if old > value else old)  # noqa: B023


# Parameters and shardings


def role_of(step: Step, name: str) -> Role | None:
    roles = DESCRIPTIONS[step.op].roles if step.op in DESCRIPTIONS else _OTHER_ROLES
    return roles.get(name)


def with_params(step: Step, **changes: Any) -> Step:
    return replace(step, params={**step.params, **changes})


def map_steps(case: Case, edit: Callable[[Step], Step]) -> Case:
    """Edits every step, those of bodies too."""

    def edited(step: Step) -> Step:
        for name in bodies_of(step):
            steps = tuple(map(edited, step.params[name].steps))
            step = with_params(step, **{name: replace(step.params[name], steps=steps)})
        return edit(step)

    return case.replace(steps=tuple(map(edited, case.steps)))


def map_params(case: Case, edit: Callable[[Role | None, Any], Any]) -> Case:
    """Edits every parameter, given its role and value."""

    def edited(step: Step) -> Step:
        return replace(step, params={n: edit(role_of(step, n), v) for n, v in step.params.items()})

    return map_steps(case, edited)


def map_shardings(case: Case, edit: Callable[[Sharding], Sharding]) -> Case:
    def edited(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(edited, value))
        return edit(value) if isinstance(value, Sharding) else value

    inputs = tuple(replace(each, sharding=edited(each.sharding)) for each in case.inputs)
    mapped = map_params(case, lambda role, value: edited(value))
    outputs = tuple(replace(each, sharding=edited(each.sharding)) for each in case.outputs)
    return mapped.replace(inputs=inputs, out=edited(case.out), outputs=outputs)


def each_step_edit(case: Case, edits: Callable[[Step], Iterator[Step]]) -> Iterator[Case]:
    """Every case that differs by one edit of one step, which may be in a body."""

    def variants(steps: tuple[Step, ...]) -> Iterator[tuple[Step, ...]]:
        for at, step in enumerate(steps):
            yield from (put(steps, at, new) for new in edits(step))
            for name in bodies_of(step):
                for inner in variants(step.params[name].steps):
                    body = replace(step.params[name], steps=inner)
                    yield put(steps, at, with_params(step, **{name: body}))

    return (case.replace(steps=steps) for steps in variants(case.steps))


def resized(operand: Operand, shape: Sequence[int]) -> Operand:
    """An input of another shape and the same rank. Literal values keep their places."""

    def cut(fill: Fill) -> Fill:
        if not isinstance(fill, tuple):
            return fill
        box: tuple[Any, ...] = (*map(slice, shape), ...)
        kept = np.array(fill, object).reshape(operand.shape)[box]
        return tuple(kept.ravel()) if kept.shape == tuple(shape) else "position"

    later = tuple(map(cut, operand.later))
    return replace(operand, shape=tuple(shape), fill=cut(operand.fill), later=later)
