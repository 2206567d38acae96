"""Saved JSON and TOML: reading a file against a declared schema, and writing one safely."""

from __future__ import annotations

import json
import os
import secrets
import shutil
import tomllib
from pathlib import Path
from typing import Literal, TypeVar

from pydantic import TypeAdapter, ValidationError

from refshard_conformance._case.errors import SetupError
from refshard_conformance._case.files import read_text

T = TypeVar("T")

# Plainer words than pydantic's, by its type of error.
_CAUSES = {
    "missing": "it is missing",
    "extra_forbidden": "there is no such field",
    "unexpected_keyword_argument": "there is no such field",
    "dataclass_type": "it must be a table of fields",
    "model_type": "it must be a table of fields",
    "tuple_type": "it must be a list",
    "too_short": "it must not be empty",
}


def describe_invalid(error: ValidationError) -> str:
    """The place and cause of one fault, as in "failure 2, reason: it is missing"."""
    # A misspelt field is also a missing one, and the misspelling is the better clue.
    fault = min(error.errors(), key=lambda each: each["type"] == "missing")
    parts = (f" {part + 1}" if isinstance(part, int) else f", {part:.60}" for part in fault["loc"])
    place = "".join(parts).lstrip(", ")
    message = fault["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    cause = _CAUSES.get(fault["type"], message)
    return f"{place}: {cause}" if place else cause


def load_saved(
    path: str | Path,
    schema: type[T],
    what: str,
    *,
    syntax: Literal["JSON", "TOML"] = "JSON",
    version: int | tuple[int, ...] | None = None,
) -> T:
    """Reads a file as ``schema``: a dataclass, or any other type that pydantic can check.

    Raises `SetupError` with one line: "PATH is not WHAT: PLACE: CAUSE". With ``version``, the
    file's key ``schema`` must have that value, and is left out of what is checked. Of a tuple
    of versions it must be one, and is kept.
    """
    text, refusal = read_text(Path(path)), f"{path} is not {what}"
    try:
        document = json.loads(text) if syntax == "JSON" else tomllib.loads(text)
    except ValueError as error:
        raise SetupError(f"{refusal}: it is not valid {syntax}: {error}") from None
    except RecursionError:
        raise SetupError(f"{refusal}: it is nested too deeply") from None
    if version is not None and isinstance(document, dict):
        several = isinstance(version, tuple)
        readable = version if isinstance(version, tuple) else (version,)
        found = document.get("schema") if several else document.pop("schema", None)
        reads = " or ".join(map(str, readable))
        if found is None:
            raise SetupError(f"{refusal}: it has no schema; this release reads schema = {reads}")
        if found not in readable:
            shown = f"schema {found!r:.20}" if isinstance(found, int | str) else "an odd schema"
            raise SetupError(f"{path} has {shown}; this release reads {reads}")
    try:
        return TypeAdapter(schema).validate_python(document)
    except ValidationError as error:
        raise SetupError(f"{refusal}: {describe_invalid(error)}") from None


def save_text(path: Path, text: str) -> None:
    """Writes a file whole or not at all, so that a failure leaves an older one as it was.

    Raises `SetupError`, which names the file and the cause.
    """
    data = text.encode(errors="replace")
    try:
        target = Path(os.path.realpath(path))  # a link stays a link
        writable = os.access(target, os.W_OK) and os.access(target.parent, os.W_OK)
        if path.exists() and not (path.is_file() and writable):
            path.write_bytes(data)  # a pipe, a device, or a file that cannot be replaced
        else:
            _replace(target, data)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


def _replace(path: Path, data: bytes) -> None:
    partial = path.with_name(f".refshard-{secrets.token_hex(8)}.partial")
    try:
        partial.write_bytes(data)
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
