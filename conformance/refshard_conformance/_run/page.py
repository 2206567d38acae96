"""The page of a run, with scripts that the backend writes for its failures."""

from __future__ import annotations

import contextlib

from refshard_conformance._case.errors import SetupError
from refshard_conformance._expect.expectation import Expectation
from refshard_conformance._report.html.reports import failures_of, run_page
from refshard_conformance._report.report import Report
from refshard_conformance._run.runner import read_id
from refshard_conformance._run.script import script_of
from refshard_conformance._run.stage import Blame, blame_case, recorded_blame
from refshard_conformance._workers.session import Launch, Session

_MOST_SCRIPTS = 500
_MOST_BISECTED = 10  # kinds of new failure; one that aborts costs a worker


def _evidence(report: Report, launch: Launch) -> tuple[dict[str, str], dict[str, Blame]]:
    """The failures' standalone scripts and guilty stages, by id. A page can do without them."""
    scripts, blames = {}, {}
    stages = {entry.name: entry.stage for entry in report.known_failures}
    bisected: set[tuple[str, str]] = set()
    with Session(launch) as session, contextlib.suppress(SetupError, KeyboardInterrupt):
        for result in failures_of(report)[:_MOST_SCRIPTS]:
            if result.history:  # a script runs one case, so it would pass
                continue
            case = read_id(session, result.id)
            if script := script_of(session, case, result.outcome):
                scripts[result.id] = script
            if not isinstance(case, Expectation):
                continue
            kind = result.family, result.outcome.signature
            if result.is_new_failure and kind not in bisected and len(bisected) < _MOST_BISECTED:
                bisected.add(kind)
                blame = blame_case(session, case, result.outcome)
            else:
                blame = recorded_blame(session, case, stages.get(result.known_as or "", ""))
            if blame:
                blames[result.id] = blame
    return scripts, blames


def report_html(report: Report, launch: Launch | None = None) -> str:
    """One self-contained page. With ``launch``, failures have their scripts, modules and stages."""
    scripts, blames = _evidence(report, launch) if launch else ({}, {})
    return run_page("report.html", report, scripts, blames)
