"""The text of an HLO module, as computations and instructions.

A dump may hold a million instructions of which few matter, so each is only cut into its name,
shape and opcode here. Its operands and attributes are read when asked for.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise
from typing import NamedTuple

from refshard._core.errors import ShardingError
from refshard._notation.scanner import shortened
from refshard._notation.transport import cleaned

HOW_TO_COMPILE = (
    "give jax.jit(f).lower(*args).compile().as_text(), or the *after_optimizations.txt file that "
    "XLA_FLAGS=--xla_dump_to=DIR writes"
)

_MODULE = re.compile(r"HloModule\s++%?([\w.-]++)")
_MLIR = re.compile(r"\bfunc\.func\b|\bmodule\s++(?:@|attributes|\{)|\AML.R")
_ENTRY = re.compile(r"^[ \t]*+ENTRY\s", re.M)
_HEAD = re.compile(r"\n[ \t]*+(ROOT\s++)?%?([\w.-]++)\s++=\s")
_HEADER = re.compile(r"^[ \t]*+(ENTRY\s++)?%?((?:(?<=%)|(?![0-9]))[\w.-]++)\s*+[({]", re.M)
# What follows the shape. A layout's tiles, as in {1,0:T(8,128)}, begin with a capital.
_OPCODE = re.compile(r"(?<=[\s\])}])([a-z][a-z0-9-]*+)\(")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_COMMENT = re.compile(r"/\*[^*]*+\*/")
_BRACKET = re.compile(r"[(){}\[\],]")
_NAME = re.compile(r"[\w.-]++")
_CALLEES = re.compile(
    r"(?<!\w)(calls|to_apply|body|condition|\w{1,9}_computations?)=(\{[^{}]*+\}|%?[\w.-]++)"
)
_TABLE = re.compile(r"\n[ \t]*+(FileNames|FileLocations|StackFrames)[ \t]*+(?=\n)")
_TABLE_ROW = re.compile(r'\s*+([0-9]{1,9}+)\s*+("(?:[^"\\]|\\.)*+"|\{[^{}]*+\})')
_LIBRARY = re.compile(r"(?:site|dist)-packages")
_DEEPEST_STACK = 200


def malformed(why: str) -> ShardingError:
    return ShardingError("TRAFFIC-1", why)


def bracketed(text: str) -> tuple[list[str], int]:
    """The items between commas of the bracket that opens ``text``, and where it has closed."""
    items, depth, start = [], 0, 1
    for mark in _BRACKET.finditer(text):
        if mark[0] in "({[":
            depth += 1
        elif mark[0] != ",":
            depth -= 1
        if depth == 0 or (depth == 1 and mark[0] == ","):
            items.append(text[start : mark.start()].strip())
            start = mark.end()
        if depth == 0:
            return [item for item in items if item], start
    raise malformed(f"a bracket is not closed in {shortened(text)!r}; is the dump cut short?")


def number_after(key: str, text: str) -> int | None:
    found = re.search(rf"(?<!\w){key}=([0-9]{{1,18}})", text)
    return int(found[1]) if found else None


def string_after(key: str, text: str) -> str | None:
    found = re.search(rf'(?<!\w){key}="((?:[^"\\]++|\\.)*+)"', text)
    return re.sub(r"\\(.)", r"\1", found[1]) if found else None


@dataclass(eq=False)
class Instruction:
    """``%name = shape opcode(operands), attributes``; ``rest`` begins at the operands' bracket."""

    name: str
    shape: str
    opcode: str
    rest: str

    @property
    def code(self) -> str:
        """``rest`` without comments and the content of strings, which may look like anything."""
        return _COMMENT.sub("", _STRING.sub('""', self.rest))

    @cached_property
    def arguments(self) -> list[str]:
        """What stands in the brackets: operands, a parameter's number or a constant's value."""
        return bracketed(self.code)[0]

    @cached_property
    def operands(self) -> list[str]:
        if self.opcode in ("parameter", "constant"):
            return []
        # Some dumps print each operand's shape before its name.
        return [name for each in self.arguments for name in _NAME.findall(each)[-1:]]

    @cached_property
    def places(self) -> dict[str, list[int]]:
        """Where each name stands among the operands, of which a tuple may have thousands."""
        places: dict[str, list[int]] = {}
        for at, name in enumerate(self.operands):
            places.setdefault(name, []).append(at)
        return places

    def number(self, attribute: str) -> int | None:
        return number_after(attribute, self.code)

    def callees(self) -> list[tuple[str, str]]:
        """Each computation that it runs: the attribute that names it, and its name."""
        if self.opcode.endswith(("-done", "-update")):  # older dumps repeat the start's callee
            return []
        return [
            (attribute, name)
            for attribute, names in _CALLEES.findall(self.code)
            for name in _NAME.findall(names)
        ]


@dataclass(eq=False)
class Computation:
    """``instructions`` are in the order of the text, in which operands precede their users."""

    name: str
    instructions: dict[str, Instruction] = field(default_factory=dict)
    marked_root: Instruction | None = None

    @property
    def root(self) -> Instruction:
        return self.marked_root or next(reversed(self.instructions.values()))

    @cached_property
    def users(self) -> dict[str, list[Instruction]]:
        users: dict[str, list[Instruction]] = {}
        for each in self.instructions.values():
            for operand in dict.fromkeys(each.operands):
                users.setdefault(operand, []).append(each)
        return users

    @cached_property
    def parameters(self) -> dict[int, Instruction]:
        return {
            int(each.arguments[0]): each
            for each in self.instructions.values()
            if each.opcode == "parameter" and "".join(each.arguments).isdecimal()
        }


class Origin(NamedTuple):
    """The framework's op that an instruction came from. A part that the dump lacks is None."""

    op_name: str | None = None
    file: str | None = None
    line: int | None = None


class HloModule:
    """A module as it is written. ``flaw`` says why it is not one whole module, if it is not."""

    def __init__(self, given: str | bytes) -> None:
        text = cleaned(given)
        if 'op_name=\\"' in text or "mesh[\\'" in text:  # still a string of JSON or Python
            text = re.sub(r"""\\([\\"'])""", r"\1", text)
        start = _MODULE.search(text)
        if start is None:
            what = "is no HLO module"
            if _MLIR.search(text):
                what = "is StableHLO, from before partitioning, and so no HLO module"
            raise malformed(f"the text {what}; {HOW_TO_COMPILE}")
        self.name, self.text = start[1], text[start.start() :]
        self.computations: dict[str, Computation] = {}
        self.flaw: str | None = None
        first = _HEAD.search(self.text)
        if first is None:
            raise malformed("the module has no instructions; is the dump cut short?")
        preamble = self.text[: first.start()]
        self.header = _STRING.sub('""', preamble.replace("\n", ""))
        self.entry = self._read_computations(preamble)

    def _statements(self) -> Iterator[tuple[re.Match[str], str]]:
        """Each instruction's head, and all the text up to the next one's."""
        for head, following in pairwise(chain(_HEAD.finditer(self.text), [None])):
            assert head is not None
            yield head, self.text[head.end() : following.start() if following else None]

    def _read_computations(self, preamble: str) -> Computation:
        headers = list(_HEADER.finditer(preamble))
        header = headers[-1] if headers else None
        current: Computation | None = None
        entries = []
        for head, statement in self._statements():
            if current is None:
                if header is None:
                    raise malformed(f"%{shortened(head[2])} stands outside any computation")
                current = self.computations[header[2]] = Computation(header[2])
                if header[1]:
                    entries.append(current)
            statement, after = _until_closed(statement)
            opcode = _OPCODE.search(statement)
            if opcode is None:
                raise malformed(f"%{shortened(head[2])} has no opcode; is the dump cut short?")
            shape, rest = statement[: opcode.start()], statement[opcode.end() - 1 :]
            instruction = Instruction(head[2], shape.strip(), opcode[1], rest)
            current.instructions[head[2]] = instruction
            if head[1]:
                current.marked_root = instruction
            if after is not None:
                current, header = None, _HEADER.search(after)
        if len(entries) > 1:
            self.flaw = f"the text holds {len(entries)} modules; give one at a time"
        elif current is not None or not entries:
            self.flaw = "the dump is cut short: it ends before its ENTRY computation does"
        return entries[-1] if entries else next(reversed(self.computations.values()))

    @cached_property
    def _tables(self) -> dict[str, dict[int, str]]:
        """The numbered rows by which newer dumps say where an instruction came from."""
        tables: dict[str, dict[int, str]] = {}
        for title in _TABLE.finditer(self.text):
            rows, end = tables.setdefault(title[1], {}), title.end()
            while row := _TABLE_ROW.match(self.text, end):
                rows[int(row[1])], end = row[2].replace("\n", ""), row.end()
        return tables

    def _stack(self, frame: int) -> Iterator[tuple[str, int | None]]:
        """Files and lines, from this frame outwards."""
        frames, locations, files = (
            self._tables.get(title, {}) for title in ("StackFrames", "FileLocations", "FileNames")
        )
        # The first frame has no parent, which shows by how much this XLA misnumbers parents.
        offset = number_after("parent_frame_id", frames.get(1, "")) or 0
        for _ in range(_DEEPEST_STACK):
            if frame not in frames:
                return
            location = locations.get(number_after("file_location_id", frames[frame]) or 0, "")
            if file := files.get(number_after("file_name_id", location) or 0):
                yield file[1:-1], number_after("line", location)
            frame = (number_after("parent_frame_id", frames[frame]) or 0) - offset

    def origin(self, instruction: Instruction) -> Origin:
        """Of a whole stack, it takes the innermost frame that is outside installed packages."""
        text = instruction.rest
        place = string_after("source_file", text), instruction.number("source_line")
        if place[0] is None and (frame := instruction.number("stack_frame_id")):
            for depth, (file, line) in enumerate(self._stack(frame)):
                is_own = not _LIBRARY.search(file)
                if is_own or depth == 0:
                    place = file, line
                if is_own:
                    break
        return Origin(string_after("op_name", text), *place)


def _until_closed(statement: str) -> tuple[str, str | None]:
    """An instruction with its wrapped lines joined; and if its computation ends, what follows."""
    if "\n" not in statement:
        return statement, None
    lines = statement.split("\n")
    kept = lines[:1]
    depth = None
    for number, line in enumerate(lines[1:], 1):
        line = line.strip()
        if line.startswith("}"):
            if depth is None:
                code = _STRING.sub("", "".join(kept))
                depth = code.count("{") - code.count("}")
            if depth <= 0:  # or else a wrap has left the end of an attribute here
                return "".join(kept), "\n".join(lines[number + 1 :])
        if not line.startswith("//"):
            kept.append(line)
            if depth is not None:
                depth += line.count("{") - line.count("}")
    return "".join(kept), None


def is_module(given: str | bytes) -> bool:
    """Whether a text is meant as a program, compiled or not, rather than as a sharding."""
    if len(given) > 2**22:  # longer than any list of devices
        return True
    text = cleaned(given)
    return any(mark.search(text) for mark in (_MODULE, _MLIR, _ENTRY))
