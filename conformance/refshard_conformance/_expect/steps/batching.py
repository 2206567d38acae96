"""`vmap`: a body applied at each index of a dimension."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from refshard_backends import Body, Question, Step
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._expect.notes import Notes
from refshard_conformance._expect.program import Definition, Site
from refshard_conformance._expect.steps.collectives import Axes
from refshard_conformance._expect.steps.ops import explicit_dims
from refshard_conformance._expect.steps.transform import (
    common_extent,
    inner_ops,
    note_rewriting,
    note_transform,
    passed_on,
    slice_of,
    slice_type,
    stack_of,
    stack_type,
)
from refshard_conformance._expect.types import ValueType
from refshard_conformance._expect.values import Value


def named_axes(body: Body) -> set[Any]:
    """Every axis that a sharding or a collective in the body names."""
    program = Question((), steps=body.steps)
    named = {axis for each in program.all_shardings() for axis in each.axes}
    return named.union(*(step.params.get("axes", ()) for step in program.all_steps()))


class Vmap(Definition, ops="vmap"):
    """Runs ``body`` at each index of the operands' ``in_axes``, and stacks along ``out_axes``.

    An operand whose axis is none is given whole. Collectives in the body may name ``axis_name``.
    ``spmd_axis_name`` are mesh axes that split the mapped dimension in the body's constraints and
    ``shard_map`` steps.
    """

    body: Body
    in_axes: tuple[int | None, ...]
    out_axes: tuple[int, ...]
    axis_name: str | None = None
    spmd_axis_name: Axes = ()

    def _mapped(self, site: Site) -> list[tuple[ValueType, int]]:
        pairs = zip(site.operands, self.in_axes, strict=True)
        return [(x, dim) for x, dim in pairs if dim is not None]

    def _extent(self, site: Site) -> int:
        return common_extent(site, [x.shape[dim] for x, dim in self._mapped(site)])

    def _explicit_axes(self, site: Site) -> tuple[Any, ...]:
        """Those that split the mapped dimension."""
        if not site.scope.is_explicit:
            return ()
        splits = {explicit_dims(x)[dim] if x.sharding else None for x, dim in self._mapped(site)}
        axes = splits.pop()
        if splits or axes is None or self.spmd_axis_name or self.axis_name:
            raise InvalidCase("on Explicit axes, vmap takes operands split alike, and no axis name")
        return axes

    def _check_splitting_axes(self, site: Site, axes: tuple[Any, ...]) -> None:
        scope = site.scope
        if not set(axes) <= set(scope.free_axes) - named_axes(self.body):
            raise InvalidCase("the axes that split a mapped dimension are free, and not the body's")
        if self._extent(site) % scope.question.meshes[scope.mesh].ways(axes):
            raise InvalidCase(f"the axes {axes} do not divide the mapped dimension")

    def types(self, site: Site, *operands: ValueType) -> list[ValueType]:
        scope, name = site.scope, self.axis_name
        arguments = [
            x if dim is None else slice_type(scope, x, dim)
            for x, dim in zip(passed_on(site, operands), self.in_axes, strict=True)
        ]
        extent, explicit = self._extent(site), self._explicit_axes(site)
        self._check_splitting_axes(site, (*explicit, *self.spmd_axis_name))
        inner = scope
        if name is not None:
            if name in (*scope.meshes[scope.mesh].axis_names, *dict(scope.grid)):
                raise InvalidCase(f"the axis name {name} is taken")
            inner = replace(scope, per_device=True, grid=(*scope.grid, (name, extent)))
        results = passed_on(site, site.check_body(self.body, arguments, inner))
        if name is not None and inner_ops(site) & {"vjp", "jvp"}:
            raise InvalidCase("no derivative is taken inside a vmap that names its axis")
        return [
            stack_type(scope, replace(x, varying=x.varying - {name}), dim, extent, explicit)
            for x, dim in zip(results, self.out_axes, strict=True)
        ]

    def _in_step(self, site: Site, calls: list[list[Value]]) -> list[list[Value]]:
        """The results of all the calls, made at once as if each index were a device."""
        points = range(site.scope.points)
        arguments = (
            Value([x.blocks[point] for point in points for x in each])
            for each in zip(*calls, strict=True)
        )
        results, count = site.bodies[0](*arguments), len(calls)
        return [[Value(x.blocks[index::count]) for x in results] for index in range(count)]

    def values(self, site: Site, *operands: Value) -> list[Value]:
        pairs = list(zip(operands, self.in_axes, strict=True))
        calls = [
            [x if dim is None else slice_of(x, dim, index) for x, dim in pairs]
            for index in range(self._extent(site))
        ]
        if self.axis_name is None:
            results = [site.bodies[0](*arguments) for arguments in calls]
        else:
            results = self._in_step(site, calls)
        return [
            stack_of([each[number] for each in results], dim)
            for number, dim in enumerate(self.out_axes)
        ]

    def _may_lack_rule(self, step: Step) -> bool:
        """Whether TRANS-9 lets a backend decline to batch this step of the body."""
        exchanges = step.op in ("all_to_all", "pswapaxes")
        own_axis = self.axis_name in step.params.get("axes", ())
        return bool(step.params.get("groups")) and (exchanges or own_axis)

    def note(self, site: Site, notes: Notes) -> None:
        note_transform(site, notes, "TRANS-1")
        notes.tag_traits(
            {
                "unmapped-operand": None in self.in_axes,
                "inner-dimension": any((*self.in_axes, *self.out_axes)),
                "named": self.axis_name,
                "spmd": self.spmd_axis_name,
            }
        )
        if self.axis_name:
            notes.define_by("TRANS-2")
        if self.spmd_axis_name:
            notes.define_by("TRANS-3")
        note_rewriting(site, notes)
        if any(map(self._may_lack_rule, Question((), steps=self.body.steps).all_steps())):
            notes.allow_refusal("TRANS-9")
