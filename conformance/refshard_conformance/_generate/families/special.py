"""Ops in special settings: chained as layers, on pending operands, and beside memory kinds."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

from refshard_backends import Sharding, Step
from refshard_backends._protocol.question import numpy_dtype
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._generate.family import Family, Target, mixed_family
from refshard_conformance._generate.sampling import (
    mesh_of,
    random_sharding,
    random_split_mesh,
    shape_for,
    sharding_for,
)
from refshard_conformance._ops import DESCRIPTIONS, draw
from refshard_conformance._ops.description import Shape

_UNEVEN = "with_sharding_constraint:uneven"
_SMALL_MESHES = ((2,), (2,), (3,), (2, 2))  # on larger ones, torch plans an op for too long


class _Layers:
    """Steps that normalise values of one shape along one axis. Each value is known by number."""

    def __init__(self, inputs: int, shape: Shape, axis: int) -> None:
        self.inputs, self.shape, self.axis = inputs, shape, axis
        self.steps: list[Step] = []

    def add(self, op: str, *args: int, **params: Any) -> int:
        self.steps.append(Step(op, args, params))
        return self.inputs + len(self.steps) - 1

    def reduced(self, op: str, x: int) -> int:
        """A reduction along the axis, repeated to the whole shape again."""
        kept = tuple(dim for dim in range(len(self.shape)) if dim != self.axis)
        reduced = self.add(op, x, axes=(self.axis,))
        return self.add("broadcast_in_dim", reduced, shape=self.shape, broadcast_dimensions=kept)

    def softmax(self, x: int, *, log: bool) -> int:
        shifted = self.add("sub", x, self.reduced("reduce_max", x))
        weights = self.add("exp", shifted)
        total = self.reduced("reduce_sum", weights)
        return (
            self.add("sub", shifted, self.add("log", total))
            if log
            else self.add("div", weights, total)
        )

    def norm(self, x: int, count: int, *, centred: bool) -> int:
        """A layer norm, or if not centred an RMS norm. ``count`` holds the axis's extent."""
        if centred:
            x = self.add("sub", x, self.add("div", self.reduced("reduce_sum", x), count))
        variance = self.add("div", self.reduced("reduce_sum", self.add("mul", x, x)), count)
        return self.add("mul", x, self.add("rsqrt", variance))


def _softmax_and_norm(rng: Random, target: Target) -> Case | None:
    """Half the time an uneven constraint comes first, whose padding must count in no sum."""
    mesh, rank = random_split_mesh(rng, target.devices), rng.choice((1, 2, 2, 3))
    split = random_sharding(rng, mesh, rank)
    axis = max(range(rank), key=lambda dim: mesh.ways(split.spec[dim]))
    shape, uneven = shape_for(rng, rank, [mesh], [split], empty=0), rng.random() < 0.5
    shape = (*shape[:axis], shape[axis] + uneven, *shape[axis + 1 :])
    if math.prod(shape) > 256 or shape[axis] < 3:
        return None
    dtype = draw.seldom(rng, "float32", "float64")
    x = Operand(dtype, shape, sharding_for(rng, mesh, shape) if uneven else split, "small")
    count = Operand(dtype, (), Sharding(), (shape[axis],))
    layers = _Layers(2, shape, axis)
    value = layers.add("with_sharding_constraint", 0, to=split) if uneven else 0
    both: list[Callable[[int], int]] = [
        partial(layers.softmax, log=rng.random() < 0.4),
        partial(layers.norm, count=1, centred=rng.random() < 0.5),
    ]
    for layer in draw.shuffled(rng, both):
        value = layer(value)
    return Case((mesh,), (x, count), tuple(layers.steps), sharding_for(rng, mesh, shape), jit=True)


def _distributed_fft(rng: Random, target: Target) -> Case | None:
    """XLA has an algorithm of its own for rank 3 or more, with all devices along the last."""
    devices = rng.choice((2, 2, 3, 4, 4, 8))
    mesh = mesh_of([devices]) if rng.random() < 0.6 else random_split_mesh(rng, target.devices)
    leading = tuple(rng.choices((1, 2, 3), k=rng.choice((2, 2, 3))))
    shape = (*leading, len(mesh.devices) * rng.choice((1, 2, 3, len(mesh.devices))))
    split = Sharding((*[()] * len(leading), draw.shuffled(rng, mesh.shape)))
    name = rng.choice(("fft", "fft", "ifft", "ifft", "rfft", "irfft"))
    dtypes = ("float32", "float64") if name == "rfft" else ("complex64", "complex128")
    x = Operand(rng.choice(dtypes), shape, split, "small")
    use = DESCRIPTIONS[name].sample(rng, shape, numpy_dtype(x.dtype))
    if use is None or math.prod(shape) > 256:
        return None
    result = DESCRIPTIONS[name].op.result_shape(shape, **use.params)
    out = split if result == shape and rng.random() < 0.7 else sharding_for(rng, mesh, result)
    return Case((mesh,), (x,), (Step(name, (0,), use.params),), out, jit=True)


def _fft_then_reshard(name: str, rng: Random, target: Target) -> Case | None:
    """The collectives of a reshard want a layout in memory that a transform's kernel may not."""
    if not (drawn := _plain_op(name, rng, target)):
        return None
    case, to = drawn
    return _then(case, "with_sharding_constraint", to=to).replace(out=Sharding())


def _with_op(rng: Random, case: Case, name: str, operand: Operand) -> tuple[Case, Shape] | None:
    """A use of the op on a value like ``operand``, the case's last, and the shape of its result.

    The case has one input, and at most one step, which takes only that. Further inputs come after.
    """
    use = DESCRIPTIONS[name].sample(rng, operand.shape, numpy_dtype(operand.dtype))
    if use is None or use.position is None:
        return None
    further = [
        Operand(dtype.name, shape, sharding_for(rng, case.meshes[0], shape), values or "small")
        for shape, dtype, values in use.further
    ]
    last = len(further) + len(case.steps) if case.steps else 0
    step = Step(name, tuple(use.arrange(last, range(1, 1 + len(further)))), use.params)
    shapes = use.arrange(operand.shape, [each.shape for each in further])
    longer = case.replace(inputs=(*case.inputs, *further), steps=(*case.steps, step))
    return longer, DESCRIPTIONS[name].op.result_shape(*shapes, **use.params)


def _then(case: Case, op: str, **params: Any) -> Case:
    """One more step, on the last value."""
    last = len(case.inputs) + len(case.steps) - 1
    return case.replace(steps=(*case.steps, Step(op, (last,), params)))


def _on_pending(name: str, rng: Random, target: Target) -> Case | None:
    """An op whose operand still awaits a reduction, with which few ops commute."""
    mesh, rank = mesh_of(rng.choice(_SMALL_MESHES), "explicit"), rng.choice((1, 2))
    axis = max(mesh.shape, key=mesh.shape.__getitem__)
    reduction = draw.seldom(rng, "sum", "max", "min")
    pending = replace(
        random_sharding(rng, mesh, rank, [axis]), unreduced=(axis,), reduction=reduction
    )
    shape = shape_for(rng, rank, [mesh], [pending], empty=0)
    integers = "i" in DESCRIPTIONS[name].op.kinds and rng.random() < 0.3
    value = Operand("int32" if integers else "float32", shape, pending)
    terms = Operand(
        value.dtype, (mesh.shape[axis], *shape), Sharding(((axis,), *pending.spec)), "small"
    )
    # Under GSPMD, JAX 0.10 cannot lower an unreduced result even for one device.
    config = {"partitioner": "shardy"}
    case = Case(
        (mesh,), (terms,), (Step("from_terms", (0,), {"to": pending}),), jit=True, config=config
    )
    if name in ("add", "sub", "mul", "max") and rng.random() < 0.5:
        steps = (*case.steps, replace(case.steps[0], args=(1,)), Step(name, (2, 3)))
        case = case.replace(inputs=(terms, terms), steps=steps)
    elif applied := _with_op(rng, case, name, value):
        case, shape = applied
    else:
        return None
    out = sharding_for(rng, mesh, shape)
    return _then(case, "reshard", to=out).replace(out=out)


def _plain_op(name: str, rng: Random, target: Target) -> tuple[Case, Sharding] | None:
    """One op on sharded inputs, and a sharding that fits its result."""
    mesh, rank = random_split_mesh(rng, target.devices), rng.choice(DESCRIPTIONS[name].ranks)
    split = random_sharding(rng, mesh, rank)
    dtype = "float32" if "f" in DESCRIPTIONS[name].op.kinds else "complex64"
    x = Operand(dtype, shape_for(rng, rank, [mesh], [split], empty=0), split)
    applied = _with_op(rng, Case((mesh,), (x,), jit=True), name, x)
    return applied and (applied[0], sharding_for(rng, mesh, applied[1]))


def _beside_host_memory(name: str, rng: Random, target: Target) -> Case | None:
    """The result goes to the host's memory, or the operands lie there too."""
    if not (drawn := _plain_op(name, rng, target)):
        return None
    case, out = drawn[0], replace(drawn[1], memory="pinned_host")
    kind = rng.choice(("result", "move", "operands"))
    if kind == "operands":
        case = case.replace(inputs=tuple(map(_on_host, case.inputs)))
    return (_then(case, "reshard", to=out) if kind == "move" else case).replace(out=out)


def _on_host(x: Operand) -> Operand:
    return replace(x, sharding=x.sharding and replace(x.sharding, memory="pinned_host"))


def _abstract_constraint(name: str, rng: Random, target: Target) -> Case | None:
    if not (drawn := _plain_op(name, rng, target)):
        return None
    case, to = drawn
    case = _then(case, "with_abstract_constraint", to=to)
    return _then(case, "neg").replace(out=rng.choice((None, to, Sharding())))


def _one_each(name: str, sample: Any, ops: Sequence[str], count: int = 1) -> Family:
    return mixed_family(name, sample, dict.fromkeys(ops, count), frozenset())


_ON_PENDING = (
    *("add", "sub", "mul", "div", "max", "neg", "abs", "exp", "eq", "convert_element_type"),
    *("reduce_sum", "reduce_max", "cumsum", "transpose", "reshape", "slice", "pad"),
    *("concatenate", "take", "dot_general"),
)
_BESIDE_HOST = ("add", "reduce_sum", "dynamic_update_slice", "scatter", "scatter_add")

FAMILIES = [
    Family(
        "softmax-norm", _softmax_and_norm, 6, covers=frozenset({_UNEVEN, "op:log"}), pooled=True
    ),
    Family(
        "distributed-fft",
        _distributed_fft,
        8,
        covers=frozenset({"op:fft", "op:ifft", "op:rfft", "op:irfft", "dtype:complex128"}),
        pooled=True,
    ),
    _one_each("fft-reshard", _fft_then_reshard, ("fft", "rfft", "irfft"), 2),
    _one_each("pending-operand", _on_pending, _ON_PENDING, 2),
    _one_each("host-memory", _beside_host_memory, _BESIDE_HOST, 2),
    _one_each("abstract-mesh", _abstract_constraint, ("add", "transpose", "reduce_sum", "slice")),
]
