"""Making a failing case small: first fewer ops, then fewer devices and elements, and simpler."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from random import Random
from typing import Any, NamedTuple

import refshard as rs
from refshard._internals import Array, kind_of, widened
from refshard_backends import Output, Sharding, Step
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._expect.expectation import Expectation, values_of
from refshard_conformance._generate.sampling import divides, sharding_for, without_axes
from refshard_conformance._ops.description import Role
from refshard_conformance._shrink import bodies, edits
from refshard_conformance._shrink.edits import Flow, bodies_of, put, role_of, with_params

_MOVES = ("reshard", "with_sharding_constraint")
_PLAIN_DTYPES = ("float32", "int32")
_OPTIONAL = (
    "groups",
    "check_vma",
    "axis_names",
    "out_sharding",
    "spmd_axis_name",
    "unroll",
    "policy",
)
# These edges have defects of their own, which a case must not slip into.
_NEVER_GAINED = (":out-of-range", ":empty-result")
_SHARDINGS_TRIED = 5
_LITERAL = 64  # elements of a result that are written out when it becomes an input


def _magnitude(value: Any) -> int:
    if isinstance(value, tuple):
        return sum(map(_magnitude, value))
    return abs(value) if isinstance(value, int) else 0


class Size(NamedTuple):
    """What shrinking lowers, the weightiest first. Every accepted edit does, so shrinking ends."""

    ops: int
    steps: int
    results: int  # and calls, and operands
    devices: int
    mesh_axes: int
    empty_inputs: int
    elements: int
    sharded_axes: int
    oddities: int
    numbers: int


def size_of(case: Case) -> Size:
    outline = case.outline
    steps, shardings = outline.all_steps(), outline.all_shardings()
    oddities = [
        *(mesh.devices != tuple(range(len(mesh.devices))) for mesh in case.meshes),
        *(set(mesh.types) != {"auto"} for mesh in case.meshes),
        *(each.dtype not in _PLAIN_DTYPES for each in case.inputs),
        *(each.fill != "position" for each in case.inputs),
        *(each.donated or each.kept for each in case.inputs),
        *(each.uneven != "reject" for each in shardings),
        *(body.results is not None for body in outline.all_bodies()),
        *(name in step.params for step in steps for name in _OPTIONAL),
    ]
    return Size(
        sum(step.op not in _MOVES for step in steps),
        len(steps),
        outline.calls + len(outline.wanted) + sum(step.results + len(step.args) for step in steps),
        sum(len(mesh.devices) for mesh in case.meshes),
        sum(len(mesh.sizes) for mesh in case.meshes),
        sum(0 in each.shape for each in case.inputs),
        sum(len(each.shape) + math.prod(n or 1 for n in each.shape) for each in case.inputs),
        sum(len((*each.axes, *each.unreduced, *each.reduced)) for each in shardings),
        sum(oddities) + len(case.config),
        sum(_magnitude(tuple(step.params.values())) for step in steps)
        + sum(_magnitude(each.fill) for each in case.inputs),
    )


# Fewer ops


def _values(case: Case) -> list[tuple[int, Array]]:
    """Each top-level value that is an array, and its number."""
    return [(n, each.value) for n, each in enumerate(values_of(case)) if each]


def _likely_shardings(case: Case, shape: Sequence[int]) -> list[Sharding]:
    """How the backend may have laid out a value of this shape: as others in the case, or anyhow."""
    mesh, rng = case.meshes[0], Random(str(shape))
    others = [Sharding(s.spec, uneven=s.uneven) for s in case.outline.all_shardings()]
    every = (
        *(each for each in others if len(each.spec) == len(shape)),
        *(sharding_for(rng, mesh, shape) for _ in range(3 * _SHARDINGS_TRIED)),
    )
    return list(dict.fromkeys(each for each in every if each.axes))[:_SHARDINGS_TRIED]


def _calls(case: Case) -> Iterator[Case]:
    if case.outline.calls > 1:
        yield from map(case.only_calls, range(case.outline.calls))


def _outputs(case: Case) -> Iterator[Case]:
    """One output of several, or one result fewer from a step."""
    if len(case.outputs) > 1:
        yield from (edits.without_dead_code(case, [output]) for output in case.outputs)
        for at in range(len(case.outputs)):
            yield edits.without_dead_code(case, put(case.outputs, at))
    siblings = (results for _, results in Flow.of_case(case).numbered() if len(results) > 1)
    alone = [edits.without_dead_code(case, [Output(n)]) for results in siblings for n in results]
    for each in (case, *alone):
        for flow in edits.without_unused_results(Flow.of_case(each)):
            yield edits.with_flow(each, flow)


def _prefixes(case: Case) -> Iterator[Case]:
    """An earlier value as the only output."""
    for number, value in _values(case)[:-1]:
        if number >= len(case.inputs) or number == 0:
            for out in (None, Sharding(), *_likely_shardings(case, value.shape)[:2]):
                yield edits.without_dead_code(case, [Output(number, out)])


def input_holding(value: Array) -> Operand:
    """A replicated input with this value; or, if that is too long to write out, with its type."""
    literal = value.size <= _LITERAL and kind_of(value.dtype) != "c"
    fill = tuple(widened(value).ravel().tolist()) if literal else "shuffled"
    return Operand(value.dtype.name, value.shape, Sharding(((),) * value.ndim), fill)


def _suffixes(case: Case) -> Iterator[Case]:
    """An input in place of a step's result. Only a constraint gives one an uneven sharding."""
    for number, value in reversed(_values(case)):
        if number < len(case.inputs):
            return
        operand = input_holding(value)
        yield edits.with_input_for(case, number, operand)
        for sharding in _likely_shardings(case, value.shape):
            if sharding.uneven != "reject" or divides(case.meshes[0], sharding, value.shape):
                yield edits.with_input_for(case, number, replace(operand, sharding=sharding))
            else:
                yield edits.with_input_for(case, number, operand, sharding)


def _bypasses(case: Case) -> Iterator[Case]:
    def in_body(step: Step) -> Iterator[Step]:
        for name in bodies_of(step):
            inside = Flow.of_body(step, name)
            for flow in (*bodies.inlinings(inside), *inside.bypasses()):
                yield with_params(step, **{name: flow.body})

    program, outputs = Flow.of_case(case), case.outline.wanted
    yield from (edits.with_flow(case, flow) for flow in program.bypasses())
    for step, results in program.numbered():
        for at, output in enumerate(outputs):
            if step.op in _MOVES and output.value in results:  # the output can make that move
                moved = Output(step.args[0], step.params["to"])
                yield edits.without_dead_code(case, put(outputs, at, moved))
    yield from edits.each_step_edit(case, in_body)
    yield from map(edits.without_dead_code, edits.each_step_edit(case, bodies.without_an_argument))


def _transforms(case: Case) -> Iterator[Case]:
    """Without a transform."""
    yield from (edits.with_flow(case, flow) for flow in bodies.inlinings(Flow.of_case(case)))
    for _, inside in bodies.unwrapped(case):
        yield from bodies.under_output_shardings(inside)


def _transformed_parts(case: Case) -> Iterator[Case]:
    """The last step's transform, drawn anew around a part of its body."""
    for step, inside in bodies.unwrapped(case):
        parts = [part for _, part in bodies.unwrapped(inside)]
        with contextlib.suppress(InvalidCase, rs.ShardingError):
            parts += (*_prefixes(inside), *_suffixes(inside))
        fewer = (each for each in parts if 0 < size_of(each).ops < size_of(inside).ops)
        # One of each program will do, since the transform draws shardings of its own.
        for part in {str(each.steps): each for each in fewer}.values():
            yield from bodies.wrapped_like(step, part)


# Fewer devices


def _refitted(case: Case, step: Step) -> Step:
    """A collective, less the axes and the indices that the mesh no longer has."""
    mesh, params = case.meshes[0], dict(step.params)
    mapped = {each.params.get("axis_name") for each in case.outline.all_steps()}
    if not mapped.isdisjoint(params.get("axes", ())):  # it is over a vmap's axis
        return step
    for name in ("axes", "axis_names", "spmd_axis_name"):
        if any(isinstance(axis, str) for axis in params.get(name, ())):
            params[name] = tuple(axis for axis in params[name] if axis in mesh.names)

    def within(value: Any) -> Any:
        return tuple(at for at in value if at < mesh.ways(params["axes"]))

    if params.get("groups"):
        params["groups"] = tuple(filter(None, map(within, params["groups"])))
    if step.op == "ppermute":
        params["perm"] = tuple(pair for pair in params["perm"] if within(pair) == pair)
    elif step.op == "pshuffle":
        params["perm"] = within(params["perm"])
    return replace(step, params=params)


def _with_axis_size(case: Case, axis: str, size: int) -> Case:
    """Size 0 removes the axis. Devices keep their order among themselves."""
    meshes = []
    for mesh in case.meshes:
        shape = mesh.shape | ({axis: size} if axis in mesh.names else {})
        kept = [at for at, n in enumerate(shape.values()) if n]
        sizes = tuple(filter(None, shape.values()))
        devices = mesh.devices[: math.prod(sizes)]
        meshes.append(
            replace(
                mesh,
                names=tuple(mesh.names[at] for at in kept),
                types=tuple(mesh.types[at] for at in kept),
                sizes=sizes,
                devices=tuple(map(sorted(devices).index, devices)),
            )
        )
    smaller = case.replace(meshes=tuple(meshes))
    if not size:
        smaller = edits.map_shardings(smaller, lambda each: without_axes(each, [axis]))
    return edits.map_steps(smaller, lambda step: _refitted(smaller, step))


def _keeping_blocks(case: Case, smaller: Case) -> Case:
    """On a smaller mesh, inputs whose blocks are as large as before."""
    specs = {n: each.sharding for n, each in enumerate(case.inputs)}
    for step in case.steps:
        specs |= zip(step.args, step.params.get("in_specs", ()), strict=False)
    inputs = []
    for number, operand in enumerate(smaller.inputs):
        spec, shape = specs[number] or Sharding(), list(operand.shape)
        before, after = case.meshes[spec.mesh], smaller.meshes[spec.mesh]
        for dim, axes in enumerate(spec.spec[: len(shape)]):
            shape[dim] = -(-shape[dim] * after.ways(axes) // before.ways(axes))
        inputs.append(edits.resized(operand, shape))
    return smaller.replace(inputs=tuple(inputs))


def on_one_device(case: Case) -> tuple[Case, Case]:
    """With every axis of size 1: once with the inputs' shapes, and once with their blocks'."""
    lone = edits.map_shardings(case, lambda each: replace(each, logical_ids=Sharding().logical_ids))
    for axis in dict.fromkeys(name for mesh in case.meshes for name in mesh.shape):
        lone = _with_axis_size(lone, axis, 1)
    return lone, _keeping_blocks(case, lone)


def _meshes(case: Case) -> Iterator[Case]:
    if len(case.meshes) > 1:
        single = edits.map_shardings(case, lambda each: replace(each, mesh=0))
        yield single.replace(meshes=case.meshes[:1])
    for mesh in case.meshes:
        for axis, old in mesh.shape.items():
            for size in range(0 if len(mesh.sizes) > 1 else 1, min(old, 5)):
                smaller = _with_axis_size(case, axis, size)
                yield _keeping_blocks(case, smaller)
                yield smaller


# Fewer elements


def _without_dimension(case: Case, rank: int, dim: int) -> Case:
    """Drops a dimension from every input, sharding and parameter that is of this rank."""

    def renumbered(dimension: int) -> int:
        return dimension - 1 if dimension > dim else dimension

    def param(role: Role | None, value: Any) -> Any:
        several = isinstance(value, tuple)
        if role is Role.DIMENSIONS:
            return tuple(renumbered(n) for n in value if n != dim) if several else renumbered(value)
        return put(value, dim) if role and several and len(value) == rank else value

    def with_its_index(step: Step) -> Step:
        for name, starts in step.params.items():
            if role_of(step, name) is Role.STARTS and len(starts) == rank and starts[dim] is None:
                return replace(step, args=put(step.args, len(step.args) - starts[dim:].count(None)))
        return step

    inputs = [
        replace(edits.resized(each, put(each.shape, dim, 1)), shape=put(each.shape, dim))
        if len(each.shape) == rank
        else each
        for each in case.inputs
    ]
    lower = edits.map_params(edits.map_steps(case, with_its_index), param)
    lower = edits.map_shardings(
        lower.replace(inputs=tuple(inputs)),
        lambda each: replace(each, spec=put(each.spec, dim)) if len(each.spec) == rank else each,
    )
    return edits.without_dead_code(lower)


def _dimensions(case: Case) -> Iterator[Case]:
    for rank in sorted({len(each.shape) for each in case.inputs} - {0, 1}, reverse=True):
        yield from (_without_dimension(case, rank, dim) for dim in range(rank))


def _with_extent(case: Case, old: int, new: int, dim: int | None) -> Case:
    """Changes an extent in the inputs and the parameters: in one dimension, or in all."""

    def changed(value: Any) -> Any:
        if not isinstance(value, tuple):
            return min(value, new)
        return tuple(new if n == old and dim in (None, at) else n for at, n in enumerate(value))

    def param(role: Role | None, value: Any) -> Any:
        if role is Role.PADDING:  # what is cropped must still be there
            return tuple(tuple(max(n, 1 - new) for n in each) for each in value)
        return changed(value) if role is Role.EXTENTS else value

    inputs = tuple(edits.resized(each, changed(each.shape)) for each in case.inputs)
    return edits.map_params(case, param).replace(inputs=inputs)


def _extents(case: Case) -> Iterator[Case]:
    places = {(n, dim) for each in case.inputs for dim, n in enumerate(each.shape) if n != 1}
    count = len(case.meshes[0].devices)
    for old, dim in sorted(places, reverse=True):
        tried = {1, 2, 3, 4, count, old // 2, old - count, old - 1}
        for new in sorted(n for n in tried if 0 < n < (old or count + 1)):
            yield _with_extent(case, old, new, None)
            yield _with_extent(case, old, new, dim)


# Simpler


def _settings(case: Case) -> Iterator[Case]:
    def without_optional(step: Step) -> Iterator[Step]:
        for name in bodies_of(step):
            yield with_params(step, **{name: Flow.of_body(step, name).body})
        for name in filter(step.params.__contains__, _OPTIONAL):
            yield replace(step, params={n: v for n, v in step.params.items() if n != name})

    for name in case.config:
        yield case.replace(config={n: v for n, v in case.config.items() if n != name})
    yield case.replace(inputs=tuple(replace(x, donated=False, kept=False) for x in case.inputs))
    ordered = (replace(mesh, devices=tuple(range(len(mesh.devices)))) for mesh in case.meshes)
    yield case.replace(meshes=tuple(ordered))
    yield case.replace(
        meshes=tuple(replace(m, types=("auto",) * len(m.sizes)) for m in case.meshes)
    )
    yield edits.map_shardings(case, lambda each: replace(each, uneven="reject"))
    yield from edits.each_step_edit(case, without_optional)


def _data(case: Case) -> Iterator[Case]:
    odd = sorted({each.dtype for each in case.inputs}.difference(_PLAIN_DTYPES))
    for old, new in itertools.product(odd, _PLAIN_DTYPES):
        inputs = (replace(e, dtype=new) if e.dtype == old else e for e in case.inputs)
        yield edits.map_params(
            case.replace(inputs=tuple(inputs)),
            lambda role, value: new if value == old else value,  # noqa: B023
        )
    for at, operand in enumerate(case.inputs):
        yield case.replace(inputs=put(case.inputs, at, replace(operand, fill="position")))


def _specs(case: Case) -> Iterator[Case]:
    """One axis fewer: in all the shardings that are alike, or in just one."""
    shardings = case.outline.all_shardings()
    for old in dict.fromkeys(shardings):
        for axis in (*old.axes, *old.unreduced, *old.reduced):
            new, count = without_axes(old, [axis]), shardings.count(old)
            for chosen in dict.fromkeys(
                [(new,) * count, *(put((old,) * count, at, new) for at in range(count))]
            ):
                yield _replacing(case, old, iter(chosen))


def _replacing(case: Case, old: Sharding, new: Iterator[Sharding]) -> Case:
    return edits.map_shardings(case, lambda each: next(new) if each == old else each)


def _lesser(value: Any) -> Iterator[Any]:
    """The value with one of its integers nearer to zero."""
    if isinstance(value, tuple):
        for at, each in enumerate(value):
            yield from (put(value, at, lesser) for lesser in _lesser(each))
    elif isinstance(value, int) and value:
        sign = 1 if value > 0 else -1
        nearer = dict.fromkeys((0, sign, int(value / 2), value - sign))
        yield from (type(value)(n) for n in nearer if n != value)


def _numbers(case: Case) -> Iterator[Case]:
    def in_params(step: Step) -> Iterator[Step]:
        for name, value in step.params.items():
            if role_of(step, name) not in (None, Role.DIMENSIONS):
                yield from (with_params(step, **{name: lesser}) for lesser in _lesser(value))

    yield from edits.each_step_edit(case, in_params)
    for at, operand in enumerate(case.inputs):
        if isinstance(operand.fill, tuple):
            few = _lesser(operand.fill) if len(operand.fill) <= 6 else ()
            for fill in ((0,) * len(operand.fill), *few):
                yield case.replace(inputs=put(case.inputs, at, replace(operand, fill=fill)))


_Pass = Callable[[Case], Iterable[Case]]

# Within a pass the boldest edit comes first, because one that fails again may cost a worker.
_CUT: tuple[_Pass, ...] = (
    *(_calls, _outputs, _prefixes, _transforms),
    *(_suffixes, _bypasses, _transformed_parts),
)
_POLISH: tuple[_Pass, ...] = (_settings, _meshes, _dimensions, _data, _specs, _extents, _numbers)


class Shrinker:
    """Proposes smaller cases, one at a time, so that the work can be put aside at any point.

    ``is_cut`` says that no more ops could be removed, and ``is_done`` that nothing could.
    ``admit`` gives the expectation of a case that is fit to be run.
    """

    def __init__(self, failing: Expectation, admit: Callable[[Case], Expectation | None]) -> None:
        self.first = self.best = failing
        self.runs = 0
        self.is_cut = self.is_done = False
        self._expect = admit
        self._tried: set[str] = set()
        self._proposals = self._both_phases()

    def propose(self) -> Expectation | None:
        """The next case to run, or None at the end of a phase."""
        return next(self._proposals, None)

    def accept(self, proposed: Expectation) -> None:
        """Says that the last proposal fails in the same way."""
        self.best = proposed

    def _both_phases(self) -> Iterator[Expectation | None]:
        yield from self._until_stuck(_CUT)
        self.is_cut = True
        yield None
        yield from self._until_stuck(_POLISH + _CUT)
        self.is_done = True

    def _until_stuck(self, passes: Sequence[_Pass]) -> Iterator[Expectation]:
        before = None
        while before is not self.best:
            before = self.best
            for each in passes:
                yield from self._through(each)

    def _through(self, candidates: _Pass) -> Iterator[Expectation]:
        """After a success the pass goes on from the same place, not from its start."""
        place, before = 0, None
        while before is not self.best:
            before, size = self.best, size_of(self.best.case)
            for case in itertools.islice(candidates(before.case), place, None):
                if proposal := self._admit(case, size):
                    self.runs += 1
                    yield proposal
                    if self.best is not before:
                        break
                place += 1

    def _admit(self, case: Case, size: Size) -> Expectation | None:
        if case.id in self._tried or size_of(case) >= size:
            return None
        self._tried.add(case.id)
        proposal = self._expect(case)
        if proposal is None or size_of(proposal.case) >= size:
            return None
        gained = proposal.features - self.best.features
        return None if any(feature.endswith(_NEVER_GAINED) for feature in gained) else proposal
