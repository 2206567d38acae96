"""Showing a run in the terminal."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from refshard_backends import Description
from refshard_cli._errors import printable
from refshard_conformance import Report, Result, Verdict
from refshard_conformance._report.scoreboard import backend_name, counted, defects_hit

_IN_FULL = 3  # failures shown in full for each family and signature
_MOST_OP_ROWS = 10  # past this, the families of ops in which nothing failed share a row
_STYLES = {"pass": "green", "known": "yellow", "unsupported": "dim", "inconclusive": "dim"}


class Terminal(Console):
    """Shows text from backends, users and saved files as it is: never as markup or as escapes.

    It does not break lines, so that a command can be copied.
    """

    def __init__(self, *, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)

    def print_labelled(self, lines: Iterable[tuple[str, str]]) -> None:
        for label, text in lines:
            indented = printable(text).replace("\n", "\n" + " " * 13)
            self.print(Text.assemble((f"  {label:<10} ", "dim"), indented))


def new_bar(*counters: progress.ProgressColumn) -> progress.Progress:
    """A progress bar on standard error, which is hidden unless that is a terminal."""
    console = Terminal(stderr=True)
    text = progress.TextColumn("{task.description}", markup=False)
    columns = (text, progress.BarColumn(), *counters, progress.TimeElapsedColumn())
    hidden = not console.is_terminal
    return progress.Progress(*columns, console=console, transient=True, disable=hidden)


@contextlib.contextmanager
def counting_bar() -> Iterator[Callable[[str, int], None]]:
    """Yields a function that advances a bar by one, given its new text and its total."""
    with new_bar(progress.MofNCompleteColumn()) as bar:
        task = bar.add_task("starting the backend", total=None)
        yield lambda text, total: bar.update(task, advance=1, total=total, description=text)


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[Result, int], None]]:
    """`counting_bar`, for cases."""
    failures: list[Result] = []
    with counting_bar() as count:

        def advance(result: Result, planned: int) -> None:
            if result.is_new_failure:
                failures.append(result)
            count(f"{result.family:<22} {len(failures)} new failures", planned)

        yield advance


def backend_title(backend: Description) -> str:
    devices = counted(len(backend.devices), f"{backend.platform} device")
    return f"{backend_name(backend)} on {devices}"


def _column_of(result: Result) -> str:
    return "known" if result.known_as else result.verdict.value


def _columns(results: Sequence[Result]) -> dict[str, int]:
    counts = Counter(map(_column_of, results))
    order = ["pass", "known", *(verdict.value for verdict in Verdict)]
    return {column: counts[column] for column in order if counts[column] or column == "pass"}


def _family_table(results: Sequence[Result]) -> Table:
    totals = _columns(results)
    table = Table(box=box.SIMPLE, show_footer=True, pad_edge=False)
    table.add_column("family", "total", overflow="fold")
    for column, total in totals.items():
        table.add_column(column, str(total), justify="right", style=_STYLES.get(column, "bold red"))
    by_family: dict[str, Counter[str]] = defaultdict(Counter)
    ops = {result.family for result in results if result.family.startswith("op-")}
    quiet = ops - {r.family for r in results if _column_of(r) not in ("pass", "unsupported")}
    for result in results:
        folded = result.family in quiet and len(quiet) > _MOST_OP_ROWS
        family = f"op-* ({len(quiet)} families)" if folded else result.family
        by_family[family][_column_of(result)] += 1
    for family, counts in by_family.items():
        table.add_row(family, *(str(counts[column] or "") for column in totals))
    return table


def show_result(console: Terminal, report: Report, result: Result, *, log: bool = False) -> None:
    style = _STYLES.get(_column_of(result), "bold red")
    console.print(Text.assemble((result.verdict.upper(), style), " ", printable(result.id)))
    if result.verdict is not Verdict.PASS:
        console.print_labelled(report.explanation(result, log=log))


def _show_failures(console: Terminal, report: Report) -> None:
    shown: Counter[tuple[str, str]] = Counter()
    for result in report.new_failures:
        kind = result.family, result.outcome.signature
        shown[kind] += 1
        if shown[kind] <= _IN_FULL:
            show_result(console, report, result)
            console.print()
        else:
            console.print(f"{result.verdict.upper()} {result.id}")
    if max(shown.values(), default=0) > _IN_FULL:
        console.print(f"After {_IN_FULL} alike in a family only ids are shown; --json has all.\n")


def _show_known(console: Terminal, report: Report) -> None:
    hits = defects_hit(report)
    entries = [entry for entry in report.known_failures if hits[entry.name]]
    if entries:
        console.print("Known failures", style="bold")
    for entry in entries:
        reason = " ".join(entry.reason.split()).partition(". ")[0].rstrip(".")
        name = Text(f"  {printable(entry.name)} ({hits[entry.name]})", "yellow")
        console.print(name, reason)
    for stale in report.stale:
        message = f"STALE {stale}: its witness passes; remove or narrow the entry"
        console.print(message, style="bold red")


def show_report(console: Terminal, report: Report) -> None:
    title = f"{backend_title(report.backend)}, profile {report.profile}, seed {report.seed}"
    console.print(title, style="bold")
    console.print(_family_table(report.results), soft_wrap=False)
    _show_failures(console, report)
    _show_known(console, report)
    reasons = Counter(
        result.outcome.signature
        for result in report.results
        if result.verdict is Verdict.UNSUPPORTED
    )
    if reasons:
        common = ", ".join(f"{reason} ({count})" for reason, count in reasons.most_common(8))
        console.print(f"Unsupported: {common}" + (", ..." if len(reasons) > 8 else ""))
    if rules := report.unexercised_rules:
        more = f" and {len(rules) - 12} more" if len(rules) > 12 else ""
        console.print(f"Required rules not exercised: {', '.join(rules[:12])}{more}")
    counts = ", ".join(f"{count} {name}" for name, count in _columns(report.results).items())
    new = len(report.new_failures)
    failures = counted(new, "new failure") if new else "No new failures"
    console.print(
        f"{failures}: {counts}, in {report.seconds:.0f} s",
        style="bold red" if report.exit_status else "bold green",
    )
