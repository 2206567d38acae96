"""From a user's function and arguments to a subject: pytrees, `jit`'s shardings and mutation."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from refshard_backends._jax.check.arrays import Input
from refshard_backends._jax.check.rewriting import given_shardings, opened
from refshard_backends._jax.check.subject import Traced
from refshard_backends._protocol.backend import Backend, Description, Device
from refshard_backends._protocol.subject import CannotCheck, Subject
from refshard_backends._record.target import Call, account_of, built_call

_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


class _Flat:
    """A function of pytrees as one of arrays. Leaves that are no arrays are passed as they are.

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


def _with_own_shardings(subject: Traced) -> Traced:
    """If the function is one `jit`, its shardings are those of the program, and no constraints."""
    jaxpr = opened(subject.jaxpr)[0]
    if len(jaxpr.eqns) != 1 or "in_shardings" not in jaxpr.eqns[0].params:
        return subject
    (eqn,) = jaxpr.eqns
    variables = map(id, [*eqn.invars, *eqn.outvars])
    shardings = given_shardings([*eqn.params["in_shardings"], *eqn.params["out_shardings"]])
    asked = dict(zip(variables, shardings, strict=True))
    inputs = [
        replace(each, sharding=each.sharding or asked.get(id(var)))
        for each, var in zip(subject.inputs, jaxpr.invars, strict=True)
    ]
    return replace(subject, inputs=inputs, out_shardings=[asked.get(id(v)) for v in jaxpr.outvars])


def _traced(flat: _Flat, what: str) -> Any:
    try:
        return jax.make_jaxpr(lambda *arrays: flat(*arrays))(*flat.arrays)
    except Exception as error:
        raise CannotCheck(f"{what} raised {account_of(error)}") from None


def traced_subject(call: Call) -> Traced:
    """The subject for a function and its arguments. Raises `CannotCheck`."""
    flat = _Flat(call.fn, call.args)
    jaxpr = _traced(flat, "the function")
    inputs = list(map(Input.of, flat.arrays))
    subject = _with_own_shardings(Traced(jaxpr, inputs, flat.paths))
    is_jitted = subject.out_shardings is not None
    subject.native = flat if is_jitted else jax.jit(lambda *arrays: flat(*arrays))
    if call.reference is not None:
        other = _Flat(call.reference, call.args)
        subject.reference = Traced(_traced(other, "the reference"), inputs, other.paths)
    return subject


def subject_of(call: Call) -> Subject | None:
    """For `check` in the user's own process."""
    leaves = jax.tree.leaves(call.args)
    if any(type(each).__module__.startswith("torch") for each in leaves):
        return None
    return traced_subject(call)


def describe() -> Description:
    devices = tuple(Device(each.id, each.process_index) for each in jax.devices())
    return Description("jax", jax.__version__, jax.default_backend(), devices, frozenset())


@contextlib.contextmanager
def _devices_settled() -> Iterator[None]:
    """Lets a program ask for CPU devices as it would on its own, though they exist already."""
    update = jax.config.update

    def update_others(name: str, value: Any) -> None:
        if name not in ("jax_num_cpu_devices", "jax_platforms", "jax_platform_name"):
            update(name, value)

    jax.config.update = update_others
    try:
        yield
    finally:
        jax.config.update = update


def use_defaults(backend: Backend) -> None:
    """Undoes what the adapter sets for cases: a user's program expects JAX's own defaults."""
    x64 = os.environ.get("JAX_ENABLE_X64", "").lower() in ("1", "true", "t", "yes", "y", "on")
    jax.config.update("jax_enable_x64", x64)
    partitioner = backend.describe().settings["partitioner"][0]
    jax.config.update("jax_use_shardy_partitioner", partitioner == "shardy")


def load(backend: Backend, target: Mapping[str, Any]) -> Subject:
    use_defaults(backend)
    with _devices_settled():
        return traced_subject(built_call(target))
