"""Explaining a difference: the first wrong step, that step alone, and a workaround that was run."""

from __future__ import annotations

import bisect
import contextlib
import linecache
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from refshard_backends._protocol.subject import Suspect
from refshard_conformance._case.errors import SetupError
from refshard_conformance._check.cases import as_case
from refshard_conformance._check.report import CheckReport, Culprit
from refshard_conformance._judge.known import KnownFailure
from refshard_conformance._judge.subjects import Ruling, RunFailed, excused
from refshard_conformance._judge.verdict import Verdict, names_its_cause
from refshard_conformance._run.issue import culprit_issue, issue_of
from refshard_conformance._run.remote import Remote
from refshard_conformance._run.script import complete_script
from refshard_conformance._run.stage import blame_case
from refshard_conformance._workers.session import Launch, Session

Progress = Callable[[str], None]

_MOST_TRIES = 24  # of smaller subjects
_MOST_ABORTS = 4  # among them; each costs a fresh worker


def _fails_alike(subject: Remote, ruling: Ruling) -> bool:
    return subject.judge().outcome.verdict is ruling.outcome.verdict


def _by_bisection(subject: Remote, ruling: Ruling) -> Suspect | None:
    """The first step with which the subject, cut off there, fails as the whole does."""
    count = subject.count_steps()

    def fails(last: int) -> bool:
        cut = subject.variant(["until", last])
        cut.outline()  # which raises if the cut cannot be made, and so ends the search
        return _fails_alike(cut, ruling)

    first = bisect.bisect_left(range(count), True, key=fails)
    if first == count or (first == 0 and fails(-1)):
        return None
    return subject.step(first)


def first_wrong_step(subject: Remote, ruling: Ruling) -> Suspect | None:
    """Watching every value is quick, but can hide a defect, and an abort leaves none to watch."""
    with contextlib.suppress(RunFailed):
        watches = ruling.outcome.verdict is Verdict.WRONG or not subject.count_steps()
        if watches and (suspects := subject.suspects(ruling.wide)):
            return suspects[0]
    with contextlib.suppress(RunFailed):
        return _by_bisection(subject, ruling)
    return None


def shrunk(subject: Remote, ruling: Ruling) -> Remote:
    """The simplest variant found that fails in the same way."""
    tries = _MOST_ABORTS if ruling.outcome.verdict is Verdict.CRASH else _MOST_TRIES
    with contextlib.suppress(RunFailed):
        keys = list(subject.outline().smaller)
        while keys and tries:
            smaller, tries = subject.variant(keys.pop(0)), tries - 1
            if _fails_alike(smaller, ruling):
                subject, keys = smaller, list(smaller.outline().smaller)
    return subject


@dataclass(frozen=True)
class Explainer:
    """``launch`` starts a worker for cases: the program's own has the user's settings."""

    launch: Launch
    known: Sequence[KnownFailure]
    progress: Progress = lambda doing: None
    with_issue: bool = False

    def explain(self, subject: Remote, report: CheckReport) -> CheckReport:
        """The report with its culprit, if the sharded run differs from that on one device."""
        ruling = report.ruling
        if ruling.verdict != "differs" or not ruling.differs_from_plain:
            return report
        self.progress("looking for the first wrong step")
        suspect = first_wrong_step(subject, ruling)
        if suspect is None:
            return self._known_by_message(report, ())
        report = replace(report, culprit=_culprit(suspect))
        if suspect.excuse and ruling.outcome.verdict is Verdict.WRONG:
            return replace(report, ruling=excused(ruling, suspect.op, suspect.excuse))
        if suspect.slip:
            return _amended(report, slip=suspect.slip)
        self.progress(f"running the {suspect.op} alone")
        keys = filter(None, (suspect.alone, suspect.with_neighbours))
        alone = next((x for x in map(subject.variant, keys) if _fails_alike(x, ruling)), None)
        if alone is not None:
            report = self._with_reproducer(alone, _amended(report, fails_alone=True))
        if report.known is None:
            report = self._known_by_message(report, suspect.features)
        for advice, key in suspect.remedies.items():
            self.progress("trying a workaround")
            if subject.variant(key).judge().verdict == "agrees":
                return _amended(report, workaround=advice)
        return report

    def _known_by_message(self, report: CheckReport, features: Sequence[str]) -> CheckReport:
        """For a culprit that is no case: the entry that has its features and its signature."""
        outcome, backend = report.ruling.outcome, report.backend
        matching = (each for each in self.known if each.describes(features, outcome, backend))
        found = next(matching, None)
        if found is None and report.culprit and names_its_cause(outcome):
            found = next((e for e in self.known if _has_message(e, report)), None)
        return replace(report, known=found)

    def _with_reproducer(self, alone: Remote, report: CheckReport) -> CheckReport:
        self.progress("shrinking it")
        with contextlib.suppress(RunFailed, SetupError), Session(self.launch) as session:
            question = alone.question()
            if question and (found := as_case(session, question, self.known)):
                expectation, result = found
                script = session.script(expectation.case.question)
                text = script and complete_script(expectation, script, None, result.outcome)
                issue = None
                if self.with_issue:
                    blame = blame_case(session, expectation, result.outcome)
                    issue = issue_of(session, expectation, result, blame, self.known)
                entry = next((each for each in self.known if each.name == result.known_as), None)
                report = replace(report, known=entry)
                return _amended(report, case=result.id, script=text, issue=issue)
            small = shrunk(alone, report.ruling)
            text = small.script()
            issue = self._issue(session, small, text, report) if text and self.with_issue else None
            return _amended(report, script=text, issue=issue)
        return report

    def _issue(self, session: Session, small: Remote, script: str, report: CheckReport) -> str:
        outcome, op = small.judge().outcome, report.culprit.op if report.culprit else "step"
        return culprit_issue(
            session,
            title=f"A sharded `{op}` differs from its result on one device",
            script=script,
            right=outcome.expected or "the result on one device",
            seen="\n".join(filter(None, (outcome.actual, outcome.diagnosis))),
            verdict=outcome.verdict,
        )


def _has_message(entry: KnownFailure, report: CheckReport) -> bool:
    """Whether an entry is about the culprit's op, and quotes the message with which it failed."""
    features = {each for feature in entry.features for each in feature.split("|")}
    ops = {each.removeprefix("op:").partition(":")[0] for each in features}
    is_about_it = report.culprit is not None and report.culprit.op in ops
    return is_about_it and entry.describes(features, report.ruling.outcome, report.backend)


def _culprit(suspect: Suspect) -> Culprit:
    source = linecache.getline(suspect.file, suspect.line) if suspect.file and suspect.line else ""
    place = suspect.op, suspect.file, suspect.line, source.strip(), suspect.within
    return Culprit(*place, suspect.operands, suspect.results)


def _amended(report: CheckReport, **changes: object) -> CheckReport:
    assert report.culprit is not None
    return replace(report, culprit=replace(report.culprit, **changes))  # type: ignore[arg-type]
