"""Shapes and dtypes, as people type them and as compilers print them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from refshard._core.dtype_names import known_dtype
from refshard._core.errors import ShardingError
from refshard._core.limits import MAX_AXES, Shape, as_shape
from refshard._notation.scanner import Scanner, shortened
from refshard._notation.transport import cleaned, unquoted

_PRINTED_DTYPE = re.compile(r"(?:dtype\(|<dtype: )'?(\w++)'?[)>]")
_TIMES = re.compile(r"[xX*]")
_SHAPE_CALL = re.compile(r"(?:torch\.Size|TensorShape)\s*\(")
_ELEMENT = re.compile(r"[a-z][a-z0-9]*+(?=\s*\[)")
_STATIC = re.compile(r"\[([0-9]{1,18}+(?:,[0-9]{1,18}+){0,63}+)\]")

DTYPE_PATTERN = (
    r"(?:pred|bool|key<\w{1,9}>|(?:b?f(?:loat)?|[su]|u?i(?:nt)?|c(?:omplex)?)[0-9]\w{0,20}+)"
)
MLIR_TYPE = re.compile(
    r"tensor<((?:(?:[0-9]{1,18}+|\?)x){0,64}+)(complex<\w{1,8}>|[^<>,\s]{1,40}+)"
    r"(?:[^<>]{1,200}+|<[^<>]{0,200}+>){0,4}+>|!\w{1,20}\.token"
)


class WrittenType(NamedTuple):
    """A shape and a dtype as a text shows them. Either is None if the text does not say."""

    shape: Shape | None = None
    dtype: str | None = None


def parse_dtype(dtype: Any) -> str:
    """NumPy's name for ``bf16``, ``bfloat16``, ``torch.float32``, ``np.int8`` and the like."""
    try:
        spelling = unquoted(dtype) if isinstance(dtype, str) else np.dtype(dtype).name
    except (TypeError, ValueError):
        spelling = str(dtype)
    printed = _PRINTED_DTYPE.fullmatch(spelling)
    if name := known_dtype(printed[1] if printed else spelling):
        return name
    raise ShardingError(
        "PARSE-4",
        f"{shortened(spelling)!r} is not a dtype; give one with its width, such as f32, bf16, "
        "int8, bool or f8e4m3fn",
    )


def parse_shape(shape: str | Sequence[int]) -> Shape:
    """Reads ``8x16``, ``8,16``, ``8 16``, ``(8, 16)`` or ``[8, 16]``; ``()`` is a scalar."""
    if not isinstance(shape, str):
        return as_shape(shape)
    scanner = Scanner(unquoted(shape))
    wrapped = scanner.match(_SHAPE_CALL)
    closer = ")" if scanner.take("(") else "]" if scanner.take("[") else ""
    extents: list[int] = []
    separators = set()
    try:
        while scanner.peek() != closer:
            if len(extents) == MAX_AXES:
                raise scanner.error(f"the rank is past the limit of {MAX_AXES}")
            if re.match("0[0-9]", scanner.text[scanner.position : scanner.position + 2]):
                raise scanner.error("a number starts with 0 (leave out thousands separators)")
            extents.append(scanner.integer())
            if scanner.take(","):
                separators.add(",")
            elif scanner.match(_TIMES):
                separators.add("x")
                if scanner.peek() == closer:
                    raise scanner.expected("a number")
            if len(separators) > 1:  # 4*512,8 may mean two extents, and so may 1,536x8
                raise scanner.error("use one kind of separator, and no arithmetic")
        scanner.expect(closer)
        if wrapped:
            scanner.expect(")")
        scanner.finish()
    except ShardingError as error:
        advice = "a shape is written 8x16, 8,16 or (8, 16)"
        raise ShardingError("PARSE-4", f"{advice}; {error.message}") from None
    return tuple(extents)


def _hlo_extent(scanner: Scanner) -> int:
    if scanner.take("?"):
        return -1
    scanner.take("<=")  # a dynamic extent is laid out at its bound
    return scanner.integer()


def read_hlo_shape(scanner: Scanner) -> list[WrittenType]:
    """The arrays of an HLO shape, with tuples flattened as their shardings are."""
    if scanner.peek() == "(":
        return [leaf for _ in scanner.items("(") for leaf in read_hlo_shape(scanner)]
    element = scanner.need(_ELEMENT, "a shape such as f32[8,16]")[0]
    if static := scanner.match(_STATIC):  # as nearly all are, and a dump has very many
        extents = tuple(map(int, static[1].split(",")))
    else:
        extents = tuple(scanner.few("[", lambda: _hlo_extent(scanner)))
    if scanner.text.startswith("{", scanner.position):  # the order in memory
        scanner.skip_brackets()
    known = -1 not in extents and element != "token"
    return [WrittenType(extents if known else None, known_dtype(element))]


def parse_hlo_shape(text: str) -> list[WrittenType]:
    """The arrays of the HLO shape with which ``text`` begins: one, or the leaves of a tuple."""
    return read_hlo_shape(Scanner(cleaned(text)))


def mlir_type(found: re.Match[str]) -> WrittenType:
    """The array of a match of `MLIR_TYPE`."""
    if found[1] is None:
        return WrittenType()
    if "?" in found[1] or found[2].startswith("*"):
        return WrittenType(None, known_dtype(found[2]))
    return WrittenType(tuple(map(int, found[1].split("x")[:-1])), known_dtype(found[2]))
