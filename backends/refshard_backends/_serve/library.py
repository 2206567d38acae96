"""Serving a ``library`` request, and giving `check` the subject of a library call."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Mapping
from typing import Any

from refshard_backends._protocol.backend import Backend
from refshard_backends._protocol.library import Library
from refshard_backends._protocol.subject import CannotCheck, Subject
from refshard_backends._protocol.wire import Message

# For a backend, the module whose ``library(backend)`` gives its `Library`.
_LIBRARIES = {
    "jax": "refshard_backends._jax.library.library",
    "shardy": "refshard_backends._jax.library.library",
    "torch": "refshard_backends._torch.check.library",
}


@functools.cache
def _library_of(backend: Backend) -> Library:
    name = backend.describe().name
    if name not in _LIBRARIES:
        raise CannotCheck(f"the backend {name} has no library; choose {' or '.join(_LIBRARIES)}")
    library: Library = importlib.import_module(_LIBRARIES[name]).library(backend)
    return library


def load(backend: Backend, target: Mapping[str, Any]) -> Subject:
    return _library_of(backend).subject(target["id"], target["screening"])


def serve_library(backend: Backend, request: Message) -> Message:
    try:
        if request["action"] not in ("catalogue", "draw", "describe", "smaller"):
            raise CannotCheck(f"the worker knows no action {request['action']!r}")
        result = getattr(_library_of(backend), request["action"])(*request["arguments"])
    except CannotCheck as error:
        return {"type": "unsupported", "limit": str(error)}
    return {"type": "answer", "facts": {"result": result}}
