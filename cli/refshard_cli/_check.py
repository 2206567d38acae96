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
from refshard_cli._run_options import Html, check_writable, saving, starts_backend
from refshard_conformance._check.page import check_html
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
    html: Html = None,
    script: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the culprit as a standalone script.")
    ] = None,
    issue: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a report of it to file upstream.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="S", help="Seconds that one run of the program may take.")
    ] = 600.0,
) -> int:
    """Run your own program sharded and on one device, and compare every shard.

    NAME() runs once the devices exist, and returns (fn, args) or (fn, args, reference).

    \b
    Examples:
      refshard check train.py:build
      refshard check train.py:build --devices 4 --json check.json
      refshard check step.mlir --python newer-env/bin/python

    \b
    Example of train.py:
      import jax, numpy as np
      def build():
          mesh = jax.sharding.Mesh(np.array(jax.devices()), "x")
          split = jax.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
          x = jax.device_put(np.arange(32.0), split)
          return jax.grad(lambda x: x.std()), (x,)

    Exits with 0 if the outputs agree, 1 if they differ, even by a known defect, and 2 if it
    could not decide.
    """
    check_writable(json, html, script, issue, inputs=filter(None, [file_of(parse_target(target))]))
    with _progress() as progress:
        report = suite.check_target(
            target, launch, known=known, progress=progress, issue=bool(issue), timeout=timeout
        )
    culprit = report.culprit
    texts = {"--script": culprit and culprit.script, "--issue": culprit and culprit.issue}
    with saving(
        (json, report.to_json),
        (html, lambda: check_html(report)),
        (script if texts["--script"] else None, lambda: str(texts["--script"])),
        (issue if texts["--issue"] else None, lambda: str(texts["--issue"])),
    ):
        console = Terminal()
        console.print(backend_title(report.backend), style="bold")
        console.print(f"{report.verdict.upper()}: {report.summary}", style=_STYLES[report.verdict])
        console.print_labelled(report.details())
        for flag, path in (("--script", script), ("--issue", issue)):
            if path and not texts[flag]:
                console.print(f"{path} was not written: there is no step that fails alone.")
        if texts["--script"] and not (script or issue):
            console.print(
                "--script FILE writes that step as a script, and --issue FILE as a report."
            )
    return report.exit_status
