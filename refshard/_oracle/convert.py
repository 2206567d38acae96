"""The same Layout in another notation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refshard._core.errors import IndivisibleError, ShardingError
from refshard._core.layout import OR_UNEVEN, take_rows
from refshard._core.limits import as_rank
from refshard._notation.axes import ways
from refshard._notation.find import parse, shardings_of
from refshard._notation.parsed import ShardingList
from refshard._notation.write import notation_named, write
from refshard._oracle.report import SCHEMA, Source, chosen, findings_of
from refshard._per_device.sharding_spec import ShardingSpec


@dataclass(frozen=True)
class Conversion:
    """``text`` is the sharding in ``notation``. ``notes`` says what was assumed or dropped."""

    notation: str
    text: str
    notes: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        """What `refshard convert --json` prints."""
        fields = {"notation": self.notation, "text": self.text, "notes": list(self.notes)}
        return {"schema": SCHEMA, "kind": "conversion", **fields}

    def __str__(self) -> str:
        return self.text


def _joined(texts: list[str], notation: str) -> str:
    """Several shardings as the notation's own list, if it has one."""
    if len(texts) > 1 and notation.startswith("hlo"):
        return f"{{{', '.join(texts)}}}"
    if len(texts) > 1 and notation == "sdy":
        symbols: dict[str, str] = {}
        values = []
        for mesh, value in (text.split("\n") for text in texts):
            symbol = symbols.setdefault(mesh, f"@mesh_{len(symbols)}" if symbols else "@mesh")
            values.append(value.removeprefix("#sdy.sharding").replace("@mesh", symbol, 1))
        meshes = [mesh.replace("@mesh", symbol, 1) for mesh, symbol in symbols.items()]
        return "\n".join([*meshes, f"#sdy.sharding_per_value<[{', '.join(values)}]>"])
    return "\n".join(texts)


def convert(
    sharding: Source,
    to: str,
    mesh: Any = None,
    shape: str | Sequence[int] | None = None,
    *,
    value: int | str | None = None,
) -> Conversion:
    """Writes a sharding for jax, hlo, hlo-mesh, sdy, tensorflow, torch or pmap.

    The text is read back, and refused unless it gives every device the same box of the same term.
    Of several shardings, all are written unless ``value`` picks one.
    """
    notation, findings = notation_named(to), findings_of(sharding, mesh, shape)
    shardings = shardings_of(findings) if value is None else [chosen(findings, value, shape)]
    try:
        written = [write(each, notation) for each in shardings]
    except IndivisibleError as error:  # a conversion keeps its source's policy
        raise IndivisibleError(error.rule, error.message.replace(OR_UNEVEN, "")) from None
    notes = [note for each in shardings for note in each.assumptions]
    notes += [note for _, more in written for note in more]
    text = _joined([text for text, _ in written], notation)
    return Conversion(notation, text, tuple(dict.fromkeys(notes)))


def sharding_spec_from_hlo(text: str, ndim: int | None, num_devices: int | None) -> ShardingSpec:
    """The work of `ShardingSpec.from_hlo`."""
    parsed = parse(text)
    if isinstance(parsed, ShardingList) or parsed._roles.manual or parsed._everywhere == "manual":
        raise ShardingError(
            "PMAP-8", "a ShardingSpec describes one whole array, not a tuple or a manual value"
        )
    tiles = [ways(dim.parts) for dim in parsed._roles.dims]
    rank = len(parsed.shape or tiles) if ndim is None else as_rank(ndim)
    if rank < len(tiles):
        raise ShardingError("PMAP-7", f"{parsed} describes rank {len(tiles)}, not {rank}")
    if parsed.mesh is None and num_devices is not None:
        parsed = parse(text, {"replicas": num_devices})
    layout = parsed.layout((tiles + [1] * rank)[:rank])
    rows = np.argsort(layout.device_ids)
    return ShardingSpec.from_layout(take_rows(layout, rows, layout.device_ids[rows]))
