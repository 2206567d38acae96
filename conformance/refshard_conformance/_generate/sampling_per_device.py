"""Random per-device programs: bodies of collectives, and the shard_map steps around them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any, NamedTuple

import numpy as np

from refshard._internals import KERNELS, OPS, REDUCTIONS, ArrayType, kind_of
from refshard_backends import Body, Mesh, Sharding, Step
from refshard_conformance._expect.steps.collectives import (
    FOUR_BIT,
    Axes,
    Groups,
    is_checkable,
    varying_after,
)
from refshard_conformance._generate.sampling import block_shape, sharding_for, without_axes

# Those that take one operand and that every framework can run on a CPU.
COLLECTIVES = (
    *REDUCTIONS,
    *("all_gather", "psum_scatter", "all_to_all", "pswapaxes", "ppermute", "pshuffle"),
)

_UNGROUPED = ("ppermute", "pshuffle", "pbroadcast")
_UNDEFINED = {"pmax": "c", "pmin": "c", "psum_scatter": "b"}  # dtype kinds, by COLL-20
_LARGEST_BLOCK = 512


def accepts(op: str, dtype: str) -> bool:
    undefined = kind_of(np.dtype(dtype)) == _UNDEFINED.get(op)
    return not undefined and not (op == "pmean" and dtype in FOUR_BIT)


def random_axes(rng: Random, sizes: Mapping[str, int]) -> Axes:
    """One or more of these axes, in any order; seldom only axes of size 1."""
    while True:
        axes = rng.sample(list(sizes), min(len(sizes), rng.choice((1, 1, 2, 2, 3))))
        if any(sizes[axis] > 1 for axis in axes) or rng.random() < 0.25:
            return tuple(axes)


def random_groups(rng: Random, count: int, unequal: bool = False) -> tuple[tuple[int, ...], ...]:
    """A partition of the axis indices: contiguous, strided or in no order."""
    if unequal and count > 2:
        order, cut = rng.sample(range(count), count), rng.randrange(1, count)
        return tuple(order[:cut]), tuple(order[cut:])
    size = rng.choice([n for n in range(2, count + 1) if count % n == 0] * 4 + [1])
    strided = np.arange(count).reshape(size, -1).T.ravel().tolist()
    shuffled = rng.sample(range(count), count)
    order = rng.choice((list(range(count)), strided, shuffled, shuffled))
    return tuple(tuple(order[start : start + size]) for start in range(0, count, size))


def _options(rng: Random, op: str, shape: Sequence[int], count: int) -> dict[str, Any] | None:
    """Arguments with which ``op`` fits a block of this shape in a group of ``count``, if any do."""
    tiled = op != "pswapaxes" and rng.random() < 0.5
    if op in REDUCTIONS:
        return {}
    if op == "pbroadcast":
        return {"source": rng.randrange(count)}
    if op == "pshuffle":
        return {"perm": tuple(rng.sample(range(count), count))}
    if op == "ppermute":
        shift, sent = rng.randrange(count), rng.choice((count, rng.randint(0, count)))
        ring = [(source, (source + shift) % count) for source in range(count)]
        anyhow = zip(rng.sample(range(count), count), rng.sample(range(count), count), strict=True)
        return {"perm": tuple(rng.choice((ring, list(anyhow)))[:sent])}
    if op == "all_gather":
        rank = len(shape) if tiled else len(shape) + 1
        if not rank:
            return None
        axis = rng.randrange(rank)
        return {"axis": axis - rank if rng.random() < 0.15 else axis, "tiled": tiled}
    fitting = [dim for dim, n in enumerate(shape) if (n % count == 0 if tiled else n == count)]
    if not fitting:
        return None
    cut = rng.choice(fitting)
    if op == "all_to_all":
        return {"split_axis": cut, "concat_axis": rng.randrange(len(shape)), "tiled": tiled}
    return {"axis": cut} if op == "pswapaxes" else {"scatter_dimension": cut, "tiled": tiled}


class _Returned(NamedTuple):
    """A result of a body: its number and rank, and its axes as in `BodyBuilder`."""

    number: int
    rank: int
    varying: frozenset[str]
    differing: frozenset[str]


@dataclass
class BodyBuilder:
    """A body under construction, each of whose steps takes the last value.

    ``varying`` has the axes along which that value's type varies (SMAP-6), and ``differing`` those
    along which it may really differ. ``checkable`` is false once `check_vma` could refuse the body.
    """

    sizes: Mapping[str, int]
    shape: tuple[int, ...]
    dtype: str
    varying: frozenset[str]
    differing: frozenset[str]
    arity: int = 1
    steps: list[Step] = field(default_factory=list)
    checkable: bool = True
    kept: list[_Returned] = field(default_factory=list)  # the results before the last value

    @property
    def last(self) -> int:
        return self.arity + sum(step.results for step in self.steps) - 1

    @property
    def body(self) -> Body:
        """It declares its results only if it must, since not every backend reads such a body."""
        if not self.kept and not any(step.op in OPS for step in self.steps):
            return Body(tuple(self.steps))
        return Body(
            tuple(self.steps), self.arity, (*(each.number for each in self.kept), self.last)
        )

    def keep(self) -> None:
        """Makes the last value a result too, whatever steps follow."""
        if not self.shape:
            self.reshape((1,))
        self.kept.append(_Returned(self.last, len(self.shape), self.varying, self.differing))

    def add_op(self, name: str, types: Sequence[ArrayType], params: Mapping[str, Any]) -> None:
        """Begins the body with an op of the model's table, on arguments of these types."""
        results = OPS[name].result_types(types, params)
        self.steps.append(Step(name, tuple(range(len(types))), params, len(results)))
        self.shape, self.dtype = results[-1].shape, results[-1].dtype.name

    def reshape(self, shape: tuple[int, ...]) -> None:
        self.steps.append(Step("block_reshape", (self.last,), {"shape": shape}))
        self.shape = shape

    def add_position(self, rng: Random, op: str = "axis_index") -> None:
        """Adds an ``axis_index`` or ``axis_size`` to the value."""
        axes, value = random_axes(rng, self.sizes), self.last
        self.steps.append(Step(op, (), {"axes": axes}))
        self.steps.append(Step("block_add", (value, self.last)))
        if op == "axis_index":
            self.varying, self.differing = self.varying.union(axes), self.differing.union(axes)

    def add_collective(self, rng: Random, op: str, edge: bool = False) -> bool:
        """Appends ``op`` with random arguments. Returns False if none seem to fit."""
        for _ in range(8 if accepts(op, self.dtype) else 0):
            axes = random_axes(rng, self.sizes)
            count = math.prod(self.sizes[axis] for axis in axes)
            groups: Groups = None
            if op not in _UNGROUPED and rng.random() < 0.35:
                unequal = edge and op in REDUCTIONS and rng.random() < 0.3
                groups = random_groups(rng, count, unequal)
                count = len(groups[0])
            options = _options(rng, op, self.shape, count)
            dull = count == 1 or self.differing.isdisjoint(axes)
            if options is None or (dull and rng.random() < 0.7):
                continue
            result = KERNELS[op]([np.zeros(self.shape, self.dtype)] * count, **options)[0]
            if result.size <= max(_LARGEST_BLOCK, math.prod(self.shape)):
                self.append(op, axes, groups, options)
                self.shape, self.dtype = result.shape, result.dtype.name
                return True
        return False

    def append(self, op: str, axes: Axes, groups: Groups, options: dict[str, Any]) -> None:
        """Appends this collective. The caller notes any change of shape or dtype."""
        grouped = {} if groups is None else {"groups": groups}
        self.steps.append(Step(op, (self.last,), {"axes": axes, **grouped, **options}))
        self.checkable &= is_checkable(op, self.varying, axes, groups)
        self.varying = varying_after(op, self.varying, axes, groups)
        levels = groups is None and op in (*REDUCTIONS, "all_gather", "pbroadcast")
        self.differing = self.differing.difference(axes) if levels else self.differing.union(axes)

    def _axes_of_spec(self, rng: Random, needed: frozenset[str]) -> list[str]:
        return [axis for axis in self.sizes if axis in needed or rng.random() < 0.3]

    def finish(self, rng: Random, args: Sequence[int], in_specs: Sequence[Sharding]) -> Step:
        """The shard_map step of this body, with output specs that hide no device's result."""
        check = self.checkable and rng.random() < 0.6
        out_specs = [
            _dealt(
                rng, self._axes_of_spec(rng, each.varying if check else each.differing), each.rank
            )
            for each in self.kept
        ]
        axes = self._axes_of_spec(rng, self.varying if check else self.differing)
        if axes and not self.shape:
            self.reshape((1,))
        out_specs.append(_dealt(rng, axes, len(self.shape)))
        step = Step("shard_map", tuple(args), {} if check else {"check_vma": False})
        return with_specs(step, self.body, in_specs, out_specs)


def _dealt(rng: Random, axes: Sequence[str], rank: int) -> Sharding:
    """A sharding in which each of the axes splits some dimension."""
    entries: list[list[str]] = [[] for _ in range(rank)]
    for axis in rng.sample(axes, len(axes)):
        rng.choice(entries).append(axis)
    return Sharding(tuple(map(tuple, entries)))


def out_specs_of(step: Step) -> tuple[Sharding, ...]:
    """The spec of each result of a shard_map step."""
    return tuple(step.params.get("out_specs") or [step.params["out_spec"]])


def with_specs(
    step: Step, body: Body, in_specs: Sequence[Sharding], out_specs: Sequence[Sharding]
) -> Step:
    """A shard_map step with this body and these specs. A lone result has an ``out_spec``."""
    params = {name: value for name, value in step.params.items() if not name.startswith("out_spec")}
    params |= {"body": body, "in_specs": tuple(in_specs)}
    params |= {"out_spec": out_specs[0]} if len(out_specs) == 1 else {"out_specs": tuple(out_specs)}
    return replace(step, params=params, results=len(out_specs))


def over_axes(step: Step, axes: Sequence[str]) -> Step:
    """The shard_map step, with only these axes manual."""
    return replace(step, params={**step.params, "axis_names": tuple(axes)})


def randomly_nested(rng: Random, mesh: Mesh, step: Step) -> Step:
    """A shard_map over a mesh of several axes as two: over some axes and, inside, over the rest."""
    outer = rng.sample(list(mesh.shape), rng.randrange(1, len(mesh.shape)))
    inner = [axis for axis in mesh.shape if axis not in outer]

    def level(body: Body, own: Sequence[str], others: Sequence[str]) -> Step:
        in_specs = [without_axes(spec, others) for spec in step.params["in_specs"]]
        out_specs = [without_axes(spec, others) for spec in out_specs_of(step)]
        return over_axes(with_specs(step, body, in_specs, out_specs), own)

    arity = len(step.args)
    inside = replace(level(step.params["body"], inner, outer), args=tuple(range(arity)))
    return level(Body((inside,), arity, tuple(range(arity, arity + step.results))), outer, inner)


def random_shard_map(
    rng: Random,
    mesh: Mesh,
    shape: Sequence[int],
    dtype: str,
    arg: int = 0,
    *,
    ops: Sequence[str] | None = None,
    in_spec: Sharding | None = None,
    partial: bool | None = None,
    edge: bool = True,
    two_results: bool = False,
) -> Step | None:
    """A shard_map step on value number ``arg``, of this shape and dtype; None if none fits.

    The body has ``ops`` in order (collectives, "axis_index" or "axis_size"), by default one or two
    at random. With ``edge``, groups may be unequal and, unless ``partial`` says, axes automatic.
    With ``two_results``, the operand of the last op is returned too.
    The model may still find the case invalid, as when a sum would be rounded.
    """
    if not mesh.shape:
        return None
    manual = mesh.shape
    if partial is None:
        partial = edge and rng.random() < 0.12
    if partial:
        needed = set(in_spec.axes if in_spec else ()) or {rng.choice(list(manual))}
        manual = {a: size for a, size in manual.items() if a in needed or rng.random() < 0.3}
    if in_spec is None:
        in_spec = sharding_for(rng, mesh, shape, [a for a in mesh.shape if a not in manual])
    block = block_shape(mesh, in_spec, shape)
    builder = BodyBuilder(manual, block, dtype, frozenset(in_spec.axes), frozenset(in_spec.axes))
    if block and math.prod(block) == 1 and rng.random() < 0.7:
        builder.reshape(())
    if ops is None:
        ops = rng.choices((*COLLECTIVES, "axis_index"), k=rng.choice((1, 1, 2)))
    for number, op in enumerate(ops, 1):
        if two_results and number == len(ops):
            builder.keep()
        if op.startswith("axis_") and builder.dtype != "bool":
            builder.add_position(rng, op)
        elif op not in KERNELS or not builder.add_collective(rng, op, edge):
            return None
    step = builder.finish(rng, [arg], [in_spec])
    return step if len(manual) == len(mesh.shape) else over_axes(step, list(manual))
