"""`ShardedArray`: a value with a buffer on each device."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from refshard._core import hooks
from refshard._core.aval import ShapedArray, typeof
from refshard._core.copy import copy_blocks
from refshard._core.device import Device, process_index
from refshard._core.dtypes import Array, all_same_bits, same_bits
from refshard._core.errors import DeletedArrayError, ShardingError, listing
from refshard._core.frozen import read_only
from refshard._core.host_view import HostView, as_jax_prints
from refshard._core.layout import Index, Layout
from refshard._core.limits import Shape
from refshard._core.reduction import reduced
from refshard._core.sharding import NamedSharding, SingleDeviceSharding, concrete_mesh


@dataclass(frozen=True, eq=False, slots=True)
class Shard:
    """One device's part of an array. ``data`` is read-only.

    If the array acts as JAX's, ``data`` is a `ShardedArray` on that device.
    """

    device: Device
    index: Index
    replica_id: int
    data: Array


class ShardedArray(HostView):
    """An immutable array on a mesh, from `device_put` or a ``make_array_from_...`` function.

    The constructor is internal: it checks and copies nothing.
    """

    def __init__(
        self,
        sharding: NamedSharding,
        layout: Layout,
        *,
        terms: Sequence[Array] | None = None,
        buffers: Sequence[Array] | None = None,
    ) -> None:
        # One of the two is given, read-only and held by nobody who can write. `terms` are whole
        # arrays (just the value, if nothing is pending) of which the buffers are views; `buffers`
        # has one array a row of the layout. Either is derived from the other on first use.
        self._sharding = sharding
        self._layout = layout
        self._terms = terms
        self._buffers = buffers
        self._from_buffers = terms is None
        self._dtype: np.dtype[Any] = (terms or buffers or ())[0].dtype

    @property
    def sharding(self) -> NamedSharding:
        return self._sharding

    @property
    def layout(self) -> Layout:
        return self._layout

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype

    @property
    def shape(self) -> Shape:
        return self._layout.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def real(self) -> Any:
        return np.real(self)

    @property
    def imag(self) -> Any:
        return np.imag(self)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_fully_addressable(self) -> bool:
        return self.sharding.is_fully_addressable

    @property
    def is_fully_replicated(self) -> bool:
        return self.sharding.is_fully_replicated

    @property
    def weak_type(self) -> bool:
        return self._weak_type

    @property
    def committed(self) -> bool:
        """Whether it lies on a mesh. An array on one device goes where it is needed (JIT-2)."""
        return bool(self.sharding.mesh.axis_names)

    @property
    def aval(self) -> ShapedArray:
        return typeof(self)

    @property
    def device(self) -> Device | NamedSharding:
        """As in JAX: its device if it has only one, and else its sharding."""
        return self.devices().pop() if self.sharding.num_devices == 1 else self.sharding

    def devices(self) -> set[Device]:
        return self.sharding.device_set

    @property
    def global_shards(self) -> list[Shard]:
        """Every device's shard, in mesh order, with its data whichever process owns it."""
        devices, layout = concrete_mesh(self.sharding).devices.ravel(), self._layout
        # Views, because even a read-only array lets its holder assign to `shape` and `dtype`.
        views: Iterator[Any] = (buffer.view() for buffer in buffers_of(self))
        if self._acts_as_jax:
            views = map(_on_device, buffers_of(self), devices)
        return list(map(Shard, devices, layout.indices, layout.replica_ids.tolist(), views))

    @property
    def addressable_shards(self) -> list[Shard]:
        """The shards of the current process, in mesh order."""
        process = process_index()
        return [shard for shard in self.global_shards if shard.device.process_index == process]

    def addressable_data(self, index: int) -> Array:
        return self.addressable_shards[index].data

    def block_until_ready(self) -> ShardedArray:
        self._check_alive()
        return self

    def is_ready(self) -> bool:
        self._check_alive()
        return True

    def on_device_size_in_bytes(self) -> int:
        """The bytes of all its buffers, replicas included."""
        return sum(buffer.nbytes for buffer in buffers_of(self))

    def copy_to_host_async(self) -> None:
        """Does nothing, since the data is on the host already."""
        self._check_alive()

    def delete(self) -> None:
        """Frees the buffers. Any later use of the data is an error."""
        self._terms = self._buffers = None

    def is_deleted(self) -> bool:
        return self._terms is None and self._buffers is None

    def _check_alive(self) -> None:
        if self.is_deleted():
            raise DeletedArrayError(
                "ARRAY-5",
                f"this {self.dtype}{list(self.shape)} array was deleted or donated; "
                "keep a copy if you need it afterwards",
            )

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if self._layout.reduction is not None:
            raise ShardingError(
                "UNRED-4",
                f"the {self._layout.reduction} is still pending under {self.sharding.spec}; "
                "reshard to a spec without unreduced axes, or read addressable_shards",
            )
        return np.asarray(value_of(self).view(), dtype=dtype, copy=copy)

    def view(self, dtype: DTypeLike) -> Any:
        """The same bytes in another dtype, so that the last dimension may change its extent."""
        bits = np.ascontiguousarray(self).reshape(self.shape).view(dtype)
        return hooks.sharded_result("view", (self, dtype), {}, bits, None)

    def to_device(self, device: Any, *, stream: Any = None) -> Any:
        return self.copy(out_sharding=device)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of a scalar")
        return self.shape[0]

    def __getstate__(self) -> dict[str, Any]:
        # Only what was given: views of the terms would be stored again, once for each replica.
        return {**self.__dict__, "_terms" if self._from_buffers else "_buffers": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        # Pickling forgets that arrays were locked.
        self._terms = self._terms and list(map(read_only, self._terms))
        self._buffers = self._buffers and list(map(read_only, self._buffers))

    @property
    def _prints_values(self) -> bool:
        return self._acts_as_jax and not self.is_deleted() and self._layout.reduction is None

    def __str__(self) -> str:
        return str(np.asarray(self)) if self._prints_values else repr(self)

    def __repr__(self) -> str:
        if self._prints_values:
            return as_jax_prints(self)
        state = ", deleted" if self.is_deleted() else ""
        return f"ShardedArray({self.dtype}{list(self.shape)}, {self.sharding}{state})"


def _on_device(buffer: Array, device: Device) -> ShardedArray:
    """A shard's data as JAX gives it: an array of its own, on that one device."""
    sharding = SingleDeviceSharding(device)
    data = ShardedArray(sharding, sharding.layout(buffer.shape), terms=[buffer])
    data._acts_as_jax = True
    return data


def buffers_of(array: ShardedArray) -> Sequence[Array]:
    """Each row's buffer."""
    array._check_alive()
    if array._buffers is None:
        layout, terms = array.layout, array._terms or ()
        rows = zip(layout.term_ids.tolist(), layout.indices, strict=True)
        array._buffers = [terms[term][(*index, ...)] for term, index in rows]
    return array._buffers


def _assembled(layout: Layout, blocks: dict[int, Array]) -> Array:
    """The whole array, from a read-only block for each of some rows that cover it."""
    first = next(iter(blocks.values()))
    if first.shape == layout.shape:
        return first
    whole = np.empty(layout.shape, first.dtype)
    copy_blocks([(whole[layout.indices[row]], block) for row, block in blocks.items()])
    return read_only(whole)


def terms_of(array: ShardedArray) -> Sequence[Array]:
    """Each term as a whole array. Where replicas differ, the first one counts."""
    array._check_alive()
    if array._terms is None:
        layout, buffers = array.layout, buffers_of(array)
        rows: list[list[int]] = [[] for _ in range(layout.num_terms)]
        for row in np.flatnonzero(layout.replica_ids == 0).tolist():
            rows[layout.term_ids[row]].append(row)
        array._terms = [_assembled(layout, {row: buffers[row] for row in each}) for each in rows]
    return array._terms


def value_of(array: ShardedArray) -> Array:
    """The whole value, read-only, with any pending reduction carried out."""
    layout = array.layout
    if layout.reduction is None:
        return terms_of(array)[0]
    if array._terms is not None:
        return reduced(array._terms, layout.reduction)
    # Block by block, so that no term is ever assembled.
    buffers, boxes = buffers_of(array), defaultdict(list)
    for row in np.argsort(layout.term_ids).tolist():
        if layout.replica_ids[row] == 0:
            boxes[layout.starts[row].tobytes(), layout.stops[row].tobytes()].append(row)
    blocks = {
        rows[0]: reduced([buffers[row] for row in rows], layout.reduction)
        for rows in boxes.values()
    }
    return _assembled(layout, blocks)


def check_replicas(layout: Layout, buffers: Sequence[Array], rule: str, advice: str) -> None:
    """Refuses buffers in which a replica differs from the first of its group."""
    ids = layout.device_ids.tolist()
    differing = [
        (row, first)
        for row, first in enumerate(layout.first_replicas.tolist())
        if not all_same_bits(buffers[row], buffers[first])
    ]
    if not differing:
        return
    row, first = differing[0]
    at = tuple(np.argwhere(~same_bits(buffers[row], buffers[first]))[0].tolist())
    others = [ids[other] for other, _ in differing[1:]]
    more = f" (other devices that differ from their replicas: {listing(others)})" if others else ""
    raise ShardingError(
        rule,
        f"devices {ids[first]} and {ids[row]} must hold the same block, but at {list(at)} they "
        f"have {buffers[first][at]} and {buffers[row][at]}{more}; {advice}",
    )
