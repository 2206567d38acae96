"""What every hunt does, whatever it searches: keeping time, counting, and saving as it goes."""

from __future__ import annotations

import abc
import contextlib
import itertools
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, TypeVar

from refshard_conformance._case.errors import SetupError
from refshard_conformance._hunt.findings import Directory, Finding, HuntReport
from refshard_conformance._judge.known import KnownFailure, load_known_failures
from refshard_conformance._judge.undecided import undecided_hunt
from refshard_conformance._judge.verdict import Verdict
from refshard_conformance._run.runner import check_devices, default_jobs, run_on_sessions
from refshard_conformance._workers.session import Launch, Session

# Called with the report so far, from any thread, at most a few times a second.
HuntProgress = Callable[[HuntReport], None]

_Report = TypeVar("_Report", bound=HuntReport)

_CLOSING = 0.06  # of the budget
_SAVE_EVERY, _SHOW_EVERY = 30.0, 0.5  # seconds, while only the counts change


@dataclass(frozen=True)
class Terms:
    """What the user asked of a hunt. ``budget`` is in seconds."""

    launch: Launch
    budget: float
    cases: int | None
    jobs: int
    known: Sequence[KnownFailure]
    save: HuntProgress
    progress: HuntProgress


@contextlib.contextmanager
def hunt_terms(
    launch: Launch,
    minutes: float,
    out: str | Path | None,
    cases: int | None,
    jobs: int | None,
    known: Sequence[KnownFailure] | None,
    progress: HuntProgress | None,
) -> Iterator[Terms]:
    """Checks a hunt's arguments and fills in their defaults. It has ``out`` to itself meanwhile."""
    if not 0 < minutes < math.inf:
        raise SetupError(f"a hunt takes a positive number of minutes, not {minutes:g}")
    directory = None if out is None else Directory(Path(out))
    with directory.sole_use() if directory else contextlib.nullcontext():
        yield Terms(
            launch,
            60 * minutes,
            cases,
            jobs or default_jobs(launch),
            load_known_failures() if known is None else known,
            directory.save if directory else lambda report: None,
            progress or (lambda report: None),
        )


class Hunt(abc.ABC, Generic[_Report]):
    """The state that the workers' threads share. No lock is held while a backend is asked.

    Its time runs from when it is made. When that is up, every worker is ended.
    """

    def __init__(self, terms: Terms, blank: _Report) -> None:
        check_devices(terms.launch, blank.backend)
        self.terms, self.blank = terms, blank
        self.lock = threading.RLock()
        self.verdicts: Counter[str] = Counter()
        self.skipped = self.shrink_runs = 0
        self._numbers = itertools.count() if terms.cases is None else iter(range(terms.cases))
        self._started = self._saved = self._shown = time.monotonic()

    @abc.abstractmethod
    def new_session(self) -> Session:
        """For a further worker."""

    @abc.abstractmethod
    def work(self, session: Session) -> None:
        """All that one worker does."""

    @abc.abstractmethod
    def findings(self) -> Sequence[Finding]:
        """Those so far, the smallest first. The caller holds the lock."""

    @property
    def seconds_left(self) -> float:
        return self._started + self.terms.budget - time.monotonic()

    @property
    def is_closing(self) -> bool:
        """Whether the time that is left is kept for the failures already met."""
        return self.seconds_left < _CLOSING * self.terms.budget

    @property
    def time_to_shrink(self) -> float:
        """The seconds that one finding may take."""
        return max(20.0, _CLOSING * self.terms.budget)

    def next_numbers(self, count: int) -> list[int]:
        """The places in the seed's sequence that come next; fewer once the last is reached."""
        with self.lock:
            return list(itertools.islice(self._numbers, count))

    def report(self) -> _Report:
        """Findings that one known failure explains make one, which the smallest stands for."""
        with self.lock:
            kept: dict[object, Finding] = {}
            for each in self.findings():
                key = each.result.known_as or each.result.id
                kept[key] = kept[key].joined_with(each) if key in kept else each
            return replace(
                self.blank,
                findings=tuple(sorted(kept.values(), key=lambda each: each.number)),
                summary={verdict.value: self.verdicts[verdict] for verdict in Verdict},
                skipped=self.skipped,
                shrink_runs=self.shrink_runs,
                seconds=time.monotonic() - self._started,
            )

    def publish(self, changed: bool = False) -> None:
        """Findings are saved whenever they have ``changed``, and mere counts now and then."""
        with self.lock:
            now = time.monotonic()
            if changed or now - self._saved > _SAVE_EVERY:
                self._saved = now
                self.terms.save(self.report())
            if changed or now - self._shown > _SHOW_EVERY:
                self._shown = now
                self.terms.progress(self.report())

    def run(self, first: Session) -> _Report:
        """Hunts with this session and further ones, and saves the last report."""
        self.terms.save(self.report())
        sessions = [first, *(self.new_session() for _ in range(self.terms.jobs - 1))]

        def stop_all() -> None:
            for session in sessions:
                session.stop()

        alarm = threading.Timer(min(self.seconds_left, threading.TIMEOUT_MAX), stop_all)
        alarm.start()
        try:
            stopped = run_on_sessions(sessions, self.work)
        finally:
            alarm.cancel()
        report = self.report()
        report = replace(report, stopped=stopped or undecided_hunt(report.summary))
        self.terms.save(report)
        return report
