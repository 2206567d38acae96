"""The current mesh. Each thread has its own, and starts with none."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from refshard._core.errors import ShardingError, wrong_type
from refshard._core.foreign import from_jax
from refshard._core.mesh import EMPTY_MESH, AbstractMesh, AxisName, Mesh, entered_meshes

empty_abstract_mesh = EMPTY_MESH.abstract_mesh

_concrete: ContextVar[Mesh] = ContextVar("refshard_mesh", default=EMPTY_MESH)
_abstract: ContextVar[AbstractMesh] = ContextVar(
    "refshard_abstract_mesh", default=empty_abstract_mesh
)


class ResourceEnv(NamedTuple):
    """What ``with mesh:`` has made current."""

    physical_mesh: Mesh

    def with_mesh(self, mesh: Mesh) -> ResourceEnv:
        return ResourceEnv(mesh)

    @property
    def physical_resource_axes(self) -> set[AxisName]:
        return set(self.physical_mesh.axis_names)

    @property
    def resource_axes(self) -> set[AxisName]:
        return self.physical_resource_axes

    @property
    def shape(self) -> Mapping[AxisName, int]:
        return self.physical_mesh.shape

    @property
    def local_shape(self) -> Mapping[AxisName, int]:
        return self.physical_mesh.local_mesh.shape


class _ThreadResources:
    @property
    def env(self) -> ResourceEnv:
        """The innermost ``with mesh:`` of the calling thread."""
        entered = entered_meshes.get()
        return ResourceEnv(entered[-1] if entered else EMPTY_MESH)


thread_resources = _ThreadResources()


class set_mesh:
    """Makes ``mesh`` current at once. As a context manager, it puts the last one back on exit."""

    def __init__(self, mesh: Mesh | None) -> None:
        mesh = EMPTY_MESH if mesh is None else from_jax(mesh)
        if not isinstance(mesh, Mesh):
            raise wrong_type("set_mesh's argument", "a Mesh (see also use_abstract_mesh)", mesh)
        self._previous = _concrete.get(), _abstract.get()
        _concrete.set(mesh)
        _abstract.set(mesh.abstract_mesh)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _concrete.set(self._previous[0])
        _abstract.set(self._previous[1])


@contextmanager
def use_abstract_mesh(mesh: AbstractMesh) -> Iterator[None]:
    """Makes ``mesh`` the current abstract mesh, and leaves the concrete one as it is."""
    if not isinstance(mesh, AbstractMesh):
        raise ShardingError(
            "MESH-9", f"use_abstract_mesh takes an AbstractMesh, not {mesh}; see .abstract_mesh"
        )
    token = _abstract.set(mesh)
    try:
        yield
    finally:
        _abstract.reset(token)


def get_mesh() -> Mesh:
    """The mesh of the last `set_mesh`, or an empty one."""
    return _concrete.get()


def get_concrete_mesh() -> Mesh:
    """`get_mesh`, under the name that it has inside JAX."""
    return get_mesh()


def get_abstract_mesh() -> AbstractMesh:
    """The abstract mesh of the last `set_mesh` or `use_abstract_mesh`, or an empty one."""
    return _abstract.get()


def require_mesh(needed_by: str) -> Mesh:
    """The mesh that a bare spec refers to: `set_mesh`'s, else that of ``with mesh:``."""
    for mesh in (get_mesh(), thread_resources.env.physical_mesh):
        if not mesh.empty:
            return mesh
    raise ShardingError(
        "MESH-9", f"{needed_by} needs a mesh and none is current; pass one, or call set_mesh"
    )
