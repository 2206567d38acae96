"""`refshard replay`."""

from __future__ import annotations

from typing import Annotated

import typer

import refshard_conformance as suite
from refshard_cli._errors import CommandError
from refshard_cli._report_view import backend_title, new_console, show_result
from refshard_cli._run_options import starts_backend


@starts_backend
def replay(
    case: Annotated[str, typer.Argument(metavar="ID", help="A case id, in quotes.")],
    launch: suite.Launch,
    known: list[suite.KnownFailure],
    after: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Run this case first. May be repeated."),
    ] = None,
    script: Annotated[
        bool,
        typer.Option("--script", help="Print a standalone script for the case, and run nothing."),
    ] = False,
) -> int:
    """Run one case again. Its id is all that is needed.

    \b
    Example:
      refshard replay 'case/x=2,y=4/f32[8,4]@P((y,x),_)/reshard(v0,to=P(x,y))'

    Exits as `conform` does: a known failure is shown in full, and gives 0.
    """
    if script:
        if after:
            raise CommandError("a script runs one case; give --script or --after, not both")
        print(suite.standalone_script(case, launch), end="")
        return 0
    report = suite.replay(case, launch, after=after or (), known=known)
    console = new_console()
    console.print(backend_title(report.backend), style="bold")
    show_result(console, report, report.results[0])
    return report.exit_status
