"""Moving arrays between JAX and the host, in their own dtype or in float64."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.experimental
import numpy as np
from jax.sharding import NamedSharding
from numpy.typing import NDArray

from refshard_backends._jax.shards import is_unreduced, local_shards
from refshard_backends._protocol.question import Mesh, Sharding
from refshard_backends._protocol.subject import Held


def is_key(value: Any) -> bool:
    return bool(jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key))


def is_inexact(dtype: Any) -> bool:
    return bool(jax.dtypes.issubdtype(dtype, np.inexact))


def wide_dtype(dtype: Any) -> Any:
    """float64 for a real dtype, complex128 for a complex one, and any other as it is."""
    if not is_inexact(dtype):
        return dtype
    return np.dtype(np.complex128 if np.dtype(dtype).kind == "c" else np.float64)


def enable_x64(wanted: bool) -> Any:
    """A context with 64-bit types if they are ``wanted``, and otherwise as the user set it."""
    enable = jax.enable_x64 if hasattr(jax, "enable_x64") else jax.experimental.enable_x64
    return enable(True) if wanted else contextlib.nullcontext()


def use_mesh(mesh: Any) -> Any:
    return (getattr(jax, "set_mesh", None) or jax.sharding.use_mesh)(mesh)


@contextlib.contextmanager
def on_one_device() -> Iterator[None]:
    """Puts aside any mesh that the user has set."""
    if jax.sharding.get_abstract_mesh().empty:
        yield
        return
    with use_mesh(jax.sharding.Mesh(np.array(jax.local_devices()[:1]), ("one device",))):
        yield


def to_host(array: Any) -> NDArray[Any]:
    """The whole value, with any pending sum carried out. A PRNG key gives its bits."""
    if not isinstance(array, jax.Array):
        return np.asarray(array)
    if is_key(array):
        return np.asarray(jax.random.key_data(array))
    if not is_unreduced(array):
        return np.asarray(array)
    with use_mesh(array.sharding.mesh):
        whole = NamedSharding(array.sharding.mesh, jax.sharding.PartitionSpec())
        return np.asarray(jax.jit(lambda terms: jax.sharding.reshard(terms, whole))(array))


@dataclass(frozen=True)
class Input:
    """An argument, kept on the host so that each run, one that donates too, has its own copy."""

    value: NDArray[Any]
    sharding: Any = None
    key_impl: Any = None  # for a PRNG key, whose ``value`` is its bits
    weak_type: bool = False

    @classmethod
    def of(cls, array: Any) -> Input:
        is_placed = isinstance(array, jax.Array) and (array.committed or len(array.devices()) > 1)
        sharding = array.sharding if is_placed else None
        value = to_host(array)
        if is_key(array):
            return cls(value, sharding, jax.random.key_impl(array))
        value = value.astype(jax.dtypes.canonicalize_dtype(value.dtype))
        return cls(value, sharding, weak_type=getattr(array, "weak_type", False))

    def widened(self) -> Input:
        return replace(self, value=self.value.astype(wide_dtype(self.value.dtype)))

    def unplaced(self) -> Any:
        if self.key_impl is None:
            return self.value.copy()
        return jax.random.wrap_key_data(self.value, impl=self.key_impl)

    def as_given(self) -> Any:
        """As the user's own function got it. A weak type decides the dtypes of what follows."""
        if not self.weak_type:
            return jax.numpy.asarray(self.placed())
        weak = {"new_dtype": self.value.dtype, "weak_type": True, "sharding": None}
        return jax.lax.convert_element_type_p.bind(self.placed(), **weak)

    def placed(self) -> Any:
        sharding, value = self.sharding, self.unplaced()
        if sharding is None:
            return value
        if not getattr(getattr(sharding, "spec", None), "unreduced", ()):
            return jax.device_put(value, sharding)
        with use_mesh(sharding.mesh):  # only a compiled function can leave a sum pending
            return jax.jit(lambda whole: jax.sharding.reshard(whole, sharding))(value)


def position(device: Any) -> int:
    return int(jax.devices(device.platform).index(device))


def wire_mesh(mesh: Any) -> Mesh:
    types = tuple(each.name.lower() for each in mesh.axis_types)
    devices = tuple(map(position, mesh.devices.flat))
    return Mesh(tuple(map(str, mesh.axis_names)), mesh.devices.shape, devices, types)


def axes_of(entry: Any) -> tuple[Any, ...]:
    """The mesh axes in one entry of a spec."""
    if entry is None or entry is jax.sharding.PartitionSpec.UNCONSTRAINED:
        return ()
    return entry if isinstance(entry, tuple) else (entry,)


def entries_of(spec: Any, rank: int) -> tuple[tuple[Any, ...], ...]:
    """The mesh axes of each of ``rank`` dimensions."""
    entries = tuple(map(axes_of, getattr(spec, "partitions", spec)))
    return (entries + ((),) * rank)[:rank]


def splits(sharding: Any) -> bool:
    """Whether a sharding divides an array among several devices."""
    spec = getattr(sharding, "spec", None)
    if spec is None:
        return isinstance(sharding, jax.sharding.Sharding) and not sharding.is_fully_replicated
    named = jax.tree.leaves([*getattr(spec, "partitions", spec), *spec.unreduced])
    return any(sharding.mesh.shape.get(axis, 1) > 1 for axis in named)


def spec_text(spec: Any, rank: int | None = None) -> str:
    """``P('data', None)``, as every release of JAX reads it."""
    rank = len(getattr(spec, "partitions", spec)) if rank is None else rank
    entries = [axes[0] if len(axes) == 1 else axes or None for axes in entries_of(spec, rank)]
    pending = [f"unreduced={set(spec.unreduced)}"] if spec.unreduced else []
    return f"P({', '.join([*map(repr, entries), *pending])})"


def sharding_text(sharding: Any, rank: int) -> str:
    return spec_text(sharding.spec, rank)


def placement_text(sharding: Any, rank: int) -> str:
    mesh = ", ".join(f"{name}={size}" for name, size in sharding.mesh.shape.items())
    return f"under {sharding_text(sharding, rank)} on {mesh}"


def wire_sharding(spec: Any, rank: int) -> Sharding:
    entries = tuple(tuple(map(str, axes)) for axes in entries_of(spec, rank))
    return Sharding(entries, tuple(sorted(map(str, spec.unreduced))))


def _is_settled(sharding: Any) -> bool:
    """Whether a sharding says which device holds which block."""
    if not (isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, jax.sharding.Mesh)):
        return False
    entries = getattr(sharding.spec, "partitions", sharding.spec)
    is_open = any(each is jax.sharding.PartitionSpec.UNCONSTRAINED for each in entries)
    return not is_open and not getattr(sharding, "_logical_device_ids", None)


def held(path: str, array: Any, asked: Any = None) -> Held:
    """An output of a sharded run. It must lie as it was ``asked`` to, or else as it says."""
    if not isinstance(array, jax.Array):
        return Held.whole(path, np.asarray(array))
    if is_key(array):
        array = jax.random.key_data(array)
    shards = [replace(each, replica_id=None) for each in local_shards(array, position)]
    found = Held(path, array.shape, array.dtype.name, shards)
    sharding = next(filter(_is_settled, (asked, array.sharding)), None)
    if sharding is None:
        return found
    spec = wire_sharding(sharding.spec, array.ndim)
    return replace(found, mesh=wire_mesh(sharding.mesh), sharding=spec)
