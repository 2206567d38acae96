"""Host-local arrays: each process's own part of a global array."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from refshard._core.array import ShardedArray, buffers_of
from refshard._core.device import as_process
from refshard._core.dtypes import Array, as_array
from refshard._core.errors import ShardingError, listing
from refshard._core.limits import as_sequence
from refshard._core.mesh import Mesh
from refshard._core.placement import as_sharding, device_put, make_array_from_single_device_arrays
from refshard._core.sharding import NamedSharding, concrete_mesh
from refshard._core.spec import PartitionSpec
from refshard._core.tree import Path, children, with_settings


class HostLocal(Mapping[int, Array]):
    """One array for each process, by process index: what each would pass to JAX on its own."""

    def __init__(self, arrays: Mapping[int, ArrayLike] | Sequence[ArrayLike]) -> None:
        if not isinstance(arrays, Mapping):
            arrays = dict(enumerate(as_sequence(arrays, "arrays", "arrays, one for each process")))
        self._arrays = {process: as_array(array) for process, array in arrays.items()}

    def __getitem__(self, process: int) -> Array:
        return self._arrays[process]

    def __iter__(self) -> Iterator[int]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Mapping)
            and self.keys() == other.keys()
            and all(np.array_equal(array, other[process]) for process, array in self.items())
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        # Or NumPy would make an array of the process indices.
        raise ShardingError(
            "PROC-3",
            "a HostLocal is not one array; index it with a process, or join it with "
            "host_local_array_to_global_array",
        )

    def __repr__(self) -> str:
        return f"HostLocal({self._arrays})"


def _local_shardings(sharding: NamedSharding) -> dict[int, NamedSharding]:
    mesh, shardings = concrete_mesh(sharding), {}
    for process in mesh.processes:
        with as_process(process):
            shardings[process] = sharding.update(mesh=mesh.local_mesh)
    return shardings


def _whole_shape(block: Sequence[int], sharding: NamedSharding) -> list[int]:
    return [extent * ways for extent, ways in zip(block, sharding._tiles(len(block)), strict=True)]


def _by_process(local: Any, sharding: NamedSharding) -> HostLocal:
    mesh = concrete_mesh(sharding)
    if not isinstance(local, HostLocal) and not mesh.is_multi_process:
        local = HostLocal({mesh.processes[0]: local})
    if not isinstance(local, HostLocal) or set(local) != set(mesh.processes):
        raise ShardingError(
            "PROC-3",
            f"the mesh spans processes {listing(mesh.processes)}; "
            "give HostLocal({process: array, ...}) with an array for each",
        )
    return local


def _to_global(local: Any, sharding: NamedSharding) -> ShardedArray:
    local = _by_process(local, sharding)
    buffers = {
        shard.device: shard.data
        for process, local_sharding in _local_shardings(sharding).items()
        for shard in device_put(local[process], local_sharding).global_shards
    }
    shape = _whole_shape(next(iter(buffers.values())).shape, sharding)
    return make_array_from_single_device_arrays(shape, sharding, buffers)


def _to_local(array: Any, sharding: NamedSharding) -> HostLocal | Array:
    if not (isinstance(array, ShardedArray) and array.sharding == sharding):
        array = device_put(array, sharding)
    buffers = dict(zip(array.layout.device_ids.tolist(), buffers_of(array), strict=True))
    arrays = {}
    for process, local in _local_shardings(sharding).items():
        layout = local.layout(_whole_shape(array.layout.shard_shape, local))
        own = [buffers[device] for device in layout.device_ids.tolist()]
        arrays[process] = np.asarray(ShardedArray(local, layout, buffers=own))
    return HostLocal(arrays) if len(arrays) > 1 else arrays.popitem()[1]


def _own_tiles(sharding: NamedSharding, rank: int, process: int) -> list[list[int]]:
    """For each dimension, the numbers of the tiles that a process's devices hold, ascending."""
    owned = concrete_mesh(sharding).process_indices.ravel() == process
    starts = sharding.layout(sharding._tiles(rank)).starts[owned]
    return [sorted(set(column)) for column in starts.T.tolist()]


def make_array_from_process_local_data(
    sharding: Any, local_data: Any, global_shape: Any = None
) -> Any:
    """Builds an array, or a pytree of them, from the part that each process has.

    ``local_data`` is a `HostLocal`, or a plain array if the mesh has one process. In each dimension
    a process gives the tiles of its devices in order or, if ``global_shape`` says so, all of them.
    """

    def build(path: Path, local: Any, target: Any) -> ShardedArray:
        shape = global_shape
        for key in path if shape is not None else ():
            shape = (children(shape) or {}).get(key)
        return _from_local_data(_by_process(local, as_sharding(target)), as_sharding(target), shape)

    return with_settings(build, local_data, sharding, "sharding")


def _from_local_data(local: HostLocal, sharding: NamedSharding, shape: Any) -> ShardedArray:
    first = next(iter(local))
    rank = local[first].ndim
    counts, own = sharding._tiles(rank), {p: _own_tiles(sharding, rank, p) for p in local}
    if shape is None:
        dims = zip(local[first].shape, counts, own[first], strict=True)
        shape = [extent * count // len(tiles) for extent, count, tiles in dims]
    layout = sharding.layout(shape)

    def block(process: int, place: Sequence[int]) -> Array:
        data = local[process]
        index: list[Any] = []
        if data.ndim == len(layout.shape) == rank:
            for dim, (size, tiles) in enumerate(zip(layout.shard_shape, own[process], strict=True)):
                held = range(counts[dim]) if data.shape[dim] == layout.shape[dim] else tiles
                if data.shape[dim] == len(held) * size:
                    start = held.index(place[dim]) * size
                    index.append(slice(start, start + size))
        if not len(index) == data.ndim == len(layout.shape):
            raise ShardingError(
                "PROC-3",
                f"process {process} gave shape {data.shape} for an array of shape {layout.shape} "
                f"under {sharding.spec}; in each dimension, give its devices' tiles or all of them",
            )
        return data[(*index, ...)]

    processes = concrete_mesh(sharding).process_indices.ravel().tolist()
    blocks = list(map(block, processes, sharding.layout(counts).starts.tolist()))
    return make_array_from_single_device_arrays(layout.shape, sharding, blocks)


def _convert(function: Any, tree: Any, mesh: Mesh, pspecs: Any) -> Any:
    def convert(_: Path, leaf: Any, spec: PartitionSpec | None) -> Any:
        sharding = NamedSharding(mesh, PartitionSpec() if spec is None else spec)
        return function(leaf, as_sharding(sharding))

    return with_settings(convert, tree, pspecs, "pspecs")


def host_local_array_to_global_array(local_inputs: Any, global_mesh: Mesh, pspecs: Any) -> Any:
    """Shards each process's array over its `local_mesh`, and reads the blocks as one array.

    Leaves are `HostLocal`s, or plain arrays on a mesh of one process. Replicas must be equal.
    """
    return _convert(_to_global, local_inputs, global_mesh, pspecs)


def global_array_to_host_local_array(global_inputs: Any, global_mesh: Mesh, pspecs: Any) -> Any:
    """The inverse of `host_local_array_to_global_array`."""
    return _convert(_to_local, global_inputs, global_mesh, pspecs)
