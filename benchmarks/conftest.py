"""Benchmarks state speed as a ratio to a peer that is timed in the same run.

    def test_gather(compare):
        copy = compare.peer("a plain copy", value.copy, within=1.5)
        compare(subject, copy, compare.peer("JAX", jax_gather, faster=1))
        compare.figure("peak memory / data", compare.peak(subject) / size, at_most=1.2)

The run ends with a table of every ratio beside its target. A miss is shown and fails nothing,
because a busy machine can cause one. The rows are also in `--benchmark-json`, under `extra_info`.
"""

import os
import statistics
import tracemalloc
from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

import pytest

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")

BATCH_SECONDS = 0.005
ROWS = pytest.StashKey[list]()


class Peer(NamedTuple):
    """What to set the subject beside: it may take ``within`` times as long, or be ``faster``."""

    name: str
    call: Callable[[], object]
    within: float | None = None
    faster: float | None = None


class Comparison:
    peer = Peer

    def __init__(self, benchmark, request):
        self._benchmark = benchmark
        self._name = request.node.name.removeprefix("test_")
        self._rows = request.config.stash.setdefault(ROWS, [])

    def __call__(self, subject, *peers, rounds=11):
        """Benchmarks ``subject``, records its ratio to each peer, and returns its result.

        Ratios are of medians. The calls take turns, so that a change of load falls on all alike.
        """
        calls = [subject, *(peer.call for peer in peers)]
        for call in calls:
            call()  # compiles, and fills caches
        batches = [int(BATCH_SECONDS / max(self._time(call, 1), 1e-6)) + 1 for call in calls]
        turns = [
            list(map(self._time, calls, batches))
            for _ in range(1 if self._benchmark.disabled else rounds)
        ]
        ours, *theirs = map(statistics.median, zip(*turns, strict=True))
        for peer, time in zip(peers, theirs, strict=True):
            times = f"{ours * 1e3:.4g} ms, against {time * 1e3:.4g}"
            if peer.faster is None:
                self.figure(f"time / {peer.name}", ours / time, at_most=peer.within, note=times)
            else:
                self.figure(f"speed / {peer.name}", time / ours, at_least=peer.faster, note=times)
        return self._benchmark.pedantic(subject, rounds=rounds, iterations=batches[0])

    def _time(self, call, count):
        start = perf_counter()
        for _ in range(count):
            call()
        return (perf_counter() - start) / count

    def figure(self, what, value, *, at_most=None, at_least=None, note=""):
        """Records any measured number for the closing table, with its target if it has one."""
        target = verdict = ""
        if at_most is not None:
            target, verdict = f"<= {at_most:g}", "ok" if value <= at_most else "MISSED"
        elif at_least is not None:
            target, verdict = f">= {at_least:g}", "ok" if value >= at_least else "MISSED"
        self._benchmark.extra_info[what] = {"value": value, "target": target}
        self._rows.append((self._name, what, f"{value:,.2f}", target, verdict, note))

    @staticmethod
    def peak(call):
        """The most bytes that Python and NumPy held during a call, beyond those held before."""
        tracemalloc.start()
        try:
            call()
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()


@pytest.fixture
def compare(benchmark, request):
    return Comparison(benchmark, request)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    rows = config.stash.get(ROWS, [])
    if not rows:
        return
    table = [("benchmark", "figure", "measured", "target", "", ""), *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    terminalreporter.section("figures against their targets")
    for row in table:
        cells = (
            f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<><<<", widths, strict=True)
        )
        terminalreporter.line("  ".join(cells).rstrip(), red="MISSED" in row)
