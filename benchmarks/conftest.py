"""Benchmarks state speed as a ratio to a peer that is timed in the same run.

    def test_gather(compare):
        copy = compare.peer("a plain copy", value.copy, within=1.5)
        compare(subject, copy, compare.peer("JAX", jax_gather, faster=1))
        compare.figure("peak memory / data", compare.peak(subject) / size, at_most=1.2)

The run ends with a table for each file, of every ratio beside its target. A miss is in bold and
fails nothing, because a busy machine can cause one. The rows are also in `--benchmark-json`, under
`extra_info`. With `--write-docs`, a table replaces what a page of docs/ has between
`<!-- bench NAME -->` and `<!-- /bench -->`, unless its file was run only in part, or failed.
"""

import gc
import os
import platform
import re
import statistics
import tracemalloc
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

import pytest

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "8")

BATCH_SECONDS = 0.005
DOCS = Path(__file__).parents[1] / "docs"
ROWS = pytest.StashKey[dict]()  # each file's figures
TEXTS = pytest.StashKey[dict]()  # each file's own Markdown, by name


def _file_of(test):
    return Path(test.nodeid.partition("::")[0]).stem.removeprefix("test_")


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
        name, _, variant = request.node.name.removeprefix("test_").partition("[")
        self._name = ": ".join(filter(None, [name.replace("_", " "), variant.removesuffix("]")]))
        file = _file_of(request.node)
        self._rows = request.config.stash.setdefault(ROWS, {}).setdefault(file, [])
        self._texts = request.config.stash.setdefault(TEXTS, {}).setdefault(file, {})

    def __call__(self, subject, *peers, rounds=11):
        """Benchmarks ``subject``, records its ratio to each peer, and returns its result.

        Ratios are of medians. The calls take turns, so that a change of load falls on all alike.
        """
        calls = [subject, *(peer.call for peer in peers)]
        batches = list(map(self._batch, calls))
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
        rounds = max(1, min(rounds, int(1 / ours)))  # for pytest-benchmark's own table: a second
        return self._benchmark.pedantic(subject, rounds=rounds, iterations=batches[0])

    def _batch(self, call):
        """How many calls to time at once. The first one compiles, and fills caches."""
        if self._time(call, 1) > 1:
            return 1
        return int(BATCH_SECONDS / max(self._time(call, 1), 1e-6)) + 1

    def _time(self, call, count):
        start = perf_counter()
        for _ in range(count):
            call()
        return (perf_counter() - start) / count

    def figure(self, what, value, *, at_most=None, at_least=None, note=""):
        """Records any measured number for the closing table, with its target if it has one."""
        target, met = "", True
        if at_most is not None:
            target, met = f"<= {at_most:g}", value <= at_most
        elif at_least is not None:
            target, met = f">= {at_least:g}", value >= at_least
        self._benchmark.extra_info[what] = {"value": value, "target": target}
        measured = f"{value:,.2f}" if met else f"**{value:,.2f}**"
        is_first = len(self._benchmark.extra_info) == 1
        self._rows.append((self._name if is_first else "", what, measured, target, note))

    def publish(self, name, markdown):
        """Records a table of another form, to be shown and written like those of figures."""
        self._texts[name] = markdown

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
    # A full collection walks all of JAX's and pytest's objects, which takes as long as some
    # subjects do, and falls on one side by chance. Frozen, only a benchmark's own are walked.
    gc.collect()
    gc.freeze()
    yield Comparison(benchmark, request)
    gc.unfreeze()


def pytest_addoption(parser):
    parser.addoption("--write-docs", action="store_true", help="Put the figures into docs/.")


def _table(rows):
    header = [
        ("Benchmark", "Figure", "Measured", "Target", "Note"),
        ("---", "---", "--:", "---", "---"),
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in (*header, *rows))


def _machine():
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    return (
        f"Measured on {os.cpu_count()} cores ({names[0] if names else platform.machine()}) under "
        f"{platform.system()}, with Python {platform.python_version()}, NumPy {version('numpy')} "
        f"and JAX {version('jax')}.\n"
    )


def _write_docs(texts):
    def renewed(block):
        return f"{block['start']}{texts.get(block['name'], block['old'])}"

    pattern = re.compile(r"(?P<start><!-- bench (?P<name>\S+) -->\n)(?P<old>.*?)(?=\n<!-- /)", re.S)
    for page in DOCS.rglob("*.md"):
        old = page.read_text(encoding="utf-8")
        if (new := pattern.sub(renewed, old)) != old:
            page.write_text(new, encoding="utf-8")


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    stats = terminalreporter.stats
    unfinished = [*stats.get("failed", ()), *stats.get("error", ()), *stats.get("deselected", ())]
    for file, rows in config.stash.get(ROWS, {}).items():
        texts = {file: _table(rows), **config.stash[TEXTS][file]}
        for name, text in texts.items():
            terminalreporter.section(name)
            for line in text.splitlines():
                terminalreporter.line(line, red="**" in line)
        if not config.getoption("--write-docs"):
            continue
        if file in map(_file_of, unfinished) or any("::" in each for each in config.args):
            terminalreporter.line("Not written to docs/: part was left out, or failed.", red=True)
        else:
            _write_docs({"machine": _machine(), **texts})
