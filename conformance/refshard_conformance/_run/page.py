"""The page of a run, with scripts that the backend writes for its failures."""

from __future__ import annotations

import contextlib

from refshard_conformance._case.errors import SetupError
from refshard_conformance._generate.family import Target
from refshard_conformance._generate.profiles import expect_id
from refshard_conformance._report.html.reports import failures_of, run_page
from refshard_conformance._report.report import Report
from refshard_conformance._run.script import complete_script
from refshard_conformance._workers.session import Launch, Session

_MOST_SCRIPTS = 500


def _scripts(report: Report, launch: Launch) -> dict[str, str]:
    """Standalone scripts for the failures, by id. A page can do without them."""
    scripts = {}
    with Session(launch) as session, contextlib.suppress(SetupError, KeyboardInterrupt):
        for result in failures_of(report)[:_MOST_SCRIPTS]:
            if result.history:  # a script runs one case, so it would pass
                continue
            expectation = expect_id(result.id, Target.of(report.backend))
            if script := session.script(expectation.case.question):
                scripts[result.id] = complete_script(expectation, script, seen=result.outcome)
    return scripts


def report_html(report: Report, launch: Launch | None = None) -> str:
    """One self-contained page. With ``launch``, that backend writes a script for each failure."""
    return run_page("report.html", report, _scripts(report, launch) if launch else {})
