"""`refshard bench`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

import refshard_conformance as suite
from refshard_cli._errors import CommandError, printable
from refshard_cli._report_view import counting_bar
from refshard_cli._run_options import Html, check_writable, saving, starts_backend


def _items(given: Sequence[str] | None) -> list[str]:
    return [item.strip() for text in given or () for item in text.split(",") if item.strip()]


@starts_backend
def bench(
    launch: suite.Launch,
    select: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME,...",
            help="Workloads, patterns with *, or groups: host, reshard, collective, matmul.",
        ),
    ] = None,
    sizes: Annotated[
        list[str] | None, typer.Option(metavar="SIZE,...", help="By default 16KiB,256KiB,4MiB.")
    ] = None,
    device_counts: Annotated[
        list[str] | None,
        typer.Option(metavar="N,...", help="By default the powers of two, and all the devices."),
    ] = None,
    runs: Annotated[int, typer.Option(metavar="N", help="Time at least this many runs,")] = 5,
    seconds: Annotated[float, typer.Option(metavar="S", help="and more for this long.")] = 0.05,
    full: Annotated[
        bool, typer.Option("--full", help="Print every size and device count, not the largest.")
    ] = False,
    compare: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Compare with a run saved by --json.")
    ] = None,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the run.")] = None,
    html: Html = None,
) -> int:
    """Time a backend: sharded, on one device, and beside the NumPy reference.

    \b
    Examples:
      refshard bench --json before.json --html bench.html
      refshard bench --python new-env/bin/python --compare before.json
      refshard bench --select collective --sizes 1MiB,16MiB --device-counts 8 --full

    Each result is checked against the model before its time is reported. Exits with 0 if all were
    right, 1 if one was not, and 2 if nothing could be timed.
    """
    counts = _items(device_counts)
    if wrong := [count for count in counts if not re.fullmatch("[0-9]{1,9}", count)]:
        raise CommandError(f"{wrong[0]!r} is not a device count; give numbers, as in 2,4,8")
    saved = suite.load_bench(compare) if compare else None
    check_writable(json, html)
    with counting_bar() as advance:
        report = suite.bench(
            launch,
            select=_items(select),
            sizes=_items(sizes),
            device_counts=list(map(int, counts)),
            runs=runs,
            seconds=seconds,
            progress=lambda m, planned: advance(f"{m.workload:<18} {m.devices} devices", planned),
        )
    with saving((json, report.to_json), (html, lambda: suite.bench_html(report, saved))):
        print(printable(suite.bench_markdown(report, saved, full=full)), end="")
    if report.interrupted:
        return 130
    if report.exit_status == 2:
        raise CommandError(report.stopped or "no workload could be timed")
    return report.exit_status
