"""`pmap`: `shard_map` over one mesh axis, which takes the place of a dimension."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refshard._core.array import ShardedArray
from refshard._core.aval import call_signature
from refshard._core.copy import private_copy
from refshard._core.device import Device, as_devices
from refshard._core.dtypes import Array, shape_of
from refshard._core.errors import ShardingError, listing, wrong_type
from refshard._core.host_local import HostLocal
from refshard._core.limits import Shape, as_integers
from refshard._core.mesh import AxisName, Mesh
from refshard._core.spec import PartitionSpec
from refshard._core.tree import (
    Path,
    children,
    leaves_by_path,
    path_text,
    rebuilt,
    tree_map,
    with_settings,
)
from refshard._per_device.lockstep import check_run_size, current_seat
from refshard._per_device.shard_map import PerDevice, Region, like_arguments
from refshard._per_device.sharded_device_array import with_pmap_view

_UNNAMED = "_pmap"


@dataclass(frozen=True)
class PmapLowering:
    """The `shard_map` that a call of a `PmapFunction` amounts to.

    ``in_specs`` has an entry for each positional argument, None for a static one. ``out_specs`` is
    a prefix of the result; Ellipsis in it stands for the dimensions before a negative axis.
    """

    mesh: Mesh
    in_specs: tuple[Any, ...]
    keyword_specs: dict[str, Any]
    out_specs: Any
    donate_argnums: tuple[int, ...]

    def as_text(self) -> str:
        return "\n".join(f"{name}: {value}" for name, value in vars(self).items())

    __str__ = as_text


@dataclass(frozen=True)
class _Input:
    """A leaf of the arguments, and the dimension over which it is mapped."""

    value: Any
    dim: int | None
    name: str

    @property
    def shapes(self) -> list[Shape]:
        """Its shape on each process."""
        parts = self.value.values() if isinstance(self.value, HostLocal) else [self.value]
        return [shape_of(part) for part in parts]


def _dimension(axis: Any, rank: int, what: str) -> int | None:
    if axis is not None and not -rank <= axis < rank:
        raise ShardingError(
            "PMAP-3",
            f"{what} has rank {rank}, so it has no axis {axis} to map; "
            "give an axis that it has, or None to leave it unmapped",
        )
    return None if axis is None else int(axis % rank)


def _argnums(given: int | Iterable[int], what: str) -> tuple[int, ...]:
    return as_integers(given if isinstance(given, Iterable) else [given], what)


def check_axes(axes: Any, what: str) -> None:
    for axis in leaves_by_path(axes).values():
        if isinstance(axis, bool) or not isinstance(axis, int | np.integer):
            raise wrong_type(what, "an integer, None, or a pytree of those", axes)


@dataclass(frozen=True)
class _Settings:
    axis_name: AxisName
    in_axes: Any
    out_axes: Any
    static: tuple[int, ...]
    donated: tuple[int, ...]
    devices: tuple[Device, ...] | None
    axis_size: int | None


class PmapFunction:
    """What `pmap` returns. It keeps the function's name and signature, and it pickles."""

    def __init__(self, fun: Callable[..., Any], settings: _Settings) -> None:
        functools.update_wrapper(self, fun, updated=())
        self._fun, self._settings = fun, settings
        self._signatures: set[Hashable] = set()

    def _cache_size(self) -> int:
        """How many programs JAX would have compiled: one for each signature that was called."""
        return len(self._signatures)

    def _cache_clear(self) -> None:
        self._signatures.clear()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # As a decorator, pmap takes the function's name, under which only the result is found.
        name = getattr(self, "__qualname__", "")
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (PmapFunction, (self._fun, self._settings))

    def __repr__(self) -> str:
        return f"<PmapFunction of {self._fun!r}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        static, donated = self._positions(args)
        inputs = self._inputs(args, kwargs, static)
        region, seat = Region(self._mesh(inputs)), current_seat.get()

        @functools.wraps(self._fun)
        def body(*blocks: Any, **keywords: Any) -> Any:
            given = (args[k] if k in static else block for k, block in enumerate(blocks))
            return self._fun(*given, **keywords)

        def join(path: Path, _: Any, axis: int | None) -> Any:
            name = f"output{path_text(path)}"
            dim = _dimension(axis, blocks[path][0].ndim + 1, f"{name}, with the mapped axis,")
            if region.mesh.is_multi_process:
                return _host_local_output(blocks[path], dim, region.mesh)
            restored = [b if dim is None else np.expand_dims(b, dim) for b in blocks[path]]
            array = region.join(restored, self._spec(dim), False, name)
            return np.array(array) if seat else with_pmap_view(array)

        given, keywords = tree_map(lambda leaf: self._per_device(leaf, region), inputs)
        output, blocks = region.run(body, given, keywords, seat.run.mesh if seat else region.mesh)
        result = with_settings(join, output, self._settings.out_axes, "out_axes")
        self._signatures.add(call_signature({**dict(enumerate(args)), **kwargs}, static))
        for leaf in leaves_by_path([args[position] for position in donated]).values():
            if isinstance(leaf, ShardedArray):
                leaf.delete()
        return like_arguments(result, [leaf.value for leaf in leaves_by_path(inputs).values()])

    def lower(self, *args: Any, **kwargs: Any) -> PmapLowering:
        """The mesh, specs and donated arguments of a call. It reads shapes and runs nothing."""
        static, donated = self._positions(args)
        inputs = self._inputs(args, kwargs, static)
        in_specs, keyword_specs = tree_map(lambda leaf: self._spec(leaf.dim), inputs)
        out_specs = map_axes(self._spec, self._settings.out_axes)
        return PmapLowering(self._mesh(inputs), in_specs, keyword_specs, out_specs, donated)

    def _spec(self, dim: int | None) -> PartitionSpec:
        if dim is None:
            return PartitionSpec()
        name = self._settings.axis_name
        if dim < 0:
            return PartitionSpec(..., name, *[None] * (-dim - 1))
        return PartitionSpec(*[None] * dim, name)

    def _positions(self, args: Sequence[Any]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The positions of the static and of the donated arguments."""
        count, settings = len(args), self._settings
        if beyond := [k for k in settings.static if not -count <= k < count]:
            raise ShardingError(
                "PMAP-4",
                f"static_broadcasted_argnums has {listing(beyond)}, but the call has {count} "
                "positional arguments; pass static arguments by position",
            )
        static = tuple(k % count for k in settings.static)
        donated = tuple(sorted({k % count for k in settings.donated if -count <= k < count}))
        if both := sorted(set(static) & set(donated)):
            raise ShardingError(
                "PMAP-4", f"argument {listing(both)} is both static and donated; choose one"
            )
        return static, donated

    def _inputs(self, args: Sequence[Any], kwargs: Any, static: Sequence[int]) -> Any:
        """The args and kwargs as `_Input`s, with None in place of each static argument."""

        def describe(root: str, path: Path, value: Any, axis: int | None) -> _Input:
            name = f"{root}{path_text(path)}"
            rank = min(map(len, _Input(value, None, name).shapes), default=0)
            return _Input(value, _dimension(axis, rank, name), name)

        dynamic = tuple(None if k in static else arg for k, arg in enumerate(args))
        in_axes = self._settings.in_axes
        if isinstance(in_axes, tuple | list):
            in_axes = [None if k in static else axes for k, axes in enumerate(in_axes)]
        return (
            with_settings(functools.partial(describe, "args"), dynamic, in_axes, "in_axes"),
            with_settings(functools.partial(describe, "kwargs"), kwargs, 0, "in_axes"),
        )

    def _mesh(self, inputs: Any) -> Mesh:
        leaves: list[_Input] = list(leaves_by_path(inputs).values())
        local, settings = _mapped_size(leaves), self._settings
        hosts = {p for leaf in leaves if isinstance(leaf.value, HostLocal) for p in leaf.value}
        check_run_size(local * max(len(hosts), 1))
        if settings.devices is None:
            owners = np.repeat(sorted(hosts) or [0], local).tolist()
            devices = list(map(Device, range(len(owners)), owners))
        else:
            devices = _first_of_each_process(settings.devices, local)
        if settings.axis_size not in (None, len(devices)):
            raise ShardingError(
                "PMAP-3",
                f"axis_size is {settings.axis_size}, but the arguments are mapped over "
                f"{len(devices)} devices in all; make them equal, or leave axis_size out",
            )
        return Mesh(devices, (settings.axis_name,))

    def _per_device(self, leaf: _Input, region: Region) -> PerDevice:
        mesh = region.mesh
        if isinstance(leaf.value, HostLocal) or (mesh.is_multi_process and leaf.dim is not None):
            return PerDevice(leaf.value, list(map(private_copy, _host_local_blocks(leaf, mesh))))
        blocks = region.split(leaf.value, self._spec(leaf.dim), leaf.name)
        if leaf.dim is not None:
            blocks = [block.squeeze(leaf.dim) for block in blocks]
        return PerDevice(leaf.value, blocks)


def map_axes(function: Callable[[int | None], Any], axes: Any) -> Any:
    """Maps over a tree of axes, in which None is a leaf."""
    nested = None if axes is None else children(axes)
    if nested is None:
        return function(axes)
    return rebuilt(axes, {key: map_axes(function, child) for key, child in nested.items()})


def _mapped_size(leaves: Sequence[_Input]) -> int:
    sizes: dict[int, str] = {}
    for leaf in leaves:
        for shape in leaf.shapes if leaf.dim is not None else ():
            sizes.setdefault(shape[leaf.dim or 0], leaf.name)
    if not sizes:
        raise ShardingError(
            "PMAP-3", "pmap has no argument to map over; give an array whose in_axes is not None"
        )
    if len(sizes) > 1:
        found = ", ".join(f"{size} in {name}" for size, name in sizes.items())
        raise ShardingError("PMAP-3", f"the mapped axes must have one size, but have {found}")
    ((size, name),) = sizes.items()
    if size == 0:
        raise ShardingError("PMAP-5", f"the mapped axis of {name} is empty; pmap needs a device")
    return size


def _first_of_each_process(devices: Sequence[Device], count: int) -> list[Device]:
    taken: dict[int, list[Device]] = {device.process_index: [] for device in devices}
    chosen = []
    for device in devices:
        if len(own := taken[device.process_index]) < count:
            own.append(device)
            chosen.append(device)
    for process, own in taken.items():
        if len(own) < count:
            raise ShardingError(
                "PMAP-3",
                f"the mapped axis has size {count}, but devices has only {len(own)} of process "
                f"{process}; give one for each index",
            )
    return chosen


def _host_local_blocks(leaf: _Input, mesh: Mesh) -> list[Array]:
    """Each process deals its own array out to its devices, in mesh order."""
    if not isinstance(leaf.value, HostLocal) or set(leaf.value) != set(mesh.processes):
        raise ShardingError(
            "PMAP-6",
            f"the devices belong to processes {listing(mesh.processes)}; give {leaf.name} as "
            "HostLocal({process: array, ...}), with an array for each",
        )
    if len({(array.shape, array.dtype) for array in leaf.value.values()}) > 1:
        raise ShardingError(
            "PMAP-6", f"{leaf.name} must have one shape and dtype on all processes: {leaf.shapes}"
        )
    owners = mesh.process_indices.tolist()
    if leaf.dim is None:
        return [leaf.value[process] for process in owners]
    rows = {process: iter(np.moveaxis(array, leaf.dim, 0)) for process, array in leaf.value.items()}
    return [np.asarray(next(rows[process])) for process in owners]


def _host_local_output(blocks: Sequence[Array], dim: int | None, mesh: Mesh) -> HostLocal:
    by_process: dict[int, list[Array]] = {process: [] for process in mesh.processes}
    for process, block in zip(mesh.process_indices.tolist(), blocks, strict=True):
        by_process[process].append(block)
    return HostLocal(
        {p: own[0] if dim is None else np.stack(own, dim) for p, own in by_process.items()}
    )


def pmap(
    fun: Callable[..., Any],
    axis_name: AxisName | None = None,
    *,
    in_axes: Any = 0,
    out_axes: Any = 0,
    static_broadcasted_argnums: int | Iterable[int] = (),
    devices: Sequence[Any] | None = None,
    backend: str | None = None,
    axis_size: int | None = None,
    donate_argnums: int | Iterable[int] = (),
    global_arg_shapes: Any = None,
) -> PmapFunction:
    """Runs ``fun`` on one device for each index of a dimension, and stacks the results.

    ``in_axes`` and ``out_axes`` give that dimension, or None, as pytrees or prefixes; keyword
    arguments are mapped over dimension 0. Static arguments reach ``fun`` as they are, and donated
    `ShardedArray`s are deleted. ``devices`` are ids 0, 1, ... by default; if they belong to several
    processes, mapped inputs and all outputs are `HostLocal`. ``backend`` changes nothing.
    """
    if not callable(fun):
        raise wrong_type("pmap's first argument", "a function", fun)
    if global_arg_shapes is not None:
        raise ShardingError(
            "PMAP-5", "global_arg_shapes is not supported, as in JAX; use shard_map with a mesh"
        )
    if not isinstance(backend, str | None):
        raise wrong_type("backend", "a platform's name, such as 'cpu'", backend)
    listed = None if devices is None else as_devices(devices)
    if listed == ():
        raise ShardingError("PMAP-3", "devices is empty; list some, or leave it out")
    check_axes(in_axes, "in_axes")
    check_axes(out_axes, "out_axes")
    settings = _Settings(
        _UNNAMED if axis_name is None else axis_name,
        in_axes,
        out_axes,
        _argnums(static_broadcasted_argnums, "static_broadcasted_argnums"),
        _argnums(donate_argnums, "donate_argnums"),
        listed,
        None if axis_size is None else as_integers([axis_size], "axis_size")[0],
    )
    return PmapFunction(fun, settings)
