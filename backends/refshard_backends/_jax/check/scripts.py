"""A few traced steps as a standalone script, for primitives that the model has no op for."""

from __future__ import annotations

import enum
from typing import Any

import jax
import jax.extend.core.primitives
import numpy as np
from jax.extend.core import Literal

from refshard_backends._jax.check.arrays import position, sharding_text
from refshard_backends._jax.check.rewriting import opened
from refshard_backends._jax.check.traced import Traced

_MOST_ELEMENTS = 4096  # that a script writes out
_HEAD = """\
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy import inf, nan

jax.config.update("jax_num_cpu_devices", {devices})
jax.config.update("jax_enable_x64", {x64})
jax.config.update("jax_use_shardy_partitioner", {shardy})
mesh = Mesh(np.array(jax.devices())[np.array({positions})], {names})

"""
_TAIL = """
placed = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(inputs, specs)]
one_device = jax.jit(lambda *xs: step(*xs, constrain=lambda x, spec: x))(*inputs)
sharded = jax.jit(step, out_shardings={out_shardings}{options})(*placed)
for result, right in zip(sharded, jax.device_get(one_device)):
    right = right.astype(complex)
    tolerance = {epsilon:.1g} * np.nanmax(abs(right), where=np.isfinite(right), initial=0)
    for shard in result.addressable_shards:
        np.testing.assert_allclose(np.complex128(shard.data), right[shard.index], 0, tolerance)
"""


class _Unwritable(Exception):
    """A parameter has no source text, as a function has none."""


def _public_name(thing: Any) -> str:
    for module in ("jax.lax", "jax.lax.linalg"):
        members = vars(jax.lax.linalg if module.endswith("linalg") else jax.lax)
        if name := next((name for name, each in members.items() if each is thing), None):
            return f"{module}.{name}"
    raise _Unwritable


def _source(value: Any) -> str:
    if isinstance(value, np.ndarray):
        if value.size > _MOST_ELEMENTS:
            raise _Unwritable
        numbers = f"{value.ravel().tolist()}, {_source(value.dtype)}"
        return f"np.array({numbers}).reshape({value.shape})"
    if isinstance(value, np.dtype):
        return f"jnp.dtype({value.name!r})"
    if isinstance(value, enum.Enum):
        return f"{_public_name(type(value))}.{value.name}"
    if isinstance(value, jax.extend.core.Primitive):
        return _public_name(value)
    if isinstance(value, tuple):
        parts = "".join(f"{_source(each)}, " for each in value).rstrip()
        return f"({parts})" if type(value) is tuple else f"{_public_name(type(value))}({parts})"
    if isinstance(value, jax.sharding.Sharding):
        return "None"  # what Explicit axes put in a type; the script's axes are Auto
    if value is None or isinstance(value, int | float | str | np.generic):
        return repr(value)
    raise _Unwritable


def _function(closed: Any) -> list[str]:
    jaxpr, consts = opened(closed)
    names = {var: f"v{number}" for number, var in enumerate(jaxpr.invars)}
    arguments = "".join(f"{name}, " for name in names.values())
    lines = [
        "def constrain(x, spec):",
        "    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))\n\n",
        f"def step({arguments}constrain=constrain):",
    ]
    names |= {var: _source(np.asarray(x)) for var, x in zip(jaxpr.constvars, consts, strict=True)}

    def read(var: Any) -> str:
        return (
            _source(np.asarray(var.val, var.aval.dtype)) if isinstance(var, Literal) else names[var]
        )

    for eqn in jaxpr.eqns:
        given = list(map(read, eqn.invars))
        if eqn.primitive.name == "sharding_constraint":
            spec = sharding_text(eqn.params["sharding"], len(eqn.outvars[0].aval.shape))
            call = f"constrain({given[0]}, {spec})"
        else:
            given += [f"{name}={_source(param)}" for name, param in eqn.params.items()]
            call = f"{_public_name(eqn.primitive)}.bind({', '.join(given)})"
        names |= {var: f"v{len(names) + at}" for at, var in enumerate(eqn.outvars)}
        results = ", ".join(names[var] for var in eqn.outvars)
        lines.append(
            f"    {f'[{results}]' if eqn.primitive.multiple_results else results} = {call}"
        )
    return [*lines, f"    return [{', '.join(map(read, jaxpr.outvars))}]\n\n"]


def script_of(subject: Traced, mesh: Any) -> str | None:
    """A script that fails if the two sides differ. None if the steps cannot be written out."""
    try:
        lines = _function(subject.jaxpr)
        lines += ["inputs = [", *(f"    {_source(x.value)}," for x in subject.inputs), "]"]
    except _Unwritable:
        return None
    specs = [
        sharding_text(x.sharding, x.value.ndim) if x.sharding else "P()" for x in subject.inputs
    ]
    outs = [
        f"NamedSharding(mesh, {sharding_text(each, len(aval.shape))})" if each else "None"
        for each, aval in zip(subject.asked_shardings, subject.jaxpr.out_avals, strict=True)
    ]
    head = _HEAD.format(
        devices=jax.device_count(),
        x64=jax.config.jax_enable_x64,
        shardy=jax.config.jax_use_shardy_partitioner,
        positions=np.vectorize(position)(mesh.devices).tolist(),
        names=mesh.axis_names,
    )
    options = dict(subject.compiler_options)
    tail = _TAIL.format(
        out_shardings=f"[{', '.join(outs)}]",
        options=f", compiler_options={options!r}" if options else "",
        epsilon=min(64 * subject.epsilon, 0.05),
    )
    return "\n".join([head, *lines, f"specs = [{', '.join(specs)}]"]) + tail
