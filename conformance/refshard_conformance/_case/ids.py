"""Reading a case back from its id. docs/reference/cases.md gives the grammar."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from refshard_backends import Body, Mesh, Output, Sharding, Step
from refshard_conformance._case.case import CONSTANTS, MARKS, NAME, Case, Operand
from refshard_conformance._case.errors import SetupError
from refshard_conformance._case.values import DTYPES, FILLS, MOST_ELEMENTS, Fill

_NUMBER = r"-?(?:\d+(?:\.\d+)?(?:e[+-]?\d+)?|inf\b)|nan\b"
_STRING = r'"(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*"'
_AXIS_TYPES = {"a": "auto", "e": "explicit", "m": "manual"}
_MAX_DEPTH = 64
_MAX_DEVICES = 4096
_MAX_CALLS = 64

_Item = TypeVar("_Item")


class _Reader:
    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0
        self.depth = 0

    def fail(self, expected: str) -> NoReturn:
        found = repr(self.text[self.at :][:20]) if self.at < len(self.text) else "the end"
        raise SetupError(
            f"{self.text[:40]!r} is not a case id: expected {expected} at character "
            f"{self.at + 1}, found {found}; copy the whole id, in quotes"
        )

    def take(self, pattern: str) -> str | None:
        match = re.compile(pattern).match(self.text, self.at)
        if match is None:
            return None
        self.at = match.end()
        return match[0]

    def need(self, pattern: str, expected: str) -> str:
        found = self.take(pattern)
        return self.fail(expected) if found is None else found

    def items(self, item: Callable[[], _Item], separator: str, end: str) -> tuple[_Item, ...]:
        """Items up to and including the pattern ``end``."""
        self.depth += 1
        if self.depth > _MAX_DEPTH:
            self.fail(f"nesting at most {_MAX_DEPTH} deep")
        found: list[_Item] = []
        while self.take(end) is None:
            if found:
                self.need(separator, f"{separator!r} or the end of the list")
            found.append(item())
        self.depth -= 1
        return tuple(found)

    def count(self) -> int:
        return int(self.need(r"\d{1,18}", "a number"))

    def word(self) -> str:
        quoted = self.take(_STRING)
        return str(json.loads(quoted, strict=False)) if quoted else self.need(NAME, "a name")

    def value(self) -> Any:
        if self.take(r"P\("):
            return self.sharding()
        if self.take(r"\("):
            return self.items(self.value, ",", r"\)")
        if self.take(r"\{"):
            return self.body()
        if number := self.take(rf"(?:{_NUMBER})(?![\w-])"):
            return int(number) if re.fullmatch(r"-?\d{1,40}", number) else float(number)
        constant = self.take(rf"(?:{'|'.join(CONSTANTS)})(?![\w-])")
        return CONSTANTS[constant] if constant else self.word()

    def arguments(
        self, positional: Callable[[], Any], end: str
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given, keywords = [], {}

        def argument() -> None:
            if name := self.take(NAME + "="):
                if name[:-1] in keywords:
                    self.fail(f"{name[:-1]} only once")
                keywords[name[:-1]] = self.value()
            else:
                given.append(positional())

        self.items(argument, ",", end)
        return tuple(given), keywords

    def entry(self) -> tuple[str, ...] | None:
        if self.take(r"\?"):
            return None
        if self.take(r"_(?![\w-])"):
            return ()
        return self.items(self.word, ",", r"\)") if self.take(r"\(") else (self.word(),)

    def sharding(self) -> Sharding:
        spec, keywords = self.arguments(self.entry, r"\)")
        kinds = {"mesh": int, "memory": str, "uneven": str, "reduction": str}
        kinds |= dict.fromkeys(("unreduced", "reduced", "logical_ids"), tuple)
        for name, value in keywords.items():
            if type(value) is not kinds.get(name):
                self.fail(f"a sharding without {name}={value}")
        return Sharding(spec, **keywords)

    def step(self) -> Step:
        op = self.need(NAME + r"\(", "an op")[:-1]
        args, params = self.arguments(self.value_number, r"\)")
        return Step(op, args, params, self.count() if self.take(":") else 1)

    def value_number(self) -> int:
        return int(self.need(r"v\d{1,6}", "a value such as v0")[1:])

    def body(self) -> Body:
        if self.take(r"(?=[v\d,]*\|)") is None:
            return Body(self.items(self.step, ";", r"\}"))
        arguments = self.items(self.value_number, ",", r"\|")
        if arguments != tuple(range(len(arguments))):
            self.fail("a body whose arguments are v0, v1, and so on")
        steps = self.items(self.step, ";", r"\|")
        return Body(steps, len(arguments), self.items(self.value_number, ",", r"\}"))

    def option(self) -> str | Output:
        if self.take(r"(?=v\d)") is None:
            return self.need(r"jit\b", "an option")
        return Output(self.value_number(), self.sharding() if self.take(r"@P\(") else None)

    def mesh(self) -> Mesh:
        names: list[str | None] = []

        def axis() -> int:
            if self.take("_="):
                names.append(None)
            elif self.take(r"(?=\d)") is None:
                names.append(self.word())
                self.need("=", "'='")
            return self.count()

        sizes = () if self.take(r"\(\)") else self.items(axis, ",", r"(?=[:@;/]|$)")
        count = math.prod(sizes)
        if count > _MAX_DEVICES:
            self.fail(f"a mesh of at most {_MAX_DEVICES} devices")
        letters = self.need("[aem]*", "axis types") if self.take(":") else "a" * len(sizes)
        devices = self.items(self.count, ",", "(?=[;/]|$)") if self.take("@") else range(count)
        if len(devices) != count:
            self.fail(f"{count} devices")
        return Mesh(
            tuple(names), sizes, tuple(devices), tuple(map(_AXIS_TYPES.__getitem__, letters))
        )

    def operand(self) -> Operand:
        dtype = self.need(rf"(?:{'|'.join(DTYPES)})\[", "a dtype such as f32[")[:-1]
        shape = self.items(self.count, ",", r"\]")
        if math.prod(max(extent, 1) for extent in shape) > MOST_ELEMENTS:
            self.fail(f"an input of at most {MOST_ELEMENTS} elements")
        fills = [self.fill(shape) if self.take(f":(?!{'|'.join(MARKS)})") else "position"]
        while self.take(r"\+"):
            fills.append(self.fill(shape))
        if len(fills) > _MAX_CALLS or len(fills) * math.prod(shape) > MOST_ELEMENTS:
            self.fail(f"at most {_MAX_CALLS} calls, of {MOST_ELEMENTS} elements in all")
        sharding = self.sharding() if self.take(r"@P\(") else None
        marks = {mark: bool(self.take(f":{mark}")) for mark in MARKS}
        return Operand(DTYPES[dtype], shape, sharding, fills[0], tuple(fills[1:]), **marks)

    def fill(self, shape: tuple[int, ...]) -> Fill:
        fill: Fill = self.value()
        literal = isinstance(fill, tuple) and len(fill) == math.prod(shape)
        if not literal and not (isinstance(fill, str) and fill in FILLS):
            self.fail(f"{math.prod(shape)} values, or a fill ({', '.join(FILLS)})")
        return fill

    def case(self) -> Case:
        family = self.need(NAME + "/", "a family and '/'")[:-1]
        meshes = self.items(self.mesh, ";", "/|$")
        inputs = self.items(self.operand, ";", "/|$")
        steps = self.items(self.step, ";", "/|$")
        flags, options = self.arguments(self.option, "$")
        outputs = tuple(each for each in flags if isinstance(each, Output))
        out = options.pop("out", None)
        if not isinstance(out, Sharding | None):
            self.fail("a sharding for out")
        if out and outputs:
            self.fail("either out or a list of outputs")
        config = {name: str(value) for name, value in options.items()}
        return Case(meshes, inputs, steps, out, "jit" in flags, config, family, outputs)


def parse_id(text: str) -> Case:
    """The case of this id. Quotes around it, and line breaks from a paste, are ignored."""
    bare = re.sub(rf"({_STRING})|\s+", lambda match: match[1] or "", text.strip().strip("'\"`‘’“”"))  # noqa: RUF001
    return _Reader(bare).case()
