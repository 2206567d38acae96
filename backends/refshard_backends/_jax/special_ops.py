"""The ops that a partitioner treats specially, such as Fourier transforms and solves."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from refshard_backends._jax.ops import identity_of
from refshard_backends._jax.program import STEPS, Program, step
from refshard_backends._protocol.question import Sharding
from refshard_backends._record.params import Ints
from refshard_backends._record.program import packed


def _fft(kind: str, p: Program, x: Any, fft_rank: int, odd: bool | None = None) -> Any:
    lengths = [x.shape[axis] for axis in range(-fft_rank, 0)]
    if odd is not None:
        lengths[-1] = 2 * lengths[-1] - (1 if odd else 2)
    return p.lax.fft(x, getattr(p.lax.FftType, kind), tuple(lengths))


for _op in ("fft", "ifft", "rfft", "irfft"):
    STEPS.add(_op, functools.partial(_fft, _op.upper()))


@step("bitcast_convert_type")
def bitcast_convert_type(p: Program, x: Any, old_dtype: str, new_dtype: str) -> Any:
    return p.lax.bitcast_convert_type(x, p.stage.dtype(new_dtype))


@step("cholesky")
def cholesky(p: Program, a: Any) -> Any:
    return p.lax.linalg.cholesky(a)


@step("triangular_solve")
def triangular_solve(p: Program, a: Any, b: Any, **flags: bool) -> Any:
    return p.lax.linalg.triangular_solve(a, b, **{name: bool(on) for name, on in flags.items()})


@step("select_and_scatter_add")
def select_and_scatter_add(p: Program, source: Any, x: Any, select: str, **window: Any) -> Any:
    """JAX has no public name for it: it is what the gradient of a pooling lowers to."""
    identity = float("-inf" if select == "max" else "inf")
    pool = p.stage.function(
        "pool", 1, lambda y: p.lax.reduce_window(y, identity, getattr(p.lax, select), **window)
    )
    return p.jax.vjp(pool, x)[1](source)[0]


def _monoid(p: Program, name: str, operands: Sequence[Any]) -> tuple[Any, Any]:
    """The initial values, and the function that combines two tuples."""
    each = range(len(operands))

    def combine(a: Any, b: Any) -> Any:
        if name != "lexical_max":
            return tuple(a[i] + b[i] if name == "add" else a[i] + b[i] + 1 for i in each)
        first = a[each[-1]] > b[each[-1]]
        for i in reversed(each[:-1]):
            first = (a[i] > b[i]) | ((a[i] == b[i]) & first)
        first = p.stage.let("first", first)
        return tuple(p.lax.select(first, a[i], b[i]) for i in each)

    if name == "lexical_max":
        initial = tuple(identity_of(p, "max", x) for x in operands)
    else:
        initial = tuple(p.np.array(0 if name == "add" else -1, x.dtype) for x in operands)
    return initial, p.stage.function("combine", 2, combine)


def _results(returned: Any, operands: Sequence[Any]) -> Any:
    """JAX returns a tuple even for one operand."""
    return returned[0] if len(operands) == 1 else returned


@step("reduce")
def reduce(p: Program, *operands: Any, monoid: str, axes: Ints) -> Any:
    return _results(p.lax.reduce(operands, *_monoid(p, monoid, operands), axes), operands)


@step("variadic_reduce_window")
def variadic_reduce_window(p: Program, *operands: Any, monoid: str, **window: Any) -> Any:
    returned = p.lax.reduce_window(operands, *_monoid(p, monoid, operands), **window)
    return _results(returned, operands)


@step("variadic_sort")
def variadic_sort(p: Program, *operands: Any, dimension: int, num_keys: int) -> Any:
    return p.lax.sort(packed(operands), dimension, is_stable=True, num_keys=num_keys)


@step("with_abstract_constraint")
def with_abstract_constraint(p: Program, x: Any, to: Sharding) -> Any:
    named = p.stage.member("jax.sharding", "NamedSharding")
    return p.lax.with_sharding_constraint(x, named(p.meshes[to.mesh].abstract_mesh, p.spec(to)))
