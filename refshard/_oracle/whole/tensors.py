"""A model, as far as its memory goes: a list of named tensors with no values."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from refshard._core.dtype_names import itemsize, known_dtype
from refshard._core.errors import ShardingError
from refshard._core.limits import MAX_AXES, Shape
from refshard._notation.parsed import ParsedSharding
from refshard._notation.transport import MAX_TEXT, decoded

MOST_BYTES = 2**60  # in a model, so that sums of them fit int64


@dataclass(frozen=True, eq=False)
class Tensor:
    """``keys`` lead to it in the model. ``sharding`` and ``logical_axes`` are what that records."""

    keys: tuple[str, ...]
    shape: Shape
    dtype: str
    sharding: ParsedSharding | None = None
    logical_axes: tuple[Any, ...] | None = None

    @property
    def name(self) -> str:
        return ".".join(self.keys)

    @property
    def spellings(self) -> tuple[str, ...]:
        """The ways in which people write its name in a rule."""
        subscripts = "".join(f"[{k if k.isdecimal() else repr(k)}]" for k in self.keys[1:])
        return self.name, self.name.replace(".", "/"), "".join(self.keys[:1]) + subscripts

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * itemsize(self.dtype)


def unreadable(path: Path, cause: str) -> ShardingError:
    return ShardingError("MODEL-1", f"cannot read {path}: {cause}")


def file_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT + 1)
    except OSError as error:
        raise unreadable(path, str(error.strerror)) from None
    if len(data) > MAX_TEXT:
        raise unreadable(path, "it is past the limit of 256 MiB for a text")
    return decoded(data)


def json_object(path: Path, text: str | bytes) -> dict[str, Any]:
    """The JSON object that is ``text``, which comes from ``path``."""
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise unreadable(path, f"its JSON is damaged or cut short ({error})") from None
    if not isinstance(document, dict):
        raise unreadable(path, "its JSON is not an object")
    return document


def stored_type(path: Path, name: str, shape: Any, dtype: Any) -> tuple[Shape, str]:
    """A shape and a dtype as a file gives them, checked."""
    extents = isinstance(shape, list) and all(type(n) is int and n >= 0 for n in shape)
    if not extents or len(shape) > MAX_AXES:
        raise unreadable(path, f"{name!r:.100} has no shape, but {shape!r:.60}")
    if not isinstance(dtype, str) or (known := known_dtype(dtype)) is None:
        raise unreadable(path, f"{name!r:.100} has the dtype {dtype!r:.40}, which is not known")
    return tuple(shape), known
