"""What an array does as its whole value, read on the host. The results are NumPy's, unsharded."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from refshard._core.dtypes import Array
from refshard._core.sharding import NamedSharding

_Method = Callable[..., Any]


def _method(name: str) -> _Method:
    def method(self: HostView, *args: Any, **kwargs: Any) -> Any:
        return getattr(np.asarray(self), name)(*args, **kwargs)

    return method


def _both_sides(name: str) -> tuple[_Method, _Method]:
    return _method(f"__{name}__"), _method(f"__r{name}__")


class HostView:
    """For a class with ``__array__``. Nothing here writes: ``x += 1`` makes a new array."""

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
    __matmul__, __rmatmul__ = _both_sides("matmul")
    __and__, __rand__ = _both_sides("and")
    __or__, __ror__ = _both_sides("or")
    __xor__, __rxor__ = _both_sides("xor")
    __lshift__, __rlshift__ = _both_sides("lshift")
    __rshift__, __rrshift__ = _both_sides("rshift")
    __divmod__, __rdivmod__ = _both_sides("divmod")
    __pos__, __neg__ = map(_method, ("__pos__", "__neg__"))
    __abs__, __invert__ = map(_method, ("__abs__", "__invert__"))
    __lt__, __le__, __eq__ = map(_method, ("__lt__", "__le__", "__eq__"))
    __gt__, __ge__, __ne__ = map(_method, ("__gt__", "__ge__", "__ne__"))
    __bool__, __int__, __index__ = map(_method, ("__bool__", "__int__", "__index__"))
    __float__, __complex__, __iter__ = map(_method, ("__float__", "__complex__", "__iter__"))
    __hash__ = object.__hash__

    sum, mean, min, max, all, any = map(_method, ("sum", "mean", "min", "max", "all", "any"))
    prod, std, var, argmax, argmin = map(_method, ("prod", "std", "var", "argmax", "argmin"))
    cumsum, dot, copy, flatten = map(_method, ("cumsum", "dot", "copy", "flatten"))
    astype, reshape, ravel = map(_method, ("astype", "reshape", "ravel"))
    squeeze, transpose = map(_method, ("squeeze", "transpose"))
    item, tolist, __getitem__ = map(_method, ("item", "tolist", "__getitem__"))

    @property
    def T(self) -> Array:
        return np.asarray(self).T

    def __format__(self, style: str) -> str:
        return format(np.asarray(self), style) if style else str(self)
