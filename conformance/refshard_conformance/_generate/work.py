"""Whether a use of an op can go wrong: found by changing an operand, and watching the result."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from refshard._internals import OPS, Array, kind_of
from refshard_conformance._ops.bounds import Params


class Reach(NamedTuple):
    """How many shards away the first shard of a dimension is felt, and how many the last."""

    forward: int
    backward: int


class Probe:
    """One use of an op, whose result is watched while parts of its operands change."""

    def __init__(self, name: str, arrays: Sequence[Array], params: Params) -> None:
        self._op, self._arrays, self._params = OPS[name], arrays, params
        self._results = self._op.apply(arrays, params)
        self.result_shape = self._results[0].shape

    def _changes(self, position: int, part: tuple[slice, ...] = ()) -> Iterator[Array]:
        """The elements of each result that a very low ``part`` would change; then a high one."""
        x = self._arrays[position]
        for value in {"b": (0, 1), "u": (0, 120)}.get(kind_of(x.dtype), (-120, 120)):
            arrays = [*self._arrays[:position], other := x.copy(), *self._arrays[position + 1 :]]
            where: Any = (*part, ...)
            other[where] = np.array(value).astype(x.dtype)
            for new, old in zip(self._op.apply(arrays, self._params), self._results, strict=True):
                with np.errstate(invalid="ignore"):
                    changed = (new != old) & ((new == new) | (old == old))
                yield changed

    def ignores(self, position: int) -> bool:
        """Whether a result with elements takes nothing from this operand, which has some too."""
        x = self._arrays[position]
        if not x.size or 0 in self.result_shape or any(map(np.any, self._changes(position))):
            return False
        # One value everywhere may leave an order as it was, as it does for an argmax of 0.
        return not any(map(np.any, self._changes(position, (slice(-1, None),) * x.ndim)))

    def reach(self, position: int, dim: int, ways: int) -> Reach:
        """How far data must travel if this dimension of the operand is split so many ways."""
        x, shape = self._arrays[position], self.result_shape
        length = -(-x.shape[dim] // ways)
        last = (x.shape[dim] - 1) // length
        # The dimension may have moved or changed its extent. If it is gone, all shards meet.
        same = [at for at, n in enumerate(shape) if n == x.shape[dim]]
        heirs = same or ([dim] if len(shape) == x.ndim else [])
        if not heirs:
            return Reach(last, last)

        def distance(shard: int) -> int:
            part = (*[slice(None)] * dim, slice(shard * length, (shard + 1) * length))
            places = np.nonzero(functools.reduce(np.logical_or, self._changes(position, part)))
            shards = (places[at] // -(-shape[at] // ways) for at in heirs)
            return min(int(abs(each - shard).max(initial=0)) for each in shards)

        return Reach(distance(0), distance(last))
