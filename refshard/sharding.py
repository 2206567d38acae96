"""The names of ``jax.sharding``, so that code written against it runs on the model."""

from refshard._core.context import get_abstract_mesh, get_mesh, set_mesh, use_abstract_mesh
from refshard._core.mesh import AbstractMesh, AxisType, Mesh
from refshard._core.placement import reshard
from refshard._core.sharding import NamedSharding, SingleDeviceSharding
from refshard._core.spec import PartitionSpec
from refshard._programs.constraints import auto_axes, explicit_axes

__all__ = [
    "AbstractMesh",
    "AxisType",
    "Mesh",
    "NamedSharding",
    "PartitionSpec",
    "Sharding",
    "SingleDeviceSharding",
    "auto_axes",
    "explicit_axes",
    "get_abstract_mesh",
    "get_mesh",
    "reshard",
    "set_mesh",
    "use_abstract_mesh",
]

Sharding = NamedSharding  # the base of every sharding in the model
