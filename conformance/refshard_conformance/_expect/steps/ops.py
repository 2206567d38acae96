"""A step for each op in the model's table, and the steps that are built from them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

import refshard as rs
from refshard._internals import (
    OPS,
    UNSETTLED,
    Array,
    Axes,
    Dims,
    Op,
    Type,
    explicit_ruling,
    kind_of,
    type_of,
    widened,
)
from refshard_backends import Body, Sharding
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._case.features import EMPTY
from refshard_conformance._expect.comparison import NUMBERS
from refshard_conformance._expect.evaluation import STEPS, Evaluation, is_pending, step, whole
from refshard_conformance._ops import DESCRIPTIONS
from refshard_conformance._ops.bounds import Bounded

Operand = rs.ShardedArray | Array

_TAKE_OUT_SHARDING = ("dot_general", "einsum", "take")
_MOST_ITERATIONS = 1000


def _is_explicit(run: Evaluation) -> bool:
    return bool(run.meshes[0].explicit_axes)


def _type(array: rs.ShardedArray) -> Type:
    return type_of(array.shape, array.sharding)


def _sharding(dims: Dims, unreduced: tuple[str, ...] = ()) -> Sharding:
    return Sharding(tuple(tuple(map(str, axes)) for axes in dims), unreduced)


def _has_subnormals(array: Array) -> bool:
    if kind_of(array.dtype) not in "fc":
        return False
    sizes = abs(widened(array))
    return bool(((sizes > 0) & (sizes < float(ml_dtypes.finfo(array.dtype).tiny))).any())


def _computing(run: Evaluation, rule: str) -> None:
    run.cite("OP-1")
    run.test(rule)
    run.compare(NUMBERS)
    run.computes = True


def _evaluate(run: Evaluation, op: Op, operands: Sequence[Operand], params: Any) -> Array:
    """The op's unsharded result. A use that has no single right result makes the case invalid."""
    arrays = [whole(operand) for operand in operands]
    if any(map(is_pending, operands)) or any(map(_has_subnormals, arrays)):
        raise InvalidCase(f"{op.name} takes no unreduced operand and no subnormal number")
    (bounded,) = DESCRIPTIONS[op.name].evaluate(list(map(Bounded, arrays)), params)
    if bounded.error is not None:
        raise InvalidCase(f"{op.name} would round, overflow or leave its result unspecified")
    result = bounded.value
    _computing(run, op.rule)
    run.needs.add(f"dtype:{result.dtype}")
    run.tag(*(f"{op.name}:{edge}" for edge in DESCRIPTIONS[op.name].features(arrays, params)))
    if not result.size:
        run.tag(EMPTY)
    # An earlier op's result counts as split, since the compiler may split it.
    for number, each in enumerate(operands):
        if each.ndim and not (isinstance(each, rs.ShardedArray) and each.is_fully_replicated):
            run.tag(f"{op.name}:split-operand-{number}")
    return result


def _typed(
    run: Evaluation, op: Op, operands: Sequence[Operand], params: Any, result: Array
) -> Operand:
    """The result under the sharding that Explicit mode gives it, where that is settled."""
    placed = [each for each in operands if isinstance(each, rs.ShardedArray)]
    if len(placed) < len(operands) or len(run.meshes) > 1 or run.meshes[0].auto_axes:
        run.allow_refusal(UNSETTLED)
        return result
    shapes, shardings = [each.shape for each in placed], [each.sharding for each in placed]
    ruling = explicit_ruling(op, shapes, shardings, **params)
    run.tag(f"explicit:{ruling.rule}")
    if ruling.rule == UNSETTLED:
        run.allow_refusal(UNSETTLED)
        return result
    if ruling.dims is None:
        raise rs.ShardingError(ruling.rule, f"{op.name} has no sharding: {ruling.why}")
    run.test(ruling.rule)
    return run.place(result, _sharding(ruling.dims))


def _as_asked(run: Evaluation, value: Array, sharding: Sharding, rule: str) -> rs.ShardedArray:
    """A value that the backend computed under this sharding, so that any terms are its own."""
    may_refuse = run.may_refuse
    placed = run.place(value, sharding)
    run.may_refuse = may_refuse
    run.features -= {"unreduced:split", "unreduced:split-scalar"}
    run.test(rule)
    return placed


def _stays_unreduced(operands: Sequence[Operand], params: Any, axes: Sequence[str]) -> bool:
    """Whether the operands of an einsum split each label alike, the contracted over these axes."""
    columns: dict[int, list[Axes]] = {}
    for operand, labels in zip(operands, params["inputs"], strict=True):
        if not isinstance(operand, rs.ShardedArray):
            return False
        for label, split in zip(labels, _type(operand).dims, strict=True):
            columns.setdefault(label, []).append(split)
    contracted = [column for label, column in columns.items() if label not in params["output"]]
    return (
        all(len(set(column)) == 1 for column in columns.values())
        and all(len(column) == 2 for column in contracted)
        and {axis for column in contracted for axis in column[0]} == set(axes)
    )


def _operate(
    op: Op, run: Evaluation, *operands: Operand, out_sharding: Sharding | None = None, **params: Any
) -> Operand:
    result = _evaluate(run, op, operands, params)
    if out_sharding is None:
        return _typed(run, op, operands, params, result) if _is_explicit(run) else result
    if op.name not in _TAKE_OUT_SHARDING or not run.meshes[0].are_all_axes_explicit:
        raise InvalidCase(f"out_sharding is for {_TAKE_OUT_SHARDING}, on Explicit axes")
    run.tag(f"{op.name}:out-sharding", *[f"{op.name}:unreduced"] * bool(out_sharding.unreduced))
    pending = out_sharding.unreduced
    if pending and not (op.name == "einsum" and _stays_unreduced(operands, params, pending)):
        run.allow_refusal(UNSETTLED)
    return _as_asked(run, result, out_sharding, "OP-19" if pending else "EXPL-11")


STEPS.update({name: functools.partial(_operate, op) for name, op in OPS.items()})


@step("with_sharding_constraint")
def with_sharding_constraint(run: Evaluation, x: Operand, to: Sharding) -> Array:
    """A hint, which need not divide the shape. Only ``out`` fixes where a result lies."""
    if not run.question.jit or _is_explicit(run) or to.unreduced or to.reduced:
        raise InvalidCase("a sharding constraint needs jit and Auto axes")
    layout = run.sharding(to).layout(x.shape, "pad")
    run.note_blocks(layout)
    if any(n % ways for n, ways in zip(x.shape, layout.tiles, strict=True)):
        run.tag("with_sharding_constraint:uneven")
        if run.question.out is None:
            run.allow_refusal("OP-21")
    _computing(run, "OP-15")
    return whole(x)


@step("fori_loop")
def fori_loop(run: Evaluation, carry: Operand, *fixed: Operand, count: int, body: Body) -> Array:
    """``body`` takes the int32 iteration number, the carry and the ``fixed`` values."""
    if not 0 <= count <= _MOST_ITERATIONS or _is_explicit(run) or not run.question.jit:
        raise InvalidCase(f"a loop needs jit, Auto axes and 0 to {_MOST_ITERATIONS} iterations")
    value = whole(carry)
    for number in range(count or 1):  # even a body that never runs must be well typed
        following = whole(run.run(body.steps, [np.array(number, np.int32), value, *fixed]))
        if (following.shape, following.dtype) != (value.shape, value.dtype):
            raise InvalidCase("a loop's body must keep the shape and dtype of the carry")
        value = following if count else value
    run.tag(f"fori_loop:{('no-iteration', 'one-iteration', 'iterations')[min(count, 2)]}")
    _computing(run, "OP-16")
    return value


@step("vjp")
def vjp(run: Evaluation, cotangent: Operand, *operands: Operand, body: Body, wrt: int) -> Operand:
    """The gradient in operand ``wrt`` of the one op in ``body``, given that of its result."""
    (only,) = body.steps
    if only.op not in OPS or only.args != tuple(range(len(operands))) or is_pending(cotangent):
        raise InvalidCase("vjp takes a body of one op, on all the operands in order")
    op, params = OPS[only.op], dict(only.params)
    out_sharding = params.pop("out_sharding", None)
    primal = _operate(op, run, *operands, out_sharding=out_sharding, **params)
    weights, *primals = (Bounded(whole(each)) for each in (cotangent, *operands))
    gradient = DESCRIPTIONS[op.name].transpose(weights, primals, wrt, params).value
    operand = operands[wrt]
    run.test("OP-17")
    if not _is_explicit(run):
        return gradient
    if not (
        isinstance(operand, rs.ShardedArray)
        and isinstance(primal, rs.ShardedArray)
        and isinstance(cotangent, rs.ShardedArray)
        and cotangent.layout == primal.layout
    ):
        raise InvalidCase("on Explicit axes, the cotangent must be sharded as the result is")
    if out_sharding is None:  # the transposed op may have no rule
        run.allow_refusal(UNSETTLED)
    reduced = operand.sharding.spec.reduced
    pending = tuple(str(axis) for axis in run.meshes[0].axis_names if axis in reduced)
    if pending:
        run.tag("vjp:unreduced")
    sharding = _sharding(_type(operand).dims, pending)
    return _as_asked(run, gradient, sharding, "OP-20" if pending else "OP-17")


@step("random_bits_xor")
def random_bits_xor(
    run: Evaluation, seed: int, shape: tuple[int, ...], dtype: str, to: Sharding
) -> Array:
    """Bits drawn under a constraint, xor those that the same backend draws on one device."""
    if np.dtype(dtype).kind != "u":
        raise InvalidCase("random bits are unsigned integers")
    zeros = with_sharding_constraint(run, np.zeros(shape, dtype), to)
    run.needs.add(f"dtype:{dtype}")
    run.test("OP-18")
    return zeros
