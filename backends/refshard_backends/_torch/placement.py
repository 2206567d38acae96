"""Steps that build and move DTensors, and per-device code on their local tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from refshard_backends._protocol.question import Body, Sharding
from refshard_backends._record.params import output_specs
from refshard_backends._record.program import packed
from refshard_backends._record.steps import Entry, within
from refshard_backends._torch.program import COLLECTIVES, STEPS, Program, rank_groups, step

Axes = tuple[str, ...]

_REDUCTIONS = {"psum": "sum", "pmean": "avg", "pmax": "max", "pmin": "min"}
# The steps whose entries need a DTensor: they move it, or read its whole value on the host.
_NOT_PER_DEVICE = (
    *("reshard", "with_sharding_constraint"),
    *("top_k", "dynamic_slice", "dynamic_update_slice"),
)


@step("reshard")
def reshard(p: Program, x: Any, to: Sharding) -> Any:
    return p.move(x, to)


@step("from_callback")
def from_callback(p: Program, x: Any, to: Sharding) -> Any:
    within("simulation", not p.simulated)
    return p.plain("from_own_box")(x, p.mesh, p.placements(to))


@step("from_buffers")
def from_buffers(p: Program, stacked: Any, shape: tuple[int, ...], to: Sharding) -> Any:
    ways = [p.grid.ways(axes) for axes in to.spec] + [1] * (len(shape) - len(to.spec))
    block = tuple(extent / count for extent, count in zip(shape, ways, strict=False))
    given = {each.value.shape for each in p.question.inputs}
    within("unchecked-buffers", (len(p.grid.devices), *block) in given)
    local = p.plain("own_row")(stacked, {rank: row for row, rank in enumerate(p.grid.devices)})
    return p.dtensor("DTensor").from_local(local, p.mesh, p.placements(to))


@step("from_terms")
def from_terms(p: Program, stacked: Any, to: Sharding) -> Any:
    return p.plain("with_shape")(stacked.to_local()[0], p.mesh, p.placements(to), stacked.shape[1:])


def _varying(body: Body, in_specs: Sequence[Sharding]) -> list[set[str]]:
    """For each result of a body, the mesh axes along which it may differ."""
    values = [set(spec.axes) for spec in in_specs]
    for each in body.steps:
        operands = set().union(*(values[arg] for arg in each.args))
        # The `axes` of an op such as `reduce_sum` are numbers of dimensions.
        axes = {axis for axis in each.params.get("axes", ()) if isinstance(axis, str)}
        agrees = each.op in (*_REDUCTIONS, "all_gather", "axis_size")
        varying = operands - axes if agrees and not each.params.get("groups") else operands | axes
        values += [varying for _ in range(each.results)]
    return [values[number] for number in body.returned(len(in_specs))]


@step("shard_map")
def shard_map(
    p: Program,
    *args: Any,
    body: Body,
    in_specs: tuple[Sharding, ...],
    out_spec: Sharding | None = None,
    out_specs: tuple[Sharding, ...] = (),
    axis_names: Axes = (),
    check_vma: bool = True,
) -> Any:
    within("spelling", len(args) == len(in_specs) and set(axis_names) <= set(p.grid.names))
    within("nesting", not any(each.op in _NOT_PER_DEVICE for each in body.steps))
    specs, varying = output_specs(out_spec, out_specs), _varying(body, in_specs)
    within("spelling", len(specs) == len(varying))
    for spec, axes in zip(specs, varying, strict=True):
        within("unchecked-replicas", not check_vma or axes <= {*spec.axes, *spec.unreduced})
    blocks = [
        p.stage.let("block", p.plain("even_block")(x, p.placements(spec), len(spec.spec)))
        for x, spec in zip(args, in_specs, strict=True)
    ]
    p.in_shard_map = True
    results = p.evaluate(body, blocks)
    p.in_shard_map = False
    joined = [
        p.plain("from_blocks")(x, p.mesh, p.placements(spec), len(spec.spec))
        for x, spec in zip(results, specs, strict=True)
    ]
    return packed(joined)


def _collective(op: str) -> Callable[[Entry], None]:
    """Registers ``entry(program, x, group, size, **options)``."""

    def register(entry: Entry) -> None:
        def with_group(p: Program, x: Any, axes: Axes, groups: Any = None, **options: Any) -> Any:
            size = len(rank_groups(p.grid, axes, groups)[0])
            return entry(p, x, p.groups[axes, groups], size, **options)

        STEPS.add(op, with_group)
        COLLECTIVES.add(op)

    return register


def _all_reduce(reduction: str, p: Program, x: Any, group: Any, size: int) -> Any:
    return p.plain("all_reduce")(x, reduction, group)


for _op, _reduction in _REDUCTIONS.items():
    _collective(_op)(functools.partial(_all_reduce, _reduction))


@_collective("all_gather")
def all_gather(
    p: Program, x: Any, group: Any, size: int, axis: int = 0, tiled: bool = False
) -> Any:
    return p.plain("all_gather")(x, group, axis, tiled)


@_collective("psum_scatter")
def psum_scatter(
    p: Program, x: Any, group: Any, size: int, scatter_dimension: int = 0, tiled: bool = False
) -> Any:
    return p.plain("reduce_scatter")(x, group, size, scatter_dimension, tiled)


@_collective("all_to_all")
def all_to_all(
    p: Program,
    x: Any,
    group: Any,
    size: int,
    split_axis: int,
    concat_axis: int,
    tiled: bool = False,
) -> Any:
    return p.plain("all_to_all")(x, group, size, split_axis, concat_axis, tiled)


@_collective("pswapaxes")
def pswapaxes(p: Program, x: Any, group: Any, size: int, axis: int) -> Any:
    return p.plain("all_to_all")(x, group, size, axis, axis, False)


def _permute(p: Program, x: Any, group: Any, size: int, pairs: list[tuple[int, int]]) -> Any:
    within("simulation", not p.simulated)
    everyone = list(range(size))
    within("permutation", [sorted(side) for side in zip(*pairs, strict=True)] == [everyone] * 2)
    return p.plain("permute")(x, group, [target for _, target in sorted(pairs)])


@_collective("ppermute")
def ppermute(p: Program, x: Any, group: Any, size: int, perm: Any) -> Any:
    return _permute(p, x, group, size, list(perm))


@_collective("pshuffle")
def pshuffle(p: Program, x: Any, group: Any, size: int, perm: Any) -> Any:
    return _permute(p, x, group, size, [(source, target) for target, source in enumerate(perm)])


@_collective("pbroadcast")
def pbroadcast(p: Program, x: Any, group: Any, size: int, source: int) -> Any:
    within("spelling", 0 <= source < size)
    return p.funcol.broadcast(x.contiguous(), source, group)


def _scalar(p: Program, value: Any) -> Any:
    return p.torch.zeros((), dtype=p.torch.int32, device=p.device_type) + value


@step("axis_index")
def axis_index(p: Program, axes: Axes) -> Any:
    rank_groups(p.grid, axes)
    first, *others = (p.grid.names.index(axis) for axis in axes)
    index = p.mesh.get_coordinate()[first]
    for dim in others:
        index = index * p.mesh.size(dim) + p.mesh.get_coordinate()[dim]
    return _scalar(p, index)


@step("axis_size")
def axis_size(p: Program, axes: Axes) -> Any:
    return _scalar(p, len(rank_groups(p.grid, axes)[0]))


@step("pvary")
@step("pcast")
def retype(p: Program, x: Any, axes: Axes) -> Any:
    """A local tensor has no type that says how it varies."""
    rank_groups(p.grid, axes)
    return x


@step("block_reshape")
def block_reshape(p: Program, x: Any, shape: tuple[int, ...]) -> Any:
    return x.reshape(shape)


@step("block_add")
def block_add(p: Program, x: Any, y: Any) -> Any:
    return x + y.to(x.dtype)
