"""Immutability for objects and arrays."""

from __future__ import annotations

from typing import Any, NoReturn, TypeVar

import numpy as np
from numpy.typing import NDArray

_Array = TypeVar("_Array", bound=NDArray[Any])


class Frozen:
    """Refuses assignment. Constructors and ``cached_property`` write to ``__dict__``."""

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable: cannot set {name!r}")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{type(self).__name__} is immutable: cannot delete {name!r}")


def read_only(array: _Array) -> _Array:
    """Locks an array that nobody else holds, and returns a view, which cannot be unlocked."""
    array.setflags(write=False)
    return array.view()


def repeated(value: Any, shape: tuple[int, ...], dtype: Any = np.int64) -> NDArray[Any]:
    """A locked array that is ``value`` everywhere, and takes the memory of one element."""
    return np.broadcast_to(read_only(np.array(value).astype(dtype)), shape)
