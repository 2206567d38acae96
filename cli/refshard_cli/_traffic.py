"""`refshard traffic`."""

from __future__ import annotations

from typing import Annotated

import typer

import refshard_conformance as suite
from refshard_cli import _pasted
from refshard_cli._errors import printable
from refshard_cli._report_view import counting_bar
from refshard_cli._run_options import starts_backend


@starts_backend
def traffic(
    launch: suite.Launch,
    source: Annotated[str | None, typer.Argument(metavar="[FROM]", show_default=False)] = None,
    target: Annotated[str | None, typer.Argument(metavar="[TO]", show_default=False)] = None,
    mesh: Annotated[
        str, typer.Option("--mesh", metavar="MESH", help="Axes and sizes.")
    ] = "x=4,y=2",
    shape: Annotated[
        str, typer.Option("--shape", metavar="SHAPE", help="Of the whole array.")
    ] = "8x8x8",
    dtype: _pasted.Dtype = "f32",
    partitioner: Annotated[
        str | None, typer.Option(metavar="NAME", help="shardy or gspmd; by default, JAX's own.")
    ] = None,
    top: Annotated[int, typer.Option(metavar="N", min=1, help="How many to list.")] = 10,
    as_json: _pasted.Json = False,
) -> int:
    """Set the bytes that a compiled reshard moves beside the fewest that it could.

    Without TO it tries every target, and without FROM every pair, and lists the worst. Nothing is
    run: the bytes are read from the compiled HLO, so the array may be of any size.

    \b
    Examples:
      refshard traffic "P('y', None, 'x')" "P(None, ('x', 'y'))" --mesh x=4,y=2 --shape 8x8x8
      refshard traffic --mesh data=16,model=4 --shape 8192x8192 --dtype bf16 --top 5

    Exits with 1 if a reshard could not be compiled.
    """
    ends = [None if each is None else _pasted.text_of(each) for each in (source, target)]
    with counting_bar() as advance:
        report = suite.traffic(
            mesh,
            shape,
            *ends,
            dtype=dtype,
            launch=launch,
            partitioner=partitioner,
            progress=lambda _, planned: advance("compiling", planned),
        )
    print((report.to_json() if as_json else printable(report.to_markdown(top))).rstrip())
    if report.interrupted:
        return 130
    return 1 if any(each.error for each in report.reshards) else 0
