"""Showing a run in the terminal."""

from __future__ import annotations

import contextlib
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Annotated, Any

import typer
from rich import box, progress
from rich.console import Console
from rich.table import Table
from rich.text import Text

from refshard_backends import Description
from refshard_cli._errors import printable
from refshard_conformance import Report, Result, Verdict
from refshard_conformance._judge.undecided import own_errors
from refshard_conformance._report.scoreboard import backend_name, counted, defects_hit

Details = Annotated[
    bool, typer.Option("--details", help="Also show each family, and every known failure.")
]

_IN_FULL = 3  # failures shown in full: in all, or with details for each family and signature
_FEW_LINES = 5
_MOST_SILENT = 24
_MOST_OP_ROWS = 10  # past this, the families of ops in which nothing failed share a row
_QUIET = ("pass", "refused", "unsupported")
_STYLES = {
    "pass": "green",
    "refused": "cyan",
    "known": "yellow",
    "unsupported": "dim",
    "inconclusive": "dim",
}


class Terminal(Console):
    """Shows text from backends, users and saved files as it is: never as markup or as escapes.

    It does not break lines, so that a command can be copied.
    """

    def __init__(self, *, stderr: bool = False) -> None:
        super().__init__(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable(text), **options)

    def on_broken_pipe(self) -> None:
        """A reader that has left does not change the verdict, which the exit status gives."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())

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


def verdict_word(result: Result) -> str:
    return "refused" if result.is_refusal else result.verdict.value


def _column_of(result: Result) -> str:
    return "known" if result.known_as else verdict_word(result)


def _columns(results: Sequence[Result]) -> dict[str, int]:
    counts = Counter(map(_column_of, results))
    order = ["pass", "refused", "known", *(verdict.value for verdict in Verdict)]
    return {column: counts[column] for column in order if counts[column] or column == "pass"}


def _family_table(results: Sequence[Result]) -> Table:
    totals = _columns(results)
    table = Table(box=box.SIMPLE, show_footer=True, pad_edge=False)
    table.add_column("family", "total", overflow="fold")
    for column, total in totals.items():
        table.add_column(column, str(total), justify="right", style=_STYLES.get(column, "bold red"))
    by_family: dict[str, Counter[str]] = defaultdict(Counter)
    ops = {result.family for result in results if result.family.startswith("op-")}
    quiet = ops - {r.family for r in results if _column_of(r) not in _QUIET}
    for result in results:
        folded = result.family in quiet and len(quiet) > _MOST_OP_ROWS
        family = f"op-* ({len(quiet)} families)" if folded else result.family
        by_family[family][_column_of(result)] += 1
    for family, counts in by_family.items():
        table.add_row(family, *(str(counts[column] or "") for column in totals))
    return table


def show_result(console: Terminal, report: Report, result: Result, *, log: bool = False) -> None:
    style = _STYLES.get(_column_of(result), "bold red")
    console.print(Text.assemble((verdict_word(result).upper(), style), " ", printable(result.id)))
    if result.is_refusal:
        console.print_labelled([("diagnosis", result.outcome.diagnosis)])
    elif result.verdict is not Verdict.PASS:
        console.print_labelled(report.explanation(result, log=log))


def _show_verdict(console: Terminal, report: Report) -> None:
    if own_errors(report.results):
        verdict = "refshard itself failed"
    elif new := len(report.new_failures):
        verdict = counted(new, "new failure")
    elif report.stale:
        verdict = f"{counted(len(report.stale), 'known failure')} stale"
    else:
        verdict = "Undecided" if report.undecided else "No new failures"
    counts = ", ".join(f"{count} {name}" for name, count in _columns(report.results).items())
    style = "bold red" if report.exit_status else "bold green"
    console.print(f"{verdict}: {counts}, in {report.seconds:.0f} s", style=style)


def _show_some(console: Terminal, lines: Sequence[str], most: int | None, style: str = "") -> None:
    for line in lines[:most]:
        console.print(line, style=style)
    if most is not None and len(lines) > most:
        console.print(f"  ... and {len(lines) - most} more", style="dim")


def _show_failures(console: Terminal, report: Report, details: bool) -> None:
    """The first of each kind come first, since they say the most."""
    seen: Counter[tuple[str, str]] = Counter()
    ranked = []
    for result in report.new_failures:
        seen[kind := (result.family, result.outcome.signature)] += 1
        ranked.append((seen[kind], result))
    ranked.sort(key=lambda pair: pair[0])
    in_full = sum(rank <= _IN_FULL for rank, _ in ranked) if details else _IN_FULL
    for _, result in ranked[:in_full]:
        console.print()
        show_result(console, report, result)
    if rest := [f"{result.verdict.upper()} {result.id}" for _, result in ranked[in_full:]]:
        console.print()
        _show_some(console, rest, None if details else _FEW_LINES)


def _show_known(console: Terminal, report: Report, details: bool) -> None:
    hits = defects_hit(report)
    entries = [entry for entry in report.known_failures if hits[entry.name]]
    entries.sort(key=lambda entry: -hits[entry.name])
    if details and entries:
        console.print("\nKnown failures", style="bold")
        for entry in entries:
            words = entry.title or " ".join(entry.reason.split()).partition(". ")[0].rstrip(".")
            name = Text(f"  {printable(entry.name)} ({hits[entry.name]})", "yellow")
            console.print(name, words, *filter(None, [entry.kind and f"[{entry.kind}]"]))
    elif silent := [entry for entry in entries if entry.kind == "silent" and not entry.doubt]:
        names = {entry.name for entry in silent}
        titles = [f"  {entry.title}" for entry in silent if entry.same_as not in names]
        console.print("\nThis release is known to give silent wrong values for", style="bold")
        _show_some(console, titles, _FEW_LINES if report.exit_status else _MOST_SILENT, "yellow")
    if hits:
        by_pattern = sum(result.by_pattern for result in report.results)
        console.print(
            f"{counted(len(hits), 'known defect')} excused {counted(hits.total(), 'case')}, "
            f"{by_pattern:,} by pattern alone."
        )


def _show_gaps(console: Terminal, report: Report) -> None:
    for verdict in (Verdict.UNSUPPORTED, Verdict.INCONCLUSIVE):
        reasons = Counter(r.outcome.signature for r in report.results if r.verdict is verdict)
        if reasons:
            common = ", ".join(f"{reason} ({count})" for reason, count in reasons.most_common(8))
            console.print(f"{verdict.title()}: {common}" + (", ..." if len(reasons) > 8 else ""))
    if rules := report.unexercised_rules:
        more = f" and {len(rules) - 12} more" if len(rules) > 12 else ""
        console.print(f"Required rules not exercised: {', '.join(rules[:12])}{more}")


def show_report(console: Terminal, report: Report, *, details: bool = False) -> None:
    """One screen: the verdict, new failures and silent wrong values. ``details`` adds the rest."""
    title = f"{backend_title(report.backend)}, profile {report.profile}, seed {report.seed}"
    console.print(title, style="bold")
    _show_verdict(console, report)
    most = None if details else _FEW_LINES
    _show_some(console, [f"UNDECIDED {reason}" for reason in report.undecided], most, "red")
    stale = [
        f"STALE {name}: its witness passes; remove or narrow the entry" for name in report.stale
    ]
    _show_some(console, stale, most, "bold red")
    titles = {entry.name: entry.title for entry in report.known_failures}
    good = [
        f"Good news: {name} no longer shows" + (f" ({titles[name]})" if titles.get(name) else "")
        for name in report.fixed
    ]
    _show_some(console, good, most, "green")
    if details:
        console.print(_family_table(report.results), soft_wrap=False)
    _show_failures(console, report, details)
    _show_known(console, report, details)
    if details:
        _show_gaps(console, report)
    elif any(result.verdict is not Verdict.PASS for result in report.results):
        console.print(
            "--details shows each family, every failure, and what was skipped.", style="dim"
        )
