"""The steps that run a body on each device: shard_map and pmap."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import refshard as rs
from refshard._internals import Region, buffers_of, check_replicas, terms_of
from refshard_backends import Body, Sharding
from refshard_conformance._case import features
from refshard_conformance._case.errors import InvalidCase, MalformedCase
from refshard_conformance._expect.notes import Notes
from refshard_conformance._expect.program import Definition, Site
from refshard_conformance._expect.steps.collectives import RULES, Axes
from refshard_conformance._expect.steps.placement import note_blocks
from refshard_conformance._expect.types import Scope, ValueType, model_spec
from refshard_conformance._expect.values import Value
from refshard_conformance._ops.bounds import Bounded, is_exact


def _split(region: Region, x: Value, spec: rs.PartitionSpec) -> list[Bounded]:
    """The blocks of each of ``x``'s own blocks, in turn."""
    blocks: list[Bounded] = []
    for value, error in x.blocks:
        values = region.split(value, spec)
        errors = [None] * len(values) if error is None else region.split(error, spec)
        blocks += map(Bounded, values, errors)
    return blocks


def _terms(region: Region, blocks: Sequence[Any], spec: rs.PartitionSpec, check: bool) -> Any:
    """The array that these blocks make up; or its terms, if the spec leaves a sum pending."""
    joined = region.join(blocks, spec, check)
    try:
        check_replicas(joined.layout, buffers_of(joined), "SMAP-5", "nothing is promised of them")
    except rs.ShardingError as error:
        raise InvalidCase(str(error)) from None
    return terms_of(joined)


def _joined(
    region: Region, blocks: Sequence[Bounded], spec: rs.PartitionSpec, check: bool
) -> list[Bounded]:
    values = _terms(region, [block.value for block in blocks], spec, check)
    if is_exact(blocks):
        return list(map(Bounded, values))
    errors = _terms(region, [block.margin for block in blocks], spec, False)
    return list(map(Bounded, values, errors))


def _note_body(site: Site, notes: Notes, rule: str) -> None:
    """A wrong result is put down to the body's collectives and ops, if it has any."""
    inner = [each for function in site.bodies for each in function.notes()]
    if sum(each.op in RULES for each in inner) > 1:
        notes.tag("collective:chain")
    if any(each.rule for each in inner):
        notes.cite(rule)
    else:
        notes.define_by(rule)


def _is_nested(scope: Scope) -> bool:
    """Whether some axis of the mesh is manual already. That of a `vmap` does not count."""
    return len(scope.free_axes) < len(scope.meshes[scope.mesh].axis_names)


def _lies_as_asked(mesh: rs.Mesh, x: ValueType, spec: Sharding, manual: Iterable[Any]) -> bool:
    """Whether ``x`` is on the mesh, and along its Explicit manual axes as the spec says."""
    if x.sharding is not None and x.sharding.mesh != mesh:
        return False
    typed = set(manual).intersection(mesh.explicit_axes)

    def entries(given: Iterable[Any]) -> dict[int, list[Any]]:
        named = ((e if isinstance(e, tuple) else (e,)) for e in given)
        kept = ([axis for axis in entry if axis in typed] for entry in named)
        return {dim: axes for dim, axes in enumerate(kept) if axes}

    return entries(() if x.sharding is None else x.sharding.spec) == entries(spec.spec)


class ShardMap(Definition, ops="shard_map"):
    """Runs ``body`` on each device's blocks of the operands, and joins its results.

    ``out_spec`` is for a body of one result, and ``out_specs`` for any number. The mesh is theirs.
    ``axis_names`` are the axes made manual: by default all, but a nested map must name them.
    """

    body: Body
    in_specs: tuple[Sharding, ...]
    out_spec: Sharding | None = None
    out_specs: tuple[Sharding, ...] = ()
    axis_names: Axes = ()
    check_vma: bool = True

    @property
    def outs(self) -> tuple[Sharding, ...]:
        return self.out_specs if self.out_spec is None else (self.out_spec,)

    def region(self, site: Site) -> Region:
        return Region(site.scope.meshes[self.outs[0].mesh], self.axis_names)

    def _inner_scope(self, outer: Scope, region: Region) -> Scope:
        mesh = self.outs[0].mesh
        if any(spec.mesh != mesh for spec in (*self.in_specs, *self.outs)):
            raise InvalidCase("the specs of a shard_map are on one mesh")
        if _is_nested(outer) and not (
            (mesh, self.check_vma) == (outer.mesh, outer.checked)
            and set(dict(region.grid)) <= set(outer.free_axes)
        ):
            raise InvalidCase(
                "a nested shard_map keeps the mesh and check_vma, and names axes left free"
            )
        grid = (*outer.grid, *region.grid)
        return replace(outer, per_device=True, grid=grid, mesh=mesh, checked=self.check_vma)

    def types(self, site: Site, *operands: ValueType) -> list[ValueType]:
        if (self.out_spec is None) == (not self.out_specs):
            raise MalformedCase("shard_map takes either out_spec or out_specs")
        region = self.region(site)
        scope, arguments = self._inner_scope(site.scope, region), []
        for x, spec in zip(operands, self.in_specs, strict=True):
            if x.pending or x.holds_terms or spec.unreduced:
                raise InvalidCase("a shard_map step takes no unreduced argument")
            _, layout = region.placement(model_spec(spec), x.shape, False, "the input")
            arguments.append(
                ValueType(layout.shard_shape, x.dtype, varying=x.varying.union(spec.axes))
            )
        results = site.check_body(self.body, arguments, scope)
        return [self._output(site, region, *pair) for pair in zip(results, self.outs, strict=True)]

    def _output(self, site: Site, region: Region, block: ValueType, spec: Sharding) -> ValueType:
        sharding, layout = region.placement(model_spec(spec), block.shape, True, "the output")
        all_manual = len(region.grid) == len(region.mesh.axis_names)
        if spec.unreduced and not (all_manual and block.holds_terms):
            raise InvalidCase("an unreduced output comes from a pcast, with every axis manual")
        if all_manual:
            return ValueType(layout.shape, block.dtype, sharding, layout)
        # Along the axes that are not manual, the output lies freely.
        return ValueType(layout.shape, block.dtype, varying=block.varying - set(dict(region.grid)))

    def values(self, site: Site, *operands: Value) -> list[Value]:
        region, (function,) = self.region(site), site.bodies
        pairs = zip(operands, self.in_specs, strict=True)
        results = function(*(Value(_split(region, x, model_spec(spec))) for x, spec in pairs))
        size = function.scope.points // site.scope.points
        outputs = []
        for result, spec in zip(results, self.outs, strict=True):
            groups = (result.blocks[at : at + size] for at in range(0, len(result.blocks), size))
            joined = [_joined(region, each, model_spec(spec), self.check_vma) for each in groups]
            if spec.unreduced:
                outputs.append(Value.of_terms(joined[0], "sum"))
            else:
                outputs.append(Value([block for (block,) in joined]))
        return outputs

    def note(self, site: Site, notes: Notes) -> None:
        scope, mesh = site.scope, site.scope.meshes[self.outs[0].mesh]
        manual = set(self.axis_names or mesh.axis_names)
        if not manual <= set(mesh.axis_names):
            return
        partial, nested = len(manual) < len(mesh.axis_names), _is_nested(scope)
        notes.cite("SMAP-1")
        _note_body(site, notes, "SMAP-8" if nested else "SMAP-7" if partial else "SMAP-2")
        notes.tag("shard_map:checked" if self.check_vma else "shard_map:unchecked")
        notes.tag_traits({"nested": nested, "several-results": len(self.outs) > 1})
        if partial:
            notes.needs.add("shard_map:partial")
        pairs = list(zip(site.operands, self.in_specs, strict=True))
        as_asked = all(_lies_as_asked(mesh, x, spec, manual) for x, spec in pairs)
        if not as_asked or (partial and not scope.question.jit):
            notes.allow_refusal("SMAP-10")
        for spec in (*self.in_specs, *self.outs):
            notes.tag(*features.sharding_corners(scope.question.meshes[spec.mesh], spec))
        if site.bodies:
            note_blocks(notes, *(scope.sharding(spec).layout(x.shape) for x, spec in pairs))
        if site.results:
            self._note_outputs(site, notes, manual)

    def _note_outputs(self, site: Site, notes: Notes, manual: set[Any]) -> None:
        notes.cite("SMAP-2")
        for block, output, spec in zip(
            site.bodies[0].results, site.results, self.outs, strict=True
        ):
            note_blocks(notes, site.scope.sharding(spec).layout(output.shape))
            notes.tag_traits({"empty-output": not output.size})
            if self.check_vma and not block.varying & manual <= {*spec.axes, *spec.unreduced}:
                notes.allow_refusal("SMAP-6")
            if spec.unreduced:
                notes.define_by("SMAP-11")
                notes.as_numbers = True


class Pmap(Definition, ops="pmap"):
    """Maps host arrays over the devices of the first mesh, under the name of its one axis.

    With ``default_devices``, the backend is not told of them, and must choose the same.
    """

    stands = "outside"
    body: Body
    in_axes: tuple[int | None, ...]
    out_axis: int | None = 0
    axis_size: int | None = None
    default_devices: bool = False

    def _lowered(self, site: Site) -> rs.PmapLowering:
        # The arguments hold every process's rows, so the model maps them as one process would.
        mesh = site.scope.meshes[0]
        devices = [*map(rs.Device, mesh.device_ids.tolist())]
        mapped = rs.pmap(
            print,  # `lower` calls nothing
            mesh.axis_names[0],
            in_axes=self.in_axes,
            out_axes=self.out_axis,
            devices=None if self.default_devices else devices,
            axis_size=self.axis_size,
        )
        return mapped.lower(*(x.stand_in() for x in site.operands))

    def types(self, site: Site, *operands: ValueType) -> list[ValueType]:
        mesh, on_host = site.scope.meshes[0], all(x.sharding is None for x in operands)
        if len(mesh.shape) != 1 or site.scope.question.jit or not on_host:
            raise InvalidCase("pmap takes host arrays and a mesh of one axis, outside jit")
        if any((axis or 0) < 0 for axis in (*self.in_axes, self.out_axis)):
            raise InvalidCase("the axes of a pmap step count from 0")
        lowered = self._lowered(site)
        if self.default_devices and lowered.mesh.device_ids.tolist() != mesh.device_ids.tolist():
            raise InvalidCase("the default devices of pmap are the first, one for each index")
        region = Region(lowered.mesh)
        arguments = [
            ValueType(tuple(n for dim, n in enumerate(x.shape) if dim != axis), x.dtype)
            for x, axis in zip(operands, self.in_axes, strict=True)
        ]
        scope = replace(site.scope, per_device=True, grid=region.grid)
        blocks = site.check_body(self.body, arguments, scope)
        if self.out_axis is None:
            return [ValueType(block.shape, block.dtype) for block in blocks]
        outputs = []
        for block in blocks:
            shape = np.expand_dims(block.stand_in(), self.out_axis).shape
            sharding, layout = region.placement(lowered.out_specs, shape, True, "the output")
            outputs.append(ValueType(layout.shape, block.dtype, sharding, layout))
        return outputs

    def values(self, site: Site, *operands: Value) -> list[Value]:
        lowered = self._lowered(site)
        region, arguments, outputs = Region(lowered.mesh), [], []
        for x, spec, axis in zip(operands, lowered.in_specs, self.in_axes, strict=True):
            squeezed = partial(np.squeeze, axis=() if axis is None else axis)
            arguments.append(Value([each.moved(squeezed) for each in _split(region, x, spec)]))
        restored = partial(np.expand_dims, axis=() if self.out_axis is None else self.out_axis)
        for result in site.bodies[0](*arguments):
            blocks = [each.moved(restored) for each in result.blocks]
            outputs.append(Value(_joined(region, blocks, lowered.out_specs, False)))
        return outputs

    def note(self, site: Site, notes: Notes) -> None:
        _note_body(site, notes, "PMAP-1")
        if None in (*self.in_axes, self.out_axis):
            notes.cite("PMAP-2")
        notes.tag(*(f"pmap:in-axis-{axis}".lower() for axis in self.in_axes))
        notes.tag(f"pmap:out-axis-{self.out_axis}".lower())
        pairs = zip(site.operands, self.in_axes, strict=True)
        if any(axis is not None and x.shape[axis : axis + 1] == (0,) for x, axis in pairs):
            notes.tag("pmap:length-0")
        if any(each.scope.points < site.scope.meshes[0].size for each in site.bodies):
            notes.allow_refusal("PMAP-5")
        for output in site.results:
            note_blocks(notes, output.layout)
            if not output.size:
                notes.tag(features.EMPTY)
