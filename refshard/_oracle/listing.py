"""The values of a dump, a tuple or a warning, as a table."""

from __future__ import annotations

from typing import Any

from refshard._core.errors import counted
from refshard._core.mesh import Mesh, ids_of
from refshard._notation.axes import mesh_text
from refshard._notation.find import Findings, Unreadable
from refshard._notation.meshes import TextMesh, counts_up, distinct, flattened
from refshard._notation.parsed import ParsedSharding, ranked
from refshard._oracle.report import (
    SCHEMA,
    first_numbers,
    labelled,
    settled_dtype,
    size_text,
    table,
    type_text,
)
from refshard._oracle.summary import Summary


class Listing:
    """What a longer text holds: its shardings, its meshes, or the groups of a collective.

    ``shardings`` are those that could be read. ``problems`` says why the others could not.
    """

    shardings: tuple[ParsedSharding, ...]
    problems: tuple[str, ...]

    def __init__(self, findings: Findings, dtype: Any) -> None:
        self._findings = findings
        self._dtype = None if dtype is None else settled_dtype(dtype)[0]
        entries = findings.entries
        self.shardings = tuple(ranked(each) for each in entries if isinstance(each, ParsedSharding))
        self.problems = tuple(str(each.error) for each in entries if isinstance(each, Unreadable))

    def _summary(self, sharding: ParsedSharding) -> Summary:
        return Summary(sharding, sharding.dtype or self._dtype)

    def _meshes(self) -> list[tuple[str | None, TextMesh]]:
        """Those with a symbol, and then each other one once."""
        meshes = self._findings.meshes
        others = distinct(mesh for key, mesh in meshes.items() if not key.startswith("@"))
        named = [(key, mesh) for key, mesh in meshes.items() if key.startswith("@")]
        return [*named, *((None, mesh) for mesh in others)]

    def _mesh_rows(self) -> list[tuple[str, str]]:
        rows = []
        for symbol, found in self._meshes():
            mesh, text = found.mesh, "empty"
            if not mesh.empty:
                ids = ids_of(flattened(found))
                text = counted(mesh.size, "device")
                if mesh.axis_sizes:
                    text = f"{mesh_text(mesh)}: {text}"
                if not counts_up(ids) or mesh.size == 1:
                    text += f" ({first_numbers(ids, 16)})"
            rows.append(("Mesh", f"{symbol} is {text}" if symbol else text))
        return rows

    def _group_rows(self) -> list[tuple[str, str]]:
        if (groups := self._findings.groups) is None:
            return []
        lines = [counted(len(groups), "group") if groups else "one, of all devices"]
        lines[0] += ", in the text's first collective"
        lines += [f"{{{first_numbers(group, 32)}}}" for group in groups[:16]]
        if len(groups) > 16:
            lines.append("...")
        return [("Groups", line) for line in lines]

    def _table_row(self, number: int, entry: ParsedSharding | Unreadable) -> list[str]:
        place = [str(number), str(entry.line or ""), entry.name or ""]
        if isinstance(entry, Unreadable):
            fault = entry.error.message.splitlines()[0].rstrip(":")
            return [*place, "", "", "", f"not read: {fault}"]
        summary = self._summary(entry)
        if summary.shape is None:
            return [*place, "", "", "", summary.brief()]
        array, shard = type_text(summary.dtype, summary.shape), type_text(None, summary.shard_shape)
        size = summary.bytes_of(summary.shard_shape)
        return [*place, array, shard, "" if size is None else size_text(size), summary.brief()]

    def text(self, width: int = 100, colour: bool = False, unicode: bool = True) -> str:
        """A table for a terminal of ``width`` columns."""
        findings, rows = self._findings, self._mesh_rows() + self._group_rows()
        if not findings.entries:
            absent = "none has a sharding; a compiled module may omit what the lowered one shows"
            if findings.is_dump:
                rows.append(("Values", absent))
            return labelled(rows, width, colour)
        head = ["#", "Line", "Value", "Array", "Shard", "Each", "Sharding"]
        body = [self._table_row(*pair) for pair in enumerate(findings.entries)]
        unused = [not any(column) for column in zip(*body, strict=True)]
        unused[1] |= len({row[1] for row in body}) == 1
        kept = [
            [cell for cell, drop in zip(row, unused, strict=True) if not drop]
            for row in (head, *body)
        ]
        doubts = list(dict.fromkeys(doubt for each in self.shardings for doubt in each.assumptions))
        rows += [("Assumed", doubt) for doubt in doubts[:4]]
        if len(doubts) > 4:
            rows.append(("Assumed", f"... and {len(doubts) - 4:,} more, as each value says"))
        if self.problems:
            rows.append(("Not read", counted(len(self.problems), "sharding")))
        plan = ", and `refshard plan` tells what the move costs" if findings.is_warning else ""
        rows.append(("Next", f"--value with a number or a name explains one{plan}"))
        return f"{table(kept, width, colour)}\n\n{labelled(rows, width, colour)}"

    def to_json(self) -> dict[str, Any]:
        """What `refshard explain --json` prints."""
        values = [
            {"name": each.name, "line": each.line, "text": each.text}
            | {"error": {"rule": each.error.rule, "message": each.error.message}}
            if isinstance(each, Unreadable)
            else self._summary(each).to_json()
            for each in self._findings.entries
        ]
        meshes = []
        for symbol, found in self._meshes():
            mesh = flattened(found)
            meshes.append(
                {
                    "name": symbol,
                    "axes": {str(name): size for name, size in mesh.shape_tuple},
                    "device_ids": mesh.device_ids.ravel().tolist()
                    if isinstance(mesh, Mesh)
                    else None,
                }
            )
        return {
            "schema": SCHEMA,
            "kind": "listing",
            "values": values,
            "meshes": meshes,
            "replica_groups": self._findings.groups,
        }

    def __repr__(self) -> str:
        return self.text()
