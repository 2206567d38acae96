"""NumPy's functions with the keywords and the results that they have in ``jax.numpy``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from refshard._core.context import get_mesh
from refshard._core.errors import ShardingError
from refshard._core.host_view import HostView, plain
from refshard._core.machine import keeps_64_bits
from refshard._core.placement import device_put
from refshard._per_device.lockstep import current_seat
from refshard._programs.propagation import whole_on
from refshard._programs.results import ShardedResult, sharded_result

_NARROWER = {
    np.dtype(np.float64): np.float32,
    np.dtype(np.int64): np.int32,
    np.dtype(np.uint64): np.uint32,
    np.dtype(np.complex128): np.complex64,
}


def _has_64_bits(given: Any) -> bool:
    """Whether an argument is an array or a dtype of 64 bits. Python's numbers have no width."""
    if isinstance(given, list | tuple):
        return any(map(_has_64_bits, given))
    if isinstance(given, type):
        return any(given is wide.type for wide in _NARROWER)
    if isinstance(given, str):
        return any(given == wide.name for wide in _NARROWER)
    dtype = getattr(given, "dtype", given)
    return isinstance(dtype, np.dtype) and dtype in _NARROWER


def _narrowed(result: Any) -> Any:
    narrow = _NARROWER.get(result.dtype)
    return result if narrow is None else result.astype(narrow)


def _copied(args: tuple[Any, ...], kwargs: dict[str, Any], narrows: bool) -> Any:
    """``np.array``, which tells no sharded array that it is called. The copy lies as its source."""
    copy = np.array(*args, **{**kwargs, "copy": True})
    if narrows and copy.dtype.kind in "iu" and (_narrowed(copy) != copy).any():
        raise ShardingError("USE-1", "an integer needs over 32 bits; give dtype=int64")
    return sharded_result("elementwise", args[:1], {}, copy, None)


def _finished(result: Any, narrows: bool, target: Any) -> Any:
    if type(result) in (list, tuple):
        return type(result)(_finished(each, narrows, target) for each in result)
    if not isinstance(result, np.ndarray | np.generic | HostView):
        return result
    result = _narrowed(result) if narrows else result
    if target is not None:
        return device_put(result, target)
    if isinstance(result, np.generic | HostView):
        return result
    made = result.view(ShardedResult)
    if not (get_mesh().empty or current_seat.get()):
        made._sharding = whole_on(get_mesh())
    return made


def as_in_jax(function: Callable[..., Any]) -> Callable[..., Any]:
    """``function`` as ``jax.numpy`` has it. ``precision`` is for JAX's compiler."""

    @functools.wraps(function)
    def call(
        *args: Any,
        out_sharding: Any = None,
        device: Any = None,
        precision: Any = None,
        preferred_element_type: Any = None,
        **kwargs: Any,
    ) -> Any:
        if preferred_element_type is not None:
            args = tuple(
                x.astype(preferred_element_type) if isinstance(x, np.ndarray | HostView) else x
                for x in args
            )
        target = None if current_seat.get() else device if out_sharding is None else out_sharding
        narrows = not (keeps_64_bits() or _has_64_bits([*args, *kwargs.values()]))
        if function in (np.array, np.asarray):
            result = _copied(args, kwargs, narrows)
        elif target is None:
            result = function(*args, **kwargs)
        else:  # no rule of Explicit mode is asked, so none refuses
            result = function(*plain(args), **kwargs)
        return _finished(result, narrows, target)

    if isinstance(function, np.ufunc):
        methods = "reduce", "accumulate", "outer"
        vars(call).update({name: as_in_jax(getattr(function, name)) for name in methods})
    return call
