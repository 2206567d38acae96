"""`refshard hunt`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich.text import Text

import refshard_conformance as suite
from refshard_cli._errors import CommandError, printable
from refshard_cli._report_view import Terminal, backend_title, new_bar
from refshard_cli._run_options import Jobs, starts_backend
from refshard_conformance._report.scoreboard import counted

_LOG_EVERY = 30  # seconds between lines of progress, where there is no terminal


def _count(number: int, noun: str) -> str:
    return counted(number, noun) if number else f"no {noun}s"


def _totals(report: suite.HuntReport) -> str:
    new = len(report.new_findings)
    known = len(report.findings) - new
    return f"{_count(report.cases, 'case')}, {_count(new, 'new finding')}, {known} known"


def _headline(finding: suite.Finding) -> Text:
    result = finding.result
    label = f"known as {result.known_as}" if result.known_as else "new"
    text = f"{result.verdict.upper()} in {', '.join(finding.ops) or 'placement'} ({label})"
    return Text(printable(text), "yellow" if result.known_as else "bold red")


@contextlib.contextmanager
def _live(seconds: float) -> Iterator[Callable[[suite.HuntReport], None]]:
    """On standard error: a line for each finding once it is shrunk, and a bar or a log."""
    announced: set[str] = set()
    logged = 0
    with new_bar() as bar:
        console = bar.console
        task = bar.add_task("starting the backend", total=None)

        def show(report: suite.HuntReport) -> None:
            nonlocal logged
            for finding in report.findings:
                name = finding.result.known_as or finding.result.id
                if finding.shrunk and name not in announced:
                    announced.add(name)
                    console.print(f"{report.seconds:4.0f} s ", _headline(finding))
            bar.update(task, completed=report.seconds, total=seconds, description=_totals(report))
            if bar.disable and report.seconds // _LOG_EVERY > logged:
                logged = int(report.seconds // _LOG_EVERY)
                console.print(f"{report.seconds:4.0f} s  {_totals(report)}")

        yield show


def _show_finding(
    console: Terminal, report: suite.HuntReport, finding: suite.Finding, out: Path
) -> None:
    result, outcome = finding.result, finding.result.outcome
    notes = [f"{counted(finding.hits, 'time')}, first as case {finding.number}"]
    if not finding.shrunk:
        notes.append("not fully shrunk")
    if result.repeated is False:
        notes.append("it does not fail every time in a fresh worker")
    lines = {
        "expected": outcome.expected,
        "actual": outcome.actual,
        "diagnosis": outcome.diagnosis.partition("\n")[0][:400],
        "stage": finding.blame and finding.blame.stage and finding.blame,
        "met": "; ".join(notes),
        "script": finding.reproducer and out / finding.reproducer,
        "report": finding.issue_file and out / finding.issue_file,
        "replay": report.replay_command(finding),
    }
    console.print(_headline(finding))
    shown = lines if result.is_new_failure else ("met", "script")
    console.print_labelled((label, str(lines[label])) for label in shown if lines[label])
    console.print()


@starts_backend
def hunt(
    launch: suite.Launch,
    known: list[suite.KnownFailure],
    minutes: Annotated[float, typer.Option(metavar="M", help="How long to hunt.")] = 10.0,
    seed: Annotated[int, typer.Option(metavar="N", help="Fixes the sequence of cases.")] = 0,
    out: Annotated[
        Path,
        typer.Option(metavar="DIR", help="For findings.json, report.html and each finding."),
    ] = Path("findings"),
    cases: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Stop sooner, after this many cases.")
    ] = None,
    jobs: Jobs = None,
    library: Annotated[
        bool,
        typer.Option("--library", help="Search the framework's own functions, against one device."),
    ] = False,
) -> int:
    """Search a backend for defects with random programs, and shrink what fails.

    \b
    Examples:
      refshard hunt --minutes 10 --seed 1 --out findings
      refshard hunt --backend torch --python other-env/bin/python
      refshard hunt --library --backend torch

    Findings are saved as they come, so Ctrl-C loses none. Exits with 0 if nothing new was found,
    1 if something was, and 2 if the hunt shows nothing.
    """
    search = suite.hunt_library if library else suite.hunt
    with _live(60 * minutes) as show:
        report = search(
            launch,
            minutes=minutes,
            seed=seed,
            out=out,
            cases=cases,
            jobs=jobs,
            known=known,
            progress=show,
        )
    console = Terminal()
    console.print(f"{backend_title(report.backend)}, seed {seed}\n", style="bold")
    for finding in sorted(report.findings, key=lambda each: each.result.is_new_failure):
        _show_finding(console, report, finding, out)
    verdicts = [f"{count} {name}" for name, count in report.summary.items() if count]
    if report.skipped:
        verdicts.append(f"{report.skipped} more skipped as repeats")
    console.print(f"Cases: {', '.join(verdicts) or 'none'}")
    if isinstance(report, suite.LibraryReport):
        console.print(f"Functions: {report.reach}")
    console.print(
        f"{_totals(report)}, in {report.seconds:.0f} s: {out / 'findings.json'}",
        style="bold red" if report.exit_status else "bold green",
    )
    if report.interrupted:
        console.print("Interrupted.")
        return 130
    if report.stopped or report.exit_status == 2:
        raise CommandError(report.stopped or "no case passed or failed, so the hunt shows nothing")
    return report.exit_status
