"""Transfer plans: what must move to turn one Layout into another."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from refshard._core import hooks
from refshard._core.array import ShardedArray, buffers_of
from refshard._core.device import Ints
from refshard._core.dtype_names import itemsize, known_dtype
from refshard._core.dtypes import Array, as_dtype, chunks
from refshard._core.errors import ShardingError, wrong_type
from refshard._core.foreign import class_in
from refshard._core.frozen import Frozen, read_only
from refshard._core.layout import Index, Layout, Uneven, is_even, row_of
from refshard._core.limits import MAX_EXTENT, Shape, as_shape
from refshard._core.placement import checked_buffers, in_mesh_order
from refshard._core.reduction import NEUTRAL, combine, filler
from refshard._plan.boxes import (
    blocks_of,
    box_of,
    boxes_of,
    run_as_boxes,
    volume,
    volume_before,
)
from refshard._plan.collective import Collective, find_grouped, find_permute
from refshard._plan.tiling import Tiling

_Demand = tuple[int, Shape, Shape]  # a device, and the start and stop of a box that it lacks


class Transfer(NamedTuple):
    """Device ``sender`` gives ``receiver`` a box of a source term, in global coordinates."""

    sender: int
    receiver: int
    start: Shape
    stop: Shape
    term: int
    nbytes: int

    @property
    def index(self) -> Index:  # type: ignore[override]  # as in Shard
        return tuple(map(slice, self.start, self.stop))


def _rows_of(ids: Ints, among: Ints) -> Ints:
    """Where each id stands in ``among``, or -1."""
    size = int(max(ids.max(), among.max())) + 1
    if size == len(among) and (among[1:] > among[:-1]).all():  # they count from 0, as most do
        return ids
    if size <= 8 * (len(ids) + len(among)):
        table = np.full(size, -1)
        table[among] = np.arange(len(among))
        return table.take(ids)
    order = np.argsort(among)
    rows = order[np.searchsorted(among[order], ids) % len(among)]
    return np.where(among[rows] == ids, rows, -1)


class ReshardPlan(Frozen):
    """The transfers from ``source`` to ``target``, with no device forwarding another's data.

    Byte counts are int64, or Python integers (dtype object) where a sum of them could wrap.
    """

    source: Layout
    target: Layout
    dtype: np.dtype[Any]

    def __init__(self, source: Layout, target: Layout, dtype: np.dtype[Any]) -> None:
        self.__dict__.update(source=source, target=target, dtype=dtype)

    # Who needs what

    @cached_property
    def _source_rows(self) -> Ints | slice:
        """For each target row, the same device's row in the source, or -1."""
        before, after = self.source.device_ids, self.target.device_ids
        return slice(None) if np.array_equal(before, after) else _rows_of(after, before)

    @cached_property
    def _target_rows(self) -> Ints:
        """For each source row, the same device's row in the target, or -1."""
        return _rows_of(self.source.device_ids, self.target.device_ids)

    @cached_property
    def _pools(self) -> tuple[Ints, Ints]:
        """Which source terms go into which target term, as a pool number for each of either.

        A target term is the reduction of the source terms that have its pool number.
        """
        source, target = self.source, self.target
        apart = np.arange(target.num_terms)
        if target.reduction is not None and target.reduction == source.reduction:
            # A term joins the first target term that one of its devices is to hold.
            rows = np.arange(source.num_devices)[self._source_rows][self._in_source]
            pools = np.full(source.num_terms, target.num_terms)
            np.minimum.at(pools, source.term_ids[rows], target.term_ids[self._in_source])
            pools[pools == target.num_terms] = 0
            sizes = np.bincount(pools, minlength=target.num_terms)
            if target.reduction in NEUTRAL or sizes.min() == sizes.max():
                return pools, apart
        whole = np.zeros(source.num_terms, np.int64)
        return whole, apart if target.reduction in NEUTRAL else np.zeros_like(apart)

    @cached_property
    def _in_source(self) -> Any:
        """Selects the target rows whose devices are also in the source."""
        rows = self._source_rows
        return rows if isinstance(rows, slice) else rows >= 0

    @cached_property
    def _terms_needed(self) -> Ints:
        """For each target term, how many source terms go into it."""
        sources, targets = self._pools
        return np.bincount(sources, minlength=len(targets))[targets]

    @cached_property
    def _source_tiling(self) -> Tiling:
        return Tiling(self.source)

    @cached_property
    def _target_tiling(self) -> Tiling:
        return Tiling(self.target)

    # Totals

    @cached_property
    def _count_type(self) -> type:
        """A type that holds any total of this plan."""
        source, target = self.source, self.target
        copies = -(-target.num_devices // math.prod(target.tiles)) * source.num_terms
        total = math.prod(source.shape) * copies * self.dtype.itemsize
        return np.int64 if total + source.num_devices <= MAX_EXTENT else object

    def _volumes(self, starts: Ints, stops: Ints) -> Array:
        """The number of elements in each box, of boxes given as ``[dimension, box]``."""
        lengths = stops - starts
        np.maximum(lengths, 0, out=lengths)
        return np.asarray(np.multiply.reduce(lengths, dtype=self._count_type, initial=1))

    def _block_sizes(self, layout: Layout, rows: Ints | slice) -> Array:
        """The number of elements that some rows hold; just once, if it is the same for all."""
        return self._volumes(*boxes_of(layout, slice(1) if is_even(layout) else rows))

    @cached_property
    def _kept(self) -> Array:
        """For each target row, how many of the elements it needs are on its device already."""
        source, target, rows = self.source, self.target, self._source_rows
        kept: Array = np.empty(target.num_devices, self._count_type)
        for (at,) in chunks(kept.shape):
            starts, stops = boxes_of(source, at if isinstance(rows, slice) else rows[at])
            kept[at] = self._volumes(
                np.maximum(starts, target.starts.T[:, at]), np.minimum(stops, target.stops.T[:, at])
            )
        if not isinstance(rows, slice):
            kept[rows < 0] = 0
        if target.reduction is not None:
            sources, targets = self._pools
            kept *= sources[source.term_ids[rows]] == targets[target.term_ids]
        return kept

    @cached_property
    def bytes_received(self) -> Array:
        """What each device takes from others, in the target's mesh order."""
        target = self.target
        needed = self._block_sizes(target, slice(None))
        if self.source.reduction or target.reduction:
            needed = needed * self._terms_needed[target.term_ids]
        needed = needed - self._kept
        needed *= self.dtype.itemsize
        return read_only(needed)

    @cached_property
    def _elements_sent(self) -> Array:
        source, target, rows = self.source, self.target, self._source_rows
        if 0 in source.shape:
            return np.zeros(source.num_devices, self._count_type)
        replicas = self._source_tiling.replicas
        holders = self._source_tiling.holders.reshape(-1, replicas)
        if isinstance(rows, slice):
            kept = self._kept
        else:
            kept = np.zeros(source.num_devices + 1, self._count_type)
            kept[rows] = self._kept  # row -1 is the spare at the end

        # What is wanted of a block is its every element, once for each target replica, less
        # what its holders keep. No pair of devices need be looked at.
        copies = target.num_devices // (math.prod(target.tiles) * len(set(self._pools[1].tolist())))
        wanted = self._block_sizes(source, holders[:, 0]) * copies - kept.take(holders).sum(axis=1)
        sent: Array = np.zeros(source.num_devices, self._count_type)
        shares = wanted[:, None] + np.arange(replicas)[::-1]
        shares //= replicas
        sent[holders.ravel()] = shares.ravel()
        return sent

    @cached_property
    def bytes_sent(self) -> Array:
        """What each device gives others, in the source's mesh order. Replicas share the work."""
        return read_only(self._elements_sent * self.dtype.itemsize)

    @property
    def total_bytes(self) -> int:
        return int(self.bytes_received.sum())

    @property
    def is_minimal(self) -> bool:
        """Whether no way of doing the move lets any device receive less.

        That is promised only if nothing is pending. Else terms could be combined on the way,
        as a ring all-reduce does, or be split in another way.
        """
        return not (self.source.reduction or self.target.reduction) or not self.total_bytes

    # Transfers

    # The demands on a source block lie end to end, in the order of the target's tiles, terms and
    # replicas, and each of the block's holders in turn serves its share of that line.

    def _terms_served(self, row: int) -> Ints:
        """The target terms that need a source row's term."""
        sources, targets = self._pools
        return np.flatnonzero(targets == sources[self.source.term_ids[row]])

    def _demands(self, holders: Ints) -> Iterator[_Demand]:
        """Each device that lacks part of the block of these source rows, with that part."""
        tiling, terms = self._target_tiling, self._terms_served(holders[0])
        have = set(self.source.device_ids[holders].tolist())
        for tile, start, stop in tiling.overlaps(*box_of(self.source, holders[0])):
            for device in self.target.device_ids[tiling.holders[terms, tile]].ravel().tolist():
                if device not in have:
                    yield device, start, stop

    def _served(
        self, holders: Ints, demands: Iterable[_Demand], offset: int = 0
    ) -> Iterator[Transfer]:
        """The transfers for a stretch of a block's line that begins ``offset`` elements in."""
        ends = self._elements_sent[holders].cumsum()
        term, each = int(self.source.term_ids[holders[0]]), self.dtype.itemsize
        end = 0
        for receiver, start, stop in demands:
            begin, size = offset, volume(start, stop)
            while offset < begin + size:
                if offset >= end:
                    turn = ends.searchsorted(offset, "right")
                    sender, end = int(self.source.device_ids[holders[turn]]), int(ends[turn])
                until = min(end, begin + size)
                for box in run_as_boxes(start, stop, offset - begin, until - begin):
                    yield Transfer(sender, receiver, *box, term, volume(*box) * each)
                offset = until

    def _offset(self, holders: Ints, row: int, low: Shape, high: Shape) -> int:
        """Where a target row's demand for ``low:high`` begins in a block's line."""
        tiling, terms = self._target_tiling, self._terms_served(holders[0])
        place = int(tiling.places[row])
        in_tile = int(terms.searchsorted(self.target.term_ids[row])) * tiling.replicas
        needed = (
            volume_before(*box_of(self.source, holders[0]), low, high)
            * len(terms)
            * tiling.replicas
        )
        needed += (in_tile + place % tiling.replicas) * volume(low, high)
        # The block's holders demand nothing of it.
        rows = self._target_rows[holders]
        return needed - int(self._kept[rows[(rows >= 0) & (tiling.places[rows] < place)]].sum())

    def _transfers_to(self, row: int) -> Iterator[Transfer]:
        """Found without a walk through what other target rows receive."""
        tiling, device = self._source_tiling, int(self.target.device_ids[row])
        sources, targets = self._pools
        for term in np.flatnonzero(sources == targets[self.target.term_ids[row]]):
            for tile, start, stop in tiling.overlaps(*box_of(self.target, row)):
                holders = tiling.holders[term, tile]
                if device not in self.source.device_ids[holders]:
                    offset = self._offset(holders, row, start, stop)
                    yield from self._served(holders, [(device, start, stop)], offset)

    def _transfers_from(self, row: int) -> Iterator[Transfer]:
        tiling, device = self._source_tiling, self.source.device_ids[row]
        tile, term = divmod(tiling.places[row] // tiling.replicas, self.source.num_terms)
        holders = tiling.holders[term, tile]
        for sender, turn in itertools.groupby(
            self._served(holders, self._demands(holders)), operator.attrgetter("sender")
        ):
            if sender == device:
                yield from turn
                return

    def transfers(self, device: int | None = None) -> Iterator[Transfer]:
        """Every transfer, one source block after another. They are made as they are asked for.

        With ``device``, an id, only what it receives and then what it sends.
        """
        if not self.total_bytes:
            return
        if device is None:
            tiling = self._source_tiling
            for holders in tiling.holders.reshape(-1, tiling.replicas):
                if self._elements_sent[holders[0]]:
                    yield from self._served(holders, self._demands(holders))
            return
        after, before = row_of(self.target, device), row_of(self.source, device)
        if after is not None and self.bytes_received[after]:
            yield from self._transfers_to(after)
        if before is not None and self.bytes_sent[before]:
            yield from self._transfers_from(before)

    @cached_property
    def collective(self) -> Collective | None:
        """The one collective that is the whole move; None if there is none, or nothing moves."""
        if not self.total_bytes:
            return None
        source, target = self.source, self.target
        before, after = self._source_tiling, self._target_tiling
        sources, targets = self._pools
        needed = set(self._terms_needed.tolist())
        if before.has_empty_blocks or after.has_empty_blocks or len(needed) > 1:
            return None
        if needed == {1} and before.grid == after.grid:
            same_tiles = all(map(np.array_equal, before.edges, after.edges))
            if not same_tiles or len(sources) != len(targets):
                return None
            return find_permute(
                source.device_ids[before.holders].reshape(-1, before.replicas),
                target.device_ids[after.holders[sources]].reshape(-1, after.replicas),
            )
        rows = np.arange(source.num_devices)[self._source_rows]
        if source.num_devices != target.num_devices or len(rows[self._in_source]) != len(rows):
            return None
        terms, pools = source.term_ids[rows], targets[target.term_ids]
        if (sources[terms] != pools).any():
            return None
        return find_grouped(before, after, target.device_ids, rows, terms, pools)

    def execute(
        self, shards: ShardedArray | Mapping[Any, ArrayLike] | Sequence[ArrayLike]
    ) -> dict[int, Array]:
        """Carries out the transfers, and returns each target device's buffer by its id.

        ``shards`` is an array laid out as the source, or its buffers by device or in mesh order.
        """
        source, target = self.source, self.target
        if isinstance(shards, ShardedArray):
            if shards.layout != source:
                raise ShardingError(
                    "PLAN-6", f"the plan starts from {source}, not from the layout of {shards}"
                )
            shards = dict(zip(shards.layout.device_ids.tolist(), buffers_of(shards), strict=True))
        buffers = checked_buffers(source, in_mesh_order(shards, source), self.dtype)
        held = {block.device: (block, buffers[row]) for row, block in enumerate(blocks_of(source))}

        # Each device has an inbox with a slot for every term that it needs.
        sources, targets = self._pools
        slots = [np.flatnonzero(sources == pool).tolist() for pool in targets]
        inboxes = {
            block.device: (block, np.empty((len(slots[block.term]), *block.shape), self.dtype))
            for block in blocks_of(target)
        }

        def deliver(sender: int, receiver: int, start: Shape, stop: Shape) -> None:
            (old, buffer), (new, inbox) = held[sender], inboxes[receiver]
            slot = slots[new.term].index(old.term)
            inbox[(slot, *new.local(start, stop))] = buffer[old.local(start, stop)]

        for (new, _), kept in zip(inboxes.values(), self._kept, strict=True):
            if kept:
                old, _ = held[new.device]
                shared = tuple(map(max, old.start, new.start)), tuple(map(min, old.stop, new.stop))
                deliver(new.device, new.device, *shared)
        for transfer in self.transfers():
            deliver(transfer.sender, transfer.receiver, transfer.start, transfer.stop)
        return {device: self._combined(inbox) for device, (_, inbox) in inboxes.items()}

    def _combined(self, terms: Array) -> Array:
        if not len(terms) and self.target.reduction:
            return filler(np.empty(terms.shape[1:], self.dtype), self.target.reduction).copy()
        if len(terms) > 1 and self.source.reduction:
            return combine(terms, self.source.reduction)
        return terms[0, ...]

    def __repr__(self) -> str:
        return (
            f"ReshardPlan({self.dtype}{list(self.source.shape)}, {self.source.num_devices} to "
            f"{self.target.num_devices} devices, {self.total_bytes:,} bytes in all, "
            f"at most {int(self.bytes_received.max()):,} to one device)"
        )


def _as_layout(given: Any, shape: Shape, uneven: Uneven | None, what: str) -> Layout:
    if not isinstance(given, Layout):
        sharding = given if callable(getattr(given, "layout", None)) else hooks.sharding_of(given)
        if sharding is None:
            raise wrong_type(what, "a sharding, a sharded array or a Layout", given)
        if getattr(sharding, "shape", None) not in (None, shape) and sharding is not given:
            raise ShardingError(
                "PLAN-1", f"{what} is an array of shape {sharding.shape}, not {shape}"
            )
        given = sharding.layout(shape) if uneven is None else sharding.layout(shape, uneven=uneven)
        assert isinstance(given, Layout)
    if given.shape != shape:
        raise ShardingError(
            "PLAN-1",
            f"{what} is a layout of shape {given.shape}, not {shape}; a move keeps the shape",
        )
    return given


def _sized(dtype: DTypeLike) -> np.dtype[Any]:
    """Also takes a name that NumPy lacks, such as ``bf16``: a plan needs only its size."""
    dtype = str(dtype) if class_in("torch", dtype) else dtype
    name = known_dtype(dtype) if isinstance(dtype, str) and not _is_numpy(dtype) else None
    if name is None:
        return as_dtype(dtype)
    return np.dtype(name if _is_numpy(name) else f"V{itemsize(name)}")


def _is_numpy(name: str) -> bool:
    try:
        np.dtype(name)
    except (TypeError, ValueError, SyntaxError):
        return False
    return True


def plan_reshard(
    shape: Sequence[int],
    source: Any,
    target: Any,
    dtype: DTypeLike,
    *,
    uneven: Uneven | None = None,
) -> ReshardPlan:
    """Plans the move of an array between two shardings or Layouts, on any meshes.

    Either may also be a sharding of JAX, torch's ``(mesh, placements)``, or a sharded array.
    Devices with the same id are the same device. ``uneven`` overrides the shardings' own
    policy; to give each side its own, pass Layouts.
    """
    extents = as_shape(shape)
    return ReshardPlan(
        _as_layout(source, extents, uneven, "the source"),
        _as_layout(target, extents, uneven, "the target"),
        _sized(dtype),
    )
