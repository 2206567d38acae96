"""Passes over large blocks. One core cannot keep the memory busy, so they take a few threads."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from refshard._core.dtypes import Array
from refshard._core.frozen import read_only

_THREADS = min(os.cpu_count() or 1, 4)
_LARGE = 2**23  # bytes in all, below which starting threads costs more than it saves
_LARGE_BLOCK = 2**18  # bytes in one block, below which threads would queue for the interpreter


def _slab(block: Array, share: int, shares: int) -> Array:
    """One thread's share of a block: a run of its first dimension that is longer than 1."""
    rows = np.atleast_1d(block.squeeze())
    return rows[len(rows) * share // shares : len(rows) * (share + 1) // shares]


def in_shares(work: Callable[[int, int], None], size: int) -> None:
    """Calls ``work(share, shares)`` for each share of a pass over ``size`` bytes."""
    if size < _LARGE or _THREADS == 1:
        work(0, 1)
        return
    with ThreadPoolExecutor(_THREADS - 1) as pool:
        others = [pool.submit(work, share, _THREADS) for share in range(1, _THREADS)]
        work(0, _THREADS)
        for other in others:
            other.result()  # raises what its thread raised


def copy_blocks(pairs: Sequence[tuple[Array, Array]]) -> None:
    """Copies each source into its destination, which has its shape and dtype and is its alone."""
    size = sum(source.nbytes for _, source in pairs)
    if size < max(_LARGE, _LARGE_BLOCK * len(pairs)) or pairs[0][1].dtype.hasobject:
        for destination, source in pairs:
            destination[...] = source
        return

    def copy_share(share: int, shares: int) -> None:
        for destination, source in pairs:
            _slab(destination, share, shares)[...] = _slab(source, share, shares)

    in_shares(copy_share, size)


def private_copy(value: Array) -> Array:
    """A row-major copy that nobody can write to."""
    if value.nbytes < _LARGE:
        return read_only(value.copy())
    copy = np.empty(value.shape, value.dtype)
    copy_blocks([(copy, value)])
    return read_only(copy)
