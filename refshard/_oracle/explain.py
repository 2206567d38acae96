"""What a sharding means, in words, numbers and a picture."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from refshard._core.device import Ints
from refshard._core.errors import IndivisibleError, ShardingError, counted
from refshard._core.layout import Layout, Uneven, check_uneven, row_of
from refshard._core.limits import Shape
from refshard._core.sharding import NamedSharding
from refshard._notation.axes import factors, mesh_text, ways
from refshard._notation.find import Unreadable
from refshard._notation.meshes import counts_up
from refshard._notation.parsed import (
    NEEDS_MESH,
    Dim,
    ParsedSharding,
    changed,
    placed_ids,
    ranked,
    required_mesh,
)
from refshard._notation.scanner import shortened
from refshard._oracle.listing import Listing
from refshard._oracle.picture import Picture, device_text, layout_svg
from refshard._oracle.report import (
    SCHEMA,
    Source,
    box_text,
    chosen,
    findings_of,
    first_numbers,
    labelled,
    settled_dtype,
    size_text,
    type_text,
)
from refshard._oracle.summary import Summary

_NOTATIONS = {"hlo": "HLO", "sdy": "Shardy", "jax": "JAX", "tensorflow": "TensorFlow"}
_MOST_LISTED = 4096  # devices whose boxes `to_json` lists


class Explanation:
    """The meaning of one sharding. ``str`` gives the words and the picture; a notebook draws it.

    ``layout`` is None if nothing says how many devices there are. Without a shape, it has one
    element in each tile.
    """

    sharding: ParsedSharding
    layout: Layout | None
    device: int | None

    def __init__(self, sharding: ParsedSharding, dtype: Any, device: int | None) -> None:
        if sharding.shape is None:
            is_rank_open = sharding._roles.rank is None and sharding._roles.dims
            rank = ", and the rank may be higher" if is_rank_open else ""
            doubts = [f"No shape is given, so there are no sizes{rank}."]
            name = sharding.dtype if dtype is None else settled_dtype(dtype)[0]
        else:
            name, doubts = settled_dtype(dtype, sharding.dtype)
        if sharding.mesh is None and device is None:
            doubts.append(f"The text does not say how many devices there are; {NEEDS_MESH}.")
        self.sharding, self.device = changed(sharding, *doubts, dtype=name), device
        self._summary = Summary(self.sharding, name)
        self.layout = None
        if sharding.mesh is not None or device is not None:
            self.layout = laid_out(sharding)
        if self.layout and device is not None and row_of(self.layout, device) is None:
            raise ShardingError(
                "PARSE-3",
                f"device {device} holds nothing; the devices are "
                f"{device_text(self.layout.device_ids, 60)}",
            )

    @property
    def assumptions(self) -> tuple[str, ...]:
        return self.sharding.assumptions

    @property
    def shard_shape(self) -> Shape | None:
        """The shape of the largest shard, if the array's is known."""
        return self._summary.shard_shape

    @property
    def bytes_per_device(self) -> int | None:
        return self._summary.bytes_of(self.shard_shape)

    @cached_property
    def _picture(self) -> Picture | None:
        known = self.sharding.shape is not None
        manual = ways(self._summary.roles.manual) > 1
        remark = "Along manual axes they hold different data." if manual else ""
        return Picture(self.layout, self.device, known, remark) if self.layout else None

    def _padding(self) -> list[int]:
        """For each dimension, the room in its tiles that the array does not fill."""
        summary = self._summary
        sizes = zip(summary.shape or (), summary.shard_shape or (), summary.tiles, strict=False)
        return [shard * count - extent for extent, shard, count in sizes]

    def _dimension(self, number: int, dim: Dim) -> str:
        summary, count = self._summary, ways(dim.parts)
        over = summary.over(dim.parts, ", then ")
        text = f"split {count:,} ways{over}" if count > 1 else "not split"
        if count == 1 and over:
            text += f" (it is{over}, of size 1)"
        if summary.shape is not None and summary.shard_shape is not None:
            extent, shard = summary.shape[number], summary.shard_shape[number]
            if extent % count and self.layout:
                text += f": {extent:,} into {_uneven_sizes(self.layout, number)}"
            elif count > 1:
                text += f": {extent:,} into tiles of {shard:,}"
            else:
                text += f": all {extent:,}"
        if dim.unstacked:
            text += "; unstacked, so a device's buffer lacks this dimension"
        if dim.is_open:
            text += "; open, so the compiler may split it further"
        return text + (f"; priority {dim.priority}" if dim.priority is not None else "")

    def _roles(self) -> list[tuple[str, str]]:
        summary, roles = self._summary, self._summary.roles
        if summary.mesh is None:
            meanings = {
                "replicated": ("Replicas", "every device holds the whole array"),
                "unreduced": (
                    "Pending",
                    f"every device holds one term of a {roles.reduction}, at full shape",
                ),
                "manual": ("Manual", "every device holds an array of its own"),
            }
            return [meanings.get(self.sharding._everywhere, ("Devices", "none that has a number"))]
        copies, terms, manual = map(ways, (summary.spare, roles.unreduced, roles.manual))
        held = "the whole array" if math.prod(summary.tiles) == 1 else "each block"
        held = "the same data" if terms * manual > 1 else held
        along = summary.over(summary.spare).replace(" over", ", along", 1)
        facts = [f"{copies:,} devices hold {held}{along}" if copies > 1 else "none"]
        facts += [f"{name} must stay replicated" for name in summary.axes(roles.replicated)]
        facts += [f"{name} is marked reduced" for name in summary.axes(roles.reduced)]
        rows = [("Replicas", "; ".join(facts))]
        if terms > 1:
            pending = f"a {roles.reduction} of {terms:,} terms{summary.over(roles.unreduced)}"
            rows.append(("Pending", f"{pending}: a device holds one term, not the value"))
        if manual > 1:
            separate = f"{manual:,} separate arrays{summary.over(roles.manual)}"
            rows.append(("Manual", f"{separate}, not copies: the shape is that of each"))
        return rows

    def _sizes(self) -> list[tuple[str, str]]:
        summary, each = self._summary, self.bytes_per_device
        whole = summary.bytes_of(summary.shape)
        if each is None or whole is None:
            return []
        padding, padded = self._padding(), self.sharding.uneven == "pad"
        short = any(padding) and not padded
        shard = f"{type_text(summary.dtype, summary.shard_shape)}, {size_text(each)} on each device"
        rows = [
            ("Array", f"{type_text(summary.dtype, summary.shape)}, {size_text(whole)}"),
            ("Shard", f"at most {shard}" if short else shard),
        ]
        if any(padding) and padded:
            added = ", ".join(f"{n:,} in dim {dim}" for dim, n in enumerate(padding) if n)
            waste = each * math.prod(summary.tiles) - whole
            share = f", {waste / (waste + whole):.2%} of the buffers" if waste else ""
            rows.append(("Padding", f"{added}: {size_text(waste)} in each copy{share}"))
        else:
            rows.append(("Padding", "none, but some shards are short" if short else "none"))
        return rows

    def _device_json(self, layout: Layout, row: int) -> dict[str, Any]:
        start, stop = layout.starts[row], layout.stops[row]
        known = self.sharding.shape is not None
        return {
            "id": int(layout.device_ids[row]),
            "start": start.tolist(),
            "stop": stop.tolist(),
            "term": int(layout.term_ids[row]),
            "bytes": self._summary.bytes_of(tuple((stop - start).tolist()) if known else None),
        }

    def _replicas_of(self, layout: Layout, row: int) -> Ints:
        """The other devices with the same data. Manual axes part those with the same box."""
        summary = self._summary
        grid = [
            p for p in factors(required_mesh(self.sharding), summary.roles.placing) if p.size > 1
        ]
        ids = placed_ids(self.sharding).reshape([part.size for part in grid])
        at = np.argwhere(ids == layout.device_ids[row])[0]
        along = [slice(None) if p in summary.spare else n for p, n in zip(grid, at, strict=True)]
        same = ids[(*along, ...)]
        return np.sort(same[same != layout.device_ids[row]])

    def _device_row(self) -> list[tuple[str, str]]:
        layout = self.layout
        if not layout or self.device is None or (row := row_of(layout, self.device)) is None:
            return []
        facts = self._device_json(layout, row)
        text = f"holds {box_text(facts['start'], facts['stop'])}"
        if facts["bytes"] is None:
            text = f"holds tile {facts['start']}"
        else:
            text += f", {size_text(facts['bytes'])}"
        if layout.reduction:
            text += f", of term {facts['term']}"
        if len(others := self._replicas_of(layout, row)):
            text += f"; so {'does' if len(others) == 1 else 'do'} {device_text(others, 40)}"
        return [(f"Device {self.device}", f"{text} (marked * below)")]

    def _devices(self) -> str:
        sharding, mesh = self.sharding, required_mesh(self.sharding)
        ids = placed_ids(sharding)
        if mesh.size == 1:
            return f"device {ids[0]} alone"
        if not sharding._named:
            return f"{mesh.size:,}" + ("" if ids.max() < len(ids) else f": {device_text(ids, 40)}")
        order = "" if counts_up(ids) else f", in the order {first_numbers(ids, 16)}"
        return f"{mesh.size:,}, as mesh {mesh_text(mesh)}{order}"

    def text(self, width: int = 100, colour: bool = False, unicode: bool = True) -> str:
        """The words and the picture, for a terminal of ``width`` columns."""
        sharding = self.sharding
        notation = _NOTATIONS.get(sharding.notation, sharding.notation)
        rows = [("Sharding", f"{shortened(sharding.text, 200)} ({notation})")]
        if sharding.name:
            rows.append(("Value", sharding.name))
        if sharding.mesh:
            rows.append(("Devices", self._devices()))
        rows += [(f"Dim {n}", self._dimension(n, dim)) for n, dim in enumerate(self._summary.dims)]
        rows += self._roles() + self._sizes()
        if sharding.memory_kind and sharding.memory_kind != "device":
            rows.append(("Memory", sharding.memory_kind))
        rows += self._device_row() + [("Assumed", doubt) for doubt in self.assumptions]
        picture = self._picture.text(width, colour, unicode) if self._picture else ""
        return f"{labelled(rows, width, colour)}\n\n{picture}".rstrip()

    def svg(self) -> str:
        required_mesh(self.sharding)
        shape = self.sharding.shape
        title = f"{type_text(self.sharding.dtype, shape)}: " if shape is not None else ""
        return self._picture.svg(title + self._summary.brief()) if self._picture else ""

    def to_json(self) -> dict[str, Any]:
        """What `refshard explain --json` prints. Without a shape, boxes count tiles."""
        summary, layout = self._summary, self.layout
        devices = device = None
        if layout and layout.num_devices <= _MOST_LISTED:
            devices = [self._device_json(layout, row) for row in range(layout.num_devices)]
        if layout and self.device is not None and (row := row_of(layout, self.device)) is not None:
            device = self._device_json(layout, row)
            device["replicas"] = self._replicas_of(layout, row).tolist()
        padding = [room if self.sharding.uneven == "pad" else 0 for room in self._padding()]
        return {
            "schema": SCHEMA,
            "kind": "sharding",
            **summary.to_json(),
            "bytes": summary.bytes_of(summary.shape),
            "padding": None if summary.shape is None else padding,
            "devices": devices,
            "device": device,
        }

    def _repr_svg_(self) -> str | None:
        return self.svg() if self.layout else None

    def __repr__(self) -> str:
        return self.text()


def laid_out(sharding: ParsedSharding) -> Layout:
    """The layout of its own shape, or else of one element in each tile."""
    tiles = [ways(dim.parts) for dim in sharding._roles.dims]
    try:
        return sharding.layout(tiles if sharding.shape is None else None)
    except IndivisibleError as error:
        notation = _NOTATIONS.get(sharding.notation, sharding.notation)
        advice = f"{error.message} (--uneven): {notation} itself has no rule for this cut"
        raise IndivisibleError(error.rule, advice) from None


def _uneven_sizes(layout: Layout, dim: int) -> str:
    """The tiles' sizes in order, with runs counted: ``3, 3, 3, 1`` or ``767 (7 times), 760``."""
    starts, stops = layout.starts[:, dim], layout.stops[:, dim]
    sizes = np.diff(np.unique(np.append(starts, stops)))
    runs = np.split(sizes, np.flatnonzero(np.diff(sizes))[:8] + 1)
    words = [
        f"{run[0]:,} ({len(run):,} times)" if len(run) > 3 else ", ".join(map(str, run.tolist()))
        for run in runs[:8]
    ]
    text = ", ".join([*words, "..."] if len(runs) > 8 else words)
    empty = layout.tiles[dim] - len(sizes)
    return f"{text} and {counted(empty, 'empty tile')}" if empty > 0 else text


def explain(
    sharding: Source,
    mesh: Any = None,
    shape: str | Sequence[int] | None = None,
    dtype: Any = None,
    *,
    device: int | None = None,
    value: int | str | None = None,
    uneven: Uneven | None = None,
) -> Explanation | Listing:
    """Says what a sharding means, given as text in any notation or as an object of the model.

    A text with several shardings, or with none but a mesh, gives a `Listing`, unless ``value``
    picks one by its number or name. ``uneven`` overrides the notation's own policy.
    """
    findings = findings_of(sharding, mesh, shape)
    entries = findings.entries
    if value is not None or (len(entries) == 1 and not findings.is_dump):
        one = chosen(findings, 0 if value is None else value, shape)
        return Explanation(changed(ranked(one), uneven=uneven or one.uneven), dtype, device)
    # Without named values, what was read beside a fault may be just a piece of the faulty text.
    faults = [entry.error for entry in entries if isinstance(entry, Unreadable)]
    if faults and not any(isinstance(each, ParsedSharding) and each.name for each in entries):
        raise faults[0]
    if device is not None:
        raise ShardingError(
            "PARSE-11", f"a device needs one sharding, not {len(entries)}; pick one with --value"
        )
    if uneven:
        check_uneven(uneven)
        findings.entries = [
            each if isinstance(each, Unreadable) else changed(each, uneven=uneven)
            for each in entries
        ]
    return Listing(findings, dtype)


def picture_in_notebook(shown: Layout | ParsedSharding | NamedSharding) -> str | None:
    """The picture of a layout or a sharding, or None to have the notebook print its ``repr``."""
    if isinstance(shown, Layout):
        return layout_svg(shown, repr(shown))
    try:
        return Explanation(ranked(chosen(findings_of(shown, None, None), 0)), None, None).svg()
    except ShardingError:
        return None
