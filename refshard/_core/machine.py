"""The machine that the model pretends to run on: how many processes, and which devices.

It only answers `devices` and its kin. A mesh may hold any ids, whatever is set here.
"""

from __future__ import annotations

import os
import re
from typing import Any

from refshard._core import device
from refshard._core.device import Device
from refshard._core.errors import ShardingError, listing
from refshard._core.limits import as_integers, check_device_count

_DEFAULT_DEVICES = 8
_DEVICES, _PROCESSES, _X64 = "jax_num_cpu_devices", "num_processes", "jax_enable_x64"
_PARTITIONABLE = "jax_threefry_partitionable"
# Options that choose how JAX compiles, which the model does not imitate.
_IGNORED = (
    "jax_default_matmul_precision",
    "jax_platform_name",
    "jax_platforms",
    "jax_traceback_filtering",
    "jax_use_shardy_partitioner",
)

_options: dict[str, int] = {}


def update(name: str, val: Any) -> None:
    """Sets ``jax_num_cpu_devices``, the devices of each process, or ``num_processes``.

    Either can change at any time, and None puts its default back. With ``jax_enable_x64``,
    `refshard.numpy` makes numbers of 64 bits.
    """
    if name in _IGNORED:
        return
    if name in (_X64, _PARTITIONABLE):
        _options[name] = bool(val)
        return
    if name not in (_DEVICES, _PROCESSES):
        known = listing((_DEVICES, _PROCESSES, _X64, _PARTITIONABLE, *_IGNORED), most=20)
        raise ShardingError("USE-1", f"there is no option {name!r}; the model takes {known}")
    if val is None:
        _options.pop(name, None)
        return
    (count,) = as_integers([val], name)
    if count < 1:
        raise ShardingError("USE-1", f"{name} must be at least 1, but got {count}")
    check_device_count(count)
    _options[name] = count


def keeps_64_bits() -> bool:
    """Whether `config.update` has set ``jax_enable_x64``."""
    return bool(_options.get(_X64))


def check_random_bits() -> None:
    if not _options.get(_PARTITIONABLE, True):
        raise ShardingError("USE-1", f"the model draws random bits only as {_PARTITIONABLE} does")


def _devices_in_environment() -> int:
    flags = os.environ.get("XLA_FLAGS", "")
    forced = re.findall(r"--xla_force_host_platform_device_count=(\d+)", flags)
    asked = (os.environ.get("JAX_NUM_CPU_DEVICES", ""), *reversed(forced))
    counts = (int(each) for each in asked if each.isdecimal())
    return next(filter(None, counts), _DEFAULT_DEVICES)


def local_device_count(backend: str | None = None) -> int:
    """The devices of each process: as `config.update` or JAX's variables say, or else 8."""
    return _options.get(_DEVICES) or _devices_in_environment()


def process_count(backend: str | None = None) -> int:
    """1, unless `config.update` has set ``num_processes``."""
    return _options.get(_PROCESSES, 1)


def process_indices(backend: str | None = None) -> list[int]:
    """Every process, in order."""
    return list(range(process_count()))


def device_count(backend: str | None = None) -> int:
    """The devices of all processes together."""
    return process_count() * local_device_count()


def devices(backend: str | None = None) -> list[Device]:
    """Every device, with ids from 0, process by process. ``backend`` changes nothing."""
    check_device_count(device_count())
    local = local_device_count()
    return [Device(number, number // local) for number in range(device_count())]


def local_devices(process_index: int | None = None, backend: str | None = None) -> list[Device]:
    """The devices of a process: by default, of the current one."""
    process = device.process_index() if process_index is None else process_index
    if process not in range(process_count()):
        raise ShardingError(
            "PROC-1",
            f"there is no process {process!r} among {process_count()}; "
            f"see config.update({_PROCESSES!r}, ...)",
        )
    return [each for each in devices() if each.process_index == process]


def default_backend() -> str:
    """The platform of every device of the model."""
    return Device.platform
