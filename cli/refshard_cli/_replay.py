"""`refshard replay`."""

from __future__ import annotations

import difflib
from typing import Annotated

import typer

import refshard_conformance as suite
from refshard_cli._errors import CommandError, printable
from refshard_cli._report_view import Terminal, backend_title, show_result
from refshard_cli._run_options import starts_backend


def _named(name: str, known: list[suite.KnownFailure]) -> suite.KnownFailure:
    entries = {name: entry for entry in known for name in entry.former_names}
    entries |= {entry.name: entry for entry in known}
    if name in entries:
        return entries[name]
    close = difflib.get_close_matches(name, entries, n=1)
    hint = f"; did you mean {close[0]}?" if close else ""
    raise CommandError(f"{name!r:.80} is not a case id or the name of a known failure{hint}")


@starts_backend
def replay(
    case: Annotated[
        str, typer.Argument(metavar="ID", help="A case id, in quotes, or a known failure's name.")
    ],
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
    stablehlo: Annotated[
        bool, typer.Option("--stablehlo", help="Print the case as a StableHLO module.")
    ] = False,
    hlo: Annotated[
        bool, typer.Option("--hlo", help="Print the case as HLO, just before partitioning.")
    ] = False,
    issue: Annotated[
        bool, typer.Option("--issue", help="Print a report of its failure, to paste upstream.")
    ] = False,
    also: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATH", help="For --issue: try this environment's release too. May be repeated."
        ),
    ] = None,
) -> int:
    """Run one case again. Its id is all that is needed.

    \b
    Examples:
      refshard replay 'case/x=2,y=4/f32[8,4]@P((y,x),_)/reshard(v0,to=P(x,y))'
      refshard replay jax-update-slice-not-clamped --script
      refshard replay jax-update-slice-not-clamped --issue

    Exits as `conform` does: a known failure is shown in full, and gives 0.
    """
    entry = None if "/" in case else _named(case.strip(), known)
    case = entry.witness if entry else case
    forms = {"--script": script, "--stablehlo": stablehlo, "--hlo": hlo, "--issue": issue}
    asked = [flag for flag, given in forms.items() if given]
    if len(asked) > 1:
        raise CommandError(f"give {asked[0]} or {asked[1]}, not both")
    if asked and after:
        what = "a script runs" if script else f"{asked[0]} is for"
        raise CommandError(f"{what} one case; give {asked[0]} or --after, not both")
    if also and not issue:
        raise CommandError("--also goes with --issue")
    if asked:
        if script:
            text = suite.standalone_script(case, launch)
        elif issue:
            text = printable(suite.issue_report(case, launch, known=known, also=also or ()))
        else:
            text = suite.case_module(case, launch, "hlo" if hlo else "stablehlo")
        print(text, end="")
        return 0
    report = suite.replay(case, launch, after=after or (), known=known)
    console, (result,) = Terminal(), report.results
    console.print(backend_title(report.backend), style="bold")
    show_result(console, report, result, log=result.is_new_failure)
    if entry and not entry.holds_for(report.backend):
        where = " ".join([entry.backend, " or ".join(entry.versions), entry.platform, entry.mode])
        note = f"{entry.name} is recorded for {' '.join(where.split())}, not for this backend"
        console.print(note)
    return report.exit_status
