"""A benchmark run's figures, and their JSON form."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field, ValidationError

from refshard import __version__
from refshard_backends._protocol.wire import Message, to_json
from refshard_conformance._case.saved import describe_invalid, load_saved
from refshard_conformance._judge.verdict import Verdict
from refshard_conformance._report.report import INTERRUPTED, SavedDescription

SCHEMA = 1
KIND = "bench"

_NOISE = 1.1  # medians nearer than this never count as a change

# What is checked in a figure from a file or a worker. To all other code these are plain types.
_Seconds = Annotated[float, Field(gt=1e-12, lt=1e9, strict=True)]
_Count = Annotated[int, Field(gt=0, lt=2**63)]
_Factor = Annotated[float, Field(ge=0, lt=1e9)]


@dataclass(frozen=True)
class Timing:
    """How long a run takes, in seconds. ``low`` and ``high`` are the quartiles of ``runs`` runs.

    ``first`` is the first warm-up run. ``compile`` is None unless the backend tells it apart.
    Unless ``isolated``, each run also placed the inputs and read the result back.
    """

    median: _Seconds
    low: _Seconds
    high: _Seconds
    runs: int
    first: _Seconds
    compile: _Seconds | None = None
    isolated: bool = True

    @property
    def spread(self) -> float:
        """The interquartile range, as a fraction of the median."""
        return (self.high - self.low) / self.median

    def differs_from(self, other: Timing) -> bool:
        """Whether the medians are 10% apart, and the middle halves of the runs do not overlap."""
        fast, slow = sorted((self, other), key=lambda timing: timing.median)
        return slow.median > _NOISE * fast.median and slow.low > fast.high


class _TimingReply(BaseModel):
    runs: Annotated[list[_Seconds], Field(min_length=1)]
    first: _Seconds
    compile: _Seconds | None = None
    isolated: bool | None = None


def timing_of(reply: Message) -> Timing:
    """From a worker's reply. Raises `ValueError` if that holds no times."""
    try:
        times = _TimingReply.model_validate(reply)
    except ValidationError as error:
        raise ValueError(describe_invalid(error)) from None
    low, median, high = np.quantile(times.runs, (0.25, 0.5, 0.75)).tolist()
    runs, isolated = len(times.runs), bool(times.isolated)
    return Timing(median, low, high, runs, times.first, times.compile, isolated)


@dataclass(frozen=True)
class Measurement:
    """A workload at ``size`` bytes on ``devices``. Only a result that was right has a time.

    ``single`` is the backend on one device, and ``reference`` is the model. ``case`` is an id for
    `replay`: that of the one-device run, if only that failed. Bandwidths are in bytes a second.
    """

    workload: str
    size: _Count
    devices: _Count
    case: str
    verdict: Verdict
    diagnosis: str = ""
    sharded: Timing | None = None
    single: Timing | None = None
    reference: Timing | None = None
    bus_factor: _Factor | None = None
    flops: _Count | None = None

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


# Saved beside the measured figures, for other programs to read.
_DERIVED = (
    "ratio_to_single",
    "ratio_to_reference",
    "algorithm_bandwidth",
    "bus_bandwidth",
    "flop_rate",
)


@dataclass(frozen=True)
class BenchReport:
    """The measurements of one benchmark run on one backend.

    ``machine`` and ``cores`` describe where the runner ran. ``stopped`` says why it ended early.
    """

    backend: SavedDescription
    flags: tuple[str, ...]
    machine: str
    cores: _Count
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
        if self.failures:
            return 1
        return 0 if self.timed and not self.stopped else 2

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


def load_bench(path: str | Path) -> BenchReport:
    """A run that ``bench --json`` saved."""
    return load_saved(path, BenchReport, "a run from `bench --json`", version=SCHEMA)
