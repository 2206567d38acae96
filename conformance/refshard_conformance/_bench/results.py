"""A benchmark run's figures, and their JSON form."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from refshard import __version__
from refshard_backends import Description
from refshard_backends._protocol.wire import Message, description_from_json, to_json
from refshard_conformance._case.errors import SetupError
from refshard_conformance._case.files import read_text
from refshard_conformance._judge.verdict import Verdict
from refshard_conformance._report.report import INTERRUPTED

SCHEMA = 1
KIND = "bench"

_NOISE = 1.1  # medians nearer than this never count as a change


def _positive(value: Any) -> float:
    if type(value) not in (int, float) or not 0 < value < math.inf:
        raise ValueError(f"{value!r:.40} is not a positive number")
    return float(value)


def _optional(value: Any) -> float | None:
    return None if value is None else _positive(value)


@dataclass(frozen=True)
class Timing:
    """Seconds. ``low`` and ``high`` are the quartiles of the ``runs`` timed runs.

    ``first`` is the first warm-up run. ``compile`` is None unless the backend tells it apart.
    Unless ``isolated``, each run also placed the inputs and read the result back.
    """

    median: float
    low: float
    high: float
    runs: int
    first: float
    compile: float | None = None
    isolated: bool = True

    @property
    def spread(self) -> float:
        """The interquartile range, as a fraction of the median."""
        return (self.high - self.low) / self.median

    def differs_from(self, other: Timing) -> bool:
        """Whether the medians are 10% apart, and the middle halves of the runs do not overlap."""
        fast, slow = sorted((self, other), key=lambda timing: timing.median)
        return slow.median > _NOISE * fast.median and slow.low > fast.high


def timing_of(reply: Message) -> Timing:
    """From a worker's reply. Raises `ValueError` if that holds no times."""
    runs = list(map(_positive, reply["runs"]))
    if not runs:
        raise ValueError("no run was timed")
    low, median, high = np.quantile(runs, (0.25, 0.5, 0.75)).tolist()
    first, compiling = _positive(reply["first"]), _optional(reply.get("compile"))
    return Timing(median, low, high, len(runs), first, compiling, bool(reply.get("isolated")))


@dataclass(frozen=True)
class Measurement:
    """A workload at ``size`` bytes on ``devices``. Only a result that was right has a time.

    ``single`` is the backend on one device, and ``reference`` is the model. ``case`` is an id for
    `replay`: that of the one-device run, if only that failed. Bandwidths are in bytes a second.
    """

    workload: str
    size: int
    devices: int
    case: str
    verdict: Verdict
    diagnosis: str = ""
    sharded: Timing | None = None
    single: Timing | None = None
    reference: Timing | None = None
    bus_factor: float | None = None
    flops: int | None = None

    @property
    def key(self) -> tuple[str, int, int]:
        """What must be the same for two measurements to be compared."""
        return self.workload, self.size, self.devices

    def _over(self, other: Timing | None) -> float | None:
        return self.sharded.median / other.median if self.sharded and other else None

    @property
    def ratio_to_single(self) -> float | None:
        return self._over(self.single)

    @property
    def ratio_to_reference(self) -> float | None:
        return self._over(self.reference)

    @property
    def algorithm_bandwidth(self) -> float | None:
        return self.size / self.sharded.median if self.sharded and not self.flops else None

    @property
    def bus_bandwidth(self) -> float | None:
        rate = self.algorithm_bandwidth
        return None if rate is None or self.bus_factor is None else rate * self.bus_factor

    @property
    def flop_rate(self) -> float | None:
        return self.flops / self.sharded.median if self.sharded and self.flops else None


_DERIVED = (
    *("ratio_to_single", "ratio_to_reference"),
    *("algorithm_bandwidth", "bus_bandwidth", "flop_rate"),
)


@dataclass(frozen=True)
class BenchReport:
    """``machine`` and ``cores`` are the runner's. ``stopped`` says why a run ended early."""

    backend: Description
    flags: tuple[str, ...]
    machine: str
    cores: int
    measurements: tuple[Measurement, ...]
    seconds: float = 0.0
    stopped: str | None = None

    @property
    def interrupted(self) -> bool:
        return self.stopped == INTERRUPTED

    @property
    def timed(self) -> list[Measurement]:
        return [each for each in self.measurements if each.sharded]

    @property
    def failures(self) -> list[Measurement]:
        return [each for each in self.measurements if each.verdict.is_failure]

    @property
    def exit_status(self) -> int:
        """0: every result was right. 1: one was not. 2: nothing was timed, or the run stopped."""
        return 1 if self.failures else 0 if self.timed and not self.stopped else 2

    def to_json(self) -> str:
        document = {
            "schema": SCHEMA,
            "kind": KIND,
            "refshard": __version__,
            "backend": to_json(self.backend),
            **{name: getattr(self, name) for name in ("flags", "machine", "cores", "stopped")},
            "seconds": round(self.seconds, 1),
            "measurements": [
                asdict(each) | {name: getattr(each, name) for name in _DERIVED}
                for each in self.measurements
            ],
        }
        return json.dumps(document, indent=1) + "\n"


def largest(measurements: Sequence[Measurement]) -> list[Measurement]:
    """Of each workload, the measurement with the most devices at the largest size."""
    best: dict[str, Measurement] = {}
    for each in measurements:
        best[each.workload] = max(each, best.get(each.workload, each), key=lambda m: m.key)
    return list(best.values())


def _timing_from_json(data: Message | None) -> Timing | None:
    if data is None:
        return None
    median, low, high, first = (_positive(data[n]) for n in ("median", "low", "high", "first"))
    compiling = _optional(data["compile"])
    return Timing(median, low, high, int(data["runs"]), first, compiling, bool(data["isolated"]))


def _measurement_from_json(data: Message) -> Measurement:
    factor, flops = data["bus_factor"], data["flops"]
    return Measurement(
        workload=str(data["workload"]),
        size=int(_positive(data["size"])),
        devices=int(_positive(data["devices"])),
        case=str(data["case"]),
        verdict=Verdict(data["verdict"]),
        diagnosis=str(data["diagnosis"]),
        sharded=_timing_from_json(data["sharded"]),
        single=_timing_from_json(data["single"]),
        reference=_timing_from_json(data["reference"]),
        bus_factor=None if factor is None else float(factor),
        flops=None if flops is None else int(_positive(flops)),
    )


def load_bench(path: str | Path) -> BenchReport:
    """A run that ``bench --json`` saved."""
    try:
        data = json.loads(read_text(Path(path)))
        if data["kind"] != KIND:
            raise ValueError(f"its kind is {data['kind']!r:.40}")
        if data["schema"] != SCHEMA:
            raise SetupError(f"{path} has schema {data['schema']!r}; this release reads {SCHEMA}")
        return BenchReport(
            backend=description_from_json(data["backend"]),
            flags=tuple(map(str, data["flags"])),
            machine=str(data["machine"]),
            cores=int(_positive(data["cores"])),
            measurements=tuple(map(_measurement_from_json, data["measurements"])),
            seconds=float(data["seconds"]),
            stopped=data["stopped"],
        )
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise SetupError(f"{path} is not a run from `bench --json`: {cause}") from None
