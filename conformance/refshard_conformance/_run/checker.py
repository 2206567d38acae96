"""From one run of a case to a result that can be trusted: second opinions before any blame."""

from __future__ import annotations

import dataclasses
import time
from collections import Counter
from collections.abc import Sequence

from refshard_backends._protocol.library import LibraryCall
from refshard_conformance._expect.expectation import Expectation
from refshard_conformance._judge.known import KnownFailure
from refshard_conformance._judge.records import Record, shipped_records
from refshard_conformance._judge.rulings import judge_unrepeated
from refshard_conformance._judge.verdict import Outcome, Result, Verdict
from refshard_conformance._run.calls import RemoteLibrary
from refshard_conformance._run.excuses import Excuses
from refshard_conformance._run.opinions import second_opinion
from refshard_conformance._workers.session import Session

__all__ = ["Checker", "second_opinion"]

# A fresh worker costs seconds, so a backend that fails everywhere is rechecked only in part.
_RECHECKS_PER_KIND = 2
_RECHECKS = 20
_HISTORY_SEARCHES = 2


class Checker:
    """Runs cases in one session, matches failures with known ones, and repeats new ones."""

    def __init__(
        self,
        session: Session,
        known: Sequence[KnownFailure] = (),
        records: Sequence[Record] | None = None,
    ) -> None:
        self.session = session
        self.known = known
        self._excuses = Excuses(session, known, shipped_records() if records is None else records)
        self._rechecks: Counter[tuple[str, Verdict, str]] = Counter()
        self._searches = 0

    def looks_like(self, expectation: Expectation, outcome: Outcome) -> str | None:
        """A guess at `known_as` that costs no run, and excuses nothing."""
        matching = self._excuses.matching(self.known, expectation, outcome)
        return matching[0].name if matching else None

    def known_as(
        self, expectation: Expectation, outcome: Outcome, *, is_shrunk: bool = False
    ) -> str | None:
        excuse = self._excuses.find(expectation, outcome, is_shrunk=is_shrunk)
        return excuse.name if excuse else None

    def result_of_call(
        self, call: LibraryCall, outcome: Outcome, *, is_shrunk: bool = False
    ) -> Result:
        """A library call's outcome, with the known failure that it is."""
        excuse = self._excuses.find_for_call(call, outcome, is_shrunk=is_shrunk)
        return Result(call.id, outcome, (), call.features, excuse.name if excuse else None)

    def check(self, case: Expectation | LibraryCall, *, recheck: bool = True) -> Result:
        if isinstance(case, Expectation):
            return self._check_case(case, recheck)
        started = time.monotonic()
        result = self.result_of_call(case, RemoteLibrary(self.session).judge(case.id))
        return dataclasses.replace(result, seconds=time.monotonic() - started)

    def _check_case(self, expectation: Expectation, recheck: bool) -> Result:
        started, earlier = time.monotonic(), self.session.history
        ran_before = len(earlier)
        outcome = self.session.run(expectation)
        excuse = self._excuses.recorded(expectation, outcome)
        if excuse is None:  # a failure that is recorded had its second opinion then
            outcome = second_opinion(self.session, expectation, outcome, self.known)
            excuse = self._excuses.find(expectation, outcome)
        if outcome.verdict.is_failure:
            outcome = dataclasses.replace(outcome, rule=outcome.rule or expectation.rule)
        result = Result(
            id=expectation.case.id,
            outcome=outcome,
            rules=tuple(sorted(expectation.rules)),
            features=tuple(sorted(expectation.features)),
            known_as=excuse.name if excuse else None,
            seconds=time.monotonic() - started,
            by_record=bool(excuse and excuse.by_record),
        )
        if recheck and result.is_new_failure:
            return self._recheck(expectation, result, earlier[:ran_before])
        return result

    def _fails_after(self, earlier: Sequence[Expectation], expectation: Expectation) -> bool:
        self.session.renew()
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
        self.session.renew()
        return earlier
