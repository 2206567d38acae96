"""Counting results, for one report or for several side by side."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from refshard_backends import Description
from refshard_conformance._judge.verdict import Result, Verdict
from refshard_conformance._report.report import Report
from refshard_conformance._report.tables import Code, markdown_table

# Every result has one status. A failure is "new" unless a known failure explains it.
STATUSES = ("pass", "known", "new", "unsupported", "inconclusive")


def status_of(result: Result) -> str:
    if result.known_as:
        return "known"
    return "new" if result.is_new_failure else result.verdict.value


def counted(number: int, noun: str) -> str:
    """As in "1 case" and "2,000 cases"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def tally(
    results: Iterable[Result], keys: Callable[[Result], Iterable[str]]
) -> dict[str, Counter[str]]:
    """For each key, how many of its results have each status."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for result in results:
        for key in keys(result):
            counts[key][status_of(result)] += 1
    return dict(counts)


def defects_hit(report: Report) -> Counter[str]:
    """How many cases each known failure explains."""
    return Counter(result.known_as for result in report.results if result.known_as)


def backend_name(backend: Description) -> str:
    return f"{backend.name} {backend.version}" + (f" ({backend.mode})" if backend.mode else "")


def labels(reports: Sequence[Report]) -> list[str]:
    """Each report's backend, with whatever else differs between the runs or cut one short."""
    traits = [
        (f"{len(r.backend.devices)} {r.backend.platform}", r.profile, f"seed {r.seed}")
        for r in reports
    ]
    usual = [Counter(column).most_common(1)[0] for column in zip(*traits, strict=True)]
    shared = {trait for trait, count in usual if 2 * count > len(reports)}
    names = []
    for report, own in zip(reports, traits, strict=True):
        name = ", ".join([backend_name(report.backend), *(t for t in own if t not in shared)])
        names.append(f"{name}, stopped early" if report.stopped else name)
    return [
        f"{name}, run {n}" if names.count(name) > 1 else name for n, name in enumerate(names, 1)
    ]


def scoreboard_rows(reports: Sequence[Report]) -> tuple[list[str], list[list[object]]]:
    """A header, and one row for each report. A verdict that no report has gets no column."""
    summaries = [report.summary for report in reports]
    verdicts = [v.value for v in Verdict if v is Verdict.PASS or any(s[v] for s in summaries)]
    header = ["Backend", "Cases", *map(str.title, verdicts), "Known defects", "New failures"]
    rows: list[list[object]] = [
        [
            label,
            f"{len(report.results):,}",
            *(f"{summary[verdict]:,}" for verdict in verdicts),
            len(defects_hit(report)),
            f"{len(report.new_failures):,}",
        ]
        for label, report, summary in zip(labels(reports), reports, summaries, strict=True)
    ]
    return header, rows


def scoreboard(reports: Sequence[Report], *, defects: bool = False) -> str:
    """A Markdown table, one row for each report. ``defects`` adds a table of known failures."""
    text = markdown_table(*scoreboard_rows(reports))
    hits = [defects_hit(report) for report in reports]
    names = sorted(set().union(*hits))
    if defects and names:
        rows = [[Code(name), *(each[name] or "" for each in hits)] for name in names]
        text += "\n" + markdown_table(["Known defect", *labels(reports)], rows)
    return text
