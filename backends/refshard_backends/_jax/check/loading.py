"""From a user's function and arguments to a subject: pytrees, `jit`'s shardings and mutation."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.extend.core
import numpy as np

from refshard_backends._jax.check.arrays import Input, on_one_device, to_host, use_mesh
from refshard_backends._jax.check.eager import Eager
from refshard_backends._jax.check.flat import Flat
from refshard_backends._jax.check.limits import require_memory, require_sendable
from refshard_backends._jax.check.program import Program
from refshard_backends._jax.check.rewriting import given_shardings, opened
from refshard_backends._jax.check.seeding import inputs_for, made_positive
from refshard_backends._jax.check.traced import Traced, running
from refshard_backends._jax.program import knows_option
from refshard_backends._protocol.backend import Backend, Description, Device
from refshard_backends._protocol.subject import CannotCheck, Refused, Subject, Way
from refshard_backends._record.target import Call, account_of, built_call

# What tracing raises for a function that needs the values of its arguments.
_NEEDS_VALUES = (jax.errors.JAXTypeError, jax.errors.JAXIndexError)
_TOO_FEW_OR_MANY = re.compile(r"[Nn]umber of devices|cannot reshape array of size|device_count")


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


def _count_nans(subject: Traced, inputs: Sequence[Input]) -> int:
    subject.inputs = inputs
    with running(Way("plain")):
        results = [to_host(each) for each in subject.results(Way("plain"))]
    return sum(int(np.count_nonzero(each != each)) for each in results)


def _untraceable(flat: Flat, inputs: Sequence[Input], error: Exception) -> Eager:
    return Eager(flat, inputs, account_of(error).partition("\n")[0])


def _program(flat: Flat, jaxpr: Any) -> Program:
    require_memory([*flat.arrays, *jaxpr.out_avals])
    require_sendable(jaxpr.out_avals)
    inputs = inputs_for(flat.arrays, jaxpr)
    options = {name: x for name, x in flat.compiler_options.items() if knows_option(name, x)}
    program = Program(jaxpr, inputs, flat.paths, mesh=flat.mesh, compiler_options=options)
    if unknown := sorted(flat.compiler_options.keys() - options):
        program.notes = (f"This platform lacks the compiler options {', '.join(unknown)}.",)
    program = _with_own_shardings(program)
    # A second trace of the function could differ from this one, as when it calls NumPy's `random`.
    program.native = as_traced = jax.extend.core.jaxpr_as_fun(jaxpr)
    if options or program.out_shardings is None:
        asked = {"out_shardings": program.asked_shardings, "compiler_options": options}
        program.native = jax.jit(lambda *arrays: as_traced(*arrays), **asked)
    seeded = [n for n, each in enumerate(flat.arrays) if isinstance(each, jax.ShapeDtypeStruct)]
    inputs = list(program.inputs)
    with contextlib.suppress(Exception):  # the judge will meet the same failure, and tell it
        inputs = made_positive(inputs, seeded, functools.partial(_count_nans, program))
    program.inputs = inputs
    return program


def _reference(call: Call, inputs: Sequence[Input]) -> Subject | None:
    """It is written for one device, so it is traced with arguments that have no shardings."""
    if call.reference is None:
        return None
    flat = Flat(call.reference, call.args)
    with on_one_device():
        inputs = [*inputs[: flat.passed], *map(Input.of, flat.arrays[flat.passed :])]
        flat.arrays = [each.unplaced() for each in inputs]
        try:
            return Traced(flat.traced(), inputs, flat.paths)
        except Exception as error:  # one in NumPy, perhaps; if it is wrong, its run will say so
            return _untraceable(flat, inputs, error)


def _subject(call: Call, mesh: Any) -> Subject:
    flat = Flat(call.fn, call.args, mesh)
    subject: Eager | Program
    with contextlib.nullcontext() if mesh is None else use_mesh(mesh):
        try:
            subject = _program(flat, flat.traced())
        except _NEEDS_VALUES as error:
            subject = _untraceable(flat, inputs_for(flat.arrays, None), error)
    subject.reference = _reference(call, subject.inputs)
    return subject


def traced_subject(call: Call) -> Subject:
    """The subject for a function and its arguments. Raises `CannotCheck`.

    A function that cannot be traced as it is may need a mesh to be set: that of its arguments.
    """
    arrays = Flat(call.fn, call.args).arrays
    require_memory(arrays)
    meshes = (getattr(getattr(each, "sharding", None), "mesh", None) for each in arrays)
    mesh = next((each for each in meshes if isinstance(each, jax.sharding.Mesh)), None)
    errors = []
    for each in dict.fromkeys([None, mesh]):
        try:
            return _subject(call, each)
        except CannotCheck:
            raise
        except Exception as error:
            errors.append(error)
    raise CannotCheck(f"tracing the function raised {account_of(errors[-1])}")


def subject_of(call: Call) -> Subject | None:
    """For `check` in the user's own process."""
    leaves = jax.tree.leaves(call.args)
    if any(type(each).__module__.startswith("torch") for each in leaves):
        return None
    try:
        return traced_subject(call)
    except CannotCheck as error:
        return Refused(str(error))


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


def _xla_flags() -> set[str]:
    """Those that could change a result here."""
    idle = ("device_count", "dump", *(["_gpu_", "_tpu_"] if jax.default_backend() == "cpu" else []))
    flags = os.environ.get("XLA_FLAGS", "").split()
    return {flag for flag in flags if not any(word in flag for word in idle)}


def load(backend: Backend, target: Mapping[str, Any]) -> Subject:
    use_defaults(backend)
    flags = _xla_flags()
    try:
        with _devices_settled():
            call = built_call(target)
    except CannotCheck as error:
        if not _TOO_FEW_OR_MANY.search(str(error)):
            raise
        count = jax.device_count()
        raise CannotCheck(
            f"{error}. There are {count} devices; --devices N sets their number"
        ) from None
    if late := sorted(_xla_flags() - flags):
        raise CannotCheck(
            "the program sets XLA_FLAGS after XLA has read them; set them for the command, "
            f"as in XLA_FLAGS='{' '.join(late)}' refshard check ..."
        )
    return traced_subject(call)
