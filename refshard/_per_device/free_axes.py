"""How a block lies along the axes that `shard_map` leaves free, those outside ``axis_names``.

The block is whole along them. But if it acts as JAX's it has a sharding, which its results inherit.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from refshard._core.aval import spec_along
from refshard._core.computed import JaxResult
from refshard._core.foreign import from_jax
from refshard._core.host_view import HostView, acts_as_jax
from refshard._core.mesh import AxisName, AxisType, Mesh
from refshard._core.sharding import NamedSharding
from refshard._core.spec import PartitionSpec, entry_axes
from refshard._per_device.lockstep import Seat


def free_axes(seat: Seat) -> list[AxisName]:
    manual = dict(seat.run.grid)
    return [name for name in seat.run.mesh.axis_names if name not in manual]


def spec_on(mesh: Mesh, value: Any) -> PartitionSpec:
    """The spec of an array that lies on a mesh like this one. Any other value is whole."""
    if isinstance(value, HostView) and value.sharding.mesh.shape_tuple == mesh.shape_tuple:
        return value.sharding.spec
    return PartitionSpec()


def lying(seat: Seat, block: Any, target: Any) -> Any:
    """The block, under what a spec or a sharding says of the free axes."""
    if not (acts_as_jax(block) and (free := free_axes(seat))):
        return block
    target, mesh = from_jax(target), seat.run.mesh
    spec = spec_along(PartitionSpec(*getattr(target, "spec", target)), free, block.ndim)
    manual = {name: AxisType.Manual for name in mesh.axis_names if name not in free}
    marked = np.asarray(block).view(JaxResult)
    vars(marked).update(vars(block) if isinstance(block, JaxResult) else {})
    marked._sharding = NamedSharding(mesh.update_axis_types(manual), spec)
    return marked


def with_free_axes(spec: PartitionSpec, free: PartitionSpec) -> PartitionSpec:
    """The spec of an array whose blocks, which ``spec`` joins, lie as ``free`` says."""
    outer = [*spec, *[None] * (len(free) - len(spec))]
    inner = [*free, *[None] * (len(spec) - len(free))]
    return spec.update(entry_axes(a) + entry_axes(b) for a, b in zip(outer, inner, strict=True))
