"""`refshard plan`."""

from __future__ import annotations

from typing import Annotated, Any, cast

import typer

import refshard as rs
from refshard._internals import count_warnings
from refshard_cli import _pasted
from refshard_cli._errors import CommandError


def plan(
    source: Annotated[str, typer.Argument(metavar="FROM", show_default=False)],
    target: Annotated[str | None, typer.Argument(metavar="[TO]", show_default=False)] = None,
    mesh: _pasted.Mesh = None,
    shape: _pasted.Shape = None,
    dtype: _pasted.Dtype = None,
    to_mesh: Annotated[
        str | None, typer.Option(metavar="MESH", help="The mesh of TO, if it is another.")
    ] = None,
    device: Annotated[
        int | None, typer.Option(metavar="N", help="List only the transfers of one device.")
    ] = None,
    transfers: Annotated[
        int | None,
        typer.Option(metavar="N", help="How many transfers to list: 16, or 10,000 in JSON."),
    ] = None,
    uneven: _pasted.Uneven = None,
    as_json: _pasted.Json = False,
) -> None:
    """Say who must send what to whom to reshard an array.

    FROM and TO are text in any notation, files, or - for standard input. XLA's warning of an
    involuntary full rematerialization holds both: give it alone, as FROM. A log with several
    such warnings gets one row for each, the costliest first.

    \b
    Examples:
      refshard plan "P('x', None)" "P(None, 'x')" --mesh x=4 --shape 8x16 --dtype bf16
      refshard plan "P('x')" "P('d')" --mesh x=4 --to-mesh d=8 --shape 1024
      refshard plan warning.txt
      refshard plan train.log
    """
    if source == target == "-":
        raise CommandError("standard input can be only one of FROM and TO")
    text = _pasted.text_of(source)
    if target is None and count_warnings(text) > 1:
        if any(each is not None for each in (shape, to_mesh, device, transfers)):
            raise CommandError(
                "--shape, --to-mesh, --device and --transfers go with one warning, not with a log"
            )
        log = rs.rank_rematerializations(text, mesh, dtype, uneven=cast(Any, uneven))
        if all(each.error for each in log.warnings):
            raise CommandError(f"no warning of the log can be read: {log.warnings[0].error}")
        if as_json:
            _pasted.show_json(log.to_json())
        else:
            print(log.text(_pasted.width(), _pasted.colour()))
        return
    answer = rs.explain_reshard(
        text,
        None if target is None else _pasted.text_of(target),
        mesh,
        shape,
        dtype,
        target_mesh=to_mesh,
        uneven=cast(Any, uneven),
    )
    limit = {} if transfers is None else {"transfers": transfers}
    if as_json:
        _pasted.show_json(answer.to_json(device=device, **limit))
    else:
        print(answer.text(_pasted.width(), _pasted.colour(), device=device, **limit))
