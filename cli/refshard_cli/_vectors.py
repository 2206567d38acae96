"""`refshard vectors`."""

from __future__ import annotations

from json import dumps
from pathlib import Path
from typing import Annotated, Literal

import typer

from refshard_cli._errors import CommandError, printable
from refshard_cli._run_options import Seed, Select
from refshard_conformance import SetupError, write_vectors
from refshard_conformance._report.scoreboard import counted


def vectors(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write them.")],
    profile: Annotated[
        Literal["smoke", "quick", "full"], typer.Option(help="The cases of this profile.")
    ] = "quick",
    select: Select = None,
    seed: Seed = 0,
    devices: Annotated[
        int, typer.Option(metavar="N", min=1, max=4096, help="The most that a case may use.")
    ] = 8,
    stablehlo: Annotated[
        bool, typer.Option("--stablehlo", help="Add to each compiled case its module. Needs JAX.")
    ] = False,
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="Lower with this environment's JAX.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the index as JSON.")] = False,
) -> None:
    """Write the cases with their expected results as JSON, for tests with no Python.

    \b
    Examples:
      refshard vectors --out vectors
      refshard vectors --out vectors --select placement --select 'reshard*' --devices 4
      refshard vectors --out vectors --stablehlo
    """
    if python and not stablehlo:
        raise CommandError("--python goes with --stablehlo")
    try:
        index = write_vectors(
            out,
            profile=profile,
            select=select or (),
            seed=seed,
            devices=devices,
            stablehlo=stablehlo,
            python=python,
        )
    except SetupError as error:
        raise CommandError(str(error)) from None
    count = sum(index["files"].values())
    written = counted(count, "case")
    if stablehlo:
        lowering = index["stablehlo"]
        written += f", with modules for {lowering['modules']} of {lowering['compiled']} compiled"
    summary = f"Wrote {written}; {out / 'index.json'} lists their files"
    print(dumps(index, indent=1) if json else printable(summary))
