"""What the text around a sharding says of its value: the name, the shape and the dtype."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import deque
from functools import cached_property
from typing import NamedTuple

from refshard._errors import ShardingError
from refshard._limits import MAX_AXES
from refshard._notation import sdy
from refshard._notation.axes import Ref
from refshard._notation.scanner import Scanner
from refshard._notation.values import MLIR_TYPE, ArrayType, mlir_type, read_hlo_shape

_INSTRUCTION = re.compile(r"=(?:(?<=\s=)|(?=\s))(?=[(\s]{0,70}+(?:[a-z]\w{0,20}+\[|\)))")
_LAST_WORD = re.compile(r"(?<![\w.%-])(%?[\w.-]++)\s*+$")
_RESULT = re.compile(r"\s*+(%[\w.#$-]++)")
_FUNCTION = re.compile(r"\s*+func\.func[ a-z]*+(@[\w.$-]++)")
_ARGUMENT = re.compile(r"(%[\w.$-]++)\s*+:\s*+$")
_ATTRIBUTES = re.compile(r"[^<>]{0,200}+>\s*+\{")
_BRACES = re.compile(r"^[ \t]*+\}|\{[ \t]*+$", re.MULTILINE)
_MANUAL = re.compile(r"manual_axes\s*+=\s*+(?=\{)")
_OPERANDS = re.compile(r":\s*+\((?![0-9])")


class Value(NamedTuple):
    """``arrays`` has an entry for each leaf of the value, or none if the text does not say."""

    name: str | None = None
    arrays: tuple[ArrayType, ...] = ()
    manual: tuple[Ref, ...] = ()


def instruction_between(text: str, start: int, end: int) -> Value | None:
    """The last HLO instruction that begins in this stretch of the text."""
    last = deque(_INSTRUCTION.finditer(text, start, end), 1)
    if not last:
        return None
    at = last[0].start()
    words = text[max(start, at - 200) : at].rsplit(None, 1)
    name = _LAST_WORD.search(words[-1]) if words else None
    try:
        arrays = tuple(read_hlo_shape(Scanner(text[at + 1 : end])))
    except ShardingError:
        arrays = ()
    return Value(name[1] if name else None, arrays)


class _Line:
    """A line of MLIR, with the types on it."""

    def __init__(self, text: str, position: int) -> None:
        self.start = text.rfind("\n", 0, position) + 1
        end = text.find("\n", position)
        self.end = end if end >= 0 else len(text)
        self.types = list(MLIR_TYPE.finditer(text, self.start, self.end))
        self.type_starts = [found.start() for found in self.types]
        # A function's arguments and results are followed by their attributes.
        self.annotated = [found for found in self.types if _ATTRIBUTES.match(text, found.end())]
        self.annotated_starts = [found.start() for found in self.annotated]
        self.arrow = text.rfind("->", self.start, self.end)
        operands = deque(_OPERANDS.finditer(text, self.start, self.end), 1)
        self.operands = operands[0].start() if operands else -1
        named = _RESULT.match(text, self.start) or _FUNCTION.match(text, self.start)
        self.name = named[1][:200] if named else None

    def signature(self, count: int, of_operands: bool) -> tuple[ArrayType, ...]:
        """The types of an op's operands or results, if there are ``count`` of them."""
        first, last = max(len(self.types) - count, 0), len(self.types)
        if self.operands > self.arrow or (of_operands and self.operands < 0):
            return ()
        if self.operands >= 0:
            first = bisect_left(self.type_starts, self.arrow)
            if of_operands:
                first, last = bisect_left(self.type_starts, self.operands), first
        return tuple(map(mlir_type, self.types[first:last])) if last - first == count else ()


class Module:
    """MLIR text, asked about its shardings in the order in which they stand."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._line: _Line | None = None
        self._partner: _Line | None = None
        self._regions: list[tuple[int, int, tuple[Ref, ...]]] = []

    @cached_property
    def _partners(self) -> dict[int, int]:
        """From the start of a line that opens a region to the line that closes it, and back."""
        partners: dict[int, int] = {}
        opened: list[int] = []
        for brace in _BRACES.finditer(self._text):
            line = self._text.rfind("\n", 0, brace.start()) + 1
            if brace[0].endswith("}"):
                if opened:
                    opener = opened.pop()
                    partners[opener], partners[line] = line, opener
            else:
                opened.append(line)
        return partners

    def _enter(self, position: int) -> _Line:
        text = self._text
        line = self._line = _Line(text, position)
        is_function = bool(line.name and line.name.startswith("@"))
        partner = None if is_function else self._partners.get(line.start)
        self._partner = None if partner is None else _Line(text, partner)
        while self._regions and self._regions[-1][1] <= line.start:
            self._regions.pop()
        if partner and partner > line.start and (key := _MANUAL.search(text, line.start, line.end)):
            try:
                refs = sdy.read_refs(Scanner(text[key.end() : line.end]))
            except ShardingError:
                refs = []
            outer = self._regions[-1][2] if self._regions else ()
            manual = tuple(dict.fromkeys((*outer, *refs)))[: MAX_AXES + 1]
            self._regions.append((line.end, partner, manual))
        return line

    def value_at(self, position: int, count: int, key: str) -> Value:
        """The value of the ``count`` shardings that stand at ``position``, after ``key=``."""
        line = self._line if self._line and position < self._line.end else self._enter(position)
        manual = next((refs for start, _, refs in reversed(self._regions) if start < position), ())
        if before := bisect_left(line.annotated_starts, position):
            found = line.annotated[before - 1]
            argument = _ARGUMENT.search(self._text, max(found.start() - 60, 0), found.start())
            name = " ".join(filter(None, (line.name, argument[1] if argument else "result")))
            return Value(name, (mlir_type(found),), manual)
        of_operands = key == "in_shardings"
        partner = self._partner
        closing = partner if partner and partner.start > line.start else line
        label = line.name or (partner.name if partner else None)
        if key in ("in_shardings", "out_shardings"):
            label = " ".join(filter(None, (label, "operand" if of_operands else "result")))
        return Value(label, closing.signature(count, of_operands), manual)
