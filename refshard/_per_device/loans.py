"""Copy on write for large blocks, so that one which a device only passes on is never copied.

Every block that per-device code receives is its own to change. A large one starts as a `Loan`: a
read-only view of memory that others share, which becomes a private copy before anything that could
write to it. NumPy has no hook for a write through ``np.asarray(block)`` or from compiled code.
Such a write is refused, so it harms nothing, and `with_loans` runs the map again on copies.
The block of an array that acts as JAX's is immutable, and so is never copied at all.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from refshard._core.computed import JaxResult
from refshard._core.dtypes import Array
from refshard._core.frozen import read_only
from refshard._core.host_view import acts_as_jax
from refshard._per_device.trace import open_traces

_Result = TypeVar("_Result")

_LARGE = 2**19  # bytes; a smaller block is copied at once
_REFUSED_WRITE = re.compile("read-only|write?able")
_METADATA = {"shape", "dtype", "ndim", "size", "nbytes", "itemsize"}


def _on_own_copy(name: str) -> Callable[..., Any]:
    return lambda self, *args: getattr(_own_copy(self), name)(*args)


class Loan(np.ndarray[Any, Any]):
    """A block that is copied when used for more than its metadata, a ufunc or a collective."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if "out" in options:
            options["out"] = tuple(map(_own_copy, options["out"]))
        if "where" in options:
            options["where"] = _to_read(options["where"])
        operands = map(_own_copy if method == "at" else _to_read, inputs)
        return getattr(ufunc, method)(*operands, **options)

    def __getattribute__(self, name: str) -> Any:
        if name in _METADATA or name.startswith("_"):
            return super().__getattribute__(name)
        return getattr(_own_copy(self), name)  # a method may write, or return a view

    def __setattr__(self, name: str, value: Any) -> None:
        _own_copy(self)
        super().__setattr__(name, value)

    __getitem__ = _on_own_copy("__getitem__")
    __setitem__ = _on_own_copy("__setitem__")
    __iter__ = _on_own_copy("__iter__")
    __repr__ = _on_own_copy("__repr__")
    __reduce_ex__ = _on_own_copy("__reduce_ex__")


def shared_by(value: object) -> Array | None:
    """The read-only array that ``value`` stands for, if it was handed over and not copied."""
    return vars(value).get("_shared") if isinstance(value, Loan | JaxResult) else None


def _to_read(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, Loan) else value


def _own_copy(value: Any) -> Any:
    if (shared := shared_by(value)) is not None and not acts_as_jax(value):
        # Unpickling is how NumPy gives an existing array new memory. Earlier views still point
        # at the old, which must therefore be kept.
        value.__setstate__((1, shared.shape, shared.dtype, False, shared.tobytes()))
        value.__dict__.update(_shared=None, _kept=shared)
    return _to_read(value)


@dataclass
class _Lender:
    willing: bool
    has_lent: bool = False


_lender: ContextVar[_Lender | None] = ContextVar("refshard_lender", default=None)


def _view(block: Array, kind: type[Array]) -> Array:
    shared = read_only(block) if block.flags.writeable else block
    view = shared.view(kind)
    vars(view)["_shared"] = shared
    return view


def handed_over(block: Array, as_jax: bool) -> Array:
    """``block`` as a device's own. It is read-only if anyone else holds it."""
    if as_jax:
        return _view(block, JaxResult)
    lender = _lender.get()
    if lender and lender.willing and block.nbytes >= _LARGE and not block.dtype.hasobject:
        lender.has_lent = True
        return _view(block, Loan)
    return block if block.flags.writeable and block.flags.c_contiguous else block.copy()


def with_loans(run: Callable[[], _Result]) -> _Result:
    """``run()`` with large blocks lent, or again without if a write to one may have failed."""
    if _lender.get():  # a nested map, which is run again with the outermost
        return run()
    lender, traces = _Lender(willing=True), [(trace, len(trace)) for trace in open_traces.get()]
    token = _lender.set(lender)
    try:
        try:
            return run()
        except (ValueError, TypeError) as error:
            if not (lender.has_lent and _REFUSED_WRITE.search(str(error))):
                raise
        for trace, length in traces:
            del trace[length:]
        lender.willing = False
        return run()
    finally:
        _lender.reset(token)
