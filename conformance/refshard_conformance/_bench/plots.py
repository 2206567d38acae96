"""The page of a benchmark run. Its plots are SVG, on logarithmic axes."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from refshard_conformance._bench import display
from refshard_conformance._bench.results import BenchReport, Measurement, Timing
from refshard_conformance._bench.sizes import figure, format_size
from refshard_conformance._bench.workloads import WORKLOADS
from refshard_conformance._report.html import render
from refshard_conformance._report.scoreboard import backend_name

# The plotting area, within the view box of bench.html.
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 276, 8, 150
_MOST_TICKS = 5


class Series(NamedTuple):
    """``values`` has, for each size, a median and its quartiles."""

    label: str
    classes: str
    values: dict[int, tuple[float, float, float]]


class Plot(NamedTuple):
    """``x`` and ``y`` give the coordinates of a size and of a value."""

    workload: str
    unit: str
    series: list[Series]
    sizes: list[int]
    levels: list[float]
    x: Callable[[float], float]
    y: Callable[[float], float]


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    def position(value: float) -> float:
        along = math.log(value / low) / math.log(high / low) if high > low else 0.5
        return round(start + along * (end - start), 1)

    return position


def _plot(workload: str, unit: str, candidates: Iterable[Series]) -> Plot | None:
    series = [each for each in candidates if each.values]
    if not series:
        return None
    sizes = sorted({size for each in series for size in each.values})
    logs = [math.log10(v) for each in series for point in each.values.values() for v in point]
    lowest, highest = math.floor(min(logs)), math.floor(max(logs)) + 1
    levels = [10.0**power for power in range(lowest, highest + 1)]
    x, y = _scale(sizes[0], sizes[-1], _LEFT, _RIGHT), _scale(levels[0], levels[-1], _BOTTOM, _TOP)
    ticks = sizes[:: math.ceil(len(sizes) / _MOST_TICKS)]
    return Plot(workload, unit, series, ticks, levels, x, y)


def _ms(pairs: Iterable[tuple[int, Timing | None]]) -> dict[int, tuple[float, float, float]]:
    return {size: (t.median * 1e3, t.low * 1e3, t.high * 1e3) for size, t in pairs if t}


def _rate(m: Measurement) -> tuple[str, float | None]:
    if m.flops:
        return "GFLOP/s", m.flop_rate
    if m.bus_factor is None:
        return "GB/s", m.algorithm_bandwidth
    return "GB/s on the bus", m.bus_bandwidth


def _time_plot(
    rows: Sequence[Measurement], counts: Sequence[int], saved: Sequence[Measurement]
) -> Plot | None:
    series = []
    for tint, count in enumerate(counts):
        for source, label, style in ((saved, ", saved", " saved"), (rows, "", "")):
            values = _ms((m.size, m.sharded) for m in source if m.devices == count)
            series.append(Series(f"{count} devices{label}", f"t{tint % 8}{style}", values))
    most = [m for m in rows if m.devices == max(m.devices for m in rows)]
    series.append(Series("1 device", "single", _ms((m.size, m.single) for m in most)))
    series.append(Series("NumPy", "reference", _ms((m.size, m.reference) for m in most)))
    return _plot(rows[0].workload, "ms", series)


def _rate_plot(rows: Sequence[Measurement], counts: Sequence[int]) -> Plot | None:
    series = [Series(f"{count} devices", f"t{tint % 8}", {}) for tint, count in enumerate(counts)]
    for m in rows:
        if (timing := m.sharded) and (rate := _rate(m)[1]):
            work = rate * timing.median / 1e9
            point = rate / 1e9, work / timing.high, work / timing.low
            series[counts.index(m.devices)].values[m.size] = point
    return _plot(rows[0].workload, _rate(rows[0])[0], series)


def bench_html(report: BenchReport, saved: BenchReport | None = None) -> str:
    """One self-contained page, with plots over size for each device count."""
    by_workload: dict[str, list[Measurement]] = defaultdict(list)
    for m in report.timed:
        by_workload[m.workload].append(m)
    counts = sorted({m.devices for m in report.timed})
    before = saved.timed if saved else []
    times = (
        _time_plot(rows, counts, [m for m in before if m.workload == name])
        for name, rows in by_workload.items()
    )
    rates = (_rate_plot(rows, counts) for rows in by_workload.values())
    return render(
        "bench.html",
        report=report,
        name=backend_name(report.backend),
        headline=display.headline(report),
        everything=display.table(report.measurements),
        notes=display.notes(report),
        failures=display.failures(report),
        comparison=saved and display.comparison(report, saved, full=False),
        times=list(filter(None, times)),
        rates=list(filter(None, rates)),
        workloads=WORKLOADS,
        figure=figure,
        format_size=format_size,
    )
