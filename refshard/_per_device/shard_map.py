"""`shard_map`: a function of blocks, run once for each device."""

from __future__ import annotations

import enum
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence, Set
from contextlib import suppress
from typing import Any

import numpy as np

from refshard._core.array import ShardedArray, buffers_of, check_replicas, terms_of
from refshard._core.aval import spec_along
from refshard._core.computed import as_jax_array
from refshard._core.context import require_mesh, use_abstract_mesh
from refshard._core.dtypes import Array, shape_of
from refshard._core.errors import IndivisibleError, ShardingError, listing, wrong_type
from refshard._core.foreign import from_jax
from refshard._core.frozen import read_only
from refshard._core.host_local import HostLocal
from refshard._core.host_view import HostView, acts_as_jax
from refshard._core.layout import Layout
from refshard._core.limits import Shape
from refshard._core.mesh import AbstractMesh, AxisName, AxisType, Mesh, make_mesh
from refshard._core.placement import as_sharding, device_put
from refshard._core.sharding import NamedSharding, concrete_mesh
from refshard._core.spec import PartitionSpec
from refshard._core.tree import (
    Path,
    leaves_by_path,
    map_with_path,
    path_text,
    tree_map,
    with_settings,
)
from refshard._per_device.collectives import Grid, axis_indices, lines_of
from refshard._per_device.free_axes import free_axes, lying, spec_on, with_free_axes
from refshard._per_device.loans import handed_over, with_loans
from refshard._per_device.lockstep import Blocks, Run, Seat, check_run_size, current_seat
from refshard._per_device.weak import is_weak, weak

_KEPT_PLACEMENTS = 64  # by a region, for later leaves and calls of the same shape


class Region:
    """The manual axes of a mesh: how arrays are cut into blocks for them, and joined again.

    There is one block for each point of `grid`. Devices that differ only along the other axes
    share a point.
    """

    def __init__(self, mesh: Mesh, axis_names: Iterable[AxisName] = ()) -> None:
        manual = set(axis_names) or set(mesh.axis_names)
        if unknown := sorted(manual - set(mesh.axis_names), key=str):
            raise ShardingError(
                "SMAP-7",
                f"axis_names has {listing(unknown)}, but the mesh's axes are {mesh.axis_names}",
            )
        self.mesh = mesh
        self.grid: Grid = tuple(axis for axis in mesh.shape_tuple if axis[0] in manual)
        self._names = [name for name, _ in self.grid]
        self.free = [name for name in mesh.axis_names if name not in manual]
        check_run_size(math.prod(size for _, size in self.grid))
        self._rows: list[int] = lines_of(mesh.shape_tuple, self._names)[0].tolist()
        self._points: list[int] = axis_indices(mesh.shape_tuple, self._names).tolist()
        self._placements: dict[tuple[Any, ...], tuple[NamedSharding, Layout]] = {}

    def placement(
        self,
        spec: Any,
        shape: Shape,
        is_block: bool,
        what: str,
        pending: Set[AxisName] = frozenset(),
    ) -> tuple[NamedSharding, Layout]:
        """Where a value lies that has this shape, or whose blocks have it."""
        if not isinstance(spec, PartitionSpec):
            raise wrong_type(f"the spec of {what}", "a PartitionSpec", spec)
        key = spec, shape, is_block, frozenset(pending)
        if (found := self._placements.get(key)) is None:
            if len(self._placements) >= _KEPT_PLACEMENTS:
                self._placements.clear()
            found = self._checked_placement(spec, shape, is_block, what, pending)
            self._placements[key] = found
        return found

    def _checked_placement(
        self, spec: PartitionSpec, shape: Shape, is_block: bool, what: str, pending: Set[AxisName]
    ) -> tuple[NamedSharding, Layout]:
        if pending:
            spec = spec.update(unreduced=spec.unreduced.union(pending))
        sharding = as_sharding(NamedSharding(self.mesh, spec))
        if free := set(self.mesh.axis_names) - sharding.replicated_axes - {*self._names, *pending}:
            raise ShardingError(
                "SMAP-7",
                f"{spec}, the spec of {what}, names {listing(sorted(free, key=str))}; "
                f"it may name only the manual axes, {listing(self._names)}",
            )
        if len(spec) > len(shape):
            raise ShardingError(
                "SMAP-3",
                f"{what} has rank {len(shape)}, too low for {spec}; "
                "use a shorter spec, or add a dimension with x[None]",
            )
        tiles = sharding._tiles(len(shape))
        if is_block:
            shape = tuple(map(operator.mul, shape, tiles))
        for dim, ways in enumerate(tiles):
            if shape[dim] % ways:
                raise IndivisibleError(
                    "SMAP-3",
                    f"{spec} cuts dimension {dim} of {what}, of shape {shape}, {ways} ways; "
                    f"pad it to a multiple of {ways}, or change the spec",
                )
        return sharding, sharding.layout(shape)

    def split(self, value: Any, spec: PartitionSpec, what: str = "the input") -> list[Array]:
        """Each point's block of a value, read-only."""
        sharding, layout = self.placement(spec, shape_of(value), False, what)
        # An array that already lies so is not moved, and replicas that differ go on differing.
        if not (isinstance(value, ShardedArray) and _lies_as(value, sharding, layout)):
            value = device_put(value, sharding)
        buffers = buffers_of(value)
        return [buffers[row] for row in self._rows]

    def join(
        self,
        blocks: Sequence[Array],
        spec: PartitionSpec,
        check: bool,
        what: str = "the output",
        pending: Set[AxisName] = frozenset(),
    ) -> ShardedArray:
        """The array of these blocks, one for each point, which it takes over.

        If a nested map left sums ``pending`` along its axes, each block is a stack of their terms.
        """
        locked = {id(each): read_only(each) for each in blocks}  # what is shared stays so
        buffers = [locked[id(blocks[point])] for point in self._points]
        if pending:
            axes = [name for name in self.mesh.axis_names if name in pending]
            terms = axis_indices(self.mesh.shape_tuple, axes).tolist()
            buffers = [stack[term, ...] for stack, term in zip(buffers, terms, strict=True)]
        sharding, layout = self.placement(spec, buffers[0].shape, True, what, pending)
        unnamed = sharding.replicated_axes | spec.reduced
        if check and (same_along := [name for name in self._names if name in unnamed]):
            advice = (
                f"{spec} says that {what} is the same along {listing(same_along)}: "
                "reduce it with psum, name the axis in out_specs, or pass check_vma=False"
            )
            check_replicas(layout, buffers, "SMAP-4", advice)
        return ShardedArray(sharding, layout, buffers=buffers)

    def run(
        self, function: Callable[..., Any], args: Any, kwargs: Any, current: Mesh
    ) -> tuple[Any, Blocks]:
        """Calls ``function`` at each point, with its own copy of every `PerDevice` leaf's block.

        Inside, the current abstract mesh is ``current``'s, with the manual axes marked.
        """

        def call(point: int) -> Any:
            own = functools.partial(_own, point)
            named = {name: tree_map(own, arg) for name, arg in kwargs.items()}
            return function(*[tree_map(own, arg) for arg in args], **named)

        ids = self.mesh.device_ids.ravel()[self._rows].tolist()

        def attempt() -> tuple[Any, Blocks]:
            run = Run(current, self.grid, ids, function)
            with use_abstract_mesh(_seen_inside(current.abstract_mesh, run.grid)):
                return run(call)

        return with_loans(attempt)


_region = functools.lru_cache(maxsize=4)(Region)  # a loop maps over the same mesh again and again


def _seen_inside(mesh: AbstractMesh, grid: Grid) -> AbstractMesh:
    return mesh.update_axis_types({name: AxisType.Manual for name, _ in grid if name in mesh.shape})


class PerDevice:
    """Stands for the argument ``source``: the device at point k gets ``blocks[k]`` in its place.

    The blocks are read-only. Along the free axes they lie as ``spec`` says, if one is given.
    """

    def __init__(
        self, source: Any, blocks: Sequence[Array], spec: PartitionSpec | None = None
    ) -> None:
        self.spec = spec
        self.blocks, self.is_weak, self.as_jax = blocks, is_weak(source), acts_as_jax(source)


def _own(point: int, leaf: Any) -> Any:
    if isinstance(leaf, PerDevice):
        block = leaf.blocks[point]
        own = weak(block) if leaf.is_weak else handed_over(block, leaf.as_jax)
        seat = None if leaf.spec is None else current_seat.get()
        return lying(seat, own, leaf.spec) if seat else own
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def like_arguments(result: Any, args: Any) -> Any:
    """A map's result, whose arrays act as JAX's if any of its arguments does."""
    if not any(map(acts_as_jax, leaves_by_path(args).values())):
        return result
    return tree_map(lambda x: x if isinstance(x, HostLocal) else as_jax_array(x), result)


def _lies_as(array: ShardedArray, sharding: NamedSharding, layout: Layout) -> bool:
    if array.sharding == sharding:
        return True
    return array.layout == layout and np.array_equal(array.layout.device_ids, layout.device_ids)


class Default(enum.Enum):
    INFER = enum.auto()

    def __repr__(self) -> str:
        return "Infer"


def _inferred_spec(value: Any, region: Region, mesh: Mesh) -> PartitionSpec:
    """The part of an array's own spec that names manual axes."""
    spec = spec_on(mesh, value)
    return spec_along(spec, dict(region.grid), len(spec))


def _spread(array: ShardedArray, block: Any, region: Region, mesh: Mesh) -> ShardedArray:
    """The joined array, also split along the free axes as its first ``block`` was, if it can be."""
    free = spec_along(PartitionSpec(*spec_on(mesh, block)), region.free, 0)
    if not acts_as_jax(block) or free.count(None) == len(free):
        return array
    sharding = array.sharding.update(spec=with_free_axes(array.sharding.spec, free))
    with suppress(IndivisibleError):
        array = device_put(array, sharding)
    return array


def _concrete(mesh: Mesh | AbstractMesh | None, args: Any) -> Mesh:
    """The mesh to run on. An abstract one takes its devices from an argument, or the context."""
    if mesh is None:
        return require_mesh("shard_map")
    if isinstance(mesh, AbstractMesh):
        leaves = leaves_by_path(args).values()
        found = [concrete_mesh(x.sharding) for x in leaves if isinstance(x, HostView)]
        for candidate in found or [require_mesh(f"shard_map over {mesh}")]:
            if candidate.shape_tuple == mesh.shape_tuple:
                return candidate.update(axis_types=mesh.axis_types)
        raise ShardingError(
            "MESH-8", f"{mesh} has no devices, and no argument lies on a mesh like it; give a Mesh"
        )
    if mesh.empty:
        raise ShardingError("MESH-5", "shard_map cannot run on the empty mesh")
    return mesh


def _stacking_terms(
    function: Callable[..., Any], pending: dict[Path, Set[AxisName]]
) -> Callable[..., Any]:
    """``function``, but a result that is unreduced comes as a stack of its terms.

    The axes of each such result are noted in ``pending``.
    """

    def stacked(path: Path, leaf: Any) -> Any:
        if not (isinstance(leaf, ShardedArray) and leaf.sharding.spec.unreduced):
            return leaf
        pending[path] = leaf.sharding.spec.unreduced
        return np.stack(terms_of(leaf))

    return functools.wraps(function)(lambda *args: map_with_path(stacked, function(*args)))


def _nested_region(seat: Seat, mesh: Mesh | AbstractMesh | None, names: Set[AxisName]) -> Region:
    """The region over axes that the enclosing maps left free."""
    outer, free = seat.run.mesh, free_axes(seat)
    if mesh is not None and mesh.shape_tuple != outer.shape_tuple:
        raise ShardingError(
            "SMAP-8", f"a nested shard_map runs on the enclosing {outer}, not on {mesh}"
        )
    if not free or not names <= set(free):
        raise ShardingError(
            "SMAP-8",
            f"a nested shard_map can make only [{listing(free)}] manual, the axes that are still "
            f"free; leave {listing(sorted(names, key=str)) or 'some'} out of the outer axis_names",
        )
    return _region(make_mesh([outer.shape[name] for name in free], free), frozenset(names))


def shard_map(
    f: Callable[..., Any] | None = None,
    /,
    *,
    out_specs: Any,
    in_specs: Any = Default.INFER,
    mesh: Mesh | AbstractMesh | None = None,
    axis_names: Set[AxisName] = frozenset(),
    check_vma: bool = True,
) -> Callable[..., Any]:
    """Makes ``f``, a NumPy function of one device's blocks, a function of whole arrays.

    ``in_specs`` cuts the arguments and ``out_specs`` joins the results; each is a pytree of specs,
    or a prefix of one. None in ``in_specs`` passes an argument as it is, and by default each array
    keeps its own spec. ``mesh`` is the current one by default. ``axis_names`` limits the axes along
    which ``f`` runs per device. With ``check_vma``, replicas of an output must be equal. Without
    ``f``, it returns a decorator.
    """
    mesh = from_jax(mesh)
    if not isinstance(mesh, Mesh | AbstractMesh | None):
        raise wrong_type("mesh", "a refshard Mesh or AbstractMesh", mesh)
    if not isinstance(axis_names, Set):
        raise wrong_type("axis_names", "a set of axis names, such as {'x'}", axis_names)

    def call(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        seat = current_seat.get()
        if seat:
            region = _nested_region(seat, mesh, axis_names)
        else:
            region = _region(_concrete(mesh, args), frozenset(axis_names))
        whole = seat.run.mesh if seat else region.mesh

        def split(path: Path, leaf: Any, spec: Any) -> Any:
            if spec is None:
                return leaf
            spec = _inferred_spec(leaf, region, whole) if spec is Default.INFER else from_jax(spec)
            cut = region.split(leaf, spec, f"args{path_text(path)}")
            return PerDevice(leaf, cut, spec_on(whole, leaf) if region.free else None)

        def join(path: Path, first: Any, spec: Any) -> Any:
            what, inner = f"output{path_text(path)}", pending.get(path, frozenset())
            array = region.join(blocks[path], from_jax(spec), check_vma, what, inner)
            if region.free:
                array = _spread(array, first, region, whole)
            if not seat or array.sharding.spec.unreduced:
                return array
            block = np.array(array)
            return lying(seat, as_jax_array(block), array.sharding) if acts_as_jax(first) else block

        pending: dict[Path, Set[AxisName]] = {}
        body = _stacking_terms(function, pending)
        inputs = with_settings(split, args, in_specs, "in_specs")
        output, blocks = region.run(body, inputs, {}, whole)
        return like_arguments(with_settings(join, output, out_specs, "out_specs"), args)

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(function):
            raise wrong_type("shard_map's first argument", "a function", function)

        @functools.wraps(function)
        def mapped(*args: Any) -> Any:
            return call(function, args)

        return mapped

    return decorate if f is None else decorate(f)
