"""``jax.lax``'s loops and branches, as Python's own. ``unroll`` is for JAX's compiler."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from refshard._core.array import ShardedArray
from refshard._core.computed import as_jax_array
from refshard._core.dtypes import shape_of
from refshard._core.errors import ShardingError, listing, wrong_type
from refshard._core.limits import as_integers
from refshard._core.tree import leaves_by_path, path_text, tree_map
from refshard._core.tree_structure import tree_map as map_together
from refshard._per_device.weak import is_weak, weak
from refshard._programs.numpy_functions import as_in_jax

_NO_OPERAND: Any = object()
_stack, _split, _concatenate = map(as_in_jax, (np.stack, np.split, np.concatenate))


def own_copy(tree: Any) -> Any:
    """A copy whose arrays act as JAX's, for a function that was written for those."""

    def copied(leaf: Any) -> Any:
        if is_weak(leaf):
            return weak(leaf)
        if isinstance(leaf, np.ndarray):
            return as_jax_array(leaf.copy())
        return as_jax_array(leaf) if isinstance(leaf, ShardedArray) else leaf

    return tree_map(copied, tree)


def _shapes(carry: Any) -> dict[str, list[int]]:
    leaves = leaves_by_path(carry).items()
    return {f"carry{path_text(path)}": list(shape_of(leaf)) for path, leaf in leaves}


def _carried(before: Any, after: Any) -> Any:
    if _shapes(before) != _shapes(after):
        raise ShardingError(
            "JIT-4",
            f"a loop's body took {_shapes(before)} and returned {_shapes(after)}; "
            "it must keep the carry's structure and shapes",
        )
    return after


def _scalar(value: Any, what: str) -> Any:
    if shape_of(value):
        raise ShardingError("JIT-4", f"{what} must be a scalar, but has shape {shape_of(value)}")
    return value


def while_loop(
    cond_fun: Callable[[Any], Any], body_fun: Callable[[Any], Any], init_val: Any
) -> Any:
    """Applies ``body_fun`` to the carry for as long as ``cond_fun`` holds of it."""
    carry = init_val
    while _scalar(cond_fun(own_copy(carry)), "the loop's condition"):
        carry = _carried(carry, body_fun(own_copy(carry)))
    return carry


def fori_loop(
    lower: Any,
    upper: Any,
    body_fun: Callable[[Any, Any], Any],
    init_val: Any,
    *,
    unroll: Any = None,
) -> Any:
    """Applies ``body_fun(i, carry)`` for each i from ``lower`` up to ``upper``."""
    carry = init_val
    for turn in range(*as_integers((lower, upper), "a loop's bounds")):
        carry = _carried(carry, body_fun(weak(turn), own_copy(carry)))
    return carry


def _length(xs: Any, length: int | None) -> int:
    lengths = {shape_of(leaf)[:1] for leaf in leaves_by_path(xs).values()}
    if length is not None:
        lengths.add(as_integers([length], "length"))
    if len(lengths) != 1 or () in lengths:
        raise ShardingError(
            "JIT-4",
            "scan needs one length, from the first dimension of xs or from length, "
            f"but got [{listing(map(list, sorted(lengths)))}]",
        )
    return lengths.pop()[0]


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: Any = 1,
) -> tuple[Any, Any]:
    """Applies ``f(carry, x)``, which gives ``(carry, y)``, along the first dimension of ``xs``.

    Returns the last carry, and the ys stacked.
    """
    count = _length(xs, length)
    if not count:  # one turn on zeros tells the shapes of the ys
        zeros = tree_map(lambda x: np.zeros((1, *x.shape[1:]), x.dtype), xs)
        return init, tree_map(lambda y: y[:0], scan(f, init, zeros, 1)[1])
    carry, xs, ys = init, own_copy(xs), {}
    for turn in reversed(range(count)) if reverse else range(count):
        pair = f(own_copy(carry), tree_map(operator.itemgetter(turn), xs))
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise wrong_type("what scan's body returns", "a pair (carry, y)", pair)
        carry, ys[turn] = _carried(carry, pair[0]), pair[1]
    rows = (ys[turn] for turn in range(count))
    return carry, map_together(lambda *each: _stack(each), *rows)


def map_rows(f: Callable[[Any], Any], xs: Any, *, batch_size: int | None = None) -> Any:
    """``f`` of each row of ``xs``, stacked. ``batch_size`` changes no result."""
    return scan(lambda _, x: (None, f(x)), None, xs)[1]


def associative_scan(
    fn: Callable[[Any, Any], Any], elems: Any, reverse: bool = False, axis: int = 0
) -> Any:
    """The running results of ``fn`` along an axis, taken in order, from the end if ``reverse``."""
    slices = tree_map(lambda x: _split(x, shape_of(x)[axis], axis), elems)
    count = _length(tree_map(lambda x: np.moveaxis(x, axis, 0), elems), None)
    rows = [map_together(lambda _, each, k=k: each[k], elems, slices) for k in range(count)]
    step = -1 if reverse else 1
    totals = list(itertools.accumulate(rows[::step], fn))[::step]
    return map_together(lambda *each: _concatenate(each, axis), *totals)


def switch(
    index: Any, branches: Sequence[Callable[..., Any]], *operands: Any, operand: Any = _NO_OPERAND
) -> Any:
    """Calls branch number ``index``, clamped to those that there are. No other branch runs."""
    if not branches or not all(map(callable, branches)):
        raise wrong_type("the branches", "one function or more", branches)
    (number,) = as_integers([_scalar(index, "the index")], "the index")
    given = operands if operand is _NO_OPERAND else (*operands, operand)
    return branches[min(max(number, 0), len(branches) - 1)](*own_copy(given))


def cond(
    pred: Any,
    true_fun: Callable[..., Any],
    false_fun: Callable[..., Any],
    *operands: Any,
    operand: Any = _NO_OPERAND,
) -> Any:
    """Calls one of the two functions. The other does not run."""
    chosen = int(bool(_scalar(pred, "the predicate")))
    return switch(chosen, (false_fun, true_fun), *operands, operand=operand)
