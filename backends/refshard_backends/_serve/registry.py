"""Finding a backend's class from its name."""

from __future__ import annotations

import importlib
import os
import sys
from importlib.metadata import entry_points
from types import ModuleType

from refshard_backends._protocol.backend import Backend, Unavailable

_BUILT_IN = {
    "jax": "refshard_backends._jax.backend:JaxBackend",
    "shardy": "refshard_backends._jax.shardy:ShardyBackend",
    "tensorflow": "refshard_backends._tensorflow.backend:TensorFlowBackend",
    "torch": "refshard_backends._torch.backend:TorchBackend",
    "reference": "refshard_conformance._expect.reference:ReferenceBackend",
}


def known_backends() -> dict[str, str]:
    """Each backend's name and its ``module:Class``: the built-in ones, then entry points."""
    installed = {point.name: point.value for point in entry_points(group="refshard.backends")}
    return _BUILT_IN | {name: path for name, path in installed.items() if name not in _BUILT_IN}


def _module(name: str) -> ModuleType:
    """A module by its name, or by its file: a backend under development need not be installed."""
    if name.endswith(".py"):
        if not os.path.isfile(name):
            raise Unavailable(f"there is no file {name}")
        folder, name = os.path.split(os.path.abspath(name).removesuffix(".py"))
        sys.path.insert(0, folder)
        return importlib.import_module(name)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise Unavailable(
            f"{error.name} is not installed for {sys.executable}, nor is it in {os.getcwd()}"
        ) from None


def load_backend(name: str) -> type[Backend]:
    """The class for a backend's name, or for ``module:Class`` or ``file.py:Class``."""
    known = known_backends()
    module, _, attribute = known.get(name, name).rpartition(":")
    if not (module and attribute):
        raise Unavailable(
            f"there is no backend {name!r}; choose {', '.join(known)}, or give module:Class"
        )
    if name not in known:
        sys.path.append(os.getcwd())
    found = getattr(_module(module), attribute, None)
    if found is None:
        raise Unavailable(f"{module} has no class {attribute}")
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise Unavailable(f"{attribute} is not a subclass of refshard_backends.Backend")
    return found
