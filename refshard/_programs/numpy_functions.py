"""NumPy's functions with the keywords and the results that they have in ``jax.numpy``."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from refshard._core.computed import as_jax_array
from refshard._core.errors import ShardingError
from refshard._core.host_view import HostView, plain
from refshard._core.mesh import Mesh
from refshard._core.placement import device_put
from refshard._core.sharding import whole_on
from refshard._per_device.lockstep import current_seat
from refshard._programs.narrowing import is_narrow_call, narrowed
from refshard._programs.propagation import common_mesh
from refshard._programs.results import sharded_among, sharded_result


def _copied(args: tuple[Any, ...], kwargs: dict[str, Any], narrows: bool) -> Any:
    """``np.array``, which tells no sharded array that it is called. The copy lies as its source."""
    copy = np.array(*args, **{**kwargs, "copy": True})
    if narrows and copy.dtype.kind in "iu" and (narrowed(copy) != copy).any():
        raise ShardingError("USE-1", "an integer needs over 32 bits; give dtype=int64")
    return sharded_result("elementwise", args[:1], {}, copy, None)


def _finished(result: Any, narrows: bool, target: Any, mesh: Mesh | None) -> Any:
    """A result that has no sharding yet, and no ``target``, lies whole on the operands' mesh."""
    if type(result) in (list, tuple):
        return type(result)(_finished(each, narrows, target, mesh) for each in result)
    if not isinstance(result, np.ndarray | np.generic | HostView):
        return result
    result = narrowed(result) if narrows else result
    made = as_jax_array(result)
    if target is not None:
        return device_put(made, target)
    if mesh and mesh.axis_names and not (isinstance(result, HostView) or current_seat.get()):
        made._sharding = whole_on(mesh)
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
        narrows = is_narrow_call(args, kwargs)
        if function is np.argsort and not {"kind", "stable"} & set(kwargs):
            kwargs["kind"] = "stable"
        if function in (np.array, np.asarray):
            result = _copied(args, kwargs, narrows)
        elif target is None:
            result = function(*args, **kwargs)
        else:  # no rule of Explicit mode is asked, so none refuses
            result = function(*plain(args), **kwargs)
        return _finished(result, narrows, target, common_mesh(list(sharded_among(args)), False))

    if isinstance(function, np.ufunc):
        methods = "reduce", "accumulate", "outer"
        vars(call).update({name: as_in_jax(getattr(function, name)) for name in methods})
    return call
