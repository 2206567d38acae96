"""`refshard convert`."""

from __future__ import annotations

import sys
from typing import Annotated

import typer

import refshard as rs
from refshard_cli import _pasted
from refshard_cli._errors import printable


def convert(
    text: Annotated[str, typer.Argument(metavar="TEXT|FILE|-", show_default=False)],
    to: Annotated[
        str,
        typer.Option(
            metavar="NOTATION", help="jax, hlo, hlo-mesh, sdy, tensorflow, torch or pmap."
        ),
    ],
    mesh: _pasted.Mesh = None,
    shape: _pasted.Shape = None,
    value: _pasted.Which = None,
    as_json: _pasted.Json = False,
) -> None:
    """Write a sharding in another notation, or say what would be lost.

    The result goes to standard output, and notes on it to standard error.

    \b
    Examples:
      refshard convert '{devices=[2,1,4]<=[4,2]T(1,0)}' --to jax --mesh x=4,y=2
      refshard convert "P(('y','x'))" --to torch --mesh x=2,y=4
      refshard convert '(Shard(0), Shard(0))' --to hlo --mesh 2x4 --shape 16x8
    """
    conversion = rs.convert(_pasted.text_of(text), to, mesh, shape, value=value)
    if as_json:
        _pasted.show_json(conversion.to_json())
        return
    print(printable(conversion.text))
    sys.stdout.flush()
    for note in conversion.notes:
        print(f"note: {printable(note)}", file=sys.stderr)
