"""Values for arguments that are only a `ShapeDtypeStruct`: seeded, and in range."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from refshard_backends._jax.check.arrays import Input, is_inexact, is_key
from refshard_backends._jax.check.rewriting import body_of, jaxprs_in, opened

_COUNTER_BOUND = 4  # for integers that index nothing: steps, positions and masks

Sources = frozenset[int]  # the numbers of the arguments from which an integer is computed


def _limits(eqn: Any) -> Iterator[tuple[int, int]]:
    """For each operand that the step takes as an index, its number and a bound that is in range."""
    name, params = eqn.primitive.name, eqn.params
    shapes: list[tuple[int, ...]] = [getattr(var.aval, "shape", ()) for var in eqn.invars]
    if name == "gather":
        for dim in params["dimension_numbers"].start_index_map:
            yield 1, shapes[0][dim] - params["slice_sizes"][dim] + 1
    elif name.startswith("scatter"):
        for dim in params["dimension_numbers"].scatter_dims_to_operand_dims:
            yield 1, shapes[0][dim]
    elif name in ("dynamic_slice", "dynamic_update_slice"):
        sizes, first = params.get("slice_sizes") or shapes[1], len(shapes) - len(shapes[0])
        for dim, extent in enumerate(shapes[0]):
            yield first + dim, extent - sizes[dim] + 1
    elif name.startswith("ragged_dot"):  # the groups' sizes must not add up to more than the rows
        yield 2, shapes[0][0] // max(shapes[2][-1], 1) + 1
    elif name == "eq" and all(shapes):  # a one-hot encoding
        for at in (0, 1):
            if shapes[at][-1] == 1 < shapes[1 - at][-1]:
                yield at, shapes[1 - at][-1]


def _follow(closed: Any, sources: Sequence[Sources], bounds: dict[int, int]) -> list[Sources]:
    """Lowers the ``bounds`` of the arguments that reach an index; gives the results' sources."""
    jaxpr = opened(closed)[0]
    known = dict(zip(map(id, reversed(jaxpr.invars)), reversed(sources), strict=False))
    for eqn in jaxpr.eqns:
        given = [known.get(id(var), frozenset()) for var in eqn.invars]
        for operand, bound in _limits(eqn):
            bounds.update({n: min(bound, bounds.get(n, bound)) for n in given[operand]})
        inner = [_follow(body, given, bounds) for body in jaxprs_in(eqn.params.values())]
        results = inner[0] if body_of(eqn) else [frozenset().union(*given)] * len(eqn.outvars)
        for var, each in zip(eqn.outvars, results, strict=False):
            if jax.dtypes.issubdtype(getattr(var.aval, "dtype", bool), np.integer):
                known[id(var)] = each
    return [known.get(id(var), frozenset()) for var in jaxpr.outvars]


def seeded(struct: Any, number: int, bound: int) -> Input:
    rng, shape = np.random.default_rng(number), struct.shape
    sharding = struct.sharding
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        mesh = sharding.mesh
        devices = np.array(jax.devices()[: mesh.size]).reshape(mesh.axis_sizes)
        concrete = jax.sharding.Mesh(devices, mesh.axis_names, axis_types=mesh.axis_types)
        sharding = jax.sharding.NamedSharding(concrete, sharding.spec)
    if is_key(struct):
        bits = jax.eval_shape(jax.random.key_data, struct)
        return Input(rng.integers(0, 2**32, bits.shape, bits.dtype), sharding, struct.dtype._impl)
    dtype = jax.dtypes.canonicalize_dtype(struct.dtype)
    if is_inexact(dtype):  # scaled so that a product of matrices stays near 1
        real, imaginary = rng.normal(size=(2, *shape)) / math.sqrt(
            max(shape[-2:-1], default=1) or 1
        )
        values = real + 1j * imaginary if dtype.kind == "c" else real
    elif dtype == np.bool_:
        values = rng.random(shape) < 0.75
    else:  # indices repeat only if they must
        bound = max(min(bound, int(jnp.iinfo(dtype).max)), 1)
        values = rng.choice(bound, shape, replace=math.prod(shape) > bound)
    return Input(np.asarray(values).astype(dtype), sharding, weak_type=struct.weak_type)


def inputs_for(arrays: Sequence[Any], jaxpr: Any) -> list[Input]:
    """The inputs for a program's arguments, of which some may have no values."""
    bounds: dict[int, int] = {}
    if jaxpr is not None and any(isinstance(each, jax.ShapeDtypeStruct) for each in arrays):
        integers = [jax.dtypes.issubdtype(each.dtype, np.integer) for each in arrays]
        _follow(jaxpr, [frozenset([n] if i else []) for n, i in enumerate(integers)], bounds)
    return [
        seeded(each, number, bounds.get(number, _COUNTER_BOUND))
        if isinstance(each, jax.ShapeDtypeStruct)
        else Input.of(each)
        for number, each in enumerate(arrays)
    ]


def made_positive(
    inputs: Sequence[Input], seeded: Sequence[int], count_nans: Callable[[Sequence[Input]], int]
) -> list[Input]:
    """Makes those ``seeded`` inputs positive that give NaN otherwise, such as Adam's variances."""

    def with_positive(numbers: Sequence[int]) -> list[Input]:
        pairs = enumerate(inputs)
        return [replace(x, value=np.asarray(abs(x.value))) if n in numbers else x for n, x in pairs]

    def keep_needed(suspects: list[int], others: list[int]) -> list[int]:
        if count_nans(with_positive(others)) <= fewest:
            return []
        if len(suspects) == 1:
            return suspects
        first, second = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        first = keep_needed(first, others + second)
        return first + keep_needed(second, others + first)

    real = [n for n in seeded if jax.dtypes.issubdtype(inputs[n].value.dtype, np.floating)]
    if not real or not count_nans(inputs):
        return list(inputs)
    fewest = count_nans(with_positive(real))
    return with_positive(keep_needed(real, []))
