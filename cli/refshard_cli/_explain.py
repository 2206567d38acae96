"""`refshard explain`."""

from __future__ import annotations

from typing import Annotated, Any, cast

import typer

import refshard as rs
from refshard_cli import _pasted
from refshard_cli._errors import CommandError


def explain(
    text: Annotated[str, typer.Argument(metavar="TEXT|FILE|-", show_default=False)],
    mesh: _pasted.Mesh = None,
    shape: _pasted.Shape = None,
    dtype: _pasted.Dtype = None,
    device: Annotated[
        int | None, typer.Option(metavar="N", help="Show one device's slice.")
    ] = None,
    value: _pasted.Which = None,
    uneven: _pasted.Uneven = None,
    svg: _pasted.Svg = None,
    as_json: _pasted.Json = False,
) -> None:
    """Say what a sharding means, and draw it.

    Paste it as HLO, Shardy, JAX, pmap, TensorFlow or torch printed it, alone or in its line.
    Given a whole HLO or StableHLO dump, list the sharded values.

    \b
    Examples:
      refshard explain '{devices=[2,1,4]<=[4,2]T(1,0)}' --shape 8x8x8
      refshard explain "P(('x','y'), None)" --mesh x=2,y=4 --shape 16x8 --device 3
      refshard explain '(Shard(0), Partial(sum))' --mesh 2x4 --svg blocks.svg
      refshard explain module.mlir --value %arg0
    """
    source = _pasted.text_of(text)
    answer = rs.explain(
        source, mesh, shape, dtype, device=device, value=value, uneven=cast(Any, uneven)
    )
    if svg is not None:
        if not isinstance(answer, rs.Explanation):
            raise CommandError("--svg draws one sharding; pick it with --value")
        _pasted.write_svg(svg, answer.svg(), [text])
        if str(svg) == "-":
            return
    if as_json:
        _pasted.show_json(answer.to_json())
    else:
        print(answer.text(_pasted.width(), _pasted.colour(), _pasted.unicode()))
