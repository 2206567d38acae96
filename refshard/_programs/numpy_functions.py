"""NumPy's functions with the keywords and the results that they have in ``jax.numpy``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from refshard._core.computed import as_jax_array
from refshard._core.errors import ShardingError
from refshard._core.host_view import HostView, plain, summable
from refshard._core.placement import device_put
from refshard._core.sharding import whole_on
from refshard._per_device.free_axes import lying
from refshard._per_device.lockstep import current_seat
from refshard._programs.narrowing import in_jax_dtype, is_narrow_call, is_weak_call, narrowed
from refshard._programs.propagation import common_mesh
from refshard._programs.results import sharded_among, sharded_result

_IN_JAX: dict[Any, Any] = {np.empty: np.zeros, np.empty_like: np.zeros_like}


def _copied(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """``np.array``, which tells no sharded array that it is called. The copy lies as its source."""
    copy = np.array(*args, **{**kwargs, "copy": True})
    if copy.dtype.kind in "iu" and is_narrow_call(args, kwargs) and (narrowed(copy) != copy).any():
        raise ShardingError("USE-1", "an integer needs over 32 bits; give dtype=int64")
    return sharded_result("array", args[:1], {"dtype": copy.dtype}, copy, None)


def _as_float(x: Any) -> Any:
    """NumPy would take the root of an int8 in float16."""
    is_short = hasattr(x, "astype") and x.dtype.kind in "biu" and x.dtype.itemsize < 2
    return x.astype(np.float32) if is_short else x


def _finished(result: Any, args: Any, kwargs: Any, target: Any, is_weak: bool) -> Any:
    """A result that has no sharding yet, and no ``target``, lies whole on the operands' mesh."""
    if type(result) in (list, tuple):
        return type(result)(_finished(each, args, kwargs, target, is_weak) for each in result)
    if not isinstance(result, np.ndarray | np.generic | HostView):
        return result
    made = as_jax_array(in_jax_dtype(result, args, kwargs))
    made._weak_type = is_weak and made.dtype.kind != "b"
    if seat := current_seat.get():
        return made if target is None else lying(seat, made, target)
    if target is not None:
        return device_put(made, target)
    mesh = None if isinstance(result, HostView) else common_mesh(list(sharded_among(args)), False)
    if mesh and mesh.axis_names:
        made._sharding = whole_on(mesh)
    return made


def as_in_jax(function: Any) -> Callable[..., Any]:
    """``function`` as ``jax.numpy`` has it. ``precision`` is for JAX's compiler."""
    function = _IN_JAX.get(function, function)
    copies = function in (np.array, np.asarray)
    keeps_weak = copies or isinstance(function, np.ufunc)
    name = getattr(function, "__name__", "")
    only_floats = isinstance(function, np.ufunc) and "l" not in "".join(function.types)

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
        target = device if out_sharding is None else out_sharding
        if function is np.argsort and not {"kind", "stable"} & set(kwargs):
            kwargs["kind"] = "stable"
        if only_floats:
            args = tuple(map(_as_float, args))
        if copies:
            result = _copied(args, kwargs)
        else:  # with a target, no rule of Explicit mode is asked, so none refuses
            result = function(*summable(name, args if target is None else plain(args)), **kwargs)
        return _finished(result, args, kwargs, target, keeps_weak and is_weak_call(args, kwargs))

    if isinstance(function, np.ufunc):
        methods = "reduce", "accumulate", "outer"
        vars(call).update({each: as_in_jax(getattr(function, each)) for each in methods})
    return call
