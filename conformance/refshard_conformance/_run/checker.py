"""From one run of a case to a result that can be trusted: second opinions before any blame."""

from __future__ import annotations

import dataclasses
import time
from collections import Counter
from collections.abc import Sequence

from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._expect.expectation import Expectation, expect
from refshard_conformance._generate.family import Target
from refshard_conformance._judge.controls import CONTROLS, unsharded
from refshard_conformance._judge.known import KnownFailure
from refshard_conformance._judge.rulings import judge_beside_unsharded, judge_unrepeated
from refshard_conformance._judge.verdict import Outcome, Result, Verdict
from refshard_conformance._workers.session import Session

# A fresh worker costs seconds, so a backend that fails everywhere is rechecked only in part.
_RECHECKS_PER_KIND = 2
_RECHECKS = 20
_HISTORY_SEARCHES = 2


def second_opinion(session: Session, expectation: Expectation, outcome: Outcome) -> Outcome:
    """Runs a failed computation again on one device, to learn whether sharding is to blame."""
    if not (outcome.verdict.is_failure and expectation.computes) or expectation.refusal:
        return outcome
    try:
        control = expect(unsharded(expectation.case))
    except InvalidCase:
        return outcome
    return judge_beside_unsharded(outcome, session.run(control))


class Checker:
    """Runs cases in one session, matches failures with known ones, and repeats new ones."""

    def __init__(self, session: Session, known: Sequence[KnownFailure] = ()) -> None:
        self.session = session
        self.known = known
        self._rechecks: Counter[tuple[str, Verdict, str]] = Counter()
        self._searches = 0

    def known_as(self, expectation: Expectation, outcome: Outcome) -> str | None:
        backend = self.session.description
        matching = [each for each in self.known if each.matches(expectation, outcome, backend)]
        matching.sort(key=lambda each: each.witness != expectation.case.id)  # its own entry first
        return next((each.name for each in matching if self._is_cause(each, expectation)), None)

    def _is_cause(self, entry: KnownFailure, expectation: Expectation) -> bool:
        """Whether nothing new fails once the entry's cause is taken out of the case."""
        if not entry.control:
            return True
        case = CONTROLS[entry.control](expectation.case)
        if case == expectation.case:
            return False
        try:
            control = expect(case, Target.of(self.session.description).processes)
        except InvalidCase:
            return True
        outcome = second_opinion(self.session, control, self.session.run(control))
        return not outcome.verdict.is_failure or self.known_as(control, outcome) is not None

    def check(self, expectation: Expectation, *, recheck: bool = True) -> Result:
        started, earlier = time.monotonic(), self.session.history
        ran_before = len(earlier)
        outcome = second_opinion(self.session, expectation, self.session.run(expectation))
        if outcome.verdict.is_failure:
            outcome = dataclasses.replace(outcome, rule=outcome.rule or expectation.rule)
        result = Result(
            id=expectation.case.id,
            outcome=outcome,
            rules=tuple(sorted(expectation.rules)),
            features=tuple(sorted(expectation.features)),
            known_as=self.known_as(expectation, outcome),
            seconds=time.monotonic() - started,
        )
        if recheck and result.is_new_failure:
            return self._recheck(expectation, result, earlier[:ran_before])
        return result

    def _fails_after(self, earlier: Sequence[Expectation], expectation: Expectation) -> bool:
        self.session.retire()
        for each in earlier:
            self.session.run(each)
        return self.session.run(expectation).verdict.is_failure

    def _recheck(
        self, expectation: Expectation, result: Result, earlier: list[Expectation]
    ) -> Result:
        """Repeats a new failure in a fresh worker; if it passes there, suspects ``earlier``."""
        kind = result.family, result.verdict, result.outcome.signature
        spent = self._rechecks[kind] >= _RECHECKS_PER_KIND or self._rechecks.total() >= _RECHECKS
        if spent:
            return result
        self._rechecks[kind] += 1
        if self._fails_after([], expectation):
            return dataclasses.replace(result, repeated=True)
        history = self._find_history(earlier, expectation)
        outcome = result.outcome if history else judge_unrepeated(result.outcome)
        ids = tuple(each.case.id for each in history)
        return dataclasses.replace(result, outcome=outcome, repeated=False, history=ids)

    def _find_history(
        self, earlier: list[Expectation], expectation: Expectation
    ) -> list[Expectation]:
        """Earlier cases that bring the failure about, halved for as long as one half does."""
        self._searches += 1
        if not earlier or self._searches > _HISTORY_SEARCHES:
            return []
        if not self._fails_after(earlier, expectation):
            return []
        while len(earlier) > 1:
            halves = earlier[len(earlier) // 2 :], earlier[: len(earlier) // 2]
            guilty = next((half for half in halves if self._fails_after(half, expectation)), None)
            if guilty is None:
                break
            earlier = guilty
        self.session.retire()
        return earlier
