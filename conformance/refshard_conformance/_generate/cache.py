"""The ids that a family chose for a target, kept on disk because choosing them takes a minute.

Only ids are kept: what is expected of a case is always worked out afresh. A file's name is a digest
of all that the choice depends on, the source included, so no file is ever out of date.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
from platformdirs import user_cache_path

import refshard
from refshard_conformance._case.errors import InvalidCase, SetupError
from refshard_conformance._case.ids import parse_id
from refshard_conformance._case.saved import save_text
from refshard_conformance._expect.expectation import Expectation, expect

_SUITE = Path(__file__).parents[1]
_SOURCES = (
    Path(refshard.__file__).parent,
    _SUITE.with_name("refshard_backends") / "_protocol",
    *(_SUITE / name for name in ("_case", "_ops", "_expect", "_generate")),
)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:24]


@cache
def _folder() -> Path:
    files = sorted(file for source in _SOURCES for file in source.rglob("*"))
    source = b"".join(file.read_bytes() for file in files if file.suffix in (".py", ".toml"))
    return user_cache_path("refshard") / _digest(source + np.__version__.encode())


def remembered(
    key: str, processes: tuple[int, ...], choose: Callable[[], list[Expectation]]
) -> list[Expectation]:
    """``choose()``, which ``key`` determines. A file that is damaged or missing only costs time."""
    path = _folder() / _digest(key.encode())
    with contextlib.suppress(OSError, ValueError, SetupError, InvalidCase):
        digest, _, ids = path.read_text("utf-8").partition("\n")
        if digest == _digest(ids.encode()):
            return [expect(parse_id(each), processes) for each in ids.splitlines()]
    chosen = choose()
    ids = "\n".join(each.case.id for each in chosen)
    with contextlib.suppress(OSError, SetupError):
        path.parent.mkdir(parents=True, exist_ok=True)
        save_text(path, f"{_digest(ids.encode())}\n{ids}")
    return chosen
