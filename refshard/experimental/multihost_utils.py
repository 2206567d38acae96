"""The names of ``jax.experimental.multihost_utils``.

A `HostLocal` holds what each process would pass. A plain array is the same on every process.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from refshard._core.dtypes import Array, as_array
from refshard._core.errors import ShardingError
from refshard._core.host_local import (
    HostLocal,
    global_array_to_host_local_array,
    host_local_array_to_global_array,
)
from refshard._core.host_view import HostView
from refshard._core.machine import process_count
from refshard._core.tree import tree_map

__all__ = [
    "global_array_to_host_local_array",
    "host_local_array_to_global_array",
    "process_allgather",
    "sync_global_devices",
]


def _gathered(leaf: Any, tiled: bool) -> Array:
    if isinstance(leaf, HostView) and not leaf.sharding.is_fully_addressable:
        if not tiled:
            raise ShardingError("PROC-3", "an array that spans processes needs tiled=True")
        return np.array(leaf)
    if isinstance(leaf, HostLocal):
        parts = [leaf[process] for process in sorted(leaf)]
    else:
        parts = [as_array(leaf)] * process_count()
    if len({(part.shape, part.dtype) for part in parts}) != 1:
        raise ShardingError("PROC-3", "every process must give an array of one shape and dtype")
    if tiled and len(parts) == 1:
        return parts[0].copy()
    return np.concatenate(parts) if tiled and parts[0].ndim else np.stack(parts)


def process_allgather(in_tree: Any, tiled: bool = False) -> Any:
    """The processes' arrays stacked, or concatenated if ``tiled``, as NumPy arrays.

    An array that spans processes gives its whole value.
    """
    return tree_map(lambda leaf: _gathered(leaf, tiled), in_tree)


def sync_global_devices(name: str) -> None:
    """Returns at once: one Python process models them all, so there is none to wait for."""
