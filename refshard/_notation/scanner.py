"""Reading text token by token.

Time is linear in the text: the scanner never moves back, and no pattern backtracks without bound.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from refshard._core.device import Ints
from refshard._core.errors import ShardingError
from refshard._core.limits import MAX_AXES, MAX_DEVICES, MAX_EXTENT, check_device_count

MAX_DEPTH = 64

_T = TypeVar("_T")

_SPACE = re.compile(r"(?:\s++|\\\n|/\*[^*]{0,64}+\*/)*+")
_WORD = re.compile(r"[^\W\d]\w*+")
_DOTTED = re.compile(r"(?:[^\W\d]\w*+\.)*+([^\W\d]\w*+)")
_INTEGER = re.compile(r"-?[0-9]++")
_INTEGERS = re.compile(r"[0-9]{1,18}+(?![0-9])(?:\s*+,\s*+[0-9]{1,18}+(?![0-9]))*+")
_KEYWORD = re.compile(r"([A-Za-z_]\w*+)\s*+[=:](?!=)")
# Quotes as they are, then as CSV doubles them, then as an enclosing string escapes them.
_STRING = re.compile(
    r"""""([^"\s,:=\]}]++)""|"((?:[^"\\\n]|\\.)*+)"|'((?:[^'\\\n]|\\.)*+)\'"""
    r"""|\\++(?:["']|2[27])([^"'\\\n]*+)\\++(?:["']|2[27])"""
)
_DOUBLY_OPENED = re.compile(r"\((?=\s*+[(\[])")
_PLAIN = re.compile(r"""[^()\[\]{},"'\\]++""")
_FLAT_BRACES = re.compile(r"""\{(?:[^()\[\]{}"'\\]++|"[^"\\\n]*+")*+\}""")
_STRAY = re.compile(r"""\\*+["']?""")
_ESCAPE = re.compile(rb"\\(?:([0-9A-F]{2})|(.))")
_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}


def shortened(text: str, most: int = 60) -> str:
    """Users' text, fit for one line of a message."""
    line = " ".join(text[:most].split())
    return f"{line}..." if len(text) > most else line


def _unescaped(body: str) -> str:
    """Undoes a backslash before a character, and MLIR's escapes of bytes."""
    if "\\" not in body:
        return body
    data = body.encode(errors="replace")
    data = _ESCAPE.sub(lambda m: m[2] or bytes.fromhex(m[1].decode()), data)
    return data.decode(errors="replace")


class Scanner:
    """A position in a text. Every reading method first skips white space and comments."""

    def __init__(self, text: str, position: int = 0) -> None:
        self.text = text
        self.position = position
        self.depth = 0
        self._counted = self._line_start = 0
        self._line = 1
        self._implied = 0

    def locate(self, position: int) -> tuple[int, int]:
        """The line and column, from 1. Positions that ascend cost one pass in all."""
        if position < self._line_start:
            self._counted, self._line_start, self._line = 0, 0, 1
        if breaks := self.text.count("\n", self._counted, position):
            self._line += breaks
            self._line_start = self.text.rfind("\n", self._counted, position) + 1
        self._counted = max(self._counted, position)
        return self._line, position - self._line_start + 1

    def error(self, message: str, rule: str = "PARSE-1") -> ShardingError:
        """A refusal that points at the current character."""
        at = self.position
        line, column = self.locate(at)
        before = self.text[at - min(column - 1, 40) : at]
        after = self.text[at : at + 30].partition("\n")[0]
        shown = "".join(c if c.isprintable() else " " for c in before + after)
        return ShardingError(
            rule, f"{message}, at line {line}, column {column}:\n  {shown}\n  {' ' * len(before)}^"
        )

    def expected(self, what: str) -> ShardingError:
        found = repr(self.peek()) if self.peek() else "the end of the text (is it cut short?)"
        return self.error(f"expected {what} but found {found}")

    def peek(self) -> str:
        """The next character, or nothing at the end."""
        space = _SPACE.match(self.text, self.position)
        self.position = space.end() if space else self.position
        return self.text[self.position : self.position + 1]

    def sees(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        self.peek()
        return pattern.match(self.text, self.position)

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := self.sees(pattern):
            self.position = found.end()
        return found

    def need(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        if found := self.match(pattern):
            return found
        raise self.expected(what)

    def take(self, token: str) -> bool:
        self.peek()
        if found := self.text.startswith(token, self.position):
            self.position += len(token)
        return found

    def expect(self, *tokens: str) -> None:
        for token in tokens:
            if not self.take(token):
                raise self.expected(repr(token))

    def finish(self) -> None:
        if self.peek():
            raise self.expected("nothing more")

    def one_of(self, *words: str) -> str:
        """One of the words, without any qualifier such as ``jax.sharding.``."""
        found = self.sees(_DOTTED)
        if not found or found[1] not in words:
            given = f", not {shortened(found[1])!r}" if found else ""
            raise self.error(f"expected one of {', '.join(words)}{given}")
        self.position = found.end()
        return found[1]

    def next_word(self) -> str:
        """The word that `one_of` would read, or nothing. It is not consumed."""
        found = self.sees(_DOTTED)
        return found[1] if found else ""

    def integer(self, least: int = 0) -> int:
        found = self.sees(_INTEGER)
        if not found:
            raise self.expected("a number")
        if len(found[0]) > 20 or not least <= int(found[0]) <= MAX_EXTENT:
            raise self.error(f"expected a number from {least} to 2**63 - 1")
        self.position = found.end()
        return int(found[0])

    def device_list(self) -> Ints:
        """Numbers between commas, however many, at NumPy's speed."""
        found = self.need(_INTEGERS, "a device number")[0]
        check_device_count(found.count(",") + 1)
        return np.fromstring("".join(found.split()), np.int64, sep=",")

    def imply(self, devices: int) -> None:
        """Counts devices that must be listed in memory though the text does not list them."""
        self._implied += devices
        if self._implied > MAX_DEVICES + len(self.text):
            raise self.error(f"the meshes have over {MAX_DEVICES:,} devices in all", "PARSE-12")

    def string(self) -> str | None:
        found = self.match(_STRING)
        return _unescaped(found[found.lastindex or 0]) if found else None

    def name(self) -> str:
        """An axis name. Shells remove quotes, so a plain word may go without."""
        quoted = self.string()
        return self.need(_WORD, "an axis name")[0] if quoted is None else quoted

    def descend(self) -> None:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise self.error(f"brackets nest past the limit of {MAX_DEPTH}", "PARSE-12")

    def items(self, openers: str, commas: bool = True) -> Iterator[int]:
        """Walks a bracketed list: the caller reads one item at each step."""
        opener = self.peek()
        if not opener or opener not in openers:
            raise self.expected(" or ".join(map(repr, openers)))
        self.descend()
        self.position += 1
        closer, count = _CLOSERS[opener], 0
        while not self.take(closer):
            yield count
            count += 1
            if not self.take(",") and commas and self.peek() != closer:
                raise self.expected(f"',' or {closer!r}")
        self.depth -= 1

    def few(self, openers: str, read: Callable[[], _T]) -> list[_T]:
        """A list with an item for each axis or dimension, and so a short one."""
        found = []
        for count in self.items(openers):
            if count == MAX_AXES:
                raise self.error(f"a list of axes or dimensions is past {MAX_AXES}", "PARSE-12")
            found.append(read())
        return found

    def sizes(self, openers: str = "([", least: int = 1) -> tuple[int, ...]:
        return tuple(self.few(openers, lambda: self.integer(least)))

    def reshape_sizes(self) -> tuple[int, ...]:
        """The arguments of a ``reshape``: ``(2, 4)`` or ``((2, 4))``."""
        if not self.match(_DOUBLY_OPENED):
            return self.sizes("(")
        sizes = self.sizes()
        self.expect(")")
        return sizes

    def keyword(self) -> str:
        """The ``name`` of a ``name=`` that comes next, or nothing."""
        found = self.match(_KEYWORD)
        return found[1] if found else ""

    def arguments(self, *positional: str) -> Iterator[str]:
        """Walks a call's arguments by name: the caller reads or skips each value."""
        seen = set()
        for count in self.items("("):
            name = self.keyword() or (positional[count] if count < len(positional) else "")
            if not name or name in seen:
                raise self.expected("')' or a new keyword argument")
            seen.add(name)
            yield name

    def close_call(self) -> None:
        """Passes over the arguments that are left, and the closing bracket."""
        while self.take(","):
            self.skip_value()
        self.expect(")")

    def skip_brackets(self) -> None:
        if self.match(_FLAT_BRACES):
            return
        for _ in self.items("([{"):
            self.skip_value()

    def skip_value(self) -> None:
        """Passes over anything with balanced brackets, up to a comma or a closing bracket."""
        while (character := self.peek()) not in ",)]}":
            if character in "([{":
                self.skip_brackets()
            elif not (self.match(_PLAIN) or self.match(_STRING)):
                self.match(_STRAY)
