"""`refshard traffic`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated

import typer

import refshard as rs
import refshard_conformance as suite
from refshard._internals import is_module
from refshard_cli import _pasted
from refshard_cli._errors import CommandError, printable
from refshard_cli._report_view import counting_bar
from refshard_cli._run_options import starts_backend

_DUMP_SUFFIXES = (".hlo", ".hlo.gz", ".pb")


@starts_backend
def traffic(
    launch: suite.Launch,
    source: Annotated[str | None, typer.Argument(metavar="[DUMP|FROM]", show_default=False)] = None,
    target: Annotated[str | None, typer.Argument(metavar="[DUMP|TO]", show_default=False)] = None,
    mesh: Annotated[
        str | None,
        typer.Option("--mesh", metavar="MESH", help="Axes and sizes; for a reshard, x=4,y=2."),
    ] = None,
    budget: Annotated[
        list[str] | None,
        typer.Option(
            metavar="LIMIT",
            help="For a dump: 2GiB, all-gather=0, or +5% on the first dump. May be repeated.",
        ),
    ] = None,
    trips: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="For a dump: the turns of a loop that gives none."),
    ] = None,
    shape: Annotated[
        str | None,
        typer.Option("--shape", metavar="SHAPE", help="Of a reshard's array; by default, 8x8x8."),
    ] = None,
    dtype: _pasted.Dtype = "f32",
    partitioner: Annotated[
        str | None, typer.Option(metavar="NAME", help="shardy or gspmd; by default, JAX's own.")
    ] = None,
    top: Annotated[int, typer.Option(metavar="N", min=1, help="How many to list.")] = 10,
    as_json: _pasted.Json = False,
) -> int:
    """Count the bytes that a compiled step moves, or set a reshard's beside the fewest.

    DUMP is a file with the HLO of a compiled program, or - for standard input. It lists each
    collective with its axes, runs, bytes and source, and what looks wasteful. Two dumps are
    compared, and the second is held to the budget.

    FROM and TO are shardings, between which it compiles a reshard. Without TO it tries every
    target, and without FROM every pair, and lists the worst. Nothing is run.

    \b
    Examples:
      refshard traffic step.hlo --mesh data=16,model=4 --budget all-gather=0
      refshard traffic before.hlo after.hlo --budget +5%
      refshard traffic "P('y', None, 'x')" "P(None, ('x', 'y'))" --mesh x=4,y=2 --shape 8x8x8
      refshard traffic --mesh data=16,model=4 --shape 8192x8192 --dtype bf16 --top 5

    Exits with 1 if a budget is exceeded or a reshard could not be compiled, and with 2 if the dump
    does not tell whether a budget is met.
    """
    if source == target == "-":
        raise CommandError("standard input can be only one of the two arguments")
    given = [(each, _pasted.text_of(each)) for each in (source, target) if each is not None]
    # With a shape, a module stands for the one sharding that it holds.
    if shape is None and any(n.endswith(_DUMP_SUFFIXES) or is_module(text) for n, text in given):
        modules = [_read(name, text, mesh, trips) for name, text in given]
        return _show_modules(modules, budget or [], top, as_json)
    if budget or trips is not None:
        raise CommandError("--budget and --trips go with the dump of a module, and no --shape")
    with counting_bar() as advance:
        report = suite.traffic(
            "x=4,y=2" if mesh is None else mesh,
            "8x8x8" if shape is None else shape,
            *(text for _, text in given),
            dtype=dtype,
            launch=launch,
            partitioner=partitioner,
            progress=lambda _, planned: advance("compiling", planned),
        )
    print((report.to_json() if as_json else printable(report.to_markdown(top))).rstrip())
    if report.interrupted:
        return 130
    return 1 if any(each.error for each in report.reshards) else 0


def _read(name: str, text: str | bytes, mesh: str | None, trips: int | None) -> rs.ModuleTraffic:
    try:
        return rs.module_traffic(text, mesh, trips=trips)
    except rs.ShardingError as error:
        if name == "-" or isinstance(text, str):
            raise
        raise CommandError(f"{name}: {error}") from None


def _show_modules(
    modules: list[rs.ModuleTraffic], budgets: list[str], top: int, as_json: bool
) -> int:
    before, last = modules[0] if len(modules) == 2 else None, modules[-1]
    checks = [rs.check_budget(last, budget, before) for budget in budgets]
    answer = last if before is None else rs.TrafficComparison(before, last)
    if as_json:
        _pasted.show_json(answer.to_json() | {"budgets": list(map(asdict, checks))})
    else:
        print(answer.text(_pasted.width(), _pasted.colour(), top))
        if checks:
            print()
        for check in checks:
            print(printable(f"Budget {check.budget}: {check.verdict}; {check.message}."))
    verdicts = {check.verdict for check in checks}
    if "over" in verdicts:
        return 1
    return 2 if "undecided" in verdicts else 0
