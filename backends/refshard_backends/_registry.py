"""Finding a backend's class from its name."""

from __future__ import annotations

import importlib
import os
import sys
from importlib.metadata import entry_points

from refshard_backends._backend import Backend, Unavailable

_BUILT_IN = {
    "jax": "refshard_backends._jax.backend:JaxBackend",
    "tensorflow": "refshard_backends._tensorflow.backend:TensorFlowBackend",
    "torch": "refshard_backends._torch.backend:TorchBackend",
    "reference": "refshard_conformance._reference:ReferenceBackend",
}


def known_backends() -> dict[str, str]:
    """Each backend's name and its ``module:Class``: the built-in ones, then entry points."""
    installed = {point.name: point.value for point in entry_points(group="refshard.backends")}
    return _BUILT_IN | {name: path for name, path in installed.items() if name not in _BUILT_IN}


def load_backend(name: str) -> type[Backend]:
    """The class for a backend's name, or for ``module:Class``."""
    if ":" in name:
        path = name
        sys.path.append(os.getcwd())  # a backend under development need not be installed
    else:
        known = known_backends()
        if name not in known:
            raise Unavailable(
                f"there is no backend {name!r}; choose {', '.join(known)}, or give module:Class"
            )
        path = known[name]
    module, _, attribute = path.partition(":")
    found = getattr(importlib.import_module(module), attribute, None)
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise Unavailable(f"{path} is not a subclass of refshard_backends.Backend")
    return found
