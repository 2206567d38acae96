"""Transforms of a whole case. Each gives another case, so they compose in any order.

A transform raises `InvalidCase` if it does not suit the case; the caller then draws again.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import Any

import numpy as np

import refshard as rs
from refshard._internals import kind_of
from refshard_backends import Body, Mesh, Output, Question, Sharding, Step
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._expect.expectation import types_of
from refshard_conformance._expect.steps.batching import named_axes
from refshard_conformance._expect.steps.ops import explicit_dims, sharding_of
from refshard_conformance._expect.types import ValueType
from refshard_conformance._generate.programs import with_outputs
from refshard_conformance._generate.sampling import random_sharding, sharding_for, whole_shape
from refshard_conformance._generate.sampling_per_device import (
    COLLECTIVES,
    BodyBuilder,
    random_axes,
)
from refshard_conformance._ops import DESCRIPTIONS

Transform = Callable[[Random, Case], Case]

_MOST_ELEMENTS = 1024  # in an input
_MOST_PROBING = 160  # for a gradient: elements that are probed, times the work of one run
_VMAP_AXIS = "i"
_WITHOUT_GRADIENT = (
    *("iota", "lt", "eq", "argmax", "argmin"),
    *("convert_element_type", "bitcast_convert_type", "rfft", "variadic_reduce_window"),
)


def _require(holds: object) -> None:
    if not holds:
        raise InvalidCase("the transform does not suit this program")


def _is_explicit(case: Case) -> bool:
    return "explicit" in case.meshes[0].types


def _output_types(case: Case) -> list[ValueType]:
    try:
        types = types_of(case)
    except rs.ShardingError as error:
        raise InvalidCase("the model refuses the program") from error
    return [types[each.value] for each in case.outline.wanted]


def _operand_like(rng: Random, case: Case, x: ValueType) -> Operand:
    """An input that can stand beside a result: in Explicit mode it must lie as that does."""
    _require(x.sharding is not None or not _is_explicit(case))
    free = sharding_for(rng, case.meshes[0], x.shape)
    sharding = sharding_of(explicit_dims(x)) if _is_explicit(case) else free
    return Operand(x.dtype.name, x.shape, sharding, rng.choice(("small", "small", "shuffled")))


def _applied(
    rng: Random, case: Case, op: str, inputs: Sequence[Operand], results: int, **params: Any
) -> Case:
    """The case of one step on these inputs, with every result as an output."""
    _require(all(math.prod(each.shape) <= _MOST_ELEMENTS for each in inputs))
    mesh, args = case.meshes[0], list(range(len(inputs)))
    steps: list[Step] = []
    for number, each in enumerate(inputs):
        if each.shape and not _is_explicit(case) and rng.random() < 0.06:
            to = random_sharding(rng, mesh, len(each.shape))  # which need not divide the shape
            args[number] = len(inputs) + len(steps)
            steps.append(Step("with_sharding_constraint", (number,), {"to": to}))
    first = len(inputs) + len(steps)
    steps.append(Step(op, tuple(args), params, results))
    outputs = [Output(first + number) for number in range(results)]
    return with_outputs(case.replace(inputs=tuple(inputs), steps=tuple(steps), jit=True), outputs)


def with_random_outputs(rng: Random, case: Case) -> Case:
    """On Auto axes, asks for a sharding of each output."""
    if _is_explicit(case):
        return case
    pairs = zip(case.outline.wanted, _output_types(case), strict=True)
    mesh = case.meshes[0]
    return with_outputs(case, [Output(o.value, sharding_for(rng, mesh, x.shape)) for o, x in pairs])


class _Extended:
    """A case's program as a body, with further arguments in front and further steps at the end."""

    def __init__(self, case: Case, leading: int = 0) -> None:
        self.arity = leading + len(case.inputs)
        self.steps = [replace(s, args=tuple(n + leading for n in s.args)) for s in case.steps]
        self.results = [each.value + leading for each in case.outline.wanted]

    def add(self, op: str, *args: int, **params: Any) -> int:
        self.steps.append(Step(op, args, params))
        return self.arity + sum(step.results for step in self.steps) - 1

    def body(self, *results: int) -> Body:
        return Body(tuple(self.steps), self.arity, results or tuple(self.results))


def _stacked(x: Operand, dim: int, extent: int, axes: tuple[str, ...]) -> Operand:
    """So many inputs like ``x``, along a new dimension that is split over these axes."""
    fill = x.fill
    if isinstance(fill, tuple):
        values = np.array(fill, object).reshape(x.shape)
        turns = x.shape and kind_of(np.dtype(x.dtype)) != "f"  # indices stay valid in any order
        rows = [np.roll(values, index, 0) if turns else values for index in range(extent)]
        fill = tuple(np.stack(rows, dim).ravel())
    given = (x.sharding or Sharding()).spec
    spec = [tuple(a for a in entry or () if a not in axes) for entry in given]
    spec += [()] * (len(x.shape) - len(spec))
    sharding = Sharding((*spec[:dim], axes, *spec[dim:]))
    return Operand(x.dtype, (*x.shape[:dim], extent, *x.shape[dim:]), sharding, fill)


def _some(rng: Random, numbers: Sequence[int]) -> list[int]:
    """One or more of these."""
    _require(numbers)
    sure = rng.choice(numbers)
    return [number for number in numbers if number == sure or rng.random() < 0.5]


def _new_dimension(rng: Random, mesh: Mesh, candidates: Sequence[str]) -> tuple[Any, int]:
    """Often one of these axes to split it, and an extent that they divide."""
    axes = tuple(rng.sample(candidates, 1)) if candidates and rng.random() < 0.7 else ()
    return axes, mesh.ways(axes) * rng.choice((1, 1, 2) if mesh.ways(axes) > 1 else (1, 2, 2, 3))


def _builder(case: Case, sizes: Mapping[str, int], varying: frozenset[str]) -> BodyBuilder:
    """The case's program as per-device code, whose last value is its first output."""
    x, extended = _output_types(case)[0], _Extended(case)
    builder = BodyBuilder(sizes, x.shape, x.dtype.name, varying, varying, extended.arity)
    builder.steps = extended.steps
    if builder.last != extended.results[0]:
        extended.add("block_reshape", extended.results[0], shape=x.shape)
    return builder


def _across_indices(rng: Random, case: Case, extent: int) -> tuple[Body, list[int]]:
    """The program, then a collective over the vmap's axis; and the rank of the result."""
    builder = _builder(case, {_VMAP_AXIS: extent}, frozenset([_VMAP_AXIS]))
    _require(builder.add_collective(rng, rng.choice(COLLECTIVES)))
    params = builder.steps[-1].params
    _require("groups" not in params and len(params.get("perm", range(extent))) == extent)
    return builder.body, [len(builder.shape)]


def vmap(rng: Random, case: Case, *, named: bool = False, spmd: bool = False) -> Case:
    mesh, body = case.meshes[0], _Extended(case).body()
    taken = named_axes(body) if spmd or _is_explicit(case) else set()
    if _is_explicit(case):
        taken |= {axis for each in case.inputs if each.sharding for axis in each.sharding.axes}
    axes, extent = _new_dimension(rng, mesh, [name for name in mesh.shape if name not in taken])
    _require(axes or not spmd)
    inputs, in_axes = list(case.inputs), [None] * len(case.inputs)
    for number in _some(rng, range(len(inputs))):
        dim: Any = rng.choice((0, rng.randint(0, len(inputs[number].shape))))
        inputs[number], in_axes[number] = _stacked(inputs[number], dim, extent, axes), dim
    params: dict[str, Any] = {"spmd_axis_name": axes} if spmd else {}
    if named:
        body, ranks = _across_indices(rng, case, extent)
        params["axis_name"] = _VMAP_AXIS
    else:
        ranks = [len(x.shape) for x in _output_types(case)]
    out_axes = tuple(rng.choice((0, rng.randint(0, rank))) for rank in ranks)
    params |= {"body": body, "in_axes": tuple(in_axes), "out_axes": out_axes}
    return _applied(rng, case, "vmap", inputs, len(ranks), **params)


def named_vmap(rng: Random, case: Case) -> Case:
    return vmap(rng, case, named=True)


def spmd_vmap(rng: Random, case: Case) -> Case:
    return vmap(rng, case, spmd=True)


def _accumulated(body: _Extended, x: ValueType, carry: int) -> int:
    """The next carry: the program's first output less the last one, so that order matters."""
    return body.add("max" if kind_of(x.dtype) in "bu" else "sub", body.results[0], carry)


def scan(rng: Random, case: Case) -> Case:
    """Along rows of the first inputs. Mostly a carry gathers the results, and they are stacked."""
    mesh, x = case.meshes[0], _output_types(case)[0]
    axes, length = _new_dimension(rng, mesh, [] if _is_explicit(case) else list(mesh.shape))
    _require(case.inputs)
    scanned, carried = rng.randint(1, len(case.inputs)), rng.choice((0, 1, 1, 1))
    rows = [_stacked(each, 0, length, axes) for each in case.inputs[:scanned]]
    body = _Extended(case, carried)
    results = [_accumulated(body, x, 0)] if carried else []
    if not carried or rng.random() < 0.75:
        results += rng.choice((body.results, results or body.results))
    options = {"reverse": True} if rng.random() < 0.3 else {}
    unroll = {"unroll": 2} if rng.random() < 0.15 else {}
    carries = [_operand_like(rng, case, x)] if carried else []
    params = {"body": body.body(*results), "carried": carried, "scanned": scanned}
    inputs = [*carries, *rows, *case.inputs[scanned:]]
    return _applied(rng, case, "scan", inputs, len(results), **params, **options, **unroll)


def cond(rng: Random, case: Case) -> Case:
    """One branch is the program, and the other gives further inputs, which lie as they like."""
    others = [_operand_like(rng, case, x) for x in _output_types(case)]
    program = _Extended(case, len(others))
    branches = [program.body(), Body((), program.arity, tuple(range(len(others))))]
    first = rng.random() < 0.5
    body, otherwise = branches if first else reversed(branches)
    predicate = Operand("bool", (), Sharding(), (int(first == (rng.random() < 0.85)),))
    inputs = [predicate, *others, *case.inputs]
    return _applied(rng, case, "cond", inputs, len(others), body=body, otherwise=otherwise)


def while_loop(rng: Random, case: Case) -> Case:
    """A counter runs up to a limit, and a carry gathers the program's result."""
    x, body = _output_types(case)[0], _Extended(case, 4)
    counter, limit, one = (
        Operand("int32", (), Sharding(), (n,)) for n in (0, rng.choice((0, 1, 2, 3, 3)), 1)
    )
    turn = body.body(body.add("add", 0, 3), _accumulated(body, x, 1))
    condition = Body((Step("lt", (0, 2)),))
    inputs = [counter, _operand_like(rng, case, x), limit, one, *case.inputs]
    return _applied(rng, case, "while_loop", inputs, 2, condition=condition, body=turn)


def remat(rng: Random, case: Case) -> Case:
    body = _Extended(case)
    policy = {"policy": rng.choice(("dots", "everything"))} if rng.random() < 0.5 else {}
    return _applied(rng, case, "remat", case.inputs, len(body.results), body=body.body(), **policy)


def _differentiable(case: Case) -> tuple[Body, list[ValueType], list[int]]:
    """The body, of the real outputs alone; their types; and the inputs that are real."""
    body = _Extended(case)
    pairs = zip(body.results, _output_types(case), strict=True)
    real = {number: x for number, x in pairs if kind_of(x.dtype) == "f"}
    _require(real)
    inputs = [n for n, each in enumerate(case.inputs) if kind_of(np.dtype(each.dtype)) == "f"]
    return body.body(*real), list(real.values()), inputs


def _work(case: Case) -> int:
    """Roughly, how many ops one run of the program is worth to the model."""
    steps = case.outline.all_steps()
    work = len(steps) + 6 * sum(step.op == "shard_map" for step in steps)
    factors = {"vmap": 2, "scan": 2, "while_loop": 2, "fori_loop": 2, "jvp": 3, "vjp": 8}
    return work * math.prod(factors.get(step.op, 1) for step in steps)


def _wrt(numbers: Sequence[int]) -> int | tuple[int, ...]:
    return numbers[0] if len(numbers) == 1 else tuple(numbers)


def vjp(rng: Random, case: Case) -> Case:
    """In inputs that are small enough to be probed quickly."""
    body, results, real = _differentiable(case)
    most = max(6, _MOST_PROBING // (2 + _work(case)))
    chosen = _some(rng, [n for n in real if math.prod(case.inputs[n].shape) <= most])
    inputs = [*(_operand_like(rng, case, x) for x in results), *case.inputs]
    return _applied(rng, case, "vjp", inputs, len(chosen), body=body, wrt=_wrt(chosen))


def jvp(rng: Random, case: Case) -> Case:
    body, results, real = _differentiable(case)
    chosen = _some(rng, real)
    inputs = [*(replace(case.inputs[n], fill="small") for n in chosen), *case.inputs]
    return _applied(rng, case, "jvp", inputs, len(results), body=body, wrt=_wrt(chosen))


def _with_ring_inside(rng: Random, step: Step, axes: tuple[str, ...], size: int) -> Step:
    """A transform whose body ends by passing its last result round the devices, or summing it."""
    body = step.params["body"]
    if body.results is None or size == 1:
        return step
    ring = {"perm": tuple((at, (at + 1) % size) for at in range(size))}
    op, options = rng.choice((("ppermute", ring), ("ppermute", ring), ("psum", {})))
    steps = (*body.steps, Step(op, body.results[-1:], {"axes": axes, **options}))
    results = (*body.results[:-1], *Body(steps).returned(body.arguments))
    return replace(step, params={**step.params, "body": Body(steps, body.arguments, results)})


def shard_map(rng: Random, case: Case) -> Case:
    """The program on each device's blocks, often with a collective inside it or after it."""
    mesh = case.meshes[0]
    _require(not _is_explicit(case) and not Question((), steps=case.steps).all_shardings())
    axes = random_axes(rng, mesh.shape)
    inputs = []
    for each in case.inputs:
        spec, dim = Sharding(), rng.randrange(len(each.shape) or 1)
        if each.shape and not isinstance(each.fill, tuple) and rng.random() < 0.9:
            spec = Sharding((*[()] * dim, axes))
        inputs.append(replace(each, shape=whole_shape(mesh, spec, each.shape), sharding=spec))
    _require(all(math.prod(each.shape) <= _MOST_ELEMENTS for each in inputs))
    builder = _builder(case, mesh.shape, frozenset(axes))
    for at, step in enumerate(builder.steps):
        if "body" in step.params and rng.random() < 0.5:
            builder.steps[at] = _with_ring_inside(rng, step, axes[:1], mesh.ways(axes[:1]))
    if rng.random() < 0.5:
        builder.add_collective(rng, rng.choice(COLLECTIVES))
    step = builder.finish(rng, range(len(inputs)), [each.sharding or Sharding() for each in inputs])
    return case.replace(inputs=tuple(inputs), steps=(step,), out=None, outputs=(), jit=True)


TRANSFORMS: Mapping[str, Transform] = {
    "vmap": vmap,
    "named-vmap": named_vmap,
    "spmd-vmap": spmd_vmap,
    "scan": scan,
    "cond": cond,
    "while_loop": while_loop,
    "remat": remat,
    "vjp": vjp,
    "jvp": jvp,
    "shard_map": shard_map,
}


def step_of(transform: str) -> str:
    """The op of the step that a transform makes."""
    return transform.rpartition("-")[2]


def is_nonlinear(op: str) -> bool:
    """Whether the op takes real numbers, and some use of it has a gradient that must be probed."""
    description = DESCRIPTIONS[op]
    linear = description.moves or description.linear is True
    return "f" in description.op.kinds and not linear and op not in _WITHOUT_GRADIENT


def small_operand(rng: Random, mesh: Mesh, dtype: str, rank: int, most: int) -> Operand:
    """A split input of at most so many elements, all different, as a derivative needs."""
    for _ in range(20):
        sharding = random_sharding(rng, mesh, rank)
        shape = tuple(mesh.ways(axes) * rng.choice((1, 1, 2, 2, 3)) for axes in sharding.spec)
        if math.prod(shape) <= most:
            return Operand(dtype, shape, sharding, "shuffled")
    raise InvalidCase(f"no input of {most} elements fits the mesh")


def transformed(rng: Random, case: Case, *names: str) -> Case:
    """The case under these transforms, the innermost first."""
    for name in names:
        case = TRANSFORMS[name](rng, case)
    return case
