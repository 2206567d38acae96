"""The hunt through a library: screen each call cheaply, then confirm, shrink and group failures."""

from __future__ import annotations

import itertools
import json
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from refshard_backends._protocol.library import LibraryCall
from refshard_conformance._hunt.causes import same_symptom
from refshard_conformance._hunt.findings import Directory, Finding, HuntReport
from refshard_conformance._hunt.hunter import HuntProgress, _sole_use, check_minutes
from refshard_conformance._judge.known import KnownFailure, load_known_failures
from refshard_conformance._judge.undecided import undecided_hunt
from refshard_conformance._judge.verdict import Outcome, Verdict
from refshard_conformance._library.calls import RemoteLibrary, with_few_devices
from refshard_conformance._run.runner import check_devices, default_jobs, run_on_sessions
from refshard_conformance._workers.session import Launch, Session

_SCREENING_MODES = {"torch": "local"}  # where a backend has a cheaper way to run
_SCREENING_TIMEOUT = 20.0
_MOST_RUNS = 80  # to shrink one finding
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


def shrunk(library: RemoteLibrary, call: LibraryCall, seen: Outcome) -> tuple[LibraryCall, int]:
    """The simplest call that was found to fail in the same way, and how many were tried."""
    tried: set[str] = set()
    smaller = library.smaller(call.id)
    while len(tried) < _MOST_RUNS and (left := [each for each in smaller if each not in tried]):
        tried.add(left[0])
        if same_symptom(library.judge(left[0]), seen):
            call, smaller = library.describe(left[0]), library.smaller(left[0])
    return call, len(tried)


class _Hunt:
    """The state that the workers' threads share. No lock is held while a backend is asked."""

    def __init__(
        self,
        blank: LibraryReport,
        budget: float,
        most: int | None,
        known: Sequence[KnownFailure],
        save: HuntProgress,
        progress: HuntProgress,
    ) -> None:
        self._blank, self._known, self._save, self._progress = blank, known, save, progress
        self._numbers = itertools.count() if most is None else iter(range(most))
        self._budget, self._started = budget, time.monotonic()
        self._saved = self._shown = self._started
        self._lock = threading.RLock()
        self._findings: list[Finding] = []
        self._verdicts: Counter[str] = Counter()
        self._reached: set[str] = set()
        self._decided: set[str] = set()
        self._mirages: Counter[str] = Counter()
        self._skipped = self._shrink_runs = 0
        self._seconds = self._loud_seconds = 0.0

    def report(self) -> LibraryReport:
        """Findings that one known failure explains make one, which the shortest stands for."""
        with self._lock:
            groups: dict[str, list[Finding]] = {}
            for each in self._findings:
                groups.setdefault(each.result.known_as or each.result.id, []).append(each)
            return replace(
                self._blank,
                findings=tuple(sorted(map(_joined, groups.values()), key=lambda f: f.number)),
                summary={verdict.value: self._verdicts[verdict] for verdict in Verdict},
                skipped=self._skipped,
                shrink_runs=self._shrink_runs,
                seconds=time.monotonic() - self._started,
                reached=tuple(sorted(self._reached)),
                decided=tuple(sorted(self._decided)),
            )

    def _publish(self, changed: bool = False) -> None:
        with self._lock:
            now = time.monotonic()
            if changed or now - self._saved > 30:
                self._saved = now
                self._save(self.report())
            if changed or now - self._shown > 0.5:
                self._shown = now
                self._progress(self.report())

    def _count_repeat(self, call: LibraryCall, outcome: Outcome) -> bool:
        with self._lock:
            for at, each in enumerate(self._findings):
                if each.shrunk and _explains(each, call, outcome):
                    self._findings[at] = replace(each, hits=each.hits + 1)
                    return True
        return False

    def _shrunk(self, library: RemoteLibrary, call: LibraryCall, seen: Outcome) -> LibraryCall:
        small, runs = shrunk(library, call, seen)
        with self._lock:
            self._shrink_runs += runs
        return small

    def _record(
        self, screen: RemoteLibrary, real: RemoteLibrary, first: Finding, call: LibraryCall
    ) -> None:
        """Saves a confirmed failure at once, and then what it shrinks to."""
        with self._lock:
            self._findings.append(first)
        self._publish(changed=True)
        finding, seen = first, first.result.outcome
        if seen.verdict in (Verdict.WRONG, Verdict.ERROR):  # each other failure costs a worker
            small = self._shrunk(screen, call, seen)
            outcome = real.judge(small.id)
            if not same_symptom(outcome, seen) and screen is not real:
                small = self._shrunk(real, call, seen)
                outcome = real.judge(small.id)
            if same_symptom(outcome, seen):
                result, script = real.result(small, outcome, self._known), real.script(small.id)
                finding, call = replace(first, result=result, ops=small.ops, script=script), small
        with self._lock:
            self._findings.remove(first)
            if not self._count_repeat(call, finding.result.outcome):
                self._findings.append(replace(finding, shrunk=True))
        self._publish(changed=True)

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
            with self._lock:
                self._mirages[screened.signature] += 1
        if outcome.verdict.is_failure and not self._count_repeat(call, outcome):
            result, script = real.result(call, outcome, self._known), real.script(call.id)
            self._record(screen, real, Finding(result, call.ops, script, call.id, number), call)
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
        with self._lock:
            self._loud_seconds += time.monotonic() - started
        return outcome

    def work(self, screen: RemoteLibrary, real: RemoteLibrary) -> None:
        while (started := time.monotonic()) - self._started < self._budget:
            with self._lock:
                number = next(self._numbers, None)
            if number is None:
                return
            if (drawn := screen.draw(self._blank.seed, number)) is None:
                continue
            function, call_id = drawn
            outcome = self._examine(screen, real, number, call_id)
            with self._lock:
                self._seconds += time.monotonic() - started
                if outcome is None:
                    self._skipped += 1
                    continue
                self._verdicts[outcome.verdict] += 1
                if outcome.verdict is not Verdict.INCONCLUSIVE:
                    self._reached.add(function)
                if outcome.verdict is Verdict.PASS or outcome.verdict.is_failure:
                    self._decided.add(function)
            self._publish()


def _joined(group: Sequence[Finding]) -> Finding:
    first = min(group, key=lambda each: each.number)
    shortest = min(group, key=lambda each: len(each.result.id))
    hits = sum(each.hits for each in group)
    return replace(shortest, original=first.original, number=first.number, hits=hits)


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
        super().__init__(_for_screening(launch))
        self.confirming = Session(launch)

    def __exit__(self, *exception: object) -> None:
        self.confirming.retire()
        self.retire()

    def stop(self) -> None:
        self.confirming.stop()
        super().stop()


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
    check_minutes(minutes)
    directory = None if out is None else Directory(Path(out))
    save = directory.save if directory else lambda report: None
    known = load_known_failures() if known is None else known
    with _sole_use(directory), _Pair(launch) as first:
        catalogue = RemoteLibrary(first).catalogue()
        backend = first.confirming.description
        check_devices(launch, backend)
        blank = LibraryReport(backend, tuple(launch.flags), seed, (), {})
        blank = replace(blank, functions=len(catalogue.functions), note=catalogue.note)
        state = _Hunt(blank, 60 * minutes, cases, known, save, progress or (lambda report: None))
        save(state.report())
        pairs = [first, *(_Pair(launch) for _ in range((jobs or default_jobs(launch)) - 1))]

        def work(pair: Session) -> None:
            assert isinstance(pair, _Pair)
            state.work(RemoteLibrary(pair, screening=True), RemoteLibrary(pair.confirming))

        def stop_all() -> None:
            for pair in pairs:
                pair.stop()

        alarm = threading.Timer(min(60 * minutes, threading.TIMEOUT_MAX), stop_all)
        alarm.start()
        try:
            stopped = run_on_sessions(pairs, work)
        finally:
            alarm.cancel()
        report = state.report()
        report = replace(report, stopped=stopped or undecided_hunt(report.summary))
        save(report)
    return report
