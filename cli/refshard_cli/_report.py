"""`refshard report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

import refshard_conformance as suite
from refshard_cli._errors import CommandError, printable
from refshard_cli._report_view import Details, Terminal, show_report
from refshard_cli._run_options import Html, check_writable, saving
from refshard_conformance._case.saved import load_saved


def _is_benchmark(path: Path) -> bool:
    try:
        return load_saved(path, dict[str, Any], "a report").get("kind") == "bench"
    except suite.SetupError:
        return False


def _load(files: list[Path]) -> tuple[list[suite.Report], list[suite.BenchReport]]:
    """The files from `conform`, and those from `bench`."""
    reports, runs = [], []
    for path in files:
        try:
            reports.append(suite.load_report(path))
        except suite.SetupError:
            if not _is_benchmark(path):
                raise
            runs.append(suite.load_bench(path))
    return reports, runs


def _show_bench(runs: list[suite.BenchReport], html: Path | None, full: bool) -> None:
    if len(runs) > 2:
        raise CommandError("give one benchmark run, or an older and a newer one to compare")
    saved = runs[0] if len(runs) == 2 else None
    with saving((html, lambda: suite.bench_html(runs[-1], saved))):
        print(printable(suite.bench_markdown(runs[-1], saved, full=full)), end="")


def report(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="From `conform --json` or `bench --json`."),
    ],
    html: Html = None,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print a Markdown table, one row for each report.")
    ] = False,
    defects: Annotated[
        bool, typer.Option("--defects", help="Also tabulate the known failures that were hit.")
    ] = False,
    full: Annotated[
        bool, typer.Option("--full", help="Of a benchmark, print every measurement.")
    ] = False,
    details: Details = False,
) -> None:
    """Show a saved report, or combine several into a matrix of backends and versions.

    \b
    Examples:
      refshard report jax.json --html jax.html
      refshard report jax.json tensorflow.json torch.json --html matrix.html --markdown
      refshard report old-bench.json new-bench.json

    No backend is started. Exits with 0 whatever the reports say.
    """
    check_writable(html, inputs=files)
    try:
        reports, runs = _load(files)
    except suite.SetupError as error:
        raise CommandError(str(error)) from None
    if reports and runs:
        raise CommandError("give files from `conform --json` alone, or from `bench --json` alone")
    if runs:
        _show_bench(runs, html, full)
        return
    several = len(reports) > 1
    with saving(
        (html, lambda: suite.matrix_html(reports) if several else suite.report_html(reports[0]))
    ):
        if markdown or defects or (several and not html):
            print(suite.scoreboard(reports, defects=defects), end="")
            return
        if not html:
            show_report(Terminal(), reports[0], details=details)
            return
    print(printable(f"Wrote {html}"))
