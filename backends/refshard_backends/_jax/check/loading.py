"""From a user's function and arguments to a subject: pytrees, `jit`'s shardings and mutation."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from refshard_backends._jax.check.arrays import Input, to_host
from refshard_backends._jax.check.eager import Eager
from refshard_backends._jax.check.flat import Flat
from refshard_backends._jax.check.limits import require_memory, require_sendable
from refshard_backends._jax.check.program import Program
from refshard_backends._jax.check.rewriting import given_shardings, opened
from refshard_backends._jax.check.seeding import inputs_for, made_positive
from refshard_backends._jax.check.traced import Traced, running
from refshard_backends._protocol.backend import Backend, Description, Device
from refshard_backends._protocol.subject import CannotCheck, Subject, Way
from refshard_backends._record.target import Call, account_of, built_call

# What tracing raises for a function that needs the values of its arguments.
_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)


def _with_own_shardings(subject: Program) -> Program:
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


def _traced(flat: Flat) -> Any:
    return jax.make_jaxpr(lambda *arrays: flat(*arrays))(*flat.arrays)


def _count_nans(subject: Traced, inputs: Sequence[Input]) -> int:
    subject.inputs = inputs
    with running(Way("plain")):
        results = [to_host(each) for each in subject.results(Way("plain"))]
    return sum(int(np.count_nonzero(each != each)) for each in results)


def traced_subject(call: Call) -> Subject:
    """The subject for a function and its arguments. Raises `CannotCheck`."""
    flat = Flat(call.fn, call.args)
    other = Flat(call.reference, call.args) if call.reference else None
    seeded = [n for n, each in enumerate(flat.arrays) if isinstance(each, jax.ShapeDtypeStruct)]
    require_memory(flat.arrays)
    try:
        jaxpr, reference = _traced(flat), other and _traced(other)
    except Exception as error:
        if not isinstance(error, _NEEDS_VALUES) or seeded:
            raise CannotCheck(f"tracing the function raised {account_of(error)}") from None
        why = account_of(error).partition("\n")[0]
        return Eager(flat, list(map(Input.of, flat.arrays)), other, why)
    require_memory([*flat.arrays, *jaxpr.out_avals])
    require_sendable(jaxpr.out_avals)
    subject = _with_own_shardings(Program(jaxpr, inputs_for(flat.arrays, jaxpr), flat.paths))
    is_jitted = subject.out_shardings is not None
    subject.native = flat if is_jitted else jax.jit(lambda *arrays: flat(*arrays))
    if seeded:
        inputs = subject.inputs
        with contextlib.suppress(Exception):  # the judge will meet the same failure, and tell it
            inputs = made_positive(inputs, seeded, functools.partial(_count_nans, subject))
        subject.inputs = inputs
    if other is not None:
        subject.reference = Traced(reference, subject.inputs, other.paths)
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
    jax.sharding.set_mesh(None)
    partitioner = backend.describe().settings["partitioner"][0]
    jax.config.update("jax_use_shardy_partitioner", partitioner == "shardy")


def load(backend: Backend, target: Mapping[str, Any]) -> Subject:
    use_defaults(backend)
    with _devices_settled():
        return traced_subject(built_call(target))
