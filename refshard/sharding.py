"""The names of ``jax.sharding``, so that code written against it runs on the model."""

from refshard._context import get_abstract_mesh, get_mesh, set_mesh, use_abstract_mesh
from refshard._mesh import AbstractMesh, AxisType, Mesh
from refshard._placement import reshard
from refshard._sharding import NamedSharding
from refshard._spec import PartitionSpec

__all__ = [
    "AbstractMesh",
    "AxisType",
    "Mesh",
    "NamedSharding",
    "PartitionSpec",
    "get_abstract_mesh",
    "get_mesh",
    "reshard",
    "set_mesh",
    "use_abstract_mesh",
]
