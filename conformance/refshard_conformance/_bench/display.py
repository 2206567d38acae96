"""A run as tables and notes. The terminal and the page show the same ones."""

from __future__ import annotations

import shlex
from collections import defaultdict
from collections.abc import Callable, Sequence

from refshard_conformance._bench.results import BenchReport, Measurement, Timing, largest
from refshard_conformance._bench.sizes import figure, format_size
from refshard_conformance._report.scoreboard import backend_name, counted
from refshard_conformance._report.tables import markdown_table

Table = tuple[list[str], list[list[str]]]


def _scaled(value: float | None, scale: float) -> str:
    return figure(None if value is None else value * scale)


def _ms(timing: Timing | None, field: str = "median") -> str:
    return _scaled(getattr(timing, field), 1e3) if timing else ""


def _times(ratio: float | None) -> str:
    return "" if ratio is None else f"{figure(ratio)}x"


_COLUMNS: dict[str, Callable[[Measurement], str]] = {
    "workload": lambda m: m.workload,
    "size": lambda m: format_size(m.size),
    "devices": lambda m: str(m.devices),
    "ms": lambda m: _ms(m.sharded) or m.verdict.value,
    "IQR": lambda m: f"{m.sharded.spread:.0%}" if m.sharded else "",
    "compile": lambda m: _ms(m.sharded, "compile"),
    "first": lambda m: _ms(m.sharded, "first"),
    "1 device": lambda m: _ms(m.single),
    "/1 device": lambda m: _times(m.ratio_to_single),
    "NumPy": lambda m: _ms(m.reference),
    "/NumPy": lambda m: _times(m.ratio_to_reference),
    "algbw": lambda m: _scaled(m.algorithm_bandwidth, 1e-9),
    "busbw": lambda m: _scaled(m.bus_bandwidth, 1e-9),
    "GFLOP/s": lambda m: _scaled(m.flop_rate, 1e-9),
}


def _place(m: Measurement) -> str:
    return f"{format_size(m.size)} on {counted(m.devices, 'device')}"


def _shared_place(measurements: Sequence[Measurement]) -> str:
    """The size and device count, if all have the same."""
    places = set(map(_place, measurements))
    return places.pop() if len(places) == 1 else ""


def table(measurements: Sequence[Measurement], without: Sequence[str] = ()) -> Table:
    """A header and rows. An empty column is left out."""
    columns = {title: list(map(cell, measurements)) for title, cell in _COLUMNS.items()}
    if any(columns["compile"]):  # where that is not told apart, the first run shows it
        del columns["first"]
    kept = {title: cells for title, cells in columns.items() if any(cells) and title not in without}
    return list(kept), [list(row) for row in zip(*kept.values(), strict=True)]


def headline(report: BenchReport) -> tuple[str, Table]:
    """The largest size and device count, in words, and a table of each workload there."""
    rows = largest(report.timed)
    place = _shared_place(rows)
    return place, table(rows, ("size", "devices") if place else ())


def title(report: BenchReport) -> str:
    return f"{backend_name(report.backend)} on {report.backend.platform}; {report.machine}"


def notes(report: BenchReport) -> list[str]:
    """How to read the figures, and which are missing."""
    lines = [
        "Times are medians in ms, and each result matched the model. A ratio above 1 means that "
        "the sharded run is slower. Bandwidths are in GB/s, as nccl-tests defines them."
    ]
    if report.backend.platform == "cpu":
        lines.append(
            f"The {len(report.backend.devices)} CPU devices are virtual: they share one memory and "
            f"{counted(report.cores, 'core')}. These figures show what sharding "
            "costs, not the speed-up or the bandwidth of real devices."
        )
    if any(m.sharded and not m.sharded.isolated for m in report.measurements):
        lines.append(
            "This backend is timed end to end: each run also places the inputs, reads every shard "
            "back, and compiles whatever the framework does not cache."
        )
    skipped: dict[str, dict[str, None]] = defaultdict(dict)
    for m in report.measurements:
        if not m.sharded and not m.verdict.is_failure:
            skipped[m.diagnosis][m.workload] = None
    lines += [f"Not timed: {', '.join(names)} ({why})." for why, names in skipped.items()]
    if report.stopped:
        lines.append(f"The run ended early: {report.stopped}.")
    return lines


def failures(report: BenchReport) -> list[tuple[str, str]]:
    """What went wrong with each workload at its smallest, and the command that replays it."""
    by_workload: dict[str, list[Measurement]] = defaultdict(list)
    for m in report.failures:
        by_workload[m.workload].append(m)
    return [
        (
            f"{first.verdict.upper()} {first.workload}, {_place(first)}"
            f"{f' (and {len(others)} larger)' if others else ''}: {first.diagnosis}",
            shlex.join(["refshard", "replay", first.case, *report.flags]),
        )
        for first, *others in by_workload.values()
    ]


def _paired(report: BenchReport, saved: BenchReport) -> list[tuple[Measurement, Timing, Timing]]:
    before = {m.key: m.sharded for m in saved.measurements}
    found = ((m, before.get(m.key), m.sharded) for m in report.measurements)
    return [(m, old, new) for m, old, new in found if old and new]


def comparison(report: BenchReport, saved: BenchReport, *, full: bool) -> tuple[str, Table]:
    """A summary of the changes since a saved run, and their rows; with ``full``, all rows."""
    pairs, rows = _paired(report, saved), []
    for m, old, new in pairs:
        direction = "faster" if new.median < old.median else "slower"
        change = direction if new.differs_from(old) else ""
        if change or full:
            place = [m.workload, format_size(m.size), str(m.devices)]
            rows.append([*place, _ms(old), _ms(new), _times(new.median / old.median), change])
    slower, faster = (sum(row[-1] == word for row in rows) for word in ("slower", "faster"))
    summary = (
        f"Against the saved run of {backend_name(saved.backend)}: {slower} slower, {faster} "
        f"faster, {len(pairs) - slower - faster} within the noise"
    )
    if alone := len(report.timed) - len(pairs):
        summary += f", {alone} with no saved time"
    if (saved.machine, saved.cores) != (report.machine, report.cores):
        summary += f". That run was on another machine ({saved.machine}, {saved.cores} cores)"
    if any(old.isolated != new.isolated for _, old, new in pairs):
        summary += ". Only one of the two was timed end to end"
    header = ["workload", "size", "devices", "saved ms", "ms", "/saved", "change"]
    return f"{summary}.", (header, rows)


def bench_markdown(
    report: BenchReport, saved: BenchReport | None = None, *, full: bool = False
) -> str:
    """The figures as Markdown: one row for each workload or, if ``full``, each measurement."""
    place, (header, rows) = ("", table(report.measurements)) if full else headline(report)
    parts = ["; ".join(filter(None, [title(report), place]))]
    if rows:
        parts.append(markdown_table(header, rows).rstrip())
    parts.append("\n".join(notes(report)))
    parts += [f"{what}\n  {command}" for what, command in failures(report)]
    if saved:
        summary, (header, rows) = comparison(report, saved, full=full)
        parts += [summary, *([markdown_table(header, rows, (0, 6)).rstrip()] if rows else [])]
    return "\n\n".join(parts) + "\n"
