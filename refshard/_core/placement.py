"""Putting values on a mesh, and moving them between shardings."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from refshard._core.array import ShardedArray, check_replicas, terms_of, value_of
from refshard._core.context import get_abstract_mesh, get_mesh, require_mesh
from refshard._core.copy import private_copy
from refshard._core.device import Device, as_device
from refshard._core.dtypes import Array, all_same_bits, as_array, as_dtype
from refshard._core.errors import ShardingError, listing, wrong_type
from refshard._core.foreign import from_jax
from refshard._core.host_view import HostView, acts_as_jax
from refshard._core.layout import Index, Layout, Uneven
from refshard._core.limits import as_sequence
from refshard._core.mesh import AxisName, Mesh
from refshard._core.reduction import filler, reduced
from refshard._core.sharding import NamedSharding, SingleDeviceSharding, concrete_mesh
from refshard._core.spec import UNCONSTRAINED, PartitionSpec, flatten_spec
from refshard._core.tree import leaves_by_path, settings_by_path, tree_map, with_settings


def _mesh_for(spec: PartitionSpec) -> Mesh:
    """The current mesh; or its devices under the axes of `use_abstract_mesh`, if it names those."""
    mesh, abstract = require_mesh(f"the bare spec {spec}"), get_abstract_mesh()
    unknown = set(flatten_spec(spec)) - {None, *mesh.axis_names}
    if unknown & set(abstract.axis_names) and abstract.size == mesh.size:
        devices = mesh.devices.reshape(abstract.axis_sizes)
        return Mesh(devices, abstract.axis_names, abstract.axis_types)
    return mesh


def as_sharding(target: Any) -> NamedSharding:
    """A sharding that can hold data: given, or from a spec on the current mesh, or one device."""
    target = from_jax(target)
    if isinstance(target, PartitionSpec):
        return as_sharding(NamedSharding(_mesh_for(target), target))
    if isinstance(target, Device):
        return SingleDeviceSharding(target)
    if not isinstance(target, NamedSharding):
        raise wrong_type("the target", "a NamedSharding, a PartitionSpec or a Device", target)
    if not target.mesh.empty and target.mesh == get_mesh().abstract_mesh:  # as `typeof` gives
        return as_sharding(target.update(mesh=get_mesh()))
    concrete_mesh(target)
    if UNCONSTRAINED in target.spec.partitions:
        raise ShardingError(
            "ARRAY-4", f"{target.spec} leaves a dimension open, so it places nothing; use None"
        )
    return target


def _split(value: Array, layout: Layout) -> list[Array]:
    """Terms for a value: the first holds it, and the others change nothing."""
    if layout.reduction is None:
        return [value]
    return [value] + [filler(value, layout.reduction)] * (layout.num_terms - 1)


def _kept_terms(array: ShardedArray, target: NamedSharding) -> list[Array]:
    """Terms for a move within one mesh: only the axes that leave ``unreduced`` are summed."""
    mesh, before, after = target.mesh, array.sharding.spec.unreduced, target.spec.unreduced
    axes = [axis for axis in mesh.axis_names if axis in before | after and mesh.shape[axis] > 1]

    def coordinates(pending: frozenset[AxisName]) -> Iterable[tuple[int, ...]]:
        """Each term's place on ``axes``, with 0 on those that are not pending."""
        return np.ndindex(*(mesh.shape[axis] if axis in pending else 1 for axis in axes))

    pools = defaultdict(list)
    for at, term in zip(coordinates(before), terms_of(array), strict=True):
        kept = tuple(c if axis in after else 0 for c, axis in zip(at, axes, strict=True))
        pools[kept].append(term)
    return [
        reduced(pools[at], "sum") if at in pools else filler(terms_of(array)[0], "sum")
        for at in coordinates(after)
    ]


def _terms(value: Any, sharding: NamedSharding, layout: Layout) -> list[Array]:
    if not isinstance(value, ShardedArray):
        return _split(private_copy(value), layout)
    stays_pending = layout.reduction == value.layout.reduction == "sum"
    if stays_pending and sharding.mesh == value.sharding.mesh:
        return _kept_terms(value, sharding)
    return _split(value_of(value), layout)


def _place(value: Any, target: Any, uneven: Uneven) -> ShardedArray:
    if target is None:
        target = value.sharding if isinstance(value, HostView) else Device(0)
    sharding = as_sharding(target)
    data = value if isinstance(value, ShardedArray) else as_array(value)
    layout = sharding.layout(data.shape, uneven)
    placed = ShardedArray(sharding, layout, terms=_terms(data, sharding, layout))
    placed._acts_as_jax = acts_as_jax(value)
    placed._weak_type = acts_as_jax(value) and value._weak_type
    return placed


def device_put(
    x: Any,
    device: Any = None,
    *,
    src: Any = None,
    donate: Any = False,
    may_alias: Any = None,
    uneven: Uneven = "reject",
) -> Any:
    """Places an array, or a pytree of arrays, as a sharding (or a prefix tree of them) says.

    The data is copied, so changing the source later changes no shard. ``donate`` deletes a
    source that is a `ShardedArray`. ``src`` and ``may_alias`` are JAX's hints, and change nothing.
    """
    donated = settings_by_path(x, donate, "donate")
    placed = with_settings(
        lambda _, leaf, target: _place(leaf, target, uneven), x, device, "device"
    )
    for path, source in leaves_by_path(x).items():
        if donated[path] and isinstance(source, ShardedArray):
            source.delete()
    return placed


def device_get(x: Any) -> Any:
    """The pytree with each sharded array as a read-only NumPy array. Other leaves are kept."""
    return tree_map(lambda leaf: np.asarray(leaf) if isinstance(leaf, HostView) else leaf, x)


def reshard(xs: Any, out_shardings: Any, *, uneven: Uneven = "reject") -> Any:
    """The same values under other shardings, on any mesh. Pending sums are kept or carried out."""
    return device_put(xs, out_shardings, uneven=uneven)


def in_mesh_order(arrays: Sequence[Any] | Mapping[Any, Any], layout: Layout) -> Sequence[Any]:
    """A buffer for each row, from any form that `make_array_from_single_device_arrays` takes."""
    ids = layout.device_ids.tolist()
    if not isinstance(arrays, Mapping):
        arrays = as_sequence(arrays, "arrays", "buffers, or a mapping from devices to them")
    if isinstance(arrays, Mapping):
        pairs = [(as_device(device).id, array) for device, array in arrays.items()]
    elif all(isinstance(a, ShardedArray) and a.layout.num_devices == 1 for a in arrays):
        pairs = [(int(array.layout.device_ids[0]), array) for array in arrays]
    elif len(arrays) == len(ids):
        return arrays
    else:
        raise ShardingError(
            "ARRAY-2", f"got {len(arrays)} buffers for {len(ids)} devices; give one for each"
        )
    if sorted(device for device, _ in pairs) != sorted(ids):
        raise ShardingError(
            "ARRAY-2",
            f"got buffers for devices [{listing(device for device, _ in pairs)}], but the mesh has "
            f"[{listing(ids)}]; give one for each",
        )
    by_id = dict(pairs)
    return [by_id[device] for device in ids]


def checked_buffers(layout: Layout, given: Sequence[Any], dtype: DTypeLike | None) -> list[Array]:
    """One array a row, each with its block's shape and ``dtype`` (by default, the first one's)."""
    buffers = [as_array(buffer) for buffer in given]
    wanted = buffers[0].dtype if dtype is None else as_dtype(dtype)
    shapes = (layout.stops - layout.starts).tolist()
    for device, buffer, shape in zip(layout.device_ids.tolist(), buffers, shapes, strict=True):
        if list(buffer.shape) != shape or buffer.dtype != wanted:
            raise ShardingError(
                "ARRAY-2",
                f"device {device} got a {buffer.dtype}{list(buffer.shape)} buffer, but its block "
                f"of an array of shape {layout.shape} is {wanted}{shape}",
            )
    return buffers


def _from_blocks(
    sharding: NamedSharding,
    layout: Layout,
    blocks: Iterable[Any],
    dtype: DTypeLike | None,
    cast: DTypeLike | None = None,
) -> ShardedArray:
    """Copies each block as it comes, unless it equals its first replica, whose copy it shares."""
    buffers: list[Array] = []
    as_jax = False
    for given, first in zip(blocks, layout.first_replicas.tolist(), strict=True):
        block, as_jax = as_array(given, cast), as_jax or acts_as_jax(given)
        twin = buffers[first] if first < len(buffers) else None
        if (
            twin is not None
            and (twin.shape, twin.dtype) == (block.shape, block.dtype)
            and all_same_bits(twin, block)
        ):
            buffers.append(twin)
        else:
            buffers.append(private_copy(block))
    checked_buffers(layout, buffers, dtype)
    check_replicas(layout, buffers, "ARRAY-3", "give replicas equal buffers")
    array = ShardedArray(sharding, layout, buffers=buffers)
    array._acts_as_jax = as_jax
    return array


def make_array_from_single_device_arrays(
    shape: Sequence[int],
    sharding: NamedSharding,
    arrays: Sequence[Any] | Mapping[Any, Any],
    *,
    dtype: DTypeLike | None = None,
    uneven: Uneven = "reject",
) -> ShardedArray:
    """Builds an array from a buffer for every device of the mesh; replicas must be equal.

    ``arrays`` is in mesh order, or maps devices to buffers, or holds arrays that `device_put`
    placed on one device each.
    """
    sharding = as_sharding(sharding)
    layout = sharding.layout(shape, uneven)
    return _from_blocks(sharding, layout, in_mesh_order(arrays, layout), dtype)


def make_array_from_callback(
    shape: Sequence[int],
    sharding: NamedSharding,
    data_callback: Callable[[Index], ArrayLike],
    dtype: DTypeLike | None = None,
    *,
    uneven: Uneven = "reject",
) -> ShardedArray:
    """Builds an array by asking for each device's block, in mesh order; replicas must be equal."""
    sharding = as_sharding(sharding)
    layout = sharding.layout(shape, uneven)
    if not callable(data_callback):
        raise wrong_type("data_callback", "a function from an index to a block", data_callback)
    # Lazy, because a callback may fill the same scratch array every time.
    return _from_blocks(sharding, layout, map(data_callback, layout.indices), dtype, cast=dtype)
