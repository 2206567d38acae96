"""`jit`: a call with its arguments and results placed. Nothing is traced or compiled."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from refshard._core.array import ShardedArray
from refshard._core.aval import ShapeDtypeStruct, call_signature, typeof
from refshard._core.computed import as_jax_array
from refshard._core.context import get_mesh
from refshard._core.device import Device
from refshard._core.errors import ShardingError, listing, wrong_type
from refshard._core.host_view import HostView
from refshard._core.limits import as_integers
from refshard._core.placement import as_sharding, device_put
from refshard._core.sharding import NamedSharding, SingleDeviceSharding, whole_on
from refshard._core.spec import AUTO, UNSPECIFIED
from refshard._core.tree import Path, leaves_by_path, path_text, tree_map, with_settings
from refshard._per_device.lockstep import current_seat
from refshard._per_device.weak import is_weak, weak
from refshard._programs.constraints import constrained
from refshard._programs.control import own_copy
from refshard._programs.numpy_functions import as_in_jax
from refshard._programs.propagation import common_mesh
from refshard._programs.results import inside_jit

_Keys = set[int | str]  # of arguments: positions, and names
_Numbers = int | Iterable[int] | None
_Names = str | Iterable[str] | None

_asarray = as_in_jax(np.asarray)


def _chosen(fun: Callable[..., Any], numbers: _Numbers, names: _Names, what: str) -> _Keys:
    """The arguments that an option picks. If it gives only numbers or names, the others follow."""
    listed = [] if numbers is None else numbers if isinstance(numbers, Iterable) else [numbers]
    keys: _Keys = {
        *as_integers(listed, what),
        *([names] if isinstance(names, str) else names or ()),
    }
    if not keys or (numbers is not None and names is not None):
        return keys
    try:
        parameters = inspect.signature(fun).parameters.values()
    except ValueError:  # a built-in function
        return keys
    for position, each in enumerate(parameters):
        if each.kind is each.POSITIONAL_OR_KEYWORD and keys & {position, each.name}:
            keys |= {position, each.name}
    return keys


def _is_open(target: Any) -> bool:
    return target is None or target is UNSPECIFIED or isinstance(target, AUTO)


def _check_numeric(leaf: Any, what: str) -> None:
    if isinstance(leaf, str | bytes):
        raise wrong_type(what, "an array or a number, unless it is static", leaf)


def _placed(leaf: Any, home: NamedSharding) -> Any:
    """A new array, which outlives a donation. It lies as ``leaf`` does, or else at ``home``."""
    if is_weak(leaf):
        return device_put(_asarray(leaf), home)
    if not isinstance(leaf, ShardedArray):
        leaf = device_put(leaf, None if isinstance(leaf, HostView) else home)
    return as_jax_array(leaf)


def _argument(home: NamedSharding, path: Path, leaf: Any, target: Any) -> Any:
    what = f"args{path_text(path)}"
    _check_numeric(leaf, what)
    if _is_open(target):
        return weak(leaf) if is_weak(leaf) else _placed(leaf, home)
    wanted = as_sharding(target)
    is_committed = isinstance(leaf, ShardedArray) and leaf.committed
    if is_committed and not leaf.sharding.is_equivalent_to(wanted, leaf.ndim):
        raise ShardingError(
            "JIT-1",
            f"{what} lies as {leaf.sharding}, but in_shardings says {wanted}; "
            "move it with device_put first",
        )
    return as_jax_array(device_put(leaf, wanted))


def _result(home: NamedSharding, path: Path, leaf: Any, target: Any) -> Any:
    _check_numeric(leaf, f"output{path_text(path)}")
    return _placed(leaf if _is_open(target) else constrained(leaf, target, "reject"), home)


def _home(leaves: list[Any]) -> NamedSharding:
    """Where a value goes that says nothing: whole, on the arguments' mesh or the current one."""
    mesh = common_mesh(leaves)
    if not get_mesh().empty and (mesh is None or not mesh.axis_names):
        mesh = get_mesh()
    return SingleDeviceSharding(Device(0)) if mesh is None else whole_on(mesh)


def _call(
    fun: Callable[..., Any], args: Any, kwargs: Any, static: _Keys, into: Any, out_of: Any
) -> Any:
    dynamic = tuple(arg for position, arg in enumerate(args) if position not in static)
    named = {name: arg for name, arg in kwargs.items() if name not in static}
    if named and not _is_open(into):
        raise ShardingError(
            "JIT-1", f"in_shardings is for positional arguments; pass {listing(named)} by position"
        )

    def run(dynamic: Any, named: Any) -> Any:
        rest = iter(dynamic)
        given = [arg if position in static else next(rest) for position, arg in enumerate(args)]
        return fun(*given, **{**kwargs, **named})

    if current_seat.get():  # per-device code has only its own blocks
        return run(*own_copy((dynamic, named)))
    place = functools.partial(_argument, _home(list(leaves_by_path((dynamic, named)).values())))
    dynamic = with_settings(place, dynamic, into, "in_shardings")
    named = with_settings(place, named, None, "in_shardings")
    token = inside_jit.set(True)
    try:
        output = run(dynamic, named)
    finally:
        inside_jit.reset(token)
    home = _home(list(leaves_by_path((dynamic, named)).values()))
    return with_settings(functools.partial(_result, home), output, out_of, "out_shardings")


def jit(
    fun: Callable[..., Any] | None = None,
    /,
    *,
    in_shardings: Any = UNSPECIFIED,
    out_shardings: Any = UNSPECIFIED,
    static_argnums: _Numbers = None,
    static_argnames: _Names = None,
    donate_argnums: _Numbers = None,
    donate_argnames: _Names = None,
    keep_unused: bool = False,
    device: Device | None = None,
    backend: str | None = None,
    inline: bool = False,
    compiler_options: Any = None,
) -> Callable[..., Any]:
    """Makes ``fun`` a function from sharded arrays to sharded arrays. It runs at every call.

    ``in_shardings`` and ``out_shardings`` are pytrees of shardings or specs, or prefixes of them;
    None leaves a choice open. Static arguments reach ``fun`` as they are, and donated
    `ShardedArray`s are deleted. The results go to ``device``, if one is given. The other options
    are for JAX's compiler, and change nothing. Without ``fun``, it returns a decorator.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        if not callable(function):
            raise wrong_type("jit's first argument", "a function", function)
        static = _chosen(function, static_argnums, static_argnames, "static_argnums")
        donated = _chosen(function, donate_argnums, donate_argnames, "donate_argnums")
        if both := sorted(static & donated, key=str):
            raise ShardingError("JIT-1", f"{listing(both)} is both static and donated; choose one")
        signatures: set[Hashable] = set()

        @functools.wraps(function, updated=())
        def jitted(*args: Any, **kwargs: Any) -> Any:
            arguments: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
            fixed, given_up = (
                {key + len(args) if isinstance(key, int) and key < 0 else key for key in keys}
                for keys in (static, donated)
            )
            results = out_shardings if device is None else device
            output = _call(function, args, kwargs, fixed, in_shardings, results)
            signatures.add(call_signature(arguments, fixed))
            # As in JAX, only the outermost program takes its arguments' buffers.
            if not (inside_jit.get() or current_seat.get()):
                for leaf in leaves_by_path([arguments.get(key) for key in given_up]).values():
                    if isinstance(leaf, ShardedArray):
                        leaf.delete()
            return output

        vars(jitted).update(_cache_size=signatures.__len__, clear_cache=signatures.clear)
        return jitted

    return decorate if fun is None else decorate(fun)


def eval_shape(fun: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A `ShapeDtypeStruct` for each result. ``fun`` does run, on zeros for each such argument."""

    def stand_in(leaf: Any) -> Any:
        if not isinstance(leaf, ShapeDtypeStruct):
            return leaf
        zeros = np.zeros(leaf.shape, leaf.dtype)
        return zeros if leaf.sharding is None else device_put(zeros, leaf.sharding)

    def described(leaf: ShardedArray) -> ShapeDtypeStruct:
        sharding = typeof(leaf).sharding if leaf.sharding.mesh.explicit_axes else None
        return ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    args, kwargs = tree_map(stand_in, (args, kwargs))
    with np.errstate(all="ignore"):
        return tree_map(described, jit(fun)(*args, **kwargs))


def block_until_ready(x: Any) -> Any:
    """The pytree as it is, since the model computes at once. A deleted array is refused."""
    for leaf in leaves_by_path(x).values():
        if isinstance(leaf, ShardedArray):
            leaf.block_until_ready()
    return x
