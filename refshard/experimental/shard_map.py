"""``jax.experimental.shard_map``: `refshard.shard_map` under its older signature."""

from __future__ import annotations

from collections.abc import Callable, Set
from typing import Any

from refshard._core.mesh import AnyMesh, AxisName
from refshard._per_device.shard_map import shard_map as _shard_map

__all__ = ["shard_map"]


def shard_map(
    f: Callable[..., Any],
    mesh: AnyMesh,
    in_specs: Any,
    out_specs: Any,
    check_rep: bool = True,
    auto: Set[AxisName] = frozenset(),
) -> Callable[..., Any]:
    """``check_rep`` is now ``check_vma``, and ``auto`` names the axes that ``axis_names`` omits."""
    manual = frozenset(mesh.axis_names) - auto if auto else frozenset()
    specs = {"in_specs": in_specs, "out_specs": out_specs}
    return _shard_map(f, mesh=mesh, axis_names=manual, check_vma=check_rep, **specs)
