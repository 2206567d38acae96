"""A log's warnings of involuntary full rematerialization, ranked by the bytes that they cost."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from refshard._core.errors import ShardingError, counted
from refshard._core.layout import Uneven
from refshard._notation.hlo_module import string_after
from refshard._notation.transport import cleaned
from refshard._oracle.explain_reshard import ReshardExplanation, explain_reshard
from refshard._oracle.report import SCHEMA, labelled, size_text, table, type_text
from refshard._oracle.traffic import op_text

_WARNING = re.compile(r"go\s*+from\s*+sharding")
# XLA's advice, or the next entry of the log, whose shardings are none of the warning's.
_END = re.compile(r"As\s*+the\s*+last\s*+resort|You\s*+probably\s*+want|Involuntary\s*+full")
_INSTRUCTION = re.compile(r"operation:?\s*+(%?[\w.-]++)\s*+=")
_LONGEST = 2**20
_PADDING = "XLA shows the shape of one shard. An array is smaller than shown if XLA padded it."


@dataclass(frozen=True)
class Rematerialization:
    """One warning, at ``line`` of the log. ``move`` is its plan, or None if ``error`` says why."""

    line: int
    instruction: str | None
    op_name: str | None
    move: ReshardExplanation | None
    error: str | None

    @property
    def bytes_moved(self) -> int | None:
        """What replicating the array moves, over all devices."""
        return self.move.replicating_bytes if self.move else None


@dataclass(frozen=True, repr=False)
class RematerializationLog:
    """The warnings of a log, the costliest first, and last those that could not be read."""

    warnings: tuple[Rematerialization, ...]

    def text(self, width: int = 100, colour: bool = False) -> str:
        """One row for each warning."""
        rows = [["XLA moves", "Needed", "Array", "Line", "Instruction", "Op"]]
        unread = []
        assumed: dict[str, None] = {}
        for each in self.warnings:
            if each.move is None:
                unread.append(("Not read", f"line {each.line}: {each.error}"))
                continue
            plan = each.move.plan
            sizes = size_text(each.move.replicating_bytes), size_text(plan.total_bytes)
            array = type_text(each.move.dtype, plan.source.shape)
            names = each.instruction or "", op_text(each.op_name)
            rows.append([*sizes, array, str(each.line), *names])
            for doubt in each.move.assumptions:
                assumed[_PADDING if "one shard" in doubt else doubt] = None
        moves = [each.move for each in self.warnings if each.move]
        moved = size_text(sum(move.replicating_bytes for move in moves))
        needed = size_text(sum(move.plan.total_bytes for move in moves))
        summary = [("Log", f"{counted(len(self.warnings), 'warning')} of full rematerialization")]
        if moves:
            summary.append(
                ("Moved", f"{moved} over all devices, if each runs once; {needed} would do")
            )
        summary += [("Assumed", doubt) for doubt in assumed]
        parts = [labelled([*summary, *unread], width, colour)]
        return "\n\n".join([*parts, table(rows, width, colour)] if moves else parts)

    def to_json(self) -> dict[str, Any]:
        """What `refshard plan --json` prints for a log."""
        warnings = [
            {
                "line": each.line,
                "instruction": each.instruction,
                "op_name": each.op_name,
                "shape": each.move and list(each.move.plan.source.shape),
                "dtype": each.move and each.move.dtype,
                "source": each.move and each.move.source.text,
                "target": each.move and each.move.target.text,
                "bytes_moved": each.bytes_moved,
                "bytes_needed": each.move and each.move.plan.total_bytes,
                "assumptions": list(each.move.assumptions) if each.move else [],
                "error": each.error,
            }
            for each in self.warnings
        ]
        return {"schema": SCHEMA, "kind": "rematerializations", "warnings": warnings}

    def __repr__(self) -> str:
        return self.text()


def _warnings(text: str) -> Iterator[tuple[int, str]]:
    """Each warning's line, and its text from the first sharding to the end of its instruction."""
    starts = [found.start() for found in _WARNING.finditer(text)]
    line, reached = 1, 0
    for start, stop in zip(starts, [*starts[1:], len(text)], strict=False):
        line, reached = line + text.count("\n", reached, start), start
        stop = min(stop, start + _LONGEST)
        end = _END.search(text, start, stop)
        yield line, text[start : end.start() if end else stop]


def count_warnings(log: str | bytes) -> int:
    return len(_WARNING.findall(cleaned(log)))


def rank_rematerializations(
    log: str | bytes, mesh: Any = None, dtype: Any = None, *, uneven: Uneven | None = None
) -> RematerializationLog:
    """Plans each of XLA's warnings of an involuntary full rematerialization in a log."""

    @cache  # every host of a job logs the same warnings
    def planned(text: str) -> tuple[ReshardExplanation | None, str | None]:
        try:
            return explain_reshard(text, None, mesh, None, dtype, uneven=uneven), None
        except ShardingError as error:
            return None, str(error)

    warnings = []
    for line, text in _warnings(cleaned(log)):
        joined = text.replace("\n", "")
        instruction = _INSTRUCTION.search(joined)
        names = instruction[1] if instruction else None, string_after("op_name", joined)
        warnings.append(Rematerialization(line, *names, *planned(text)))
    if not warnings:
        raise ShardingError("PARSE-11", "the log has no warning of a full rematerialization")
    warnings.sort(key=lambda each: (each.move is None, -(each.bytes_moved or 0)))
    return RematerializationLog(tuple(warnings))
