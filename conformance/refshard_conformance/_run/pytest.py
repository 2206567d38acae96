"""The suite's cases as pytest parameters. The plugin imports this only for a test that asks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import pytest

from refshard_conformance._case.errors import SetupError
from refshard_conformance._expect.expectation import Expectation
from refshard_conformance._generate.family import Profile
from refshard_conformance._judge.known import KnownFailure
from refshard_conformance._judge.verdict import OWN_ERROR, Result, Verdict
from refshard_conformance._report.report import Report
from refshard_conformance._run.checker import Checker
from refshard_conformance._run.runner import plan_run, stale_entries
from refshard_conformance._workers.session import Session


@dataclass(frozen=True)
class SuiteCase:
    """The value of the parameter ``refshard_case``. A test's cases share one worker."""

    id: str
    features: frozenset[str] = field(repr=False)
    rules: frozenset[str] = field(repr=False)
    _expectation: Expectation = field(repr=False)
    _checker: Checker = field(repr=False)

    def check(self) -> None:
        """Runs the case. A known failure is an expected one, and fails if its witness passes."""
        __tracebackhide__ = True
        try:
            result = self._checker.check(self._expectation)
        except SetupError as error:
            raise pytest.fail.Exception(f"refshard: {error}", pytrace=False) from None
        known = {entry.name: entry for entry in self._checker.known}
        if result.known_as:
            pytest.xfail(f"{result.known_as}: {known[result.known_as].reason}")
        if result.is_new_failure or result.outcome.signature == OWN_ERROR:
            pytest.fail(self._explanation(result), pytrace=False)
        if stale := stale_entries(self._checker.known, [result], self._checker.session.description):
            names = ", ".join(stale)
            pytest.fail(f"known failure {names} is stale: its witness passes", pytrace=False)
        if result.verdict is not Verdict.PASS:
            pytest.skip(f"{result.verdict}: {result.outcome.diagnosis}")

    def _explanation(self, result: Result) -> str:
        session = self._checker.session
        report = Report(session.description, tuple(session.launch.flags), "replay", 0, (result,))
        lines = (
            f"  {label + ':':10} {text}".replace("\n", "\n" + " " * 13)
            for label, text in report.explanation(result, log=True)
        )
        return "\n".join([f"{result.verdict}: {result.id}", *lines])


def parameters(
    session: Session,
    profile: Profile,
    seed: int,
    select: Sequence[str],
    known: Sequence[KnownFailure],
) -> list[object]:
    """A pytest parameter for each case. One that needs what the backend lacks is skipped."""
    cases, holding = plan_run(session, profile, seed, select, known)
    checker, found = Checker(session, holding), list[object]()
    for each in cases:
        missing = each.missing_from(session.description)
        reason = f"unsupported: the backend does not declare {', '.join(missing[:1])}"
        case = SuiteCase(each.case.id, each.features, each.rules, each, checker)
        marks = [pytest.mark.skip(reason=reason)] if missing else []
        found.append(pytest.param(case, id=case.id, marks=marks))
    return found
