"""Running both sides with every value handed out, to find the first step whose results part."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from numpy.typing import NDArray

from refshard_backends._jax.check.arrays import entries_of, is_inexact, to_host
from refshard_backends._jax.check.limits import (
    bytes_for,
    memory_limit,
    require_memory,
    require_room,
)
from refshard_backends._jax.check.rewriting import Address, Edit, Level, Site
from refshard_backends._jax.check.traced import Traced, running
from refshard_backends._jax.shards import is_unreduced
from refshard_backends._protocol.subject import Way

Turns = tuple[int, ...]  # an index for each level around a site; 0 for a shard_map

_MASK = 1e8  # values past this stand for infinity, and do not set the scale of the others


class Moment(NamedTuple):
    """One execution of a step."""

    address: Address
    turns: Turns


def is_map(level: Level) -> bool:
    return bool(level.eqn.primitive.name == "shard_map")


def turn_number(level: Level, index: int) -> int:
    """Which turn of a loop, from 0, gave the values at ``index``."""
    params = level.eqn.params
    return int(params["length"] - 1 - index) if params.get("reverse") else index


def _distance(right: NDArray[Any], got: NDArray[Any]) -> NDArray[Any]:
    if right.shape != got.shape:
        return np.full(right.shape, math.inf)
    if not is_inexact(right.dtype):
        return np.where(right == got, 0.0, math.inf)
    kind = complex if right.dtype.kind == "c" else float
    right, got = right.astype(kind), got.astype(kind)
    with np.errstate(invalid="ignore"):
        apart = np.nan_to_num(abs(right - got), nan=math.inf, posinf=math.inf)
    return np.where((right == got) | (np.isnan(right) & np.isnan(got)), 0.0, apart)


def are_copies(blocks: NDArray[Any]) -> bool:
    """Whether all that lie along the first dimension are the same."""
    return not any(_distance(blocks[0], each).any() for each in blocks[1:])


def gap_of(
    right: NDArray[Any], blocks: Iterable[tuple[tuple[slice, ...], NDArray[Any]]]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """For each element, its largest error in any of the devices' blocks, and its right size."""
    errors, seen = np.zeros(right.shape), set()
    for slices, data in blocks:
        box: Any = (*slices, ...)
        if (copy := (str(box), data.tobytes())) not in seen and data.size:
            seen.add(copy)
            errors[box] = np.maximum(errors[box], _distance(right[box], data))
    sizes = abs(right.astype(complex)) if is_inexact(right.dtype) else np.zeros(right.shape)
    errors = np.where(np.isfinite(sizes) & (errors < 1e-9 * sizes), 0, errors)
    return errors, np.where(sizes < _MASK, sizes, 0)


def is_guilty(operands: Sequence[Any], results: Sequence[Any], wide: bool, epsilon: float) -> Any:
    """Whether a step's operands are the same on both sides and its results are not.

    Each is given as its largest error and its largest size, which may be arrays over turns.
    """
    same, wrong, noise = 1e-9, 1e-6, 1e-11
    if not wide:
        same, wrong, noise = min(256 * epsilon, 0.1), min(4096 * epsilon, 0.25), epsilon
    clean, parted, scale = np.True_, np.False_, np.zeros(())
    for error, size in operands:
        clean, scale = clean & (error <= same * size), np.maximum(scale, size)
    for error, size in results:
        parted = parted | (error > wrong * size + noise * scale)  # a sum may cancel to nothing
    return clean & parted


class Watch:
    """Every value of a program, sharded and on one device. It only suspects: the judge confirms.

    A value has a leading dimension for each level around its site. One that is too large for
    memory by itself is left out.
    """

    def __init__(self, subject: Traced, wide: bool, edit: Edit | None = None) -> None:
        self.subject, self.wide, self._edit = subject, wide, edit
        self.sites: dict[Address, Site] = {}
        self.plain = {at: to_host(x) for at, x in self._values(Way("plain", wide)).items()}
        self.sharded = self._values(Way("sharded", wide))
        self._gap = functools.cache(self._measure_gap)

    def _values(self, way: Way) -> dict[Address, Any]:
        subject, room = self.subject, memory_limit()

        def watched(*arrays: Any) -> Any:
            rewriter = subject.rewriter(way, watching=True, edit=self._edit)
            results = rewriter.call(subject.jaxpr, arrays)
            self.sites = rewriter.sites
            return results, {at: x for at, x in rewriter.watched.items() if bytes_for([x]) <= room}

        with running(way):
            arguments = subject.arguments(way)
            traced = subject.jit(watched, way, (subject.asked_shardings, None)).trace(*arguments)
            require_memory(jax.tree.leaves(traced.out_info))
            compiled = traced.lower().compile()
            require_room(compiled, way)
            return dict(compiled(*arguments)[1])

    def levels_of(self, address: Address) -> Sequence[Level]:
        return self.sites[address[:-1]].levels

    def _largest(self, address: Address, sizes: NDArray[Any]) -> NDArray[Any]:
        """The maximum in each turn of the loops around a value."""
        levels = self.levels_of(address)
        kept = [at for at, level in enumerate(levels) if not is_map(level)]
        others = tuple(set(range(sizes.ndim)) - set(kept))
        largest = sizes.max(others, initial=0, keepdims=True)
        return np.asarray(largest.reshape(largest.shape[: len(levels)]))

    def _measure_gap(self, address: Address) -> tuple[NDArray[Any], NDArray[Any]]:
        """In each turn, the largest error on any device, and the largest right value."""
        array = self.sharded[address]
        blocks = ((shard.index, np.asarray(shard.data)) for shard in array.addressable_shards)
        errors, sizes = gap_of(
            self.plain[address], [((), to_host(array))] if is_unreduced(array) else blocks
        )
        return self._largest(address, errors), self._largest(address, sizes)

    def _guilty_turns(self, site: Site) -> NDArray[Any]:
        depth = len(site.levels)

        def gaps(addresses: Sequence[Address | None]) -> list[tuple[Any, ...]]:
            found = [self._gap(each) for each in addresses if each in self.plain]
            return [tuple(x.reshape(x.shape + (1,) * (depth - x.ndim)) for x in g) for g in found]

        operands, results = gaps([each.address for each in site.operands]), gaps(site.results)
        guilty = is_guilty(operands, results, self.wide, self.subject.epsilon)
        return np.asarray(np.ones((1,) * depth, bool) & guilty)

    def _when(self, moment: Moment) -> list[int]:
        """Sorts moments as they are executed: by a loop's turn, then by the place in its body."""
        order = list(moment.address)
        pairs = zip(self.sites[moment.address].levels, moment.turns, strict=True)
        for level, index in reversed(list(pairs)):
            order.insert(len(level.address), turn_number(level, index))
        return order

    def first_guilty(self) -> Moment | None:
        moments = [
            Moment(address, tuple(map(int, turns)))
            for address, site in self.sites.items()
            if site.eqn is not None
            for turns in np.argwhere(self._guilty_turns(site))
        ]
        return min(moments, key=self._when, default=None)

    def value(self, address: Address, turns: Turns) -> NDArray[Any]:
        """The right value in one turn. It keeps the leading dimension of a `shard_map`."""
        pairs = zip(self.levels_of(address), turns, strict=False)
        box = [slice(None) if is_map(level) else index for level, index in pairs]
        return self.plain[address][(*box, ...)]

    def sharding(self, address: Address) -> Any:
        """How the compiler laid a value out, less its leading dimensions; None if it is unnamed."""
        array = self.sharded.get(address)
        if array is None or not isinstance(array.sharding, NamedSharding):
            return None
        spec = array.sharding.spec
        entries = entries_of(spec, array.ndim)[len(self.levels_of(address)) :]
        named = (axes or None for axes in entries)
        pending = {"unreduced": spec.unreduced} if spec.unreduced else {}
        return NamedSharding(array.sharding.mesh, PartitionSpec(*named, **pending))

    def replicas_disagree(self, address: Address) -> bool:
        firsts: dict[str, Any] = {}
        shards = (
            [] if is_unreduced(self.sharded[address]) else self.sharded[address].addressable_shards
        )
        for shard in shards:
            data = np.asarray(shard.data)
            if _distance(firsts.setdefault(str(shard.index), data), data).any():
                return True
        return False
