"""The hunt through a library: screen each call cheaply, then confirm, shrink and group failures."""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from refshard_backends._protocol.library import LibraryCall
from refshard_conformance._hunt.findings import Finding, HuntReport
from refshard_conformance._hunt.frame import Hunt, HuntProgress, Terms, hunt_terms
from refshard_conformance._judge.known import KnownFailure
from refshard_conformance._judge.verdict import Outcome, Result, Verdict
from refshard_conformance._run.calls import RemoteLibrary, with_few_devices
from refshard_conformance._run.checker import Checker
from refshard_conformance._run.issue import issue_of_call
from refshard_conformance._run.opinions import same_symptom
from refshard_conformance._workers.session import Launch, Session

_SCREENING_MODES = {"torch": "local"}  # where a backend has a cheaper way to run
_SCREENING_TIMEOUT = 20.0
_MIRAGES = 2  # times that an error must fail to be confirmed before it is put down to screening
_LOUD_SHARE = 0.25  # of the time, past which errors wait so that wrong values are still sought


@dataclass(frozen=True)
class LibraryReport(HuntReport):
    """A hunt through a library of so many ``functions``.

    Those ``reached`` were called on sharded operands. The framework refused every call of some,
    and the rest were ``decided``. ``note`` says how much of the library the functions are.
    """

    functions: int = 0
    reached: tuple[str, ...] = ()
    decided: tuple[str, ...] = ()
    note: str = ""

    @property
    def reach(self) -> str:
        counts = f"{len(self.reached)} of {self.functions} reached, {len(self.decided)} of them"
        return f"{counts} with a verdict. {self.note}".strip()

    def summary_json(self) -> str:
        names = ("functions", "reached", "decided", "note")
        library = {name: getattr(self, name) for name in names}
        return (
            json.dumps(json.loads(super().summary_json()) | {"library": library}, indent=1) + "\n"
        )


def _explains(finding: Finding, call: LibraryCall, outcome: Outcome) -> bool:
    """An error is known by its words. A wrong value, by having all that a shrunk finding has."""
    seen = finding.result.outcome
    if outcome.verdict is Verdict.ERROR:
        return same_symptom(seen, outcome)
    return seen.verdict is outcome.verdict and set(finding.result.features) <= set(call.features)


def _for_screening(launch: Launch) -> Launch:
    """The backend's cheap mode, unless the user chose a mode or where the workers run."""
    options = launch.options
    if options.mode or options.processes or options.platform != "cpu" or launch.launchers:
        return launch
    cheap = replace(options, mode=_SCREENING_MODES.get(launch.backend, ""))
    return replace(launch, options=cheap, timeout=min(launch.timeout, _SCREENING_TIMEOUT))


class _Pair(Session):
    """A session that screens, with one that confirms. They stop and end together."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(_for_screening(launch), respawn=True)
        self.confirming = Session(launch, respawn=True)

    def __exit__(self, *exception: object) -> None:
        self.confirming.retire()
        self.retire()

    def stop(self) -> None:
        self.confirming.stop()
        super().stop()


class _LibraryHunt(Hunt[LibraryReport]):
    def __init__(self, terms: Terms, blank: LibraryReport) -> None:
        super().__init__(terms, blank)
        self._findings: list[Finding] = []
        self._reached: set[str] = set()
        self._decided: set[str] = set()
        self._mirages: Counter[str] = Counter()
        self._seconds = self._loud_seconds = 0.0

    def new_session(self) -> Session:
        return _Pair(self.terms.launch)

    def findings(self) -> list[Finding]:
        return sorted(self._findings, key=lambda each: len(each.result.id))

    def report(self) -> LibraryReport:
        with self.lock:
            reached, decided = tuple(sorted(self._reached)), tuple(sorted(self._decided))
            return replace(super().report(), reached=reached, decided=decided)

    def _count_repeat(self, call: LibraryCall, outcome: Outcome) -> bool:
        with self.lock:
            for at, each in enumerate(self._findings):
                if each.shrunk and _explains(each, call, outcome):
                    self._findings[at] = replace(each, hits=each.hits + 1)
                    return True
        return False

    def _shrunk(
        self, screen: RemoteLibrary, real: RemoteLibrary, call: LibraryCall, seen: Outcome
    ) -> tuple[LibraryCall, Outcome]:
        """A simpler call that fails alike with no corner cut, and how it does."""
        for library in dict.fromkeys((screen, real)):
            seconds = min(self.time_to_shrink, self.seconds_left) / 2
            small, outcome, runs = library.shrunk(call, seen, seconds)
            with self.lock:
                self.shrink_runs += runs
            if library is not real:
                outcome = real.judge(small.id)
            if same_symptom(outcome, seen):
                return small, outcome
        return call, seen

    def _record(
        self, screen: RemoteLibrary, real: RemoteLibrary, first: Finding, call: LibraryCall
    ) -> None:
        """Saves a confirmed failure at once, and then what it shrinks to."""
        with self.lock:
            self._findings.append(first)
        self.publish(changed=True)
        outcome = first.result.outcome
        if outcome.verdict is not Verdict.TIMEOUT:
            call, outcome = self._shrunk(screen, real, call, outcome)
        checker, script = Checker(real.session, self.terms.known), real.script(call.id)
        result, issue = checker.result_of_call(call, outcome, is_shrunk=True), None
        if result.is_new_failure:
            issue = issue_of_call(self.blank.backend, call, result, script)
        small = replace(first, result=result, ops=call.ops, script=script, shrunk=True, issue=issue)
        with self.lock:
            self._findings.remove(first)
            if not self._count_repeat(call, outcome):
                self._findings.append(small)
        self.publish(changed=True)

    def _follow_up(
        self,
        screen: RemoteLibrary,
        real: RemoteLibrary,
        number: int,
        call: LibraryCall,
        screened: Outcome,
    ) -> Outcome:
        """The verdict on a call that failed its screening. A new failure is recorded."""
        outcome = screened if screen is real else real.judge(call.id)
        if not same_symptom(outcome, screened):
            screen = real
            with self.lock:
                self._mirages[screened.signature] += 1
        if outcome.verdict.is_failure and not self._count_repeat(call, outcome):
            result = Result(call.id, outcome, (), call.features)
            first = Finding(result, call.ops, real.script(call.id), call.id, number)
            self._record(screen, real, first, call)
        return outcome

    def _examine(
        self, screen: RemoteLibrary, real: RemoteLibrary, number: int, call_id: str
    ) -> Outcome | None:
        """None for a call whose error, seen only while screening, was not looked into."""
        call = screen.describe(call_id)
        screen = screen if call.screenable else real
        outcome = screen.judge(call.id)
        if not outcome.verdict.is_failure or self._count_repeat(call, outcome):
            return outcome
        if outcome.verdict is Verdict.WRONG or screen is real:
            return self._follow_up(screen, real, number, call, outcome)
        is_late = self._loud_seconds > _LOUD_SHARE * max(self._seconds, 60)
        if is_late or self._mirages[outcome.signature] >= _MIRAGES:
            return None
        started = time.monotonic()
        outcome = self._follow_up(screen, real, number, call, outcome)
        with self.lock:
            self._loud_seconds += time.monotonic() - started
        return outcome

    def work(self, session: Session) -> None:
        assert isinstance(session, _Pair)
        screen, real = RemoteLibrary(session, screening=True), RemoteLibrary(session.confirming)
        while not self.is_closing and (numbers := self.next_numbers(1)):
            started = time.monotonic()
            if (drawn := screen.draw(self.blank.seed, numbers[0])) is None:
                continue
            function, call_id = drawn
            outcome = self._examine(screen, real, numbers[0], call_id)
            with self.lock:
                self._seconds += time.monotonic() - started
                if outcome is None:
                    self.skipped += 1
                    continue
                self.verdicts[outcome.verdict] += 1
                if outcome.verdict is not Verdict.INCONCLUSIVE:
                    self._reached.add(function)
                if outcome.verdict is Verdict.PASS or outcome.verdict.is_failure:
                    self._decided.add(function)
            self.publish()


def hunt_library(
    launch: Launch | None = None,
    *,
    minutes: float = 10.0,
    seed: int = 0,
    out: str | Path | None = None,
    cases: int | None = None,
    jobs: int | None = None,
    known: Sequence[KnownFailure] | None = None,
    progress: HuntProgress | None = None,
) -> LibraryReport:
    """`hunt`, over the framework's own functions, each held to its run on one device."""
    launch = with_few_devices(launch or Launch())
    with (
        hunt_terms(launch, minutes, out, cases, jobs, known, progress) as terms,
        _Pair(launch) as first,
    ):
        catalogue = RemoteLibrary(first).catalogue()
        blank = LibraryReport(first.confirming.description, tuple(launch.flags), seed, (), {})
        blank = replace(blank, functions=len(catalogue.functions), note=catalogue.note)
        return _LibraryHunt(terms, blank).run(first)
