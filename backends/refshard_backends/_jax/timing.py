"""Compiling a question ahead of its run, to time it or to read the compiler's output."""

from __future__ import annotations

import functools
from time import perf_counter
from typing import Any

import numpy as np

from refshard_backends._jax.program import Program
from refshard_backends._protocol.backend import Phase, Trial
from refshard_backends._protocol.question import Buffer, Sharding, numpy_dtype


def _shardings(p: Program) -> list[Any]:
    return [each.sharding and p.sharding(each.sharding) for each in p.question.inputs]


def _off_boundary(value: Buffer) -> Any:
    """The array, 16 bytes past a 64-byte boundary, where `malloc` puts a large one.

    On a CPU, JAX adopts an array that happens to start on a boundary, and copies any other.
    """
    room = np.empty(len(value.data) + 64, np.uint8)
    start = (16 - room.ctypes.data) % 64
    data = room[start : start + len(value.data)]
    data[:] = np.frombuffer(value.data, np.uint8)
    return data.view(numpy_dtype(value.dtype)).reshape(value.shape)


def compiled(p: Program) -> Any:
    """The steps as an executable. Only the inputs' shapes, dtypes and shardings are read."""
    inputs = [
        p.jax.ShapeDtypeStruct(each.value.shape, numpy_dtype(each.value.dtype), sharding=sharding)
        for each, sharding in zip(p.question.inputs, _shardings(p), strict=True)
    ]
    function = p.jitted()
    with p.jit_context():
        return function.lower(*inputs).compile()


def trial(p: Program, phase: Phase) -> Trial:
    """One phase alone."""
    shardings = _shardings(p)
    values = [_off_boundary(each.value) for each in p.question.inputs]

    def place(_: object = None) -> Any:
        if p.owners:
            pairs = zip(values, p.question.inputs, strict=True)
            placed = [p.placed(x, each.sharding or Sharding(), x.ndim) for x, each in pairs]
        else:
            placed = list(map(p.jax.device_put, values, shardings))
        return p.jax.block_until_ready(placed)

    if phase == "place":
        return Trial(place, lambda placed: p.answer(placed[-1:]))
    inputs = place()
    if phase == "gather":
        return _gather(p, inputs[-1])
    start = perf_counter()
    executable = compiled(p)
    seconds = perf_counter() - start
    several = len(p.question.wanted) > 1

    def run(_: object) -> Any:
        returned = executable(*inputs)
        return p.jax.block_until_ready(returned) if several else returned.block_until_ready()

    return Trial(run, lambda returned: p.answer(p.named_outputs(returned)), compile_seconds=seconds)


def _gather(p: Program, array: Any) -> Trial:
    # An array remembers its host copy, so each run gets one that has never been read.
    def unread() -> Any:
        return p.jax.device_put(array, array.sharding, may_alias=False).block_until_ready()

    cut = functools.partial(p.gathered_answer, array)
    if array.is_fully_addressable:
        return Trial(np.asarray, cut, before=unread)
    # As in `process_allgather`: the other processes' shards come by way of the devices.
    replicate = p.jax.jit(lambda x: x, out_shardings=p.sharding(Sharding()))
    return Trial(lambda _: np.asarray(replicate(array).addressable_data(0)), cut)
