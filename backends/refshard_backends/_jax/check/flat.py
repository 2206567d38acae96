"""A function of pytrees as a function of arrays."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import primitives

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


@contextlib.contextmanager
def _taking_options(options: dict[str, Any]) -> Iterator[None]:
    """Moves a `jit`'s ``compiler_options`` to ``options``: JAX refuses them while it traces."""
    primitive = getattr(primitives, "jit_p", None) or vars(primitives)["pjit_p"]
    bind = primitive.bind

    def bind_without(*arrays: Any, compiler_options_kvs: Any = (), **params: Any) -> Any:
        options.update(compiler_options_kvs)
        return bind(*arrays, compiler_options_kvs=(), **params)

    with mock.patch.object(primitive, "bind", bind_without):
        yield


def _captured(fn: Any) -> dict[str, Any]:
    """The NNX objects that a function reaches directly, and not through its arguments."""
    reached: dict[str, Any] = {"self": getattr(fn, "__self__", fn)}
    if isinstance(fn, functools.partial):
        reached = {**{f"partial{at}": x for at, x in enumerate(fn.args)}, **fn.keywords}
    elif isinstance(fn, types.FunctionType):
        with contextlib.suppress(ValueError):  # a cell is empty
            variables = inspect.getclosurevars(fn)
            reached = {**variables.globals, **variables.nonlocals}
    return {
        name: each
        for name, each in reached.items()
        if any(kind.__module__.startswith("flax.nnx") for kind in type(each).__mro__)
        and any(isinstance(leaf, _ARRAYS) for leaf in jax.tree.leaves(each))
    }


def _recaptured(fn: Any, objects: dict[str, Any]) -> Any:
    """A copy of the function that reaches these in the place of its `_captured` objects."""
    if not objects:
        return fn
    if isinstance(fn, functools.partial):
        args = (objects.get(f"partial{at}", x) for at, x in enumerate(fn.args))
        keywords = {name: objects.get(name, x) for name, x in fn.keywords.items()}
        return functools.partial(fn.func, *args, **keywords)
    if isinstance(fn, types.FunctionType):
        pairs = zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True)
        cells = tuple(types.CellType(objects[name]) if name in objects else x for name, x in pairs)
        made = types.FunctionType(
            fn.__code__, fn.__globals__ | objects, None, fn.__defaults__, cells
        )
        made.__kwdefaults__ = fn.__kwdefaults__
        return made
    own = objects["self"]
    return types.MethodType(fn.__func__, own) if isinstance(fn, types.MethodType) else own


class Flat:
    """Leaves of the arguments that are no arrays are passed as they are.

    The outputs are the leaves of the result, and then those of the arguments that the function
    changes in place, as a training step of Flax NNX does. The first call settles their ``paths``.
    An NNX object may be changed only in the trace that made it, so those that the function has
    captured count as arguments too. Their ``arrays`` follow the so many that are ``passed``.
    """

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], mesh: Any = None) -> None:
        self.fn, self.mesh = fn, mesh
        self._leaves, self._tree = jax.tree.flatten((args, _captured(fn)))
        self.arrays = [each for each in self._leaves if isinstance(each, _ARRAYS)]
        self.passed = sum(isinstance(each, _ARRAYS) for each in jax.tree.leaves(args))
        self.paths: list[str] = []
        self.compiler_options: dict[str, Any] = {}

    def _arguments(self, arrays: Sequence[Any]) -> Any:
        given = iter(arrays)
        leaves = [next(given) if isinstance(each, _ARRAYS) else each for each in self._leaves]
        return jax.tree.unflatten(self._tree, leaves)

    def __call__(self, *arrays: Any) -> list[Any]:
        args, captured = self._arguments(arrays)
        with _mesh_is_set(self.mesh):
            results = _leaves_by_path("result", _recaptured(self.fn, captured)(*args))
        after, given = _leaves_by_path("args", args), set(map(id, [*arrays, *self._leaves]))
        for name, each in captured.items():
            after |= _leaves_by_path(name, each)
        changed = [path for path, leaf in after.items() if id(leaf) not in given]
        self.paths = self.paths or [*results, *changed]
        outputs = map({**results, **after}.__getitem__, self.paths)
        return [each if isinstance(each, jax.Array) else jnp.asarray(each) for each in outputs]

    def traced(self) -> Any:
        with _taking_options(self.compiler_options):
            return jax.make_jaxpr(lambda *arrays: self(*arrays))(*self.arrays)
