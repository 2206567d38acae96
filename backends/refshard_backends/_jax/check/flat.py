"""A function of pytrees as a function of arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


class Flat:
    """Leaves that are no arrays are passed as they are.

    Its outputs are the leaves of the result, and then those of the arguments that it changed in
    place, as a training step of Flax NNX does.
    """

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self.fn = fn
        self._leaves, self._tree = jax.tree.flatten(args)
        self.arrays = [each for each in self._leaves if isinstance(each, _ARRAYS)]
        self.paths: list[str] = []

    def _arguments(self, arrays: Sequence[Any]) -> Any:
        given = iter(arrays)
        leaves = [next(given) if isinstance(each, _ARRAYS) else each for each in self._leaves]
        return jax.tree.unflatten(self._tree, leaves)

    def __call__(self, *arrays: Any) -> list[Any]:
        args = self._arguments(arrays)
        outputs = _leaves_by_path("result", self.fn(*args))
        given = set(map(id, [*arrays, *self._leaves]))
        outputs += [each for each in _leaves_by_path("args", args) if id(each[1]) not in given]
        self.paths = [path for path, _ in outputs]
        return [leaf for _, leaf in outputs]


def _leaves_by_path(root: str, tree: Any) -> list[tuple[str, Any]]:
    leaves = jax.tree_util.tree_leaves_with_path(tree)
    numbers = (*_ARRAYS, np.number, np.bool_, int, float, complex)
    return [(root + jax.tree_util.keystr(at), x) for at, x in leaves if isinstance(x, numbers)]
