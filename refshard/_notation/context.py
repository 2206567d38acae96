"""What the text around a sharding says of its value: the name, the shape and the dtype."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from refshard._core.dtype_names import known_dtype
from refshard._core.errors import ShardingError
from refshard._core.limits import MAX_AXES
from refshard._notation import sdy
from refshard._notation.axes import Ref
from refshard._notation.scanner import Scanner
from refshard._notation.values import MLIR_TYPE, WrittenType, mlir_type, parse_shape, read_hlo_shape

_INSTRUCTION = re.compile(r"=(?:(?<=\s=)|(?=\s))(?=[(\s]{0,70}+(?:[a-z]\w{0,20}+\[|\)))")
_LAST_WORD = re.compile(r"(?<![\w.%-])(%?[\w.-]++)\s*+$")
# A log may put anything before a line, so no pattern counts on where a line begins.
_COMPUTATION = re.compile(r"\n[^\n=({]{0,200}?(?<![\w.-])([\w.-]++) (?:\([^\n]*)?\{(?= *+\n)")
_CALL = re.compile(
    r"(?:to_apply|body|condition|calls|_computations?)=(\{[^{}\n]*+\}|%?[\w.-]++)"
    r"|xla\.sdy\.LocalToGlobalShape"
)
_MANUAL_BODY = "xla.sdy.manual_computation_body"
_PYTHON_VALUE = re.compile(
    r"""(?:["']([\w./-]{1,80}+)["']:\s*+)?"""
    r"(?:ShapeDtypeStruct\(shape=(\([0-9,\s]*+\)),\s*+dtype=([\w.]++),\s*+sharding="
    r"|\b([a-z]\w{0,20}+)(\[[0-9,\s]*+\])\|\s*+)?\Z"
)
_RESULT = re.compile(r"[^%\n]{0,200}+(%[\w.#$-]++)(?:,\s*+%[\w.#$-]++|:[0-9]++)*+\s*+=")
_FUNCTION = re.compile(r"[^%\n]{0,200}?func\.func[ a-z]*+(@[\w.$-]++)")
_ARGUMENT = re.compile(r"(%[\w.$-]++)\s*+:\s*+$")
_ATTRIBUTES = re.compile(r"\s*+\{")
_AFTER_ATTRIBUTES = re.compile(r"\}\s*+(?:loc\(|\)|,\s*+(?:[%!]|tensor<|tuple<))")
_SIGNATURE = re.compile(r"(?<!\w):\s*+(?:(\()(?![0-9])|(?=tensor<|tuple<|!))")
_BRACES = re.compile(r"^[^{}\n]*+(?<!\S)\}|\{[ \t]*+$", re.MULTILINE)
_MANUAL = re.compile(r"manual_axes\s*+(?:=\s*+)?(?=\{)")


class ValueInfo(NamedTuple):
    """What the text says of the value that a sharding belongs to.

    ``arrays`` has the type of each leaf, or is empty if the text does not say. ``manual`` lists the
    axes that a region around the value has made manual.
    """

    name: str | None = None
    arrays: tuple[WrittenType, ...] = ()
    manual: tuple[Ref, ...] = ()


def instruction_between(text: str, start: int, end: int) -> ValueInfo | None:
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
    return ValueInfo(name[1] if name else None, arrays)


def python_value(text: str, start: int, end: int) -> ValueInfo:
    """A dict's key, a ``ShapeDtypeStruct`` or torch's ``f32[8, 4]|`` that ends this stretch."""
    before = text[max(start, end - 200) : end]
    found = before.rstrip().endswith((":", "sharding=", "|")) and _PYTHON_VALUE.search(before)
    if not found:
        return ValueInfo()
    name, shape, dtype = found[1], found[2] or found[5], found[3] or found[4]
    try:
        return ValueInfo(
            name, (WrittenType(parse_shape(shape), known_dtype(dtype)),) if shape else ()
        )
    except ShardingError:
        return ValueInfo(name)


def _manual_axes(text: str, start: int, end: int) -> list[Ref]:
    """Those that are listed in this stretch of the text, if any."""
    key = _MANUAL.search(text, start, end)
    try:
        return sdy.read_refs(Scanner(text[key.end() : end])) if key else []
    except ShardingError:
        return []


def _with_axes(outer: tuple[Ref, ...], inner: Sequence[Ref]) -> tuple[Ref, ...]:
    return tuple(dict.fromkeys((*outer, *inner)))[: MAX_AXES + 1]


class ManualComputations:
    """The computations of HLO text that Shardy runs per device, though their shardings hide it.

    The axes stand on the ``LocalToGlobalShape`` that follows the call of such a body, and hold in
    all that the body calls. XLA prints each computation before its callers.
    """

    def __init__(self, text: str) -> None:
        heads = list(_COMPUTATION.finditer(text)) if _MANUAL_BODY in text else []
        self._starts = [head.start() for head in heads]
        self._names = [head[1] for head in heads]
        self._axes: dict[str, tuple[Ref, ...]] = {}
        end = len(text)
        for name, start in zip(self._names[::-1], self._starts[::-1], strict=True):
            outer, body = self._axes.get(name, ()), None
            for call in _CALL.finditer(text, start, end):
                for callee in re.findall(r"[\w.-]+", call[1] or ""):
                    self._axes[callee] = outer
                    body = callee if callee.startswith(_MANUAL_BODY) else body
                if body and not call[1]:
                    axes = _manual_axes(text, call.end(), min(end, call.end() + 2000))
                    self._axes[body], body = _with_axes(outer, axes), None
            end = start

    def axes_at(self, position: int) -> tuple[Ref, ...]:
        before = bisect_left(self._starts, position)
        return self._axes.get(self._names[before - 1], ()) if before else ()


class _Line:
    """A line of MLIR, with the types on it."""

    def __init__(self, text: str, position: int) -> None:
        start = self.start = text.rfind("\n", 0, position) + 1
        end = text.find("\n", position)
        end = self.end = end if end >= 0 else len(text)
        self.opens_region = text[start:end].rstrip().endswith("{")
        named = _RESULT.match(text, start, end) or _FUNCTION.match(text, start, end)
        self.name = named[1][:200] if named else None
        types = list(MLIR_TYPE.finditer(text, start, end))

        # A function's arguments and results are followed by their attributes.
        self._annotated = [found for found in types if _ATTRIBUTES.match(text, found.end())]
        self._closings = [found.start() for found in _AFTER_ATTRIBUTES.finditer(text, start, end)]

        # An op's signature ends it, except that the attributes of a loop follow theirs.
        last = deque(_SIGNATURE.finditer(text, start, end), 1)
        colon = last[0].start() if last else end
        self.signed_at = end if text.find(" attributes ", colon, end) >= 0 else colon
        types = [found for found in types if found.start() > colon]
        self.operands, self.results = [], types
        self.is_functional = bool(last and last[0][1])  # as in (operands) -> results
        if self.is_functional:
            arrow = text.rfind("->", colon, end)
            split = bisect_left(types, arrow, key=re.Match.start) if arrow >= 0 else len(types)
            self.operands, self.results = types[:split], types[split:]

    def annotated_type(self, position: int) -> re.Match[str] | None:
        """The type in whose attributes this position lies."""
        before = bisect_left(self._annotated, position, key=re.Match.start)
        found = self._annotated[before - 1] if before else None
        closings = self._closings
        if found and bisect_left(closings, found.end()) == bisect_left(closings, position):
            return found
        return None

    def signature(self, count: int, of_operands: bool) -> tuple[WrittenType, ...]:
        """The types of an op's operands or results, if there are ``count`` of them."""
        types = self.operands if of_operands else self.results
        if not self.is_functional:  # the results' types are the last
            types = types[max(len(types) - count, 0) :]
        return tuple(map(mlir_type, types)) if len(types) == count else ()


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
        if line.opens_region and (axes := _manual_axes(text, line.start, line.end)):
            outer = self._regions[-1][2] if self._regions else ()
            # In a text that was cut short, the region may never close.
            self._regions.append((line.end, partner or len(text), _with_axes(outer, axes)))
        return line

    def value_at(self, position: int, count: int, key: str) -> ValueInfo:
        """The value of the ``count`` shardings that stand at ``position``, after ``key=``."""
        line = self._line if self._line and position < self._line.end else self._enter(position)
        manual = next((refs for start, _, refs in reversed(self._regions) if start < position), ())
        if found := line.annotated_type(position):
            argument = _ARGUMENT.search(self._text, max(found.start() - 60, 0), found.start())
            name = " ".join(filter(None, (line.name, argument[1] if argument else "result")))
            return ValueInfo(name, (mlir_type(found),), manual)
        of_operands, partner = key == "in_shardings", self._partner
        label = line.name or (partner.name if partner else None)
        if key in ("in_shardings", "out_shardings"):
            label = " ".join(filter(None, (label, "operand" if of_operands else "result")))
        closing = partner if partner and partner.start > line.start else line
        if closing.opens_region or closing.signed_at < position:
            return ValueInfo(label, (), manual)
        return ValueInfo(label, closing.signature(count, of_operands), manual)
