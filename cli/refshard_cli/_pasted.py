"""What the commands that need no backend share: where text comes from, and where answers go."""

from __future__ import annotations

import json
import os
import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from refshard._internals import MAX_TEXT
from refshard_cli._errors import CommandError

Mesh = Annotated[
    str | None,
    typer.Option(
        "--mesh", metavar="MESH", help="For a text that shows none: x=2,y=4, or as it was printed."
    ),
]
Shape = Annotated[
    str | None,
    typer.Option("--shape", metavar="SHAPE", help="Of the whole array: 8x16, 8,16 or (8, 16)."),
]
Dtype = Annotated[
    str | None, typer.Option("--dtype", metavar="DTYPE", help="Such as bf16, bfloat16 or int8.")
]
Uneven = Annotated[
    str | None,
    typer.Option(
        "--uneven", metavar="POLICY", help="reject, pad or nested, in place of the notation's own."
    ),
]
Which = Annotated[
    str | None,
    typer.Option("--value", metavar="N|NAME", help="Pick one sharding of a text that has several."),
]
Svg = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Also save the picture; - prints it alone.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

_PATH = re.compile(r"(?=\S*/|.*\.\w+\Z)[^(){}<>\[\]|=:\n]+")
_FOR_CHECKPOINTS = "To size a checkpoint, use `refshard memory`"


def text_of(argument: str) -> str | bytes:
    """Standard input for ``-``, the content of a file that exists, or else the argument itself."""
    # One byte more than the limit is enough for the model to refuse.
    if argument == "-":
        return sys.stdin.buffer.read(MAX_TEXT + 1)
    if os.path.isdir(argument):
        raise CommandError(f"{argument} is a directory; give one of its files. {_FOR_CHECKPOINTS}")
    if os.path.exists(argument):
        if argument.endswith(".safetensors"):
            raise CommandError(f"{argument} holds no sharding. {_FOR_CHECKPOINTS}")
        with open(argument, "rb") as file:
            return file.read(MAX_TEXT + 1)
    if _PATH.fullmatch(argument):
        raise CommandError(f"there is no file {argument[:200]}, and that is no sharding either")
    return argument


def width() -> int:
    """The terminal's columns. A pipe takes long lines, unless COLUMNS says otherwise."""
    return max(shutil.get_terminal_size((160, 24)).columns, 24)


def colour() -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    forced = os.environ.get("FORCE_COLOR", "0") not in ("", "0")
    return forced or (sys.stdout.isatty() and os.environ.get("TERM") != "dumb")


def unicode() -> bool:
    return sys.stdout.encoding.lower().startswith("utf")


def show_json(document: dict[str, Any]) -> None:
    print(json.dumps(document))


def write_svg(path: Path, picture: str, inputs: Iterable[str | Path]) -> None:
    """Prints the picture if the path is ``-``, and otherwise saves it whole or not at all."""
    if str(path) == "-":
        sys.stdout.buffer.write(f"{picture}\n".encode())
        return
    if path.exists() and any(os.path.exists(each) and path.samefile(each) for each in inputs):
        raise CommandError(f"--svg would overwrite the input, {path}")
    # This imports the whole suite, which these commands otherwise start without.
    from refshard_cli._run_options import check_writable, saving

    check_writable(path)
    with saving((path, lambda: picture)):
        pass
