"""Devices, and the process from whose side the model is seen."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from refshard._core.errors import ShardingError, wrong_type
from refshard._core.limits import MAX_EXTENT, as_sequence, check_device_count

Ints = NDArray[np.int64]


def _as_id(value: Any, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise wrong_type(what, "an integer", value)
    if not 0 <= value <= MAX_EXTENT:
        raise ShardingError("MESH-4", f"{what} must be from 0 to 2**63 - 1, but got {value}")
    return int(value)


@dataclass(frozen=True, order=True, slots=True)
class Device:
    """A device: an id that is unique in its mesh, and the process that owns it."""

    id: int
    process_index: int = 0

    platform: ClassVar[str] = "cpu"
    device_kind: ClassVar[str] = "cpu"

    def __post_init__(self) -> None:
        object.__setattr__(self, "id", _as_id(self.id, "a device id"))
        object.__setattr__(self, "process_index", _as_id(self.process_index, "a process index"))


def as_device(device: Any) -> Device:
    """Takes an id, a `Device`, or a framework's device (anything with an ``id``)."""
    if isinstance(device, Device):
        return device
    return Device(getattr(device, "id", device), getattr(device, "process_index", 0))


def as_devices(devices: Any) -> tuple[Device, ...]:
    return tuple(map(as_device, as_sequence(devices, "devices", "devices or ids")))


def device_arrays(devices: Any) -> tuple[Ints, Ints]:
    """Fresh arrays of the ids and process indices of an array-like of devices."""
    if isinstance(devices, range):
        check_device_count((devices.stop - devices.start) // devices.step)  # len() can overflow
    try:
        given = np.asarray(devices)
    except ValueError:
        raise ShardingError("MESH-1", "the devices are ragged; give a rectangular array") from None
    check_device_count(given.size)
    if given.dtype.kind in "iu" and given.size:
        _as_id(given.min(), "a device id")
        _as_id(given.max(), "a device id")
        return given.astype(np.int64, order="C"), np.zeros(given.shape, np.int64)
    each = [as_device(device) for device in given.ravel().tolist()]
    ids = np.array([device.id for device in each], np.int64)
    processes = np.array([device.process_index for device in each], np.int64)
    return ids.reshape(given.shape).copy(), processes.reshape(given.shape).copy()


_process: ContextVar[int] = ContextVar("refshard_process", default=0)


def process_index(backend: str | None = None) -> int:
    """The process that "local" and "addressable" refer to: 0, unless `as_process` is active.

    ``backend`` is JAX's argument, and changes nothing.
    """
    return _process.get()


@contextmanager
def as_process(index: int) -> Iterator[None]:
    """Sees meshes, shardings and arrays as process ``index`` does, in this thread."""
    token = _process.set(_as_id(index, "a process index"))
    try:
        yield
    finally:
        _process.reset(token)
