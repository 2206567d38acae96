"""`refshard report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

import refshard_conformance as suite
from refshard_cli._errors import CommandError
from refshard_cli._report_view import new_console, show_report
from refshard_cli._run_options import Html, check_writable


def report(
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Reports from `conform --json`.")
    ],
    html: Html = None,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print a Markdown table, with a row a report.")
    ] = False,
    defects: Annotated[
        bool, typer.Option("--defects", help="Also tabulate the known failures that were hit.")
    ] = False,
) -> None:
    """Show a saved report, or combine several into a matrix of backends and versions.

    \b
    Examples:
      refshard report jax.json --html jax.html
      refshard report jax.json tensorflow.json torch.json --html matrix.html --markdown

    No backend is started. Exits with 0 whatever the reports say.
    """
    try:
        reports = list(map(suite.load_report, files))
    except suite.SetupError as error:
        raise CommandError(str(error)) from None
    check_writable(html, inputs=files)
    several = len(reports) > 1
    if html:
        page = suite.matrix_html(reports) if several else suite.report_html(reports[0])
        html.write_text(page, encoding="utf-8")
    if markdown or defects or (several and not html):
        print(suite.scoreboard(reports, defects=defects), end="")
    elif html:
        new_console().print(f"Wrote {html}")
    else:
        show_report(new_console(), reports[0])
