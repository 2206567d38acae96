"""The kinds of argument that calls are made of. Each method of `Arguments` draws one, as source."""

from __future__ import annotations

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refshard_backends._jax.library.call import DTYPES

_EXTENTS = (1, 2, 2, 3, 4, 4, 4, 5, 6, 6, 7, 8, 8, 9, 12)
_MOST_ELEMENTS = 150
_DTYPES = {"f32": 24, "s32": 5, "c64": 2, "bool": 1, "u8": 1, "s8": 1, "u32": 1}
# Steps that keep a shape. The compiler merges them with what follows, where defects hide.
_PRODUCERS = ("jnp.flip({})", "jnp.roll({},1,0)", "jnp.roll({},-2,-1)", "jnp.sort({})")


def _tuple(items: Sequence[Any]) -> str:
    return f"({','.join(map(str, items))}{',' if len(items) == 1 else ''})"


class Arguments:
    """The arguments of one call, which share a ``shape``, a ``dim`` of it, and a dtype.

    Nothing here knows what a function takes, so a draw may not trace; the caller then draws again.
    ``arrays`` has the operands so far. With a ``batch``, each has that many of its kind stacked.
    """

    def __init__(self, rng: random.Random, batch: int, domain: str = "") -> None:
        self.rng, self.batch, self.domain = rng, batch, domain
        self.arrays: list[NDArray[Any]] = []
        self.dtype = rng.choices(list(_DTYPES), list(_DTYPES.values()))[0]
        if domain in ("positive", "whole"):
            self.dtype = rng.choice(("s32", "s32", "u8", "u32")) if domain == "whole" else "f32"
        self.shape: tuple[int, ...] = (_MOST_ELEMENTS + 1,)
        while math.prod(self.shape) * max(batch, 1) > _MOST_ELEMENTS:
            self.shape = tuple(rng.choices(_EXTENTS, k=rng.choice((1, 1, 2, 2, 2, 3))))
        self.dim = rng.randrange(len(self.shape))
        self.extent = self.shape[self.dim]
        self.count = rng.choice((2, 3, 4, 4, 6, 8))  # of indices, and the order of matrices
        self._stack = rng.choice(((), (), (2,), (4,))) if self.count < 6 and not batch else ()
        self._has_nan = not domain and rng.random() < 0.04
        self._first = True

    def __getitem__(self, kind: str) -> str:
        """For `str.format_map`. A kind such as ``a|b`` is a choice of those texts."""
        return self.rng.choice(kind.split("|")) if "|" in kind else str(getattr(self, kind)())

    def _values(self, shape: Sequence[int], pool: Sequence[Any]) -> NDArray[Any]:
        return np.array(self.rng.choices(pool, k=math.prod(shape))).reshape(shape)

    def _operand(self, draw: Any, dtype: str) -> str:
        array = np.stack([draw() for _ in range(self.batch)]) if self.batch else draw()
        self.arrays.append(np.asarray(array).astype(DTYPES[dtype]))
        return f"v{len(self.arrays) - 1}"

    def _drawn(self, shape: Sequence[int], pool: Sequence[Any], dtype: str) -> str:
        return self._operand(lambda: self._values(shape, pool), dtype)

    def _data(self, shape: Sequence[int]) -> str:
        """Small whole numbers, whose sums are exact in any order, with ties and negatives."""
        pool: list[Any] = list(self.rng.choice((range(-3, 4), range(-9, 10), range(-4, 0))))
        if self.domain == "positive":
            pool = [0.25, 0.5, 0.75, 1, 2, 3]
        elif self.dtype == "bool":
            pool = [0, 1]
        elif self.dtype == "c64":
            pool = [complex(real, imaginary) for real in pool for imaginary in (-1, 0, 2)]
        elif self.dtype == "f32" and self._has_nan:
            pool += [math.nan, math.nan, math.inf]
        elif self.dtype == "f32" and self.rng.random() < 0.3:
            pool = [each / 4 for each in pool]
        return self._drawn(shape, pool, self.dtype)

    # Arrays

    def same(self) -> str:
        name = self._data(self.shape)
        return self.rng.choice(_PRODUCERS).format(name) if self.rng.random() < 0.08 else name

    def array(self) -> str:
        """The first has the call's shape. Others may broadcast with it, or multiply it."""
        is_first, self._first = self._first, False
        if is_first or self.rng.random() < 0.6:
            return self.same()
        return self._data(self.rng.choice((self.shape[-1:], self.shape[::-1], (self.count,))))

    def arrays_list(self) -> str:
        return f"[{','.join(self.same() for _ in range(self.rng.choice((2, 2, 3))))}]"

    def vector(self) -> str:
        return self._data((self.rng.choice(_EXTENTS),))

    def along(self) -> str:
        return self._data((self.extent,))

    def few(self) -> str:
        return self._data((self.count,))

    def scalar(self) -> str:
        return self._data(())

    def plane(self) -> str:
        return self._data(self.rng.choices(_EXTENTS[:-2], k=2))

    def tall(self) -> str:
        return self._data((*self._stack, self.count, 2 + self.count % 3))

    def heads(self) -> str:
        return self._data((2, self.count, 2, 2))

    def signals(self) -> str:
        """Of the rank and length at which XLA distributes a Fourier transform."""
        return self._data((1, self.rng.choice((1, 2)), self.rng.choice((16, 32, 36))))

    def mask(self) -> str:
        return self._drawn(self.shape, (0, 1, 1), "bool")

    def weights(self) -> str:
        return self._drawn(self.shape, (1, 2, 3), "f32")

    def fractions(self) -> str:
        return self._drawn(self.rng.choice(((), (self.count,))), (0, 0.25, 0.5, 0.75, 1), "f32")

    def probabilities(self) -> str:
        return self._drawn(self.shape, (0.125, 0.25, 0.5, 0.75), "f32")

    def ascending(self) -> str:
        return self._operand(lambda: self._values((self.count,), (1, 2)).cumsum() - 4, "f32")

    def matrix(self) -> str:
        """Positive definite and far from singular, so that rounding decides nothing."""

        def draw() -> NDArray[Any]:
            half = self._values((*self._stack, self.count, self.count), (-1, 0, 1))
            diagonal = np.diag(2 * self.count + np.arange(1, self.count + 1))
            return np.asarray(half + half.swapaxes(-1, -2) + diagonal)

        return self._operand(draw, "c64" if self.dtype == "c64" else "f32")

    def key(self) -> str:
        return f"jax.random.key({self._drawn((), range(100), 's32')})"

    # Indices

    def indices(self) -> str:
        return self._drawn((self.count,), range(-min(self.shape), min(self.shape)), "s32")

    def stray(self) -> str:
        """Some are out of range."""
        return self._drawn((self.count,), range(-max(self.shape) - 2, max(self.shape) + 2), "s32")

    def distinct(self) -> str:
        """Each is another place along any dimension, or is out of range."""
        return self._operand(lambda: self.rng.sample(range(self.count + 2), self.count), "s32")

    def labels(self) -> str:
        return self._drawn(self.shape, range(self.extent), "s32")

    def ranks(self) -> str:
        """A permutation along the call's dimension."""
        return self._operand(lambda: self._values(self.shape, range(99)).argsort(self.dim), "s32")

    def segments(self) -> str:
        return self._drawn(self.shape[:1], range(-1, 5), "s32")

    def position(self) -> str:
        return self._drawn((), range(-min(self.shape), min(self.shape)), "s32")

    def rows(self) -> str:
        """The updates for ``count`` indices into the first dimension."""
        return self._data((self.count, *self.shape[1:]))

    def _slice(self, extent: int) -> str:
        low, high = sorted(self.rng.sample(range(extent + 1), 2))
        step = self.rng.choice((1, 1, 1, 2, 2, 3, -1, -2))
        if step < 0:
            return f"{high - 1}:{low - 1 if low else ''}:{step}"
        return f"{low}:{high}" if step == 1 else f"{low}:{high}:{step}"

    def slices(self) -> str:
        """Drawn once for a call, so that what is read fits where it is written."""
        if not hasattr(self, "_slices"):
            self._slices = ",".join(
                self._slice(extent)
                if dim == self.dim
                else self.rng.choice((":", self._slice(extent), str(self.rng.randrange(extent))))
                for dim, extent in enumerate(self.shape)
            )
        return self._slices

    # Numbers that are known while tracing

    def axis(self) -> int:
        return self.rng.choice((self.dim, self.dim - len(self.shape)))

    def any_axis(self) -> int:
        return self.rng.randrange(len(self.shape))

    def axes(self) -> str:
        rank = len(self.shape)
        return _tuple(self.rng.sample(range(rank), self.rng.choice((rank, min(2, rank), 1))))

    def flag(self) -> bool:
        return self.rng.random() < 0.5

    def small(self) -> int:
        return self.rng.randint(1, 3)

    def offset(self) -> int:
        return self.rng.randint(-3, 3)

    def length(self) -> int:
        return self.rng.choice(_EXTENTS)

    def within(self) -> int:
        return self.rng.randrange(self.extent)

    def own_shape(self) -> str:
        return _tuple(self.shape)

    def other_shape(self) -> str:
        return _tuple([self.rng.choice((extent, self.length())) for extent in self.shape])

    def regrouped(self) -> str:
        size = math.prod(self.shape)
        first = self.rng.choice([each for each in range(1, size + 1) if size % each == 0])
        return _tuple(self.rng.choice(((first, -1), (-1,), self.shape[::-1])))

    def widths(self) -> str:
        return _tuple([_tuple(self.rng.choices((0, 0, 1, 2, 3, 5), k=2)) for _ in self.shape])

    def window(self) -> str:
        return _tuple([self.small() for _ in self.shape])
