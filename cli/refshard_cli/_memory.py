"""`refshard memory`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

import refshard as rs
from refshard_cli import _pasted


def _dtype_option(about: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar="DTYPE", help=about)
    return option


def memory(
    model: Annotated[Path, typer.Argument(metavar="MODEL", show_default=False)],
    mesh: Annotated[
        str | None,
        typer.Option("--mesh", metavar="MESH", help="As in fsdp=8,tp=4. By default, the model's."),
    ] = None,
    rules: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Specs by name, in JSON, TOML or YAML. Repeatable."),
    ] = None,
    dtype: Annotated[str | None, _dtype_option("Count every float tensor in this dtype.")] = None,
    gradients: Annotated[bool, typer.Option("--gradients", help="Count gradients too.")] = False,
    gradient_dtype: Annotated[str | None, _dtype_option("Count gradients, in this dtype.")] = None,
    optimizer: Annotated[
        str | None, typer.Option(metavar="NAME", help="Count its state: adam, lion, momentum, ...")
    ] = None,
    optimizer_dtype: Annotated[str | None, _dtype_option("Of the optimizer's state.")] = None,
    master_dtype: Annotated[str | None, _dtype_option("Count a master copy in this dtype.")] = None,
    trainable: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="The tensors that are trained.")
    ] = None,
    limit: Annotated[
        str | None,
        typer.Option(
            "--memory", metavar="SIZE", help="Of a device, as in 80GiB. Status 1 if over."
        ),
    ] = None,
    devices: Annotated[
        int | None, typer.Option(metavar="N", help="With --memory: list the meshes that fit.")
    ] = None,
    top: Annotated[int, typer.Option(metavar="N", min=0, help="How many rows to show.")] = 12,
    svg: _pasted.Svg = None,
    as_json: _pasted.Json = False,
) -> None:
    """Say how many bytes each device holds of a whole model.

    MODEL is a safetensors file, index or folder, an Orbax checkpoint, or a lowered StableHLO dump.
    No weight is read. Activations are not counted.

    \b
    Examples:
      refshard memory llama/ --mesh fsdp=8,tp=4 --rules rules.json
      refshard memory checkpoints/1000
      refshard memory llama/ --rules rules.json --gradients --optimizer adam \\
          --devices 64 --memory 80GiB
    """
    report = rs.explain_memory(
        model,
        mesh,
        rules or None,
        dtype=dtype,
        gradients=gradient_dtype or gradients,
        optimizer=optimizer,
        optimizer_dtype=optimizer_dtype,
        master_dtype=master_dtype,
        trainable=trainable,
        memory=limit,
        devices=devices,
    )
    if svg is not None:
        _pasted.write_svg(svg, report.svg(), [model, *(rules or [])])
    if str(svg) != "-":
        if as_json:
            _pasted.show_json(report.to_json())
        else:
            print(report.text(_pasted.width(), _pasted.colour(), _pasted.unicode(), top))
    if report.fits is False:
        raise typer.Exit(1)
