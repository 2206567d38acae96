"""The pages for one run of the suite, and for several runs side by side."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from refshard_conformance._case.rules import rules
from refshard_conformance._judge.verdict import Result
from refshard_conformance._report.html import render
from refshard_conformance._report.html.shards import draw
from refshard_conformance._report.report import Report
from refshard_conformance._report.scoreboard import (
    STATUSES,
    backend_name,
    defects_hit,
    labels,
    scoreboard_rows,
    status_of,
    tally,
)


def failures_of(report: Report) -> list[Result]:
    """New ones first, then those of each known failure."""
    failures = (result for result in report.results if result.verdict.is_failure)
    return sorted(failures, key=lambda result: result.known_as or "")


def _by_family(report: Report) -> dict[str, Counter[str]]:
    return tally(report.results, lambda result: [result.family])


def _rules_of(result: Result) -> Sequence[str]:
    """A failure counts against the rule that it breaks, not against all that it touches."""
    broken = result.verdict.is_failure and result.outcome.rule
    return [broken] if broken else result.rules


def _by_rule(report: Report) -> dict[str, Counter[str]]:
    counts = tally(report.results, _rules_of)
    return {name: counts[name] for name in (*rules(), *counts) if name in counts}


def run_page(
    template: str,
    report: Report,
    scripts: Mapping[str, str],
    blames: Mapping[str, Any],
    **extras: Any,
) -> str:
    """The page of a report, with the scripts and guilty stages of its failures, by id.

    ``extras`` are for a template that extends ``report.html``.
    """
    return render(
        template,
        report=report,
        name=backend_name(report.backend),
        statuses=STATUSES,
        totals=Counter(map(status_of, report.results)),
        by_family=_by_family(report),
        by_rule=_by_rule(report),
        rules=rules(),
        rules_of=_rules_of,
        defects=defects_hit(report),
        failures=failures_of(report),
        scripts=scripts,
        blames=blames,
        status_of=status_of,
        draw=draw,
        **extras,
    )


def matrix_html(reports: Sequence[Report]) -> str:
    """One self-contained page that sets runs side by side, by family, known failure and rule."""
    header, rows = scoreboard_rows(reports)
    by_rule = list(map(_by_rule, reports))
    exercised = {name: None for counts in by_rule for name in counts}
    by_family = list(map(_by_family, reports))
    hits = list(map(defects_hit, reports))
    known = {entry.name: entry for report in reports for entry in report.known_failures}
    return render(
        "matrix.html",
        reports=reports,
        labels=labels(reports),
        header=header,
        rows=rows,
        statuses=STATUSES,
        totals=[Counter(map(status_of, report.results)) for report in reports],
        families=list({name: None for counts in by_family for name in counts}),
        by_family=by_family,
        exercised=[name for name in dict.fromkeys([*rules(), *exercised]) if name in exercised],
        by_rule=by_rule,
        rules=rules(),
        known=[known[name] for name in sorted(known) if any(each[name] for each in hits)],
        hits=hits,
    )
