"""The Threefry-2x32 cipher (Salmon et al., 2011), from which JAX draws its random bits."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from refshard._core.dtypes import Array

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA
_CHUNK = 2**15  # counters at a time, so that the twenty rounds stay in the cache


def enciphered(key: Array, high: Array, low: Array) -> tuple[Array, Array]:
    """The two words that a key of two words makes of each counter's two. All are uint32."""
    words = key[:1], key[1:], key[:1] ^ key[1:] ^ _PARITY
    left, right = high + words[0], low + words[1]
    for step in range(1, 6):
        for bits in _ROTATIONS[(step - 1) % 2]:
            left += right
            right = (right << bits | right >> 32 - bits) ^ left
        left += words[step % 3]
        right += words[(step + 1) % 3] + step
    return left, right


def word_pairs(key: Array, shape: Sequence[int]) -> Array:
    """Two words for each element, in a new last dimension. Its counter is its row-major index."""
    count = math.prod(shape)
    pairs = np.empty((count, 2), np.uint32)
    for start in range(0, count, _CHUNK):
        index = np.arange(start, min(start + _CHUNK, count), dtype=np.uint64)
        part = pairs[start : start + _CHUNK].T
        part[0], part[1] = enciphered(key, (index >> 32).astype(np.uint32), index.astype(np.uint32))
    return pairs.reshape(*shape, 2)
