"""Random per-device programs: bodies of collectives, and the shard_map steps around them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import Any

import numpy as np

from refshard._internals import KERNELS, REDUCTIONS, kind_of
from refshard_backends import Body, Mesh, Sharding, Step
from refshard_conformance._expect.steps.collectives import (
    FOUR_BIT,
    Axes,
    Groups,
    is_checkable,
    varying_after,
)
from refshard_conformance._generate.sampling import sharding_for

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
        rank = len(shape) + (not tiled)
        if not rank:
            return None
        return {"axis": rng.randrange(rank) - rank * (rng.random() < 0.15), "tiled": tiled}
    fitting = [dim for dim, n in enumerate(shape) if (n % count == 0 if tiled else n == count)]
    if not fitting:
        return None
    cut = rng.choice(fitting)
    if op == "all_to_all":
        return {"split_axis": cut, "concat_axis": rng.randrange(len(shape)), "tiled": tiled}
    return {"axis": cut} if op == "pswapaxes" else {"scatter_dimension": cut, "tiled": tiled}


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

    @property
    def last(self) -> int:
        return self.arity + len(self.steps) - 1

    @property
    def body(self) -> Body:
        return Body(tuple(self.steps))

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
                self._append(op, axes, groups, options)
                self.shape, self.dtype = result.shape, result.dtype.name
                return True
        return False

    def _append(self, op: str, axes: Axes, groups: Groups, options: dict[str, Any]) -> None:
        grouped = {} if groups is None else {"groups": groups}
        self.steps.append(Step(op, (self.last,), {"axes": axes, **grouped, **options}))
        self.checkable &= is_checkable(op, self.varying, axes, groups)
        self.varying = varying_after(op, self.varying, axes, groups)
        levels = groups is None and op in (*REDUCTIONS, "all_gather", "pbroadcast")
        self.differing = self.differing.difference(axes) if levels else self.differing.union(axes)

    def finish(self, rng: Random, args: Sequence[int], in_specs: Sequence[Sharding]) -> Step:
        """The shard_map step of this body, with an output spec that hides no device's result."""
        check = self.checkable and rng.random() < 0.6
        needed = self.varying if check else self.differing
        axes = [axis for axis in self.sizes if axis in needed or rng.random() < 0.3]
        if axes and not self.shape:
            self.reshape((1,))
        entries: list[list[str]] = [[] for _ in self.shape]
        for axis in rng.sample(axes, len(axes)):
            rng.choice(entries).append(axis)
        params: dict[str, Any] = {
            "body": self.body,
            "in_specs": tuple(in_specs),
            "out_spec": Sharding(tuple(map(tuple, entries))),
        }
        return Step("shard_map", tuple(args), params if check else {**params, "check_vma": False})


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
) -> Step | None:
    """A shard_map step on value number ``arg``, of this shape and dtype; None if none fits.

    The body has ``ops`` in order (collectives, "axis_index" or "axis_size"), by default one or two
    at random. With ``edge``, groups may be unequal and, unless ``partial`` says, axes automatic.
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
    ways = [mesh.ways(axes) for axes in in_spec.spec] + [1] * (len(shape) - len(in_spec.spec))
    block = tuple(extent // each for extent, each in zip(shape, ways, strict=True))
    builder = BodyBuilder(manual, block, dtype, frozenset(in_spec.axes), frozenset(in_spec.axes))
    if block and math.prod(block) == 1 and rng.random() < 0.7:
        builder.reshape(())
    if ops is None:
        ops = rng.choices((*COLLECTIVES, "axis_index"), k=rng.choice((1, 1, 2)))
    for op in ops:
        if op.startswith("axis_") and builder.dtype != "bool":
            builder.add_position(rng, op)
        elif op not in KERNELS or not builder.add_collective(rng, op, edge):
            return None
    step = builder.finish(rng, [arg], [in_spec])
    if len(manual) == len(mesh.shape):
        return step
    return Step(step.op, step.args, {**step.params, "axis_names": tuple(manual)})
