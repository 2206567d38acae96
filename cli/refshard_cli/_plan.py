"""`refshard plan`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated, Any, cast

import typer

import refshard as rs
from refshard._internals import count_warnings, is_checkpoint, is_module
from refshard_cli import _pasted
from refshard_cli._errors import CommandError


def _is_dump_of_model(source: str, target: str | None, mesh: str | None) -> bool:
    """Whether FROM is a program's dump. Before TO, one with a single sharding stands for that."""
    if not os.path.isfile(source):
        return False
    text = _pasted.text_of(source)
    if not is_module(text) or count_warnings(text):
        return False
    if target is None:
        return True
    found = rs.explain(text, mesh)
    return isinstance(found, rs.Listing) and len(found.shardings) > 1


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
    rules: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="For a model: how it lies now.")
    ] = None,
    to_rules: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="How it is to lie, if otherwise.")
    ] = None,
    devices_per_host: Annotated[
        int | None, typer.Option(metavar="N", help="For a model: count by host too.")
    ] = None,
    as_json: _pasted.Json = False,
) -> None:
    """Say who must send what to whom to reshard an array, or a whole model.

    FROM and TO are text in any notation, files, or - for standard input. XLA's warning of an
    involuntary full rematerialization holds both: give it, or its log, as FROM. A log with
    several such warnings gets one row for each, the costliest first.

    For a whole model, FROM is what `refshard memory` takes, or the JSON that it wrote. TO is
    another such, or else the same model under --to-mesh and --to-rules.

    \b
    Examples:
      refshard plan "P('x', None)" "P(None, 'x')" --mesh x=4 --shape 8x16 --dtype bf16
      refshard plan "P('x')" "P('d')" --mesh x=4 --to-mesh d=8 --shape 1024
      refshard plan warning.txt
      refshard plan train.log
      refshard plan llama/ --mesh fsdp=64 --rules train.json --to-mesh tp=8 --to-rules serve.json
    """
    if source == target == "-":
        raise CommandError("standard input can be only one of FROM and TO")
    limit = {} if transfers is None else {"transfers": transfers}
    is_model = rules or to_rules or devices_per_host is not None or is_checkpoint(Path(source))
    if not is_model and shape is None and (target or to_mesh):
        is_model = _is_dump_of_model(source, target, mesh)
    if is_model:
        if shape is not None or uneven is not None:
            raise CommandError("--shape and --uneven go with one array, not with a model")
        if target is None and to_mesh is None and not to_rules:
            raise CommandError("say where the model goes: with TO, --to-mesh or --to-rules")
        before = rs.explain_memory(source, mesh, rules or None, dtype=dtype)
        if target is None:
            target, to_mesh, to_rules = source, to_mesh or mesh, to_rules or rules
        try:
            after = rs.explain_memory(target, to_mesh, to_rules or None, dtype=dtype)
        except rs.ShardingError as error:
            raise CommandError(f"in the target (--to-mesh, --to-rules): {error}") from None
        move = rs.explain_move(before, after, devices_per_host=devices_per_host)
        if as_json:
            _pasted.show_json(move.to_json(device=device, **limit))
        else:
            print(move.text(_pasted.width(), _pasted.colour(), device=device, **limit))
        return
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
    if as_json:
        _pasted.show_json(answer.to_json(device=device, **limit))
    else:
        print(answer.text(_pasted.width(), _pasted.colour(), device=device, **limit))
