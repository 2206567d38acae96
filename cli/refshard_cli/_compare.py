"""`refshard compare`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from refshard_cli._errors import CommandError
from refshard_cli._report_view import Terminal, backend_title, verdict_word
from refshard_conformance import Result, SetupError, compare_reports, load_report


def _show_pairs(
    console: Terminal, title: str, style: str, pairs: Sequence[tuple[Result, Result]]
) -> None:
    if pairs:
        console.print(f"\n{title}", style=style)
    for was, now in pairs:
        known = now.known_as or was.known_as
        note = f" [{known}]" if known else ""
        console.print(f"  {verdict_word(was)} -> {verdict_word(now)}{note} {now.id}")


def compare(
    old: Annotated[Path, typer.Argument(help="A report from `conform --json`.")],
    new: Annotated[Path, typer.Argument(help="A later one, of the same profile and seed.")],
) -> int:
    """Show what broke and what was fixed between two runs.

    \b
    Example:
      refshard conform --python old-env/bin/python --json old.json
      refshard conform --python new-env/bin/python --json new.json
      refshard compare old.json new.json

    Exits with 1 if a case broke, known failure or not, or if a pass was lost.
    """
    try:
        before, after = load_report(old), load_report(new)
    except SetupError as error:
        raise CommandError(str(error)) from None
    changes = compare_reports(before, after)
    if len(changes.only_new) == len(after.results):
        raise CommandError("the reports share no case; run both with the same profile and seed")
    console = Terminal()
    console.print(
        f"{backend_title(before.backend)} -> {backend_title(after.backend)}", style="bold"
    )
    for name, report in (("old", before), ("new", after)):
        for reason in report.undecided:
            console.print(f"In the {name} report, {reason}", style="bold red")
    _show_pairs(console, "Broken", "bold red", changes.broken)
    _show_pairs(console, "No longer decided", "bold red", changes.lost)
    _show_pairs(console, "Now refused, as is allowed", "bold yellow", changes.refused)
    _show_pairs(console, "Fixed", "bold green", changes.fixed)
    _show_pairs(console, "Otherwise changed", "bold", changes.changed)
    lost = len(changes.lost) + len(changes.unchecked)
    if lost:
        unchecked = f"{len(changes.unchecked)} of them not run again"
        console.print(f"\nLost passes: {lost}, {unchecked}", style="bold red")
    if changes.refused:
        console.print(f"\nResults that became refusals: {len(changes.refused)}")
    unseen = sum(result.verdict.is_failure for result in changes.only_new)
    console.print(
        f"\n{len(changes.broken)} broken, {len(changes.fixed)} fixed, {len(changes.changed)} "
        f"otherwise changed, {changes.unchanged} unchanged; {len(changes.only_old)} only in the "
        f"old run, {len(changes.only_new)} only in the new one ({unseen} of them failing)"
    )
    return 1 if changes.broken or lost else 0
