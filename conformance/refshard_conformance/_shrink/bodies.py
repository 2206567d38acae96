"""Edits that take a transform off its body, or make a transform smaller."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from random import Random

import numpy as np

import refshard as rs
from refshard_backends import Output, Sharding, Step
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._generate.programs import with_outputs
from refshard_conformance._generate.transforming import TRANSFORMS, with_random_outputs
from refshard_conformance._shrink.edits import Flow, bodies_of, put, with_flow, with_params

_TRANSFORMS = ("vmap", "scan", "cond", "while_loop", "remat", "vjp", "jvp")
_DRAWS = 3  # of a transform around a smaller body


def _inlined(flow: Flow, at: int, inside: Flow) -> Flow:
    """With a body's steps in place of its step, number ``at``. Spare results repeat the last."""
    step, results = list(flow.numbered())[at]
    added = sum(each.results for each in inside.steps)
    names = [
        *step.args[len(step.args) - inside.arity :],
        *range(results.start, results.start + added),
    ]
    inside = inside.renumbered(names.__getitem__)

    def number(old: int) -> int:
        if old in results:
            return inside.results[min(old - results.start, len(inside.results) - 1)]
        return old if old < results.start else old + added - len(results)

    rest = flow.renumbered(number)
    return replace(rest, steps=put(rest.steps, at, *inside.steps))


def inlinings(flow: Flow) -> Iterator[Flow]:
    """With each transform in turn replaced by one run of its body."""
    for at, step in enumerate(flow.steps):
        for name in bodies_of(step) if step.op in _TRANSFORMS else ():
            if name != "condition":
                yield _inlined(flow, at, Flow.of_body(step, name)).pruned()


def _first_slice(x: Operand, dim: int) -> Operand:
    fill, sharding = x.fill, x.sharding or Sharding()
    if isinstance(fill, tuple):
        fill = tuple(np.array(fill, object).reshape(x.shape).take([0], dim).ravel())
    return Operand(
        x.dtype, put(x.shape, dim), replace(sharding, spec=put(sharding.spec, dim)), fill
    )


def _sliced_dimensions(step: Step) -> dict[int, int]:
    """For each value of which the step gives its body a slice: along which dimension."""
    if step.op == "scan":
        rows = step.args[step.params["carried"] :][: step.params["scanned"]]
        return dict.fromkeys(rows, 0)
    pairs = zip(step.args, step.params["in_axes"], strict=True) if step.op == "vmap" else ()
    return {value: dim for value, dim in pairs if dim is not None}


def unwrapped(case: Case) -> Iterator[tuple[Step, Case]]:
    """If the last step is a transform: it, and the case with one run of its body in its place."""
    if not case.steps or (step := case.steps[-1]).op not in _TRANSFORMS:
        return
    dims, flow = _sliced_dimensions(step), Flow.of_case(case)
    inputs = [_first_slice(x, dims[n]) if n in dims else x for n, x in enumerate(case.inputs)]
    first = list(flow.numbered())[-1][1].start
    for name in set(bodies_of(step)) - {"condition"}:
        inside = Flow.of_body(step, name)
        for result in dict.fromkeys(inside.results):
            one = replace(inside, results=(result,))
            bare = with_outputs(case.replace(inputs=tuple(inputs)), [Output(first)])
            yield step, with_flow(bare, _inlined(Flow.of_case(bare), len(flow.steps) - 1, one))


def under_output_shardings(case: Case) -> Iterator[Case]:
    """As it is, and with a few shardings of its outputs."""
    yield case
    for draw in range(_DRAWS):
        with contextlib.suppress(InvalidCase):
            yield with_random_outputs(Random(draw), case)


def wrapped_like(step: Step, case: Case) -> Iterator[Case]:
    """The case under a few transforms of this step's kind."""
    for draw in range(_DRAWS):
        with contextlib.suppress(InvalidCase, rs.ShardingError):
            rng = Random(draw)
            yield with_random_outputs(rng, TRANSFORMS[step.op](rng, case))


def without_an_argument(step: Step) -> Iterator[Step]:
    """Less one operand that the step's bodies do not use."""
    if step.op not in (*_TRANSFORMS, "shard_map") or len(step.args) == 1:
        return
    flows = {name: Flow.of_body(step, name) for name in bodies_of(step)}
    arity, params = flows["body"].arity, step.params
    wrt = np.atleast_1d(params.get("wrt", ())).tolist()
    carried = step.results if step.op == "while_loop" else params.get("carried", 0)
    used = set(wrt).union(range(carried), *(flow.live() for flow in flows.values()))
    for unused in sorted(set(range(arity)) - used):
        changes: dict[str, object] = {
            name: flow.only(flow.live().union(range(arity)) - {unused}).body
            for name, flow in flows.items()
        }
        changes |= {n: put(params[n], unused) for n in ("in_axes", "in_specs") if n in params}
        if wrt:
            numbers = tuple(n - 1 if n > unused else n for n in wrt)
            changes["wrt"] = numbers if len(numbers) > 1 else numbers[0]
        if unused < carried + params.get("scanned", 0):
            changes["scanned"] = params["scanned"] - 1
        place = len(step.args) - arity + unused
        yield replace(with_params(step, **changes), args=put(step.args, place))
