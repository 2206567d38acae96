"""A call as Python source. The worker runs the very text that the call's script holds."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
from numpy.typing import NDArray

from refshard_backends._jax.library.call import Call, Spec, counting, fitted
from refshard_backends._jax.library.vocabulary import MODULES, namespace

_HEAD = """\
import jax
import jax.numpy as jnp
{imports}import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy import inf, nan

jax.config.update("jax_num_cpu_devices", {count})
mesh = Mesh(np.array(jax.devices()[:{count}]).reshape({sizes}), {names})


def constrain(x, spec):
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))
"""
_TAIL = """\
placed = [jax.device_put(x, NamedSharding(mesh, spec)) for x, spec in zip(inputs, specs)]
one_device = jax.jit(lambda *xs: run(*xs, constrain=lambda x, spec: x))(*inputs)
sharded = jax.jit(run, out_shardings=out_shardings)(*placed)
for result, right in zip(sharded, jax.device_get(one_device)):
    for shard in result.addressable_shards:
        if right.dtype.kind in "fc":
            tolerance = 1e-5 * np.max(abs(right), where=np.isfinite(right), initial=1)
            np.testing.assert_allclose(shard.data, right[shard.index], 0, tolerance)
        else:
            np.testing.assert_array_equal(shard.data, right[shard.index])
"""


def _spec_source(spec: Spec) -> str:
    entries = (axes[0] if len(axes) == 1 else axes or None for axes in spec)
    return f"P({', '.join(map(repr, entries))})"


def _function_source(call: Call) -> str:
    head = "@jax.vmap\n" if call.vmap else ""
    return f"{head}def f({', '.join(call.names)}):\n    return {ast.unparse(call.tree())}\n"


def defined(text: str, name: str, **given: Any) -> Any:
    """The function that some source defines. `parse_call` vets the expression in it."""
    scope = {**namespace(), **given}
    exec(text, scope)  # noqa: S102
    return scope[name]


def result_types(call: Call) -> Any:
    """What the expression returns, as a tree of shapes and dtypes."""
    function = defined(_function_source(call), "f")
    return jax.eval_shape(function, *(each.array() for each in call.operands))


@dataclass(frozen=True)
class Source:
    """``text`` defines ``run(*inputs, constrain)``. The specs are those that `jit` can take."""

    call: Call
    text: str
    inputs: Sequence[NDArray[Any]]
    in_specs: Sequence[Spec]
    out_specs: Sequence[Spec | None]

    def script(self) -> str:
        """It fails if the two sides differ."""
        names, sizes = zip(*self.call.mesh, strict=True)
        used = {name.rpartition(".")[0] for name in self.call.functions()}
        imports = "".join(
            f"import {each}\n" for each in MODULES if each in used and "scipy" in each
        )
        head = _HEAD.format(imports=imports, count=math.prod(sizes), sizes=sizes, names=names)
        outs = (
            "None" if spec is None else f"NamedSharding(mesh, {_spec_source(spec)})"
            for spec in self.out_specs
        )
        lines = [
            "inputs = [",
            *(f"    np.array({x.tolist()}, {x.dtype.name!r})," for x in self.inputs),
            "]",
            f"specs = [{', '.join(map(_spec_source, self.in_specs))}]",
            f"out_shardings = [{', '.join(outs)}]",
        ]
        data = re.sub(r"\b(nan|inf)j", r"complex(0, \1)", "\n".join(lines))
        return "\n\n".join([head, self.text, f"{data}\n{_TAIL}"])


def source_of(call: Call) -> Source:
    """Raises whatever JAX raises for a call that does not trace."""
    names, arguments = call.names, ", ".join(call.names)
    inputs, specs = [x.array() for x in call.operands], [x.spec for x in call.operands]
    returned = result_types(call)
    shapes = [each.shape for each in jax.tree.leaves(returned)]
    steps = [f"results = jax.tree.leaves(f({arguments}))"]
    if call.wrt:
        if not isinstance(returned, jax.ShapeDtypeStruct):
            raise TypeError("a gradient needs an expression that gives one array")
        varied = ", ".join(names[at] for at in call.wrt)
        steps = [
            f"_, pullback = jax.vjp(lambda {varied}: f({arguments}), {varied})",
            "results = list(pullback(cotangent))",
        ]
        names.append("cotangent")
        inputs.append(counting(returned.shape, returned.dtype))
        specs.append(fitted(call.cotangent, returned.ndim))
        shapes = [inputs[at].shape for at in call.wrt]
    for at, (name, x) in enumerate(zip(names, inputs, strict=True)):
        if not call.divides(specs[at], x.shape):
            steps.insert(0, f"{name} = constrain({name}, {_spec_source(specs[at])})")
            specs[at] = ()
    outs = [None if call.out is None else fitted(call.out, len(shape)) for shape in shapes]
    for at, (spec, shape) in enumerate(zip(outs, shapes, strict=True)):
        if spec is not None and not call.divides(spec, shape):
            steps.append(f"results[{at}] = constrain(results[{at}], {_spec_source(spec)})")
            outs[at] = ()
    body = "".join(f"    {step}\n" for step in [*steps, "return results"])
    run = f"def run({', '.join([*names, 'constrain=constrain'])}):\n{body}"
    return Source(call, f"{_function_source(call)}\n\n{run}", inputs, specs, outs)
