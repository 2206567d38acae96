"""shard_map and pmap, and the steps of their bodies."""

from __future__ import annotations

import functools
from typing import Any

from refshard_backends._jax.processes import pmap_across
from refshard_backends._jax.program import STEPS, VERSION, Program, step
from refshard_backends._protocol.question import Body, Sharding
from refshard_backends._record.params import output_specs, result_count
from refshard_backends._record.program import packed

_HAS_PCAST = VERSION >= (0, 8, 2)

_COLLECTIVES = (
    *("psum", "pmean", "pmax", "pmin", "all_gather", "psum_scatter", "all_to_all", "pswapaxes"),
    *("ragged_all_to_all", "ppermute", "pshuffle", "pbroadcast"),
)


def declared(features: set[str], platform: str) -> set[str]:
    """``features``, with what per-device code can do here, and without what it cannot."""
    lacking = {"op:pbroadcast"} if platform != "gpu" else set()  # it is lowered for GPUs alone
    if platform == "cpu":
        lacking.add("op:ragged_all_to_all")
    if not _HAS_PCAST:
        lacking.add("op:pcast")
    return (features | {"shard_map:partial", "collective:groups"}) - lacking


def _name(axes: tuple[str, ...]) -> str | tuple[str, ...]:
    return axes[0] if len(axes) == 1 else axes


@step("shard_map")
def shard_map(
    p: Program,
    *args: Any,
    body: Body,
    in_specs: tuple[Sharding, ...],
    out_spec: Sharding | None = None,
    out_specs: tuple[Sharding, ...] = (),
    axis_names: tuple[str, ...] = (),
    check_vma: bool = True,
) -> Any:
    specs = output_specs(out_spec, out_specs)
    # A nested one is given no mesh, and takes the current one, in which some axes are manual.
    options: dict[str, Any] = {} if p.in_shard_map else {"mesh": p.meshes[specs[0].mesh]}
    options["in_specs"] = tuple(map(p.spec, in_specs))
    options["out_specs"] = packed([p.spec(each) for each in specs])
    if not check_vma:
        options["check_vma"] = False
    if axis_names:
        options["axis_names"] = set(axis_names)
    per_device = p.function("per_device", len(args), body, shard_map=True)
    return p.jax.shard_map(per_device, **options)(*args)


@step("pmap")
def pmap(
    p: Program,
    *args: Any,
    body: Body,
    in_axes: tuple[int | None, ...],
    out_axis: int | None = 0,
    default_devices: bool = False,
    **options: Any,
) -> Any:
    mesh = p.question.meshes[0]
    if not default_devices:
        options["devices"] = [p.devices[at] for at in mesh.devices]
    mapped = p.jax.pmap(
        p.function("per_device", len(args), body),
        mesh.names[0],
        in_axes=in_axes,
        out_axes=out_axis,
        **options,
    )
    if p.owners:
        return packed(pmap_across(p, mapped, args, in_axes, out_axis, result_count(body)))
    return mapped(*args)


def _collective(
    op: str,
    p: Program,
    *operands: Any,
    axes: tuple[str, ...],
    groups: tuple[tuple[int, ...], ...] | None = None,
    **options: Any,
) -> Any:
    if groups is not None:
        options["axis_index_groups"] = [list(group) for group in groups]
    return getattr(p.lax, op)(*operands, axis_name=_name(axes), **options)


for _op in _COLLECTIVES:
    STEPS.add(_op, functools.partial(_collective, _op))


@step("axis_index")
def axis_index(p: Program, axes: tuple[str, ...]) -> Any:
    return p.lax.axis_index(_name(axes))


@step("axis_size")
def axis_size(p: Program, axes: tuple[str, ...]) -> Any:
    return p.jnp.int32(p.lax.axis_size(_name(axes)))


@step("pvary")
def pvary(p: Program, x: Any, axes: tuple[str, ...]) -> Any:
    return p.lax.pcast(x, axes, to="varying") if _HAS_PCAST else p.lax.pvary(x, axes)


@step("pcast")
def pcast(p: Program, x: Any, axes: tuple[str, ...]) -> Any:
    return p.lax.pcast(x, axes, to="unreduced")


@step("block_reshape")
def block_reshape(p: Program, x: Any, shape: tuple[int, ...]) -> Any:
    return x.reshape(shape)


@step("block_add")
def block_add(p: Program, x: Any, y: Any) -> Any:
    return x + y.astype(x.dtype)
