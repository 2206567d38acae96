"""A function of pytrees as a function of arrays."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)
_SETTERS = ((jax, "set_mesh"), (jax.sharding, "set_mesh"), (jax.sharding, "use_mesh"))


def _leaves_by_path(root: str, tree: Any) -> dict[str, Any]:
    """The leaves that hold numbers. The gradient in an integer, a float0, holds none."""
    numbers = (*_ARRAYS, np.number, np.bool_, int, float, complex)
    return {
        root + jax.tree_util.keystr(path): leaf
        for path, leaf in jax.tree_util.tree_leaves_with_path(tree)
        if isinstance(leaf, numbers) and getattr(leaf, "dtype", None) != jax.dtypes.float0
    }


@contextlib.contextmanager
def _mesh_is_set(mesh: Any) -> Iterator[None]:
    """Lets a function set the mesh that is set already, which JAX refuses while it traces."""

    def unless_set(setter: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return lambda other: contextlib.nullcontext() if other == mesh else setter(other)

    with contextlib.ExitStack() as stack:
        for module, name in _SETTERS if mesh is not None else ():
            if setter := vars(module).get(name):
                stack.enter_context(mock.patch.object(module, name, unless_set(setter)))
        yield


class Flat:
    """Leaves of the arguments that are no arrays are passed as they are.

    The outputs are the leaves of the result, and then those of the arguments that the function
    changes in place, as a training step of Flax NNX does. The first call settles their ``paths``.
    """

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], mesh: Any = None) -> None:
        self.fn, self.mesh = fn, mesh
        self._leaves, self._tree = jax.tree.flatten(args)
        self.arrays = [each for each in self._leaves if isinstance(each, _ARRAYS)]
        self.paths: list[str] = []

    def _arguments(self, arrays: Sequence[Any]) -> Any:
        given = iter(arrays)
        leaves = [next(given) if isinstance(each, _ARRAYS) else each for each in self._leaves]
        return jax.tree.unflatten(self._tree, leaves)

    def __call__(self, *arrays: Any) -> list[Any]:
        args = self._arguments(arrays)
        with _mesh_is_set(self.mesh):
            results = _leaves_by_path("result", self.fn(*args))
        after, given = _leaves_by_path("args", args), set(map(id, [*arrays, *self._leaves]))
        changed = [path for path, leaf in after.items() if id(leaf) not in given]
        self.paths = self.paths or [*results, *changed]
        outputs = map({**results, **after}.__getitem__, self.paths)
        return [each if isinstance(each, jax.Array) else jnp.asarray(each) for each in outputs]

    def traced(self) -> Any:
        return jax.make_jaxpr(lambda *arrays: self(*arrays))(*self.arrays)
