"""What the runner and a worker must do alike for a benchmark: its inputs, digests and clock.

Large arrays never cross the pipe: the worker makes the inputs, and sends back digests.
"""

from __future__ import annotations

import functools
import gc
import hashlib
import math
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refshard_backends._protocol.backend import Trial
from refshard_backends._protocol.question import Input, Question, numpy_dtype
from refshard_backends._protocol.wire import Message

_MOST_RUNS = 1000


@dataclass(frozen=True)
class Schedule:
    """After ``warmup`` runs, at least ``runs`` are timed, and more until ``seconds`` are up."""

    warmup: int = 2
    runs: int = 5
    seconds: float = 0.05


def scrambled(count: int, salt: int) -> NDArray[np.int64]:
    """Well-mixed numbers with no period. A library's generator could change between releases."""
    state = np.arange(count, dtype=np.uint64)
    state += np.uint64(salt << 32 | 1)
    state *= np.uint64(0x9E3779B97F4A7C15)
    state ^= state >> np.uint64(31)
    state *= np.uint64(0xD6E8FEB86659FD93)
    state >>= np.uint64(33)
    return state.view(np.int64)


@functools.lru_cache(maxsize=4)
def _small_numbers(dtype: str, count: int, number: int) -> bytes:
    return ((scrambled(count, number) & 7) - 3).astype(numpy_dtype(dtype)).tobytes()


def filled(question: Question) -> Question:
    """The question with integers from -3 to 4 in each input that came without data."""

    def fill(number: int, given: Input) -> Input:
        value = given.value
        data = value.data or _small_numbers(value.dtype, math.prod(value.shape), number)
        return replace(given, value=replace(value, data=data))

    return replace(question, inputs=tuple(fill(*each) for each in enumerate(question.inputs)))


def digest(array: NDArray[Any]) -> str:
    """A hash of the values in row-major order. The sign of a zero does not count."""
    return hashlib.sha256(np.ascontiguousarray(array + array.dtype.type(0)).data).hexdigest()


def _once(trial: Trial) -> tuple[float, Any]:
    argument = trial.before()
    start = perf_counter()
    result = trial.run(argument)
    return perf_counter() - start, result


def time_trial(trial: Trial, schedule: Schedule) -> tuple[Message, Any]:
    """The times of a trial, and the result of its last timed run."""
    collecting = gc.isenabled()
    gc.disable()  # as `timeit` does: a collection would be charged to whichever run it fell in
    try:
        warmup = [_once(trial)[0] for _ in range(max(schedule.warmup, 1))]
        times: list[float] = []
        end = perf_counter() + schedule.seconds
        while True:
            seconds, result = _once(trial)
            times.append(seconds)
            if len(times) >= schedule.runs and (len(times) >= _MOST_RUNS or perf_counter() >= end):
                break
            del result  # or the next run could not reuse its memory
    finally:
        if collecting:
            gc.enable()
    timing = {"compile": trial.compile_seconds, "first": warmup[0], "runs": times}
    return {**timing, "isolated": trial.isolated}, result
