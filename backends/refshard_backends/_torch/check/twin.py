"""A copy of a user's function with all that it reaches, in which each tensor is converted.

A training step reaches its module, optimiser and data through arguments, closures and globals.
Running a copy leaves the user's own untouched, and a copy of whole tensors, less the hooks that
`parallelize_module` and `fully_shard` add, is the same program on one device.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import distribute_tensor

from refshard_backends._record.target import is_users
from refshard_backends._torch.check.fsdp import follow_policy

_STATEFUL = (
    *(torch.nn.Module, torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler),
    types.SimpleNamespace,
)
_TENSOR_HOOKS, _FSDP_HOOKS = "torch.distributed.tensor", "torch.distributed.fsdp"
_COMPOSABLE = "__composable_api"  # begins the attributes in which `fully_shard` keeps its state


def distribute_now(*arguments: Any, **options: Any) -> Any:
    """`distribute_tensor`, looked up at each call, so that a run can put another in its place."""
    return torch.distributed.tensor.distribute_tensor(*arguments, **options)


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _holds_state(value: Any) -> bool:
    """Other objects, such as meshes, files and loggers, are shared with the copy."""
    if isinstance(value, type | types.ModuleType) or not hasattr(value, "__dict__"):
        return False
    if isinstance(value, _STATEFUL):
        return True
    if type(value).__module__.startswith("torch."):
        return False
    methods = (each for each in vars(type(value)).values() if inspect.isfunction(each))
    return dataclasses.is_dataclass(value) or any(is_users(m.__code__.co_filename) for m in methods)


class Twin:
    """``tensors`` has each converted tensor by the path at which it was first met.

    The copy is neither compiled nor fully sharded. On ``one_device`` it is not parallel either.
    """

    def __init__(self, convert: Callable[[Any], Any], one_device: bool) -> None:
        self._convert, self._one_device = convert, one_device
        self._copies: dict[int, tuple[Any, Any]] = {}  # with the original, to keep its id taken
        self.tensors: dict[str, Any] = {}
        self.optimisers: list[Any] = []  # the originals
        self.fully_sharded: list[tuple[Any, Any]] = []  # each original, and its copy
        self.is_compiled = self.has_local_code = False

    def _keep(self, original: Any, made: Any) -> Any:
        self._copies[id(original)] = original, made
        return made

    def of(self, value: Any, path: str) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if isinstance(value, torch.Tensor):
            while path in self.tensors:
                path += "'"
            self.tensors[path] = self._keep(value, self._convert(value))
            return self.tensors[path]
        if isinstance(value, dict):
            return self._dict(value, lambda key: f"{path}[{key!r}]")
        if isinstance(value, list | tuple) and not isinstance(value, torch.Size):
            items = [self.of(each, f"{path}[{at}]") for at, each in enumerate(value)]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return self._keep(value, copy.copy(value))
            return self._keep(value, getattr(value, "_make", type(value))(items))
        if isinstance(value, weakref.ref) and isinstance(value(), _STATEFUL):
            return weakref.ref(self.of(value(), path))
        if isinstance(value, torch._dynamo.OptimizedModule):
            self.is_compiled = True
            return self.of(value._orig_mod, path)
        return self._object(value, path) if _holds_state(value) else self._callable(value, path)

    def _dict(self, value: Any, path_of: Callable[[Any], str]) -> Any:
        made = self._keep(value, copy.copy(value))
        made.clear()
        for key, each in value.items():  # an optimiser's state has tensors as keys
            name = len(made) if isinstance(key, torch.Tensor) else key
            made[self.of(key, path_of(name)) if name is not key else key] = self.of(
                each, path_of(name)
            )
        return made

    def _callable(self, value: Any, path: str) -> Any:
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self.of(value.__self__, path))
        if isinstance(value, functools.partial):
            parts = self.of((value.func, value.args, value.keywords), path)
            return functools.partial(parts[0], *parts[1], **parts[2])
        if not isinstance(value, types.FunctionType):
            return value
        if hasattr(value, "_torchdynamo_orig_callable"):
            self.is_compiled = True
            return self.of(value._torchdynamo_orig_callable, path)
        if value is distribute_tensor:
            return distribute_now
        self.has_local_code |= "local_map" in value.__qualname__
        return self._function(value)

    def _function(self, value: types.FunctionType) -> Any:
        code, own = value.__code__, is_users(value.__code__.co_filename)
        if not (own or value.__closure__):
            return value
        names, old_cells = value.__globals__, value.__closure__ or ()
        if own:
            names = self._copies.setdefault(id(names), (names, dict(names)))[1]
        cells = [self._copies.setdefault(id(c), (c, types.CellType()))[1] for c in old_cells]
        made = self._keep(value, types.FunctionType(code, names, None, None, tuple(cells)))
        vars(made).update(vars(value))
        made.__defaults__ = self.of(value.__defaults__, f"{value.__name__}'s defaults")
        made.__kwdefaults__ = self.of(value.__kwdefaults__, f"{value.__name__}'s defaults")
        for name, old, new in zip(code.co_freevars, old_cells, cells, strict=True):
            with contextlib.suppress(ValueError):  # the cell is empty
                new.cell_contents = self.of(old.cell_contents, name)
        for name in _global_names(code) if own else ():
            if name in value.__globals__ and not name.startswith("__"):
                names[name] = self.of(value.__globals__[name], name)
        return made

    def _object(self, value: Any, path: str) -> Any:
        kind: Any = type(value)
        if isinstance(value, FSDPModule):
            value.reshard()
            kind = next(each for each in kind.__mro__ if not issubclass(each, FSDPModule))
        try:
            made = self._keep(value, kind.__new__(kind))
        except TypeError:  # such as an enum
            return value
        members = ("_parameters", "_buffers", "_modules")
        names = (name for name in vars(value) if not name.startswith(_COMPOSABLE))
        for name in sorted(names, key=lambda name: name not in members):
            each = vars(value)[name]
            if name in members and isinstance(each, dict):
                vars(made)[name] = self._dict(each, lambda key: f"{path}.{key}")
            elif name in ("_forward_hooks", "_forward_pre_hooks"):
                vars(made)[name] = self.of(self._hooks(each), f"{path}.{name}")
            else:
                vars(made)[name] = self.of(each, f"{path}.{name}")
        if isinstance(value, torch.optim.Optimizer):
            self.optimisers.append(value)
        if isinstance(value, FSDPModule):
            self.fully_sharded.append((value, made))
        if isinstance(value, FSDPModule) and self._one_device:
            for name in (each for each in vars(FSDPModule) if not each.startswith("_")):
                vars(made)[name] = lambda *args, **kwargs: None
            follow_policy(value, made)
        return made

    def _hooks(self, hooks: Any) -> Any:
        origins = {key: getattr(hook, "__module__", None) or "" for key, hook in hooks.items()}
        self.has_local_code |= any(each.startswith(_TENSOR_HOOKS) for each in origins.values())
        dropped = (_FSDP_HOOKS, _TENSOR_HOOKS) if self._one_device else _FSDP_HOOKS
        return type(hooks)(
            (key, hook) for key, hook in hooks.items() if not origins[key].startswith(dropped)
        )
