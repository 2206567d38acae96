"""Reading the files that users write or keep."""

from __future__ import annotations

import re
from pathlib import Path

from refshard._internals import decoded
from refshard_conformance._case.errors import SetupError

_MAX_BYTES = 2**30


def read_text(path: Path) -> str:
    """A user's file as text, with the encoding and line ends of any system."""
    data = bytearray()
    try:
        with path.open("rb") as file:  # in pieces, since a read allocates all that it asks for
            while len(data) <= _MAX_BYTES and (piece := file.read(2**20)):
                data += piece
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise SetupError(f"{path} is past the limit of 1 GiB")
    return re.sub("\r\n?", "\n", decoded(bytes(data)))
