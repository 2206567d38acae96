"""What tells JAX how to compile, name or differentiate a program. The model does none of that."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def named_scope(name: str) -> Iterator[None]:
    """Changes nothing: in JAX it names the ops inside. A context manager, or a decorator."""
    yield


@contextmanager
def disable_jit(disable: bool = True) -> Iterator[None]:
    """Changes nothing: `jit` runs its function at every call anyway."""
    yield


def checkpoint(fun: Callable[..., Any] | None = None, **options: Any) -> Callable[..., Any]:
    """``fun`` itself: in JAX it chooses what a gradient computes anew."""
    return functools.partial(checkpoint, **options) if fun is None else fun


remat = checkpoint


def clear_caches() -> None:
    """Does nothing, since nothing is compiled."""


def effects_barrier() -> None:
    """Returns at once, since every effect has happened."""
