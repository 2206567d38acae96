"""Refusing a program that is too large, before anything is allocated for it."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable
from typing import Any

import jax

from refshard_backends._protocol.subject import CannotCheck, Way

_ADVICE = "shrink the model and the batch, and keep the mesh: defects follow the shardings"
_LARGEST_OUTPUT = 150 * 2**20  # bytes, which must fit a message of the protocol
_HOST_COPIES = 8  # of each array, in float64: the runs that the worker and the suite both keep


def memory_limit() -> int:
    """Half of the bytes that this machine or its container has."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError, ValueError), open("/sys/fs/cgroup/memory.max") as file:
        total = min(total, int(file.read()))
    return total // 2


def require_bytes(needed: int) -> None:
    if needed > memory_limit():
        raise CannotCheck(
            f"the program is too large: checking it needs about {needed / 2**30:,.0f} GiB of "
            f"memory, and {memory_limit() / 2**30:.0f} GiB may be used; {_ADVICE}"
        )


def require_room(compiled: Any, way: Way) -> None:
    """For what a compiled function keeps in memory while it runs."""
    devices = jax.device_count() if way.side == "sharded" else 1
    require_bytes(compiled.memory_analysis().temp_size_in_bytes * devices)


def elements(array: Any) -> int:
    return int(math.prod(getattr(array, "shape", ())))


def bytes_for(arrays: Iterable[Any]) -> int:
    """For arrays that pass between the devices and the host. Each may be on every device."""
    return 8 * sum(map(elements, arrays)) * (int(jax.device_count()) + _HOST_COPIES)


def require_memory(arrays: Iterable[Any]) -> None:
    require_bytes(bytes_for(arrays))


def require_sendable(outputs: Iterable[Any]) -> None:
    for each in outputs:
        if (size := elements(each) * each.dtype.itemsize) > _LARGEST_OUTPUT:
            raise CannotCheck(
                f"the program is too large: an output of shape {each.shape} has {size >> 20:,} "
                f"MiB, and the limit is {_LARGEST_OUTPUT >> 20}; {_ADVICE}"
            )
