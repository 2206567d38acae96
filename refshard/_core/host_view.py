"""What an array does as its whole value: NumPy computes it, and a hook gives it a sharding."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from refshard._core import hooks
from refshard._core.at import taken, updated
from refshard._core.dtypes import kind_of
from refshard._core.sharding import NamedSharding

_Method = Callable[..., Any]

# They read attributes alone, so they work on an array that is unreduced or deleted.
_NEED_NO_DATA = np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj
_SUMMING = frozenset(
    {
        *("sum", "nansum", "mean", "nanmean", "var", "std", "prod", "cumsum", "trace"),
        *("dot", "matmul", "rmatmul", "tensordot", "einsum", "vdot", "inner"),
    }
)


def plain(value: Any) -> Any:
    """An argument with each sharded array in it read as a NumPy array."""
    if isinstance(value, HostView):
        return np.asarray(value)
    return type(value)(map(plain, value)) if type(value) in (list, tuple) else value


def acts_as_jax(value: Any) -> bool:
    """Whether an array comes from `refshard.numpy`, `jit` or the ops and loops of ``lax``.

    Then ``x += y`` makes a new array, arithmetic stays within 32 bits, a scalar is an array too,
    and the array's blocks are such arrays as well.
    """
    return isinstance(value, HostView) and value._acts_as_jax


def as_jax_prints(array: Any) -> str:
    values = np.array2string(np.asarray(array), separator=", ", prefix="Array(")
    return f"Array({values}, dtype={array.dtype}{', weak_type=True' if array._weak_type else ''})"


def summable(name: str, args: Sequence[Any]) -> Sequence[Any]:
    """A function's arguments. JAX adds short floats up in 32 bits, where NumPy rounds each step."""

    def is_short(x: Any) -> bool:
        return hasattr(x, "astype") and x.dtype.itemsize < 4 and kind_of(x.dtype) == "f"

    return [x.astype(np.float32) if is_short(x) else x for x in args] if name in _SUMMING else args


def _computed(name: str, function: _Method, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """``name`` says which rule gives the result's sharding."""
    out_sharding = kwargs.pop("out_sharding", None)
    given: Sequence[Any] = [plain(each) for each in args]
    if name in _SUMMING and any(map(acts_as_jax, args)):
        given = summable(name, given)
    result = function(*given, **{key: plain(each) for key, each in kwargs.items()})
    out = kwargs.get("out")
    if out is None:
        return hooks.sharded_result(name, args, kwargs, result, out_sharding)
    if not isinstance(out, tuple):
        return out
    return out[0] if len(out) == 1 else result


def _method(name: str, rule: str | None = None) -> _Method:
    def method(self: HostView, *args: Any, **kwargs: Any) -> Any:
        return _computed(rule or name, getattr(np.ndarray, name), (self, *args), kwargs)

    return method


def _operator(name: str) -> _Method:
    return _method(f"__{name}__", "elementwise")


def _both_sides(name: str) -> tuple[_Method, _Method]:
    return _operator(name), _operator(f"r{name}")


def _on_host(name: str) -> _Method:
    """A method whose result is no array."""
    return lambda self, *args, **kwargs: getattr(np.asarray(self), name)(*args, **kwargs)


class HostView:
    """An array that has a ``sharding``, and on which NumPy's operators and functions work.

    It is a `ShardedArray`, or what NumPy computed from one. Nothing here writes to either.
    """

    _acts_as_jax = False
    _weak_type = False  # whether it was computed from Python numbers alone

    @property
    def sharding(self) -> NamedSharding:
        raise NotImplementedError

    __add__, __radd__ = _both_sides("add")
    __sub__, __rsub__ = _both_sides("sub")
    __mul__, __rmul__ = _both_sides("mul")
    __truediv__, __rtruediv__ = _both_sides("truediv")
    __floordiv__, __rfloordiv__ = _both_sides("floordiv")
    __mod__, __rmod__ = _both_sides("mod")
    __pow__, __rpow__ = _both_sides("pow")
    __and__, __rand__ = _both_sides("and")
    __or__, __ror__ = _both_sides("or")
    __xor__, __rxor__ = _both_sides("xor")
    __lshift__, __rlshift__ = _both_sides("lshift")
    __rshift__, __rrshift__ = _both_sides("rshift")
    __divmod__, __rdivmod__ = _both_sides("divmod")
    __pos__, __neg__, __abs__, __invert__ = map(_operator, ("pos", "neg", "abs", "invert"))
    __lt__, __le__, __eq__ = map(_operator, ("lt", "le", "eq"))
    __gt__, __ge__, __ne__ = map(_operator, ("gt", "ge", "ne"))
    __matmul__, __rmatmul__ = _method("__matmul__", "matmul"), _method("__rmatmul__", "rmatmul")
    __getitem__ = _method("__getitem__", "index")
    __hash__ = object.__hash__

    sum, mean, min, max, all, any = map(_method, ("sum", "mean", "min", "max", "all", "any"))
    prod, std, var, argmax, argmin = map(_method, ("prod", "std", "var", "argmax", "argmin"))
    cumsum, cumprod, dot, take = map(_method, ("cumsum", "cumprod", "dot", "take"))
    astype, copy, conj, clip, round = map(_method, ("astype", "copy", "conj", "clip", "round"))
    reshape, ravel, flatten, squeeze = map(_method, ("reshape", "ravel", "flatten", "squeeze"))
    transpose, swapaxes, repeat = map(_method, ("transpose", "swapaxes", "repeat"))
    diagonal, nonzero, trace = map(_method, ("diagonal", "nonzero", "trace"))

    __bool__, __int__, __index__ = map(_on_host, ("__bool__", "__int__", "__index__"))
    __float__, __complex__ = map(_on_host, ("__float__", "__complex__"))
    item, tolist, tobytes = map(_on_host, ("item", "tolist", "tobytes"))

    def __iter__(self) -> Iterator[Any]:
        whole = np.asarray(self)
        return (self[row] for row in range(len(whole))) if self._acts_as_jax else iter(whole)

    def argsort(self, *args: Any, **kwargs: Any) -> Any:
        """As in JAX, equal elements keep their order, unless an option says otherwise."""
        if len(args) < 2 and kwargs.get("kind") is None:
            kwargs.setdefault("stable", True)
        return _computed("argsort", np.ndarray.argsort, (self, *args), kwargs)

    def sort(self, *args: Any, **kwargs: Any) -> Any:
        """As in JAX, a sorted copy."""
        return _computed("sort", np.sort, (self, *args), kwargs)

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self) -> Any:
        return self.swapaxes(-1, -2)

    @property
    def at(self) -> _At:
        """As in JAX, ``x.at[index].set(values)`` is a copy of x in which those are replaced."""
        return _At(self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method == "at" and not isinstance(inputs[0], np.ndarray):
            return NotImplemented  # NumPy would write, even to a read-only array
        is_elementwise = method == "__call__" and ufunc.signature is None
        name = ufunc.__name__ if method == "__call__" else f"ufunc.{method}"
        rule = "elementwise" if is_elementwise else name
        return _computed(rule, getattr(ufunc, method), inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        undispatched = getattr(function, "_implementation", function)
        if function in _NEED_NO_DATA:
            return undispatched(*args, **kwargs)
        return _computed(function.__name__, undispatched, args, dict(kwargs))

    def __round__(self, ndigits: int | None = None) -> Any:
        number: Any = np.asarray(self)[()]
        return round(number, ndigits)

    def __format__(self, style: str) -> str:
        return format(np.asarray(self), style) if style else str(self)


def _update(combine: np.ufunc | None) -> _Method:
    def method(
        self: _At,
        values: Any,
        *,
        mode: Any = None,
        wrap_negative_indices: bool = True,
        out_sharding: Any = None,
        **hints: Any,
    ) -> Any:
        update = functools.partial(updated, combine, mode=mode, wraps=wrap_negative_indices)
        operands = self._array, self._index, values
        return _computed("at", update, operands, {"out_sharding": out_sharding})

    return method


class _At:
    """JAX's hints that indices are sorted or unique change nothing."""

    def __init__(self, array: HostView, index: Any = ...) -> None:
        self._array, self._index = array, index

    def __getitem__(self, index: Any) -> _At:
        return _At(self._array, index)

    def get(
        self,
        *,
        mode: Any = None,
        wrap_negative_indices: bool = True,
        fill_value: Any = None,
        out_sharding: Any = None,
        **hints: Any,
    ) -> Any:
        take = functools.partial(
            taken, mode=mode, wraps=wrap_negative_indices, fill_value=fill_value
        )
        return _computed("index", take, (self._array, self._index), {"out_sharding": out_sharding})

    set, add, subtract = map(_update, (None, np.add, np.subtract))
    multiply, min, max = map(_update, (np.multiply, np.minimum, np.maximum))
    mul, divide, power = map(_update, (np.multiply, np.divide, np.power))
