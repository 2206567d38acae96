"""A first, cheap look at many programs: several to a compile, and with cheap code generation.

A pass is taken at its word, and a repeat of a finding is only counted. Any other failure is run
again alone, as `conform` would run it.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace

from refshard_backends import Description, Output, Question, Step
from refshard_conformance._case.features import EMPTY
from refshard_conformance._expect.expectation import Expectation
from refshard_conformance._hunt.causes import Cause, traits_of
from refshard_conformance._judge.rulings import judge_incident, judge_joined
from refshard_conformance._judge.verdict import Outcome, Verdict
from refshard_conformance._workers.process import WorkerLost
from refshard_conformance._workers.session import Session

_FEATURE = "screening"
# What each verdict that loses a whole batch costs, in programs run alone instead of together.
_LOSS = {Verdict.ERROR: 6, Verdict.CRASH: 20, Verdict.TIMEOUT: 100}
_MOST_JOINED = 8  # more would save little, and be spoilt too often
_REMEMBERED = 2000
# JAX's verifier refuses some of these, and can deadlock if it does so among several `shard_map`s.
_HANGS = frozenset({"op:shard_map", EMPTY})


def can_screen(backend: Description) -> bool:
    return {_FEATURE, "program:results"} <= backend.features


def cheaply(backend: Description, expectation: Expectation) -> Expectation:
    """The same case, marked for cheap code generation if the backend has that."""
    if not can_screen(backend):
        return expectation
    case = expectation.case
    return replace(expectation, case=case.replace(config={**case.config, _FEATURE: "on"}))


def joined(questions: Sequence[Question]) -> Question:
    """One question with the outputs of all these, which share their meshes and settings."""
    inputs = tuple(each for question in questions for each in question.inputs)
    steps: list[Step] = []
    outputs: list[Output] = []
    next_input, next_result = 0, len(inputs)
    for question in questions:
        arity, results = len(question.inputs), sum(step.results for step in question.steps)
        number = [
            *range(next_input, next_input + arity),
            *range(next_result, next_result + results),
        ]
        steps += (replace(s, args=tuple(number[n] for n in s.args)) for s in question.steps)
        outputs += (Output(number[each.value], each.sharding) for each in question.wanted)
        next_input, next_result = next_input + arity, next_result + results
    return replace(
        questions[0], inputs=inputs, steps=tuple(steps), out=None, outputs=tuple(outputs)
    )


def run_together(
    session: Session, batch: Sequence[Expectation], timeout: float
) -> list[Outcome] | Outcome:
    """Each case's outcome, from one compile; or the one that came in place of an answer."""
    backend = session.description
    question = joined([cheaply(backend, each).case.question for each in batch])
    try:
        reply = session.ask("run", timeout, question=question)
    except WorkerLost as lost:
        return judge_incident(lost.incident)
    if reply["type"] != "answer" or reply["split"]:
        return judge_joined(batch[0], reply, backend)
    outcomes, first = [], 0
    for each in batch:
        own = range(first, first + len(each.outputs))
        shards = [
            s | {"output": s["output"] - first} for s in reply["shards"] if s["output"] in own
        ]
        outcomes.append(judge_joined(each, reply | {"shards": shards}, backend))
        first = own.stop
    return outcomes


def _evenly(group: list[Expectation]) -> list[list[Expectation]]:
    count = math.ceil(len(group) / _MOST_JOINED)
    return [group[first::count] for first in range(count)]


class Batcher:
    """Says which cases share a compile, and learns which would spoil it for the others."""

    def __init__(self, backend: Description) -> None:
        self._joins = can_screen(backend)
        self._recent: deque[tuple[frozenset[str], int]] = deque(maxlen=_REMEMBERED)
        # For each loud failure's signature: what all its cases had.
        self._common: dict[str, frozenset[str]] = {}

    def note(self, expectation: Expectation, outcome: Outcome, cause: Cause | None = None) -> None:
        traits, signature = traits_of(expectation), outcome.signature
        self._recent.append((traits, _LOSS.get(outcome.verdict, 0)))
        if outcome.verdict in _LOSS:
            telling = traits & cause.common if cause else traits
            self._common[signature] = self._common.get(signature, traits) & telling

    def suspicion(self, expectation: Expectation, spoilt: Outcome) -> int:
        """How much a case has in common with those that failed as its batch did."""
        return len(self._common.get(spoilt.signature, frozenset()) & traits_of(expectation))

    def _is_risky(self, common: frozenset[str]) -> bool:
        alike = [loss for had, loss in self._recent if common <= had]
        return sum(alike) > len(alike) and 5 * len(alike) < len(self._recent)

    def _may_join(self, expectation: Expectation) -> bool:
        case, traits = expectation.case, traits_of(expectation)
        plain = case.jit and len(case.meshes) == 1 and not expectation.may_refuse
        special = {"program:calls", "program:donation", "op:peek"} & expectation.needs
        alike = (common for common in self._common.values() if common <= traits)
        risky = traits >= _HANGS or any(map(self._is_risky, alike))
        return self._joins and plain and not special and not risky

    def batches(self, cases: Sequence[Expectation]) -> list[list[Expectation]]:
        groups: dict[object, list[Expectation]] = defaultdict(list)
        for each in cases:
            shared = each.case.meshes, tuple(sorted(each.case.config.items()))
            groups[shared if self._may_join(each) else each].append(each)
        return [batch for group in groups.values() for batch in _evenly(group)]
