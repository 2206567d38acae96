"""What MLIR text says of the value that a sharding belongs to, in its pretty or generic form."""

from __future__ import annotations

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict, deque
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property

from refshard._core.errors import ShardingError
from refshard._notation.axes import Ref
from refshard._notation.context import ValueInfo, manual_axes, with_axes
from refshard._notation.scanner import Scanner
from refshard._notation.values import MLIR_TYPE, WrittenType, mlir_type

_RESULT = re.compile(r"[^%\n]{0,200}+(%[\w.#$-]++)(?:,\s*+%[\w.#$-]++|:[0-9]++)*+\s*+=")
_FUNCTION = re.compile(r"""[^%\n]{0,200}?func\.func[ a-z]*+(@[\w.$-]++|@"[^"\n]*+")""")
_ARGUMENT = re.compile(r"(%[\w.$-]++)\s*+:\s*+$")
_ATTRIBUTES = re.compile(r"\s*+\{")
_AFTER_ATTRIBUTES = re.compile(r"\}\s*+(?:loc\(|\)|,\s*+(?:[%!]|tensor<|tuple<))")
_SIGNATURE = re.compile(r"(?<!\w):\s*+(?:(\()(?![0-9])|(?=tensor<|tuple<|!))")
_BRACES = re.compile(r"^[^{}\n]*+(?<!\S)\}|\{[ \t]*+$", re.MULTILINE)
_SYMBOL = r"""@(?:([\w.$-]++)|"([^"\n]{1,200}+)")"""
_HEAD = re.compile(rf"""func\.func[ a-z]*+{_SYMBOL}|"func\.func"\(\)""")
_SYMBOL_NAME = re.compile(r'sym_name = "([^"\n]{1,200}+)"')
_CALL = re.compile(rf"(?:call|callee =) {_SYMBOL}")
_REGION = re.compile(r"(?<!func_)manual_axes\s*+=")
_OWN_AXES = re.compile(r"func_manual_axes")
_BLOCK_ARGUMENT = re.compile(r"%[\w.$-]++:")
_LOCATION = re.compile(r"""\s*+loc\((?:"((?:[^"\\\n]|\\.){1,200}+)"|(#loc[0-9]*+))\)""")
_LOCATION_ALIAS = re.compile(r"""^(#loc[0-9]*+) = loc\("((?:[^"\\\n]|\\.){1,200}+)"\)""", re.M)
_FUNCTION_PART = re.compile(r"(arg_attrs|res_attrs|function_type) = ")
_TYPE_PIECE = re.compile(r"->|[<>(),]")


def _line_end(text: str, position: int) -> int:
    end = text.find("\n", position)
    return end if end >= 0 else len(text)


class _ManualAxes:
    """The axes that are manual at each place: by the regions around it, and by its callers'."""

    def __init__(self, text: str, partners: Mapping[int, int]) -> None:
        self._edges, self._local = [0], [tuple[Ref, ...]()]
        self._sweep_regions(text, partners)
        self._starts: list[int] = []
        self._names: list[str] = []
        self._inherited: dict[str, tuple[Ref, ...]] = defaultdict(tuple)
        end = 0
        for head in _HEAD.finditer(text):
            if head.start() >= end:  # a function's head has a line to itself
                end = _line_end(text, head.end())
                named = _SYMBOL_NAME.search(text, head.end(), end)
                self._starts.append(head.start())
                self._names.append(head[1] or head[2] or (named[1] if named else ""))
                if own := _OWN_AXES.search(text, head.end(), end):
                    self._inherited[self._names[-1]] = tuple(manual_axes(text, own.start(), end))
        self._follow_calls(text)

    def _sweep_regions(self, text: str, partners: Mapping[int, int]) -> None:
        ends: list[tuple[int, tuple[Ref, ...]]] = []  # of each open region, with the axes outside

        def close_until(position: int) -> None:
            while ends and ends[-1][0] <= position:
                end, outside = ends.pop()
                self._edges.append(max(end, self._edges[-1]))
                self._local.append(outside)

        line_end = 0
        for key in _REGION.finditer(text):
            if key.start() < line_end:
                continue
            line, line_end = text.rfind("\n", 0, key.start()) + 1, _line_end(text, key.end())
            close_until(line)
            if text[key.end() : line_end].rstrip().endswith("{"):
                # In a text that was cut short, the region may never close.
                ends.append((partners.get(line, len(text)), self._local[-1]))
                self._edges.append(line_end)
                self._local.append(
                    with_axes(self._local[-1], manual_axes(text, key.start(), line_end))
                )
        close_until(len(text))

    def _follow_calls(self, text: str) -> None:
        calls = defaultdict(set)
        for call in _CALL.finditer(text):
            calls[self._function_at(call.start())].add(
                (call[1] or call[2], self._own(call.start()))
            )
        waiting = list(calls)
        while waiting:
            caller = waiting.pop()
            for callee, local in calls.get(caller, ()):
                axes = with_axes(self._inherited[callee], (*self._inherited[caller], *local))
                if axes != self._inherited[callee]:
                    self._inherited[callee] = axes
                    waiting.append(callee)

    def _function_at(self, position: int) -> str:
        before = bisect_right(self._starts, position)
        return self._names[before - 1] if before else ""

    def _own(self, position: int) -> tuple[Ref, ...]:
        return self._local[bisect_right(self._edges, position) - 1]

    def at(self, position: int) -> tuple[Ref, ...]:
        return with_axes(self._inherited[self._function_at(position)], self._own(position))


class _GenericFunction:
    """The head of a function in the generic form, which lists attributes apart from types."""

    def __init__(self, text: str, start: int, end: int) -> None:
        named = _SYMBOL_NAME.search(text, start, end)
        self.name = f"@{named[1]}" if named else None
        self._starts: list[int] = []  # of each attribute dictionary
        self._values: list[tuple[bool, int]] = []  # whether it is a result's, and its number
        self._argument_types: list[WrittenType] = []
        self._result_types: list[WrittenType] = []
        for key in _FUNCTION_PART.finditer(text, start, end):
            if key[1] == "function_type":
                self._read_types(text, key.end(), end)
                continue
            scanner = Scanner(text, key.end())
            with suppress(ShardingError):
                for number in scanner.items("["):
                    self._starts.append(scanner.position)
                    self._values.append((key[1] == "res_attrs", number))
                    scanner.skip_brackets()
        block = _line_end(text, end + 1)
        self._block = [*_BLOCK_ARGUMENT.finditer(text, end, block)]

    def _read_types(self, text: str, position: int, end: int) -> None:
        """``(arguments) -> results``. What stands in angle brackets is part of one type."""
        types, depth, in_list = self._argument_types, 0, False
        for piece in _TYPE_PIECE.finditer(text, position, end):
            mark = piece[0]
            if mark == "<":
                depth += 1
            elif mark == ">":
                depth -= 1
            if depth > 0 or (mark == ">" and not depth):
                continue
            if written := text[position : piece.start()].strip():
                found = MLIR_TYPE.match(written)
                types.append(mlir_type(found) if found else WrittenType())
            if depth < 0 or (mark == "," and not in_list):
                return
            position = piece.end()
            if mark == "->":
                types = self._result_types
            elif mark in ("(", ")"):
                in_list = mark == "("

    def value_at(self, position: int) -> tuple[re.Match[str] | None, tuple[WrittenType, ...]]:
        """The argument whose attributes hold the position (None for a result), and its type."""
        before = bisect_right(self._starts, position)
        if not before:
            return None, ()
        is_result, number = self._values[before - 1]
        if is_result:
            return None, tuple(self._result_types[number : number + 1])
        argument = self._block[number] if number < len(self._block) else None
        return argument, tuple(self._argument_types[number : number + 1])


class _Line:
    """A line of MLIR, with the types on it."""

    def __init__(self, text: str, position: int) -> None:
        start = self.start = text.rfind("\n", 0, position) + 1
        end = self.end = _line_end(text, position)
        is_generic = text.find('"func.func"', start, min(start + 200, end)) >= 0
        self.function = _GenericFunction(text, start, end) if is_generic else None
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

    def attributes_end(self, position: int) -> int:
        """Just after the attributes of the argument or result in which this position lies."""
        after = bisect_left(self._closings, position)
        return self._closings[after] + 1 if after < len(self._closings) else self.end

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

    @cached_property
    def _manual(self) -> _ManualAxes | None:
        return _ManualAxes(self._text, self._partners) if "manual_axes" in self._text else None

    @cached_property
    def _aliases(self) -> dict[str, str]:
        return dict(_LOCATION_ALIAS.findall(self._text))

    def _located_name(self, position: int) -> str | None:
        """The user's name for an argument, if a ``loc`` at this position gives it."""
        found = _LOCATION.match(self._text, position)
        return found and (found[1] or self._aliases.get(found[2]))

    def _enter(self, position: int) -> _Line:
        text = self._text
        line = self._line = _Line(text, position)
        is_function = bool(line.name and line.name.startswith("@"))
        partner = None if is_function else self._partners.get(line.start)
        self._partner = None if partner is None else _Line(text, partner)
        return line

    def value_at(self, position: int, count: int, key: str) -> ValueInfo:
        """The value of the ``count`` shardings that stand at ``position``, after ``key=``."""
        line = self._line if self._line and position < self._line.end else self._enter(position)
        manual = self._manual.at(position) if self._manual else ()
        if line.function:
            argument, arrays = line.function.value_at(position)
            words = [line.function.name, argument[0][:-1] if argument else "result"]
            if argument and (kind := MLIR_TYPE.match(self._text, argument.end() + 1)):
                words.append(self._located_name(kind.end()))
            return ValueInfo(" ".join(filter(None, words)), arrays, manual)
        if found := line.annotated_type(position):
            argument = _ARGUMENT.search(self._text, max(found.start() - 60, 0), found.start())
            words = [line.name, argument[1] if argument else "result"]
            if argument:
                words.append(self._located_name(line.attributes_end(position)))
            return ValueInfo(" ".join(filter(None, words)), (mlir_type(found),), manual)
        of_operands, partner = key == "in_shardings", self._partner
        label = line.name or (partner.name if partner else None)
        if key in ("in_shardings", "out_shardings"):
            label = " ".join(filter(None, (label, "operand" if of_operands else "result")))
        closing = partner if partner and partner.start > line.start else line
        if closing.opens_region or closing.signed_at < position:
            return ValueInfo(label, (), manual)
        return ValueInfo(label, closing.signature(count, of_operands), manual)
