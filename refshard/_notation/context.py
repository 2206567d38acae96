"""What the text around a sharding says of its value: the name, the shape and the dtype."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from refshard._core.dtype_names import known_dtype
from refshard._core.errors import ShardingError
from refshard._core.limits import MAX_AXES
from refshard._notation import sdy
from refshard._notation.axes import Ref
from refshard._notation.scanner import MAX_DEPTH, Scanner
from refshard._notation.values import WrittenType, parse_shape, read_hlo_shape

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
_DICT_MARK = re.compile(r"""(?:["']([\w./-]{1,80}+)["']:\s*+(?:\w{1,20}+\()?)?\{|\}""")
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


def _python_value(text: str, start: int, end: int) -> ValueInfo:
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


class PythonValues:
    """Python's own printing, asked about its shardings in the order in which they stand."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._keys: list[str | None] = []  # of the dicts that are open

    def value_between(self, start: int, end: int) -> ValueInfo:
        """The value whose sharding begins at ``end``. The one before it ended at ``start``."""
        for mark in _DICT_MARK.finditer(self._text, start, end):
            if mark[0] == "}":
                del self._keys[-1:]
            elif len(self._keys) < MAX_DEPTH:
                self._keys.append(mark[1])
        value = _python_value(self._text, start, end)
        path = value.name and "/".join([*filter(None, self._keys), value.name])
        return value._replace(name=path)


def manual_axes(text: str, start: int, end: int) -> list[Ref]:
    """Those that are listed in this stretch of the text, if any."""
    key = _MANUAL.search(text, start, end)
    try:
        return sdy.read_refs(Scanner(text[key.end() : end])) if key else []
    except ShardingError:
        return []


def with_axes(outer: tuple[Ref, ...], inner: Sequence[Ref]) -> tuple[Ref, ...]:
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
                    axes = manual_axes(text, call.end(), min(end, call.end() + 2000))
                    self._axes[body], body = with_axes(outer, axes), None
            end = start

    def axes_at(self, position: int) -> tuple[Ref, ...]:
        before = bisect_left(self._starts, position)
        return self._axes.get(self._names[before - 1], ()) if before else ()
