"""Showing a run in the terminal."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from refshard_backends import Description
from refshard_cli._errors import printable
from refshard_conformance import Report, Result, Verdict

_IN_FULL = 3  # failures shown in full for each family and signature
_MOST_OP_ROWS = 10  # past this, the families of ops in which nothing failed share a row
_STYLES = {"pass": "green", "known": "yellow", "unsupported": "dim", "inconclusive": "dim"}


def new_console() -> Console:
    """Text from backends and users is never markup, and commands are never broken over lines."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextlib.contextmanager
def counting_bar() -> Iterator[Callable[[str, int], None]]:
    """A bar on standard error, if that is a terminal. Each call gives a text and the total."""
    console = Console(stderr=True)
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    hidden = not console.is_terminal
    with progress.Progress(*columns, console=console, transient=True, disable=hidden) as bar:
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
    mode = f" ({backend.mode})" if backend.mode else ""
    count = len(backend.devices)
    devices = f"{count} {backend.platform} device{'s' * (count != 1)}"
    return printable(f"{backend.name} {backend.version}{mode} on {devices}")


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


def show_result(console: Console, report: Report, result: Result, *, log: bool = False) -> None:
    style = _STYLES.get(_column_of(result), "bold red")
    console.print(Text.assemble((result.verdict.upper(), style), " ", printable(result.id)))
    if result.verdict is not Verdict.PASS:
        for label, text in report.explanation(result, log=log):
            indented = printable(text).replace("\n", "\n" + " " * 13)
            console.print(Text.assemble((f"  {label:<10} ", "dim"), indented))


def _show_failures(console: Console, report: Report) -> None:
    shown: Counter[tuple[str, str]] = Counter()
    for result in report.new_failures:
        kind = result.family, result.outcome.signature
        shown[kind] += 1
        if shown[kind] <= _IN_FULL:
            show_result(console, report, result)
            console.print()
        else:
            console.print(f"{result.verdict.upper()} {printable(result.id)}")
    if max(shown.values(), default=0) > _IN_FULL:
        console.print(f"After {_IN_FULL} alike in a family only ids are shown; --json has all.\n")


def _show_known(console: Console, report: Report) -> None:
    hits = Counter(result.known_as for result in report.results)
    entries = [entry for entry in report.known_failures if hits[entry.name]]
    if entries:
        console.print("Known failures", style="bold")
    for entry in entries:
        reason = " ".join(entry.reason.split()).partition(". ")[0].rstrip(".")
        name = Text(f"  {printable(entry.name)} ({hits[entry.name]})", "yellow")
        console.print(name, printable(reason))
    for stale in report.stale:
        message = f"STALE {printable(stale)}: its witness passes; remove or narrow the entry"
        console.print(message, style="bold red")


def show_report(console: Console, report: Report) -> None:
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
        console.print(f"Unsupported: {printable(common)}{', ...' * (len(reasons) > 8)}")
    if rules := report.unexercised_rules:
        more = f" and {len(rules) - 12} more" if len(rules) > 12 else ""
        console.print(f"Required rules not exercised: {', '.join(rules[:12])}{more}")
    counts = ", ".join(f"{count} {name}" for name, count in _columns(report.results).items())
    new = len(report.new_failures)
    console.print(
        f"{new or 'No'} new failure{'s' * (new != 1)}: {counts}, in {report.seconds:.0f} s",
        style="bold red" if report.exit_status else "bold green",
    )
