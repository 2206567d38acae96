"""`refshard check`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

import refshard_conformance as suite
from refshard_cli._errors import printable
from refshard_cli._report_view import Terminal, backend_title, new_bar
from refshard_cli._run_options import check_writable, saving, starts_backend
from refshard_conformance._check.targets import file_of, parse_target

_STYLES = {"agrees": "bold green", "differs": "bold red", "undecided": "bold yellow"}


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    """On standard error: a bar in a terminal, and otherwise a line for each stage."""
    with new_bar() as bar:
        task, stages = bar.add_task("", total=None), [""]

        def show(doing: str) -> None:
            bar.update(task, description=printable(doing))
            if bar.disable and doing != stages[-1]:
                bar.console.print(f"{doing} ...")
            stages.append(doing)

        yield show


@starts_backend
def check(
    target: Annotated[
        str, typer.Argument(metavar="TARGET", help="FILE.py:NAME, MODULE:NAME or DUMP.mlir.")
    ],
    launch: suite.Launch,
    known: list[suite.KnownFailure],
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report.")] = None,
) -> int:
    """Run your own program sharded and on one device, and compare every shard.

    NAME() runs once the devices exist, and returns (fn, args) or (fn, args, reference).

    \b
    Examples:
      refshard check train.py:build
      refshard check train.py:build --devices 4 --json check.json

    Exits with 0 if the outputs agree, 1 if they differ, even by a known defect, and 2 if it
    could not decide.
    """
    check_writable(json, inputs=filter(None, [file_of(parse_target(target))]))
    with _progress() as progress:
        report = suite.check_target(target, launch, known=known, progress=progress)
    with saving((json, report.to_json)):
        console = Terminal()
        console.print(backend_title(report.backend), style="bold")
        console.print(f"{report.verdict.upper()}: {report.summary}", style=_STYLES[report.verdict])
        console.print_labelled(report.details())
    return report.exit_status
