"""JAX's meshes, specs and shardings as the model's. They are read by their attributes alone."""

from __future__ import annotations

from typing import Any

from refshard._core.device import as_device
from refshard._core.mesh import AbstractMesh, AxisType, Mesh
from refshard._core.sharding import NamedSharding
from refshard._core.spec import UNCONSTRAINED, PartitionSpec


def class_in(package: str, value: object) -> str:
    """The name of the value's class if that, or a base of it, comes from this package; else ""."""
    own = (cls for cls in type(value).__mro__ if cls.__module__.startswith(package))
    return next((cls.__name__ for cls in own), "")


def _mesh(mesh: Any) -> Mesh | AbstractMesh:
    types = tuple(AxisType[each.name] for each in mesh.axis_types) or None
    if class_in("jax", mesh) == "AbstractMesh":
        return AbstractMesh(mesh.axis_sizes, mesh.axis_names, types)
    return Mesh(mesh.devices, mesh.axis_names, types)


def _spec(spec: Any) -> PartitionSpec:
    partitions = getattr(spec, "partitions", None) or getattr(spec, "_partitions", None) or ()
    entries = (UNCONSTRAINED if each is spec.UNCONSTRAINED else each for each in partitions)
    marks = {name: set(getattr(spec, name, None) or ()) for name in ("unreduced", "reduced")}
    return PartitionSpec(*entries, **marks)


def from_jax(value: Any) -> Any:
    """The model's twin of a mesh, a spec or a sharding of JAX. Anything else is left as it is."""
    kind = class_in("jax", value)
    if kind in ("Mesh", "AbstractMesh"):
        return _mesh(value)
    if kind in ("P", "PartitionSpec"):
        return _spec(value)
    if kind == "NamedSharding":
        return NamedSharding(
            _mesh(value.mesh),
            _spec(value.spec),
            memory_kind=None if value.memory_kind in (None, "unpinned_host") else value.memory_kind,
            logical_device_ids=getattr(value, "_logical_device_ids", None),
        )
    if kind == "SingleDeviceSharding":
        (device,) = value.device_set
        return NamedSharding(Mesh(as_device(device), ()), PartitionSpec())
    return value
