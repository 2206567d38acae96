"""A hunt: each worker searches or shrinks, as the shares of the time allow."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from refshard_backends import Description
from refshard_conformance._case.errors import SetupError
from refshard_conformance._expect.expectation import Expectation
from refshard_conformance._hunt.causes import Cause, Steering, ops_of, telling_traits, traits_of
from refshard_conformance._hunt.examination import examined
from refshard_conformance._hunt.findings import Finding, HuntReport
from refshard_conformance._hunt.frame import Hunt, HuntProgress, Terms, hunt_terms
from refshard_conformance._hunt.generator import BLOCK, Generator
from refshard_conformance._hunt.screening import Batcher, can_screen, cheaply, run_together
from refshard_conformance._judge.known import KnownFailure
from refshard_conformance._judge.verdict import OWN_ERROR, Outcome, Result, Verdict, names_its_cause
from refshard_conformance._run.checker import Checker, second_opinion
from refshard_conformance._run.excuses import has_several_ops
from refshard_conformance._run.opinions import same_symptom
from refshard_conformance._run.script import script_of
from refshard_conformance._shrink.shrinker import Shrinker
from refshard_conformance._workers.session import Launch, Session

_SPARE = 0.08  # shrinking's share of the time, below which it looks into repeats and known ones
_TURN = 5.0  # seconds that a worker shrinks before it chooses again
_SETTLING, _SETTLING_RUNS = 3.0, 80  # to confirm and examine a new finding: seconds, or cases
_MOST_RUNS = 200  # for one finding
_HISTORY = 16  # earlier cases, among which the cause of an unrepeatable failure is sought
_ENDS_WORKER = (Verdict.CRASH, Verdict.TIMEOUT)


class _Sighting(NamedTuple):
    """How a case came out, and the cause met earlier that this looks like, if any."""

    outcome: Outcome
    like: Cause | None = None
    is_repeat: bool = False  # the likeness is trusted, so the failure is only counted


def _is_bare(shrinker: Shrinker) -> bool:
    """Whether the case is down to the ops at fault, so that a known failure can be recognised."""
    return shrinker.is_cut or not has_several_ops(shrinker.best.case)


def _urgency(cause: Cause) -> float:
    """The share of the time up to which shrinking goes on for this cause's sake."""
    if cause.finding.result.known_as is not None:
        return _SPARE
    return 0.24 if _is_bare(cause.shrinker) else 0.4


class _ProgramHunt(Hunt[HuntReport]):
    def __init__(self, terms: Terms, backend: Description, seed: int) -> None:
        super().__init__(terms, HuntReport(backend, tuple(terms.launch.flags), seed, (), {}))
        self._launch, self._known = terms.launch, terms.known
        self._generator = Generator(backend, seed)
        self._causes: list[Cause] = []
        self._steering, self._batcher = Steering(), Batcher(backend)
        self._block = BLOCK if can_screen(backend) else 1
        self._searching = self._shrinking = self._passing = 0.0  # seconds
        self._closing = False

    def new_session(self) -> Session:
        return Session(self._launch, respawn=True)

    # What has been found

    def findings(self) -> list[Finding]:
        causes = sorted(self._causes, key=lambda each: each.size)
        return [replace(each.finding, hits=each.hits) for each in causes]

    def _regroup(self, cause: Cause) -> None:
        """Merges a cause that has shrunk with those that it now looks like. The smaller stays."""
        for other in [each for each in self._causes if each is not cause and not each.busy]:
            pairs = sorted([(cause, other), (other, cause)], key=lambda pair: pair[0].size)
            if any(a.is_same_as(b) for a, b in pairs):
                cause, gone = pairs[0]
                cause.absorb(gone.hits, gone.common)
                cause.finding = cause.finding.joined_with(gone.finding)
                self._causes.remove(gone)

    # Asking the backend

    @property
    def _usual(self) -> float:
        """The seconds that a passing case takes."""
        return self._passing / (self.verdicts[Verdict.PASS] or 1)

    @property
    def _patience(self) -> float:
        """After this long a case is suspected of hanging. Only the full time-out convicts it."""
        return min(self._launch.timeout, max(5.0, 50 * self._usual))

    def _opinion(self, session: Session, expectation: Expectation, outcome: Outcome) -> Outcome:
        """From a control in cheap code. A new finding gets one under its own settings too."""
        cheap = cheaply(session.description, expectation)
        return second_opinion(session, cheap, outcome, self._known)

    def _result(
        self, session: Session, shrinker: Shrinker, outcome: Outcome, *, is_last: bool = False
    ) -> Result:
        """To excuse a wrong value is to cut it down, so that waits until shrinking has done so."""
        expectation, is_bare = shrinker.best, _is_bare(shrinker)
        known = self._known if is_bare or is_last or names_its_cause(outcome) else ()
        return Result(
            id=expectation.case.id,
            outcome=replace(outcome, rule=outcome.rule or expectation.rule),
            rules=tuple(sorted(expectation.rules)),
            features=tuple(sorted(expectation.features)),
            known_as=Checker(session, known).known_as(
                cheaply(session.description, expectation), outcome, is_shrunk=is_bare
            ),
        )

    def _script(self, session: Session, expectation: Expectation, outcome: Outcome) -> str | None:
        timeout = self._launch.timeout if outcome.verdict is Verdict.TIMEOUT else None
        return script_of(session, expectation, outcome, timeout)

    # Searching

    def _search(self, session: Session, numbers: Sequence[int]) -> None:
        """Draws these cases, and screens those together that can be."""
        started = time.monotonic()
        drawn = {self._generator.case(number): number for number in numbers}
        with self.lock:
            kept = [e for e, n in drawn.items() if not self._steering.skips(n, e, self._causes)]
            self.skipped += len(drawn) - len(kept)
            self._searching += time.monotonic() - started
            batches = self._batcher.batches(kept)
        for batch in batches:
            while batch:
                batch = self._screen(session, batch, drawn)

    def _screen(
        self, session: Session, batch: list[Expectation], numbers: Mapping[Expectation, int]
    ) -> list[Expectation]:
        """Judges a batch. If a case spoils it, seeks that one, and returns those that are left."""
        if len(batch) == 1:
            self._judge(session, numbers[batch[0]], batch[0])
            return []
        started = time.monotonic()
        screened = run_together(session, batch, self._patience)
        spent = time.monotonic() - started
        if not isinstance(screened, Outcome):
            for each, outcome in zip(batch, screened, strict=True):
                self._judge(session, numbers[each], each, outcome, spent / len(batch))
            return []
        checker = Checker(session, self._known)
        with self.lock:
            left = sorted(batch, key=lambda each: self._batcher.suspicion(each, screened))
        left.sort(key=lambda each: checker.looks_like(each, screened) is not None)
        while left:
            each = left.pop()
            if not self._judge(session, numbers[each], each, spoilt=spent):
                return left
        with self.lock:  # they fail only together
            self._searching += spent
        return []

    def _sighting(self, session: Session, expectation: Expectation, outcome: Outcome) -> _Sighting:
        if not outcome.verdict.is_failure:
            return _Sighting(outcome)
        guess = Checker(session, self._known).looks_like(expectation, outcome)
        result = Result("", outcome, known_as=guess)
        with self.lock:
            like = next((c for c in self._causes if c.explains(expectation, result)), None)
        return _Sighting(outcome, like, is_repeat=like is not None and not self._doubts(outcome))

    def _verified(self, session: Session, expectation: Expectation, first: Outcome) -> _Sighting:
        """Cheap code is believed on a pass or a repeat. Else the case runs again as it is."""
        seen = self._sighting(session, expectation, first)
        was_cheap = can_screen(self.blank.backend)
        if not was_cheap or first.verdict is Verdict.PASS or seen.is_repeat:
            return seen
        return self._sighting(session, expectation, session.run(expectation, self._patience))

    def _judge(
        self,
        session: Session,
        number: int,
        expectation: Expectation,
        screened: Outcome | None = None,
        spent: float = 0.0,
        spoilt: float = 0.0,
    ) -> bool:
        """Counts one case, and says whether it got an answer.

        Screening has ``spent`` some seconds on it. If it gets none, it ``spoilt`` so many more.
        """
        started = time.monotonic() - spent
        outcome = screened or session.run(cheaply(session.description, expectation), self._patience)
        is_answered = outcome.verdict in (Verdict.PASS, Verdict.WRONG)
        if not is_answered:
            started -= spoilt
        outcome, old, is_repeat = self._verified(session, expectation, outcome)
        new = None
        if outcome.signature == OWN_ERROR:
            raise SetupError(f"{outcome.diagnosis}, on {expectation.case.id}")
        if old and is_repeat:
            self._count_repeat(session, old, expectation, outcome)
        elif outcome.verdict.is_failure:
            outcome = self._second_look(session, expectation, outcome)
            if outcome.verdict.is_failure:
                new = self._cause(session, number, expectation, outcome)
        seconds = time.monotonic() - started
        with self.lock:
            self.verdicts[outcome.verdict] += 1
            self._searching += seconds
            if outcome.verdict is Verdict.PASS:
                self._passing += seconds
            self._steering.note(expectation, seconds, old)
            self._batcher.note(expectation, outcome, old or new)
        del session.history[:-_HISTORY]
        if new and old:  # it is listed only if it still looks different with fewer ops
            self._shrink(session, new)
        elif new:
            self._record(session, new)
        self.publish()
        return is_answered

    def _doubts(self, outcome: Outcome) -> bool:
        """Whether to look behind a failure that seems a repeat. It may hide another defect."""
        cheap = outcome.verdict not in _ENDS_WORKER
        return cheap and not names_its_cause(outcome) and self._share < _SPARE

    def _count_repeat(
        self, session: Session, cause: Cause, expectation: Expectation, outcome: Outcome
    ) -> None:
        with self.lock:
            cause.absorb(1, traits_of(expectation))
        if not session.has_workers:
            session.start()  # now, so that its cost falls on this cause

    def _second_look(self, session: Session, expectation: Expectation, outcome: Outcome) -> Outcome:
        if outcome.verdict is Verdict.TIMEOUT and self._patience < self._launch.timeout:
            outcome = session.run(expectation)
        return self._opinion(session, expectation, outcome)

    def _cause(
        self, session: Session, number: int, expectation: Expectation, outcome: Outcome
    ) -> Cause:
        case, shrinker = expectation.case, Shrinker(expectation, self._generator.admit)
        result = self._result(session, shrinker, outcome)
        finding = Finding(result, ops_of(case), None, case.id, number)
        entry = next((each for each in self._known if each.name == result.known_as), None)
        return Cause(shrinker, expectation, finding, telling_traits(expectation, entry), busy=True)

    def _record(self, session: Session, cause: Cause) -> None:
        """It is saved at once, and its script as soon as there is a worker to write it."""
        with self.lock:
            self._causes.append(cause)
        self.publish(changed=True)
        script = self._script(session, cause.expectation, cause.finding.result.outcome)
        cause.finding, cause.busy = replace(cause.finding, script=script), False
        self.publish(changed=cause.finding.result.is_new_failure)

    # Shrinking

    @property
    def _share(self) -> float:
        """Shrinking's share of the time. Where its runs are screened, less goes as far."""
        share = self._shrinking / (self._shrinking + self._searching or 1)
        return share * 2 if can_screen(self.blank.backend) else share

    @property
    def _owed(self) -> float:
        """The seconds that each worker needs to settle the new findings, with no more shrinking."""
        with self.lock:
            count = sum(c.finding.result.is_new_failure and not c.settled for c in self._causes)
        return max(_SETTLING, _SETTLING_RUNS * self._usual) * math.ceil(count / self.terms.jobs)

    def _is_due(self, cause: Cause) -> bool:
        """Whether it is shrinking's turn, or time is running out for this cause."""
        needed = min(1.5 * self._owed + _SETTLING, self.terms.budget / 6)
        is_pressing = cause.finding.result.is_new_failure and self.seconds_left < needed
        return self._closing or is_pressing or self._share < _urgency(cause)

    def _claim(self) -> Cause | None:
        """The cause to shrink next, if one is due."""
        with self.lock:
            waiting = [c for c in self._causes if not (c.busy or c.settled)]
            first = max(waiting, key=lambda c: (_urgency(c), not c.shrinker.is_cut), default=None)
            if first is None or not self._is_due(first):
                return None
            first.busy = True
            return first

    def _shrink(self, session: Session, cause: Cause) -> None:
        """One turn. It ends early once the ops are cut down, when a repeat can be recognised."""
        started, shrinker = time.monotonic(), cause.shrinker
        outcome, phase = cause.finding.result.outcome, (_is_bare(shrinker), shrinker.is_cut)
        allowed = self.time_to_shrink - cause.seconds
        screens = can_screen(session.description) and outcome.verdict is not Verdict.TIMEOUT
        done = is_late = False
        while not done and time.monotonic() - started < _TURN:
            if (_is_bare(shrinker), shrinker.is_cut) != phase:
                break
            if is_late := self.seconds_left < self._owed:
                break
            candidate = shrinker.propose()
            if candidate is not None:
                asked = cheaply(session.description, candidate) if screens else candidate
                tried = session.run(asked, self._patience)
                if same_symptom(tried, outcome):  # it may have slipped into an unsharded fault
                    tried = self._opinion(session, candidate, tried)
                if same_symptom(tried, outcome):
                    outcome = tried
                    shrinker.accept(candidate)
                with self.lock:
                    self.shrink_runs += 1
            spent = shrinker.runs >= _MOST_RUNS or time.monotonic() - started > allowed
            done = shrinker.is_done or spent
        if screens and shrinker.best is not cause.expectation:
            confirmed = session.run(shrinker.best, self._patience)
            if not same_symptom(confirmed, outcome):  # it needs the cheap code, so it is no finding
                shrinker.best, done = cause.expectation, True
                confirmed = cause.finding.result.outcome
            outcome = confirmed
        finding = replace(self._updated(session, cause, outcome, done or is_late), shrunk=done)
        is_news = cause.finding.result.is_new_failure or finding.result.is_new_failure
        with self.lock:
            cause.seconds += time.monotonic() - started
            self._shrinking += time.monotonic() - started
            cause.expectation, cause.finding, cause.busy = shrinker.best, finding, False
            cause.settled = done or is_late
            cause.common &= traits_of(shrinker.best)
            self._causes = [each for each in self._causes if each is not cause]
            if finding.result.verdict.is_failure:
                self._causes.append(cause)
                self._regroup(cause)
        self.publish(changed=is_news)

    def _updated(self, session: Session, cause: Cause, outcome: Outcome, done: bool) -> Finding:
        """The finding for the smallest case so far. The last one is checked as `conform` would."""
        shrinker, finding = cause.shrinker, cause.finding
        if done and outcome.verdict is Verdict.TIMEOUT and shrinker.best is not shrinker.first:
            outcome = session.run(shrinker.best)  # it may only have outlasted our patience
            if outcome.verdict is not Verdict.TIMEOUT:
                shrinker.best, outcome = shrinker.first, session.run(shrinker.first)
        best = shrinker.best
        if done or best is not cause.expectation or finding.script is None:
            result = self._result(session, shrinker, outcome, is_last=done)
            script = self._script(session, best, outcome)
            finding = replace(finding, result=result, ops=ops_of(best.case), script=script)
        if done and finding.result.is_new_failure:
            finding = replace(finding, result=self._confirmed(session, best, finding.result))
        if done and finding.result.verdict.is_failure:
            finding = examined(session, best, finding, self._known)
        return finding

    def _confirmed(self, session: Session, expectation: Expectation, seen: Result) -> Result:
        if seen.verdict in _ENDS_WORKER and session.history:
            session.renew()
        del session.history[:-_HISTORY]
        fresh = not session.history
        again = Checker(session, self._known).check(expectation, recheck=not fresh)
        if again.verdict.is_failure:
            return replace(again, repeated=True) if fresh else again
        # A time-out that does not repeat was the machine's; a wrong value never is.
        cleared = again.verdict is Verdict.INCONCLUSIVE or seen.verdict is Verdict.TIMEOUT
        return again if cleared else replace(seen, repeated=False)

    def work(self, session: Session) -> None:
        session.description  # noqa: B018  (starting is no part of a case's time)
        while True:
            if cause := self._claim():
                self._shrink(session, cause)
            elif self._closing:
                return
            else:
                with self.lock:
                    numbers = [] if self.is_closing else self.next_numbers(self._block)
                    self._closing |= not numbers
                self._search(session, numbers)


def hunt(
    launch: Launch | None = None,
    *,
    minutes: float = 10.0,
    seed: int = 0,
    out: str | Path | None = None,
    cases: int | None = None,
    jobs: int | None = None,
    known: Sequence[KnownFailure] | None = None,
    progress: HuntProgress | None = None,
) -> HuntReport:
    """Runs random programs on a backend for ``minutes``, or until it has drawn ``cases`` of them.

    Findings are saved in the directory ``out`` as they come. ``known`` only marks them, and
    defaults to the shipped known failures. Raises `SetupError` if nothing can be run. Ctrl-C gives
    the report so far.
    """
    launch = launch or Launch()
    with (
        hunt_terms(launch, minutes, out, cases, jobs, known, progress) as terms,
        Session(launch, respawn=True) as first,
    ):
        return _ProgramHunt(terms, first.description, seed).run(first)
