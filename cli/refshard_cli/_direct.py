"""Binding a plain command line to a command's parameters without building Typer's parser.

Building it loads Pydantic, which takes about as long as NumPy does, and `explain` is to start at
once. Whatever is not plainly right, help included, is left to Typer.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_args, get_type_hints

from typer.models import OptionInfo

_TYPES = (str, int, bool, Path)


def bound(command: Callable[..., None], words: Sequence[str]) -> dict[str, Any] | None:
    """The arguments by name. Each parameter is ``Annotated`` with one of `_TYPES`, or None."""
    options, positional = {}, []
    for name, hint in get_type_hints(command, include_extras=True).items():
        if name != "return":
            declared, info = get_args(hint)
            (kind,) = {declared, *get_args(declared)}.intersection(_TYPES)
            if isinstance(info, OptionInfo):  # under `Annotated`, its first argument is its flag
                flag = info.default if isinstance(info.default, str) else f"--{name}"
                options[flag.replace("_", "-")] = name, kind
            else:
                positional.append(name)
    arguments: dict[str, Any] = {}
    remaining = iter(words)
    try:
        for word in remaining:
            if word == "-" or not word.startswith("-"):
                arguments[positional.pop(0)] = word
            else:
                name, kind = options[word]
                arguments[name] = True if kind is bool else kind(next(remaining))
        inspect.signature(command).bind(**arguments)
    except (LookupError, StopIteration, TypeError, ValueError):
        return None
    return arguments
