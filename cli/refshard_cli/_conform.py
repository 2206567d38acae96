"""`refshard conform`."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal

import typer

import refshard_conformance as suite
from refshard_cli._errors import CommandError
from refshard_cli._report_view import Details, Terminal, progress_bar, show_report
from refshard_cli._run_options import (
    Html,
    Jobs,
    Seed,
    Select,
    check_writable,
    saving,
    starts_backend,
)
from refshard_conformance._case.saved import save_text


def _saver(path: Path | None) -> Callable[[suite.Report], None] | None:
    """Keeps the report's file up to date. A pipe or a device gets only the whole report."""
    if path is None or (path.exists() and not path.is_file()) or path.is_relative_to("/dev"):
        return None
    return lambda report: save_text(path, report.to_json())


@starts_backend
def conform(
    launch: suite.Launch,
    known: list[suite.KnownFailure],
    profile: Annotated[
        Literal["smoke", "quick", "full"],
        typer.Option(help="On two cores: seconds, a few minutes, or ten times that."),
    ] = "quick",
    select: Select = None,
    seed: Seed = 0,
    jobs: Jobs = None,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a JSON report.")] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML.")] = None,
    html: Html = None,
    write_known_failures: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write the new failures as a new known-failures file."),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from what the --json file holds, if it exists.")
    ] = False,
    details: Details = False,
) -> int:
    """Check a backend against the model, device by device.

    \b
    Examples:
      refshard conform
      refshard conform --python other-env/bin/python --json report.json
      refshard conform --platform gpu --select 'reshard*'

    Exits with 0 if nothing new failed, 1 on a new failure or a stale known failure, and 2 if the
    run is undecided or refshard itself failed.
    """
    check_writable(json, junit, html, write_known_failures)
    if write_known_failures and write_known_failures.exists():
        raise CommandError(f"{write_known_failures} exists; name a new file, so no entry is lost")
    if resume and not json:
        raise CommandError("--resume goes on from a saved report; name its file with --json")
    saved = suite.load_report(json) if resume and json and json.exists() else None
    with progress_bar() as progress:
        report = suite.conform(
            launch,
            profile=profile,
            select=select or (),
            seed=seed,
            jobs=jobs,
            known=known,
            progress=progress,
            save=_saver(json),
            resume=saved,
        )
    console = Terminal()
    with saving(
        (json, report.to_json),
        (junit, report.to_junit),
        (write_known_failures, lambda: suite.known_failures_text(report)),
        (html, lambda: suite.report_html(report, None if report.stopped else launch)),
    ):
        show_report(console, report, details=details)
    if report.interrupted:
        console.print(f"Interrupted after {len(report.results)} of {report.planned} cases.")
        return 130
    if report.stopped or report.exit_status == 2:
        raise CommandError(report.stopped or report.undecided[0])
    return report.exit_status
