"""Timing workloads on a backend. A time counts only once its result has matched the model's."""

from __future__ import annotations

import contextlib
import itertools
import math
import platform
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from refshard._internals import buffers_of
from refshard_backends._protocol.timing import Schedule, digest, time_trial
from refshard_backends._protocol.wire import Message
from refshard_conformance._bench.results import BenchReport, Measurement, Timing, timing_of
from refshard_conformance._bench.sizes import format_size, parse_size
from refshard_conformance._bench.workloads import ITEMSIZE, WORKLOADS, Job, Workload, side_for
from refshard_conformance._case.errors import SetupError
from refshard_conformance._expect.expectation import expect
from refshard_conformance._judge.incidents import broke_protocol
from refshard_conformance._judge.rulings import (
    Digests,
    judge_digests,
    judge_incident,
    judge_undeclared,
    judge_untimed,
)
from refshard_conformance._judge.verdict import PASSED, Outcome
from refshard_conformance._report.report import INTERRUPTED
from refshard_conformance._run.runner import check_devices, usable_cores
from refshard_conformance._workers.launch import Launch
from refshard_conformance._workers.process import WorkerLost
from refshard_conformance._workers.session import Session

SIZES = ("16KiB", "256KiB", "4MiB")
_ONCE = Schedule(warmup=1, runs=1, seconds=0)
_MOST_BYTES = 2**30  # on all devices together, since the model holds them on one machine


def _machine() -> str:
    processor = platform.processor() or platform.machine()
    with contextlib.suppress(OSError):
        found = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M)
        processor = found[1] if found else processor
    return f"{processor}, {platform.system()}"


def _selected(patterns: Sequence[str]) -> list[Workload]:
    def matches(workload: Workload, pattern: str) -> bool:
        return any(fnmatchcase(name, pattern.strip()) for name in (workload.name, workload.group))

    everything = WORKLOADS.values()
    for pattern in patterns:
        if not any(matches(workload, pattern) for workload in everything):
            groups = dict.fromkeys(workload.group for workload in everything)
            raise SetupError(
                f"no workload matches {pattern!r}; the workloads are {', '.join(WORKLOADS)}, "
                f"and their groups are {', '.join(groups)}"
            )
    return [w for w in everything if not patterns or any(matches(w, p) for p in patterns)]


def _device_counts(asked: Sequence[int], available: int) -> list[int]:
    """By default the powers of two, and all the devices."""
    if wrong := [count for count in asked if not 1 <= count <= available]:
        raise SetupError(
            f"cannot use {wrong[0]} devices: the backend has {available}; --devices sets that"
        )
    powers = (2**power for power in range(1, available.bit_length()))
    return sorted(set(asked or (*powers, available)))


def _sides(sizes: Sequence[int], counts: Sequence[int]) -> list[int]:
    sides = sorted({side_for(size, counts) for size in sizes})
    if (size := sides[-1] ** 2 * ITEMSIZE) * counts[-1] > _MOST_BYTES:
        raise SetupError(
            f"{format_size(size)} on each of {counts[-1]} devices is past the limit of "
            f"{format_size(_MOST_BYTES)} in all; give a smaller size or fewer device counts"
        )
    return sides


def _reported(reply: Message) -> Digests:
    shards = reply["shards"]
    found = {int(s["device"]): (s["dtype"], tuple(s["shape"]), s["digest"]) for s in shards}
    if len(found) != len(shards):
        raise ValueError("a device is reported twice")
    return found


class _Timer:
    """Times workloads in one session. Each is timed on one device only once for a size."""

    def __init__(self, session: Session, schedule: Schedule, counts: Sequence[int]) -> None:
        self.counts = counts
        self.session = session
        self.schedule = schedule
        self._singles: dict[tuple[str, int], Measurement] = {}

    def _reference(self, job: Job, shown: bool) -> tuple[Timing, Digests]:
        times, result = time_trial(job.reference(), self.schedule if shown else _ONCE)
        blocks = zip(result.layout.device_ids.tolist(), buffers_of(result), strict=True)
        return timing_of(times), {at: (x.dtype.name, x.shape, digest(x)) for at, x in blocks}

    def _attempt(self, workload: Workload, devices: int, side: int) -> Measurement:
        job, backend = workload.job(devices, side), self.session.description
        size = side * side * ITEMSIZE

        def measurement(outcome: Outcome) -> Measurement:
            verdict, diagnosis = outcome.verdict, outcome.diagnosis[:600]
            return Measurement(workload.name, size, devices, job.case.id, verdict, diagnosis)

        # What a case needs, and how it is compared, do not depend on its size.
        expectation = expect(workload.job(devices, devices).case)
        if missing := expectation.missing_from(backend):
            return measurement(judge_undeclared(missing[-1:]))
        try:
            reply = self.session.ask(
                "time", question=job.question, phase=job.phase, schedule=self.schedule
            )
            if reply["type"] == "unavailable":
                raise SetupError(f"backend {backend.name} cannot be timed: {reply.get('message')}")
            if reply["type"] in ("rejected", "unsupported", "error"):
                return measurement(judge_untimed(expectation, reply, backend))
            timing, actual = timing_of(reply), _reported(reply)
        except WorkerLost as lost:
            return measurement(judge_incident(lost.incident))
        except (ValueError, LookupError, TypeError) as error:
            return measurement(judge_incident(broke_protocol(f"{type(error).__name__}: {error}")))
        reference, expected = self._reference(job, shown=devices in self.counts)
        outcome = judge_digests(expected, actual, exact=expectation.is_exact)
        if outcome is not PASSED:
            return measurement(outcome)
        timed = replace(measurement(outcome), sharded=timing, reference=reference)
        return replace(timed, bus_factor=job.bus_factor, flops=job.flops)

    def measure(self, workload: Workload, devices: int, side: int) -> Measurement:
        if (workload.name, side) not in self._singles:
            self._singles[workload.name, side] = self._attempt(workload, 1, side)
        single = self._singles[workload.name, side]
        sharded = single if devices == 1 else self._attempt(workload, devices, side)
        if sharded.sharded and single.verdict.is_failure:
            diagnosis = f"on one device, {single.diagnosis}"
            return replace(sharded, case=single.case, verdict=single.verdict, diagnosis=diagnosis)
        return replace(sharded, single=single.sharded)


def bench(
    launch: Launch | None = None,
    *,
    select: Sequence[str] = (),
    sizes: Sequence[int | str] = SIZES,
    device_counts: Sequence[int] = (),
    runs: int = Schedule.runs,
    seconds: float = Schedule.seconds,
    progress: Callable[[Measurement, int], None] | None = None,
) -> BenchReport:
    """Times each workload at each size and device count: sharded, on one device, and in the model.

    Each figure is of at least ``runs`` runs, and of more until ``seconds`` are up. Raises
    `SetupError` if nothing can be run. Ctrl-C gives the report of what has been measured.
    """
    launch, started = launch or Launch(), time.monotonic()
    workloads = _selected([select] if isinstance(select, str) else select)
    in_bytes = list(map(parse_size, [sizes] if isinstance(sizes, str) else sizes or SIZES))
    if not (runs >= 1 and 0 <= seconds < math.inf):
        raise SetupError(f"cannot time {runs} runs for {seconds:g} s; give at least 1 run and 0 s")
    measurements, stopped = [], None
    with Session(launch) as session:
        backend = session.description
        check_devices(launch, backend)
        counts = _device_counts(device_counts, len(backend.devices))
        # In this order, workloads that follow each other can share their inputs.
        planned = list(itertools.product(_sides(in_bytes, counts), counts, workloads))
        timer = _Timer(session, Schedule(runs=runs, seconds=seconds), counts)
        try:
            for side, devices, workload in planned:
                measurements.append(timer.measure(workload, devices, side))
                if progress:
                    progress(measurements[-1], len(planned))
        except KeyboardInterrupt:
            stopped = INTERRUPTED
        except SetupError as error:  # the worker has no clock, or could not be replaced
            stopped = str(error)
    measurements.sort(key=lambda each: list(WORKLOADS).index(each.workload))
    return BenchReport(
        backend=backend,
        flags=tuple(launch.flags),
        machine=_machine(),
        cores=usable_cores(),
        measurements=tuple(measurements),
        seconds=time.monotonic() - started,
        stopped=stopped,
    )
