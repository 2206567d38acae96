"""The names of ``jax.experimental.mesh_utils``."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refshard._core import machine
from refshard._core.device import as_devices
from refshard._core.errors import ShardingError
from refshard._core.limits import as_shape

__all__ = ["create_device_mesh"]


def create_device_mesh(
    mesh_shape: Sequence[int],
    devices: Sequence[Any] | None = None,
    *,
    contiguous_submeshes: bool = False,
    allow_split_physical_axes: bool = False,
) -> NDArray[Any]:
    """All the devices in row-major order, as JAX arranges CPUs. The options are for a TPU."""
    shape, given = (
        as_shape(mesh_shape),
        machine.devices() if devices is None else as_devices(devices),
    )
    if math.prod(shape) != len(given):
        raise ShardingError(
            "MESH-1",
            f"a mesh of shape {shape} needs {math.prod(shape)} devices, but there are "
            f"{len(given)}; pass that many, or call config.update('jax_num_cpu_devices', ...)",
        )
    return np.array(given, object).reshape(shape)
