"""What a move between two shardings costs, in words and numbers."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from refshard._core.dtype_names import itemsize
from refshard._core.dtypes import Array
from refshard._core.errors import ShardingError
from refshard._core.layout import Uneven, row_of
from refshard._core.mesh import AnyMesh
from refshard._notation.axes import ways
from refshard._notation.find import Findings, shardings_of
from refshard._notation.meshes import TextMesh, flattened
from refshard._notation.objects import is_textual
from refshard._notation.parsed import NEEDS_SHAPE, ParsedSharding, changed, ranked, required_mesh
from refshard._notation.scanner import shortened
from refshard._oracle.explain import laid_out
from refshard._oracle.picture import device_text
from refshard._oracle.report import (
    SCHEMA,
    Source,
    box_text,
    findings_of,
    first_numbers,
    labelled,
    settled_dtype,
    size_text,
    table,
    type_text,
)
from refshard._oracle.summary import Summary
from refshard._plan.plan import ReshardPlan, Transfer, plan_reshard


class ReshardExplanation:
    """A `ReshardPlan` for people. ``dtype`` is the name; the plan's own has only its size."""

    source: ParsedSharding
    target: ParsedSharding
    dtype: str
    plan: ReshardPlan
    assumptions: tuple[str, ...]

    def __init__(
        self, source: ParsedSharding, target: ParsedSharding, dtype: Any, from_warning: bool
    ) -> None:
        self.source, self.target, self._from_warning = source, target, from_warning
        self.dtype, doubts = settled_dtype(dtype, source.dtype, target.dtype)
        self.assumptions = tuple(dict.fromkeys((*source.assumptions, *target.assumptions, *doubts)))
        before, after = laid_out(source), laid_out(target)
        self.plan = plan_reshard(before.shape, before, after, self.dtype)

    @property
    def replicating_bytes(self) -> int:
        """What it moves to give every device the whole array, as a full rematerialization does."""
        source = self.plan.source
        held = np.prod(source.stops - source.starts, axis=1, dtype=object).sum()
        return (math.prod(source.shape) * source.num_devices - int(held)) * itemsize(self.dtype)

    def _transfers(self, most: int, device: int | None) -> tuple[list[Transfer], bool]:
        """The first transfers, to or from ``device`` if given, and whether they are all."""
        if most < 0:
            raise ShardingError("USE-1", f"the number of transfers cannot be {most}")
        if device is not None:
            self._of_device(device)  # refuses a stranger
        found = list(itertools.islice(self.plan.transfers(device), min(most + 1, sys.maxsize)))
        return found[:most], len(found) <= most

    def _of_device(self, device: int) -> tuple[int, int]:
        """The bytes that a device receives, and sends."""
        plan = self.plan
        after, before = row_of(plan.target, device), row_of(plan.source, device)
        if before is None and after is None:
            raise ShardingError("PARSE-3", f"device {device} has no part in either sharding")
        received = 0 if after is None else int(plan.bytes_received[after])
        return received, 0 if before is None else int(plan.bytes_sent[before])

    def _rows(self, device: int | None) -> Iterator[tuple[str, str]]:
        plan = self.plan
        for label, side in (("From", self.source), ("To", self.target)):
            yield label, shortened(side.text, 120)
            yield label, Summary(side, self.dtype).brief()
        whole = math.prod(plan.source.shape) * itemsize(self.dtype)
        yield "Array", f"{type_text(self.dtype, plan.source.shape)}, {size_text(whole)}"
        if not plan.total_bytes:
            yield "Moved", "nothing: each device already holds what it needs"
        else:
            bound = "the least possible" if plan.is_minimal else "with no term combined on the way"
            yield "Moved", f"{size_text(plan.total_bytes)} in all, {bound}"
            yield "Received", _spread(plan.bytes_received, plan.target.device_ids)
            yield "Sent", _spread(plan.bytes_sent, plan.source.device_ids)
            yield "Collective", str(plan.collective or "no single one does this move")
        if plan.collective:
            groups = plan.collective.groups
            shown = (f"{{{first_numbers(group, 8, ',')}}}" for group in groups[:8])
            yield "Collective", " ".join([*shown, "..."] if len(groups) > 8 else shown)
        if self._from_warning and not plan.source.reduction:
            gathered = self.replicating_bytes
            times = (
                f", {gathered / plan.total_bytes:,.1f} times as much" if plan.total_bytes else ""
            )
            yield "Warning", f"replicating first, as XLA does, moves {size_text(gathered)}{times}"
        if device is not None:
            received, sent = map(size_text, self._of_device(device))
            yield f"Device {device}", f"receives {received} and sends {sent}"
        yield from (("Assumed", doubt) for doubt in self.assumptions)

    def text(
        self, width: int = 100, colour: bool = False, transfers: int = 16, device: int | None = None
    ) -> str:
        """The totals and the first ``transfers``, to or from ``device`` if one is given."""
        parts = [labelled(list(self._rows(device)), width, colour)]
        found, complete = self._transfers(transfers, device)
        term = " of term {}" if self.plan.source.reduction else ""
        rows = [
            [
                str(each.sender),
                str(each.receiver),
                size_text(each.nbytes),
                box_text(each.start, each.stop) + term.format(each.term),
            ]
            for each in found
        ]
        if rows:
            parts.append(table([["From", "To", "Size", "Box"], *rows], width, colour))
        if found and not complete:
            parts[-1] += "\n... and more (--transfers N lists N)"
        return "\n\n".join(parts)

    def to_json(self, transfers: int = 10_000, device: int | None = None) -> dict[str, Any]:
        """What `refshard plan --json` prints."""
        plan, collective = self.plan, self.plan.collective
        found, complete = self._transfers(transfers, device)
        return {
            "schema": SCHEMA,
            "kind": "plan",
            "shape": list(plan.source.shape),
            "dtype": self.dtype,
            "source": Summary(self.source, self.dtype).to_json(),
            "target": Summary(self.target, self.dtype).to_json(),
            "total_bytes": plan.total_bytes,
            "is_minimal": plan.is_minimal,
            "source_devices": plan.source.device_ids.tolist(),
            "bytes_sent": plan.bytes_sent.tolist(),
            "target_devices": plan.target.device_ids.tolist(),
            "bytes_received": plan.bytes_received.tolist(),
            "collective": collective
            and {
                "kind": collective.kind,
                "groups": collective.groups.tolist(),
                "split_dims": list(collective.split_dims),
                "concat_dims": list(collective.concat_dims),
            },
            "transfers": [
                each._asdict() | {"start": list(each.start), "stop": list(each.stop)}
                for each in found
            ],
            "transfers_complete": complete,
            "assumptions": list(self.assumptions),
        }

    def __repr__(self) -> str:
        return self.text()


def _spread(counts: Array, ids: Array) -> str:
    least, most = int(counts.min()), int(counts.max())
    if least == most:
        return f"{size_text(most)} by each device"
    busiest = device_text(ids[counts == most], 24)
    low, high = size_text(least), size_text(most)
    if low == high:
        low, high = f"{least:,} B", f"{most:,} B"
    return f"from {low} to {high} by a device; the most by {busiest}"


def _only(findings: Findings, side: str) -> ParsedSharding:
    shardings = shardings_of(findings)
    if len(shardings) > 1:
        raise ShardingError("PARSE-11", f"the {side} holds {len(shardings)} shardings; give one")
    return shardings[0]


def _lent_mesh(lender: ParsedSharding) -> AnyMesh | None:
    """A sharding on one device alone says nothing of how many others there are."""
    mesh = lender.mesh
    return flattened(TextMesh(mesh, lender._order)) if mesh and mesh.axis_sizes else None


def _sides(given: dict[str, Source], meshes: dict[str, Any], shape: Any) -> list[ParsedSharding]:
    """Both shardings. One whose text shows no mesh borrows the other's."""

    def read(side: str, on: Any) -> ParsedSharding:
        needs_none = not is_textual(given[side])
        return _only(findings_of(given[side], None if needs_none else on, shape, False), side)

    found: dict[str, ParsedSharding] = {}
    for side in given:
        try:
            found[side] = read(side, meshes[side])
        except ShardingError as error:
            if error.rule != "PARSE-3":
                raise
    for side, other in (("source", "target"), ("target", "source")):
        if side not in found or found[side].mesh is None:
            lender = found.get(other)
            on = lender and _lent_mesh(lender)
            usable = on and lender and meshes[side] is None and (lender._named or side in found)
            doubt = f"The {side} shows no mesh, so it is taken to be on the {other}'s devices."
            found[side] = changed(read(side, on), doubt) if usable else read(side, meshes[side])
    return [found[side] for side in given]


def explain_reshard(
    source: Source,
    target: Source | None = None,
    mesh: Any = None,
    shape: str | Sequence[int] | None = None,
    dtype: Any = None,
    *,
    target_mesh: Any = None,
    uneven: Uneven | None = None,
) -> ReshardExplanation:
    """Plans the move between two shardings, given as text in any notation or as objects.

    Without ``target``, ``source`` is one text that holds both, such as XLA's warning of an
    involuntary full rematerialization. ``mesh`` is for whichever text shows none, unless the
    target has its own in ``target_mesh``.
    """
    from_warning = False
    if target is None:
        if target_mesh is not None:
            raise ShardingError("USE-1", "a mesh for the target needs the target as a second text")
        findings = findings_of(source, mesh, shape, False)
        if findings.is_warning:  # the log around it may show other shardings
            findings.entries = [each for each in findings.entries if each.name in ("from", "to")]
        sides, from_warning = shardings_of(findings), findings.is_warning
        if len(sides) != 2:
            raise ShardingError(
                "PARSE-11",
                f"a move needs two shardings, but the text holds {len(sides)}; give the source "
                "and the target, or one warning of XLA, whole",
            )
        for at, (one, other) in enumerate(zip(sides, sides[::-1], strict=True)):
            if one.mesh is None and (on := _lent_mesh(other)):
                lent = _only(findings_of(one.text, on, one.shape), "text")
                sides[at] = changed(lent, *one.assumptions, dtype=one.dtype)
    else:
        meshes = {"source": mesh, "target": mesh if target_mesh is None else target_mesh}
        sides = _sides({"source": source, "target": target}, meshes, shape)
    shapes = {side.shape for side in sides} - {None}
    if len(shapes) != 1:
        fault = "neither sharding shows a shape"
        if shapes:
            fault = f"the shapes differ, {sides[0].shape} and {sides[1].shape}"
        raise ShardingError("PARSE-4", f"{fault}; {NEEDS_SHAPE}")
    for side in sides:
        required_mesh(side)
        if ways(side._roles.manual) > 1:
            raise ShardingError(
                "PARSE-5",
                f"{side} is manual: its devices hold separate arrays, which no plan joins",
            )
    extents = shapes.pop()
    before, after = (
        ranked(changed(side, shape=extents, uneven=uneven or side.uneven)) for side in sides
    )
    return ReshardExplanation(before, after, dtype, from_warning)
