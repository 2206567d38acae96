"""The steps that run a body on each device: shard_map and pmap."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

import refshard as rs
from refshard._internals import Array, Region, buffers_of, check_replicas
from refshard_backends import Body, Sharding
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._expect.comparison import NUMBERS
from refshard_conformance._expect.evaluation import Evaluation, is_pending, step, whole
from refshard_conformance._expect.steps.collectives import (
    Axes,
    Blocks,
    Scope,
    check_exact_sum,
    run_body,
)


def _check_defined(array: rs.ShardedArray) -> None:
    try:
        check_replicas(array.layout, buffers_of(array), "SMAP-5", "nothing is promised of them")
    except rs.ShardingError as error:
        raise InvalidCase(str(error)) from None


def _lies_as_asked(run: Evaluation, value: Any, spec: Sharding, manual: set[Any]) -> bool:
    mesh = run.meshes[spec.mesh]
    placed = isinstance(value, rs.ShardedArray)
    if placed and value.sharding.mesh != mesh:
        return False
    typed = manual.intersection(mesh.explicit_axes)

    def entries(given: Iterable[Any]) -> dict[int, list[Any]]:
        named = ((e if isinstance(e, tuple) else (e,)) for e in given)
        kept = ([axis for axis in entry if axis in typed] for entry in named)
        return {dim: axes for dim, axes in enumerate(kept) if axes}

    return entries(value.sharding.spec if placed else ()) == entries(spec.spec)


def _entering(run: Evaluation, region: Region, value: Any, spec: Sharding) -> Blocks:
    if is_pending(value) or spec.unreduced:
        raise InvalidCase("a shard_map step takes no unreduced argument")
    if not _lies_as_asked(run, value, spec, {name for name, _ in region.grid}):
        run.allow_refusal("SMAP-10")
    blocks = region.split(value, run.spec(spec))
    run.note_blocks(run.sharding(spec).layout(value.shape))
    return Blocks(blocks, frozenset(spec.axes))


@step("shard_map")
def shard_map(
    run: Evaluation,
    *args: rs.ShardedArray | Array,
    body: Body,
    in_specs: tuple[Sharding, ...],
    out_spec: Sharding,
    axis_names: Axes = (),
    check_vma: bool = True,
) -> rs.ShardedArray | Array:
    """Runs on the mesh of ``out_spec``. Along axes that are not manual, the output lies freely."""
    if any(spec.mesh != out_spec.mesh for spec in in_specs):
        raise InvalidCase("the specs of a shard_map are on one mesh")
    region = Region(run.meshes[out_spec.mesh], axis_names)
    partial = len(region.grid) < len(region.mesh.axis_names)
    run.cite("SMAP-1")
    run.test("SMAP-7" if partial else "SMAP-2")
    run.tag("shard_map:checked" if check_vma else "shard_map:unchecked")
    if partial:
        run.needs.add("shard_map:partial")
        if not run.question.jit:
            run.allow_refusal("SMAP-10")
    inputs = [_entering(run, region, *pair) for pair in zip(args, in_specs, strict=True)]
    result = run_body(run, Scope(region.grid, check_vma, partial), body, inputs)

    output = region.join(result.blocks, run.spec(out_spec), check_vma)
    run.cite("SMAP-2")
    run.note_blocks(output.layout)
    if output.size == 0:
        run.tag("shard_map:empty-output")
    if not check_vma:
        _check_defined(output)
    elif not result.varying <= {*out_spec.axes, *out_spec.unreduced}:
        run.allow_refusal("SMAP-6")
    if out_spec.unreduced:
        if partial or body.steps[-1].op != "pcast":
            raise InvalidCase("an unreduced output comes from a pcast, with every axis manual")
        check_exact_sum(run, result.blocks, [range(len(result.blocks))])
        run.test("SMAP-11")
        run.compare(NUMBERS)
        run.terms_given = True
    return whole(output) if partial else output


@step("pmap")
def pmap(
    run: Evaluation,
    *args: Array,
    body: Body,
    in_axes: tuple[int | None, ...],
    out_axis: int | None = 0,
    axis_size: int | None = None,
    default_devices: bool = False,
) -> rs.ShardedArray | Array:
    """Maps host arrays over the devices of the first mesh, under the name of its one axis.

    With ``default_devices``, the backend is not told of them, and must choose the same.
    """
    mesh, on_host = run.meshes[0], all(isinstance(each, np.ndarray) for each in args)
    if len(mesh.shape) != 1 or run.question.jit or not on_host:
        raise InvalidCase("pmap takes host arrays and a mesh of one axis, outside jit")
    if any((axis or 0) < 0 for axis in (*in_axes, out_axis)):
        raise InvalidCase("the axes of a pmap step count from 0")
    run.test("PMAP-1")
    if None in (*in_axes, out_axis):
        run.cite("PMAP-2")
    for side, axis in (*(("in", axis) for axis in in_axes), ("out", out_axis)):
        run.tag(f"pmap:{side}-axis-{axis}".lower())
    pairs = zip(args, in_axes, strict=True)
    if any(axis is not None and x.shape[axis : axis + 1] == (0,) for x, axis in pairs):
        run.tag("pmap:length-0")
    # The arguments hold every process's rows, so the model maps them as one process would.
    lowered = rs.pmap(
        print,  # `lower` calls nothing
        mesh.axis_names[0],
        in_axes=in_axes,
        out_axes=out_axis,
        devices=None if default_devices else [*map(rs.Device, mesh.device_ids.tolist())],
        axis_size=axis_size,
    ).lower(*args)
    if default_devices and lowered.mesh.device_ids.tolist() != mesh.device_ids.tolist():
        raise InvalidCase("the default devices of pmap are the first, one for each index")
    if lowered.mesh.size < mesh.size:
        run.allow_refusal("PMAP-5")
    region, inputs = Region(lowered.mesh), []
    for value, spec, axis in zip(args, lowered.in_specs, in_axes, strict=True):
        blocks = region.split(value, spec)
        inputs.append(Blocks(blocks if axis is None else [b.squeeze(axis) for b in blocks]))
    result = run_body(run, Scope(region.grid, False, False), body, inputs)

    restored = [b if out_axis is None else np.expand_dims(b, out_axis) for b in result.blocks]
    output = region.join(restored, lowered.out_specs, False)
    run.note_blocks(output.layout)
    _check_defined(output)
    return whole(output) if out_axis is None else output
