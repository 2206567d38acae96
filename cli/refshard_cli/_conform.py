"""`refshard conform`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Literal

import typer

import refshard_conformance as suite
from refshard_cli._errors import CommandError
from refshard_cli._report_view import Terminal, progress_bar, show_report
from refshard_cli._run_options import (
    Html,
    Jobs,
    Seed,
    Select,
    check_writable,
    saving,
    starts_backend,
)


@starts_backend
def conform(
    launch: suite.Launch,
    known: list[suite.KnownFailure],
    profile: Annotated[
        Literal["smoke", "quick", "full"],
        typer.Option(help="On two cores: seconds, about a minute, or ten times that."),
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
) -> int:
    """Check a backend against the model, device by device.

    \b
    Examples:
      refshard conform
      refshard conform --python other-env/bin/python --json report.json
      refshard conform --platform gpu --select 'reshard*'

    Exits with 0 if nothing new failed, 1 on a new failure or a stale known failure, and 2 if the
    run shows nothing.
    """
    check_writable(json, junit, html, write_known_failures)
    if write_known_failures and write_known_failures.exists():
        raise CommandError(f"{write_known_failures} exists; name a new file, so no entry is lost")
    with progress_bar() as progress:
        report = suite.conform(
            launch,
            profile=profile,
            select=select or (),
            seed=seed,
            jobs=jobs,
            known=known,
            progress=progress,
        )
    console = Terminal()
    with saving(
        (json, report.to_json),
        (junit, report.to_junit),
        (write_known_failures, lambda: suite.known_failures_text(report)),
        (html, lambda: suite.report_html(report, None if report.stopped else launch)),
    ):
        show_report(console, report)
    if report.interrupted:
        console.print(f"Interrupted after {len(report.results)} of {report.planned} cases.")
        return 130
    if report.stopped or report.exit_status == 2:
        raise CommandError(report.stopped or "no case passed or failed, so the run shows nothing")
    return report.exit_status
