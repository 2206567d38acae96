"""What the oracle's answers share: choosing a sharding from the input, and laying out text."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from refshard._core.device import Ints
from refshard._core.errors import ShardingError, listing, wrong_type
from refshard._notation.find import Findings, Unreadable, find, shardings_of
from refshard._notation.objects import is_array, is_textual, leaves, sharding_of, text_of, unboxed
from refshard._notation.parsed import ParsedSharding, ShardingList, changed, reshaped
from refshard._notation.transport import unquoted
from refshard._notation.values import parse_dtype, parse_shape
from refshard._oracle.picture import printable

SCHEMA = 1

SIZE_UNITS = {"": 1, "b": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,9})?)\s*([a-z]{0,3})")

# Text; a spec, a sharding or an array of the model, JAX or torch; or a tree of those.
Source = Any


def _in_object(source: Source, mesh: Any) -> Iterator[ParsedSharding]:
    if isinstance(source, ShardingList):
        yield from source
        return
    for keys, leaf in leaves(source):
        leaf, name = unboxed(leaf)[0], ".".join(keys)
        if keys and is_textual(leaf):
            found = shardings_of(find(text_of(leaf), mesh, None, False))[0]
        elif (own := sharding_of(leaf)) is None:
            if keys and (is_array(leaf) or isinstance(leaf, int | float)):
                continue  # a part of the tree that is on the host
            raise wrong_type(name or "the sharding", "text, a sharding or a sharded array", leaf)
        elif mesh is not None:
            raise ShardingError(
                "PARSE-3", "a mesh goes with text or a spec, not with a whole sharding"
            )
        else:
            found = own
        yield changed(found, name=name) if keys else found


def findings_of(source: Source, mesh: Any, shape: Any, strict: bool = True) -> Findings:
    """What a text holds, or an object in the same form."""
    if is_textual(source):
        return find(text_of(source), mesh, shape, strict)
    shardings = list(_in_object(source, mesh))
    if not shardings:
        raise wrong_type("the sharding", "text, a sharding or a sharded array", source)
    if shape is not None:
        shardings = [reshaped(each, parse_shape(shape)) for each in shardings]
    return Findings(list(shardings))


def chosen(findings: Findings, value: int | str, shape: Any = None) -> ParsedSharding:
    """The sharding with this number, from 0, or with this name, for ``shape`` if one is given."""
    entries = findings.entries or shardings_of(findings)
    if str(value).isdecimal():
        matches = [entry for number, entry in enumerate(entries) if str(number) == str(value)]
    else:
        wanted = str(value).lstrip("%@")
        matches = [e for e in entries if (e.name or "").lstrip("%@") == wanted] or [
            e for e in entries if wanted in (word.lstrip("%@") for word in (e.name or "").split())
        ]
    if len(matches) != 1:
        names = listing(filter(None, (entry.name for entry in matches or entries)))
        or_name = f", or one name of {names}" if names else ""
        raise ShardingError(
            "PARSE-11",
            f"{len(matches)} values are called {value!r}; give a number from 0 to "
            f"{len(entries) - 1}{or_name}",
        )
    if isinstance(matches[0], Unreadable):
        raise matches[0].error
    return matches[0] if shape is None else reshaped(matches[0], parse_shape(shape))


def settled_dtype(given: Any, *shown: str | None) -> tuple[str, list[str]]:
    """The caller's dtype, or the text's, or a guess with the sentence that owns up to it."""
    dtype = next(filter(None, shown), None) if given is None else parse_dtype(given)
    if dtype is None:
        return "float32", ["No dtype is known, so bytes are counted for float32."]
    if re.fullmatch(r"u?int[124]|float[46]_\w+", dtype):
        return dtype, [f"An element of {dtype} is counted as one byte; a backend may pack them."]
    return dtype, []


def parse_size(size: int | str) -> int:
    """Bytes, from a number or from text such as ``80GiB``. A GB is 10^9 bytes."""
    found = _SIZE.fullmatch(unquoted(str(size)).lower())
    if not found or found[2] not in SIZE_UNITS:
        raise ShardingError("USE-1", f"{size!r:.40} is not a size; give one such as 80GiB or 16GB")
    return round(float(found[1]) * SIZE_UNITS[found[2]])


def size_text(count: int) -> str:
    """``512 B``, ``1.5 KiB``, ..."""
    power = min(max(count.bit_length() - 1, 0) // 10, 6)
    if count >> 80:
        return f"2^{count.bit_length() - 1} B or more"
    number = f"{count / 1024**power:,.2f}".rstrip("0").rstrip(".")
    return f"{number} {('B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB', 'EiB')[power]}"


def type_text(dtype: str | None, shape: Sequence[int] | None) -> str:
    return f"{dtype or ''}[{'?' if shape is None else ','.join(map(str, shape))}]"


def box_text(start: Iterable[int], stop: Iterable[int]) -> str:
    return f"[{', '.join(map('{}:{}'.format, start, stop))}]"


def first_numbers(numbers: Sequence[int] | Ints, most: int, joint: str = ", ") -> str:
    return joint.join([*map(str, numbers[:most]), *(["..."] if len(numbers) > most else [])])


def labelled(rows: Sequence[tuple[str, str]], width: int, colour: bool) -> str:
    """Labels, and beside each its text, wrapped. A label that repeats is shown once."""
    margin = max(len(label) for label, _ in rows) + 2
    lines, previous = [], None
    for label, text in rows:
        head = f"{label if label != previous else '':{margin}}"
        wrapped = textwrap.wrap(printable(text), max(width - margin, 12), break_on_hyphens=False)
        lines.append((f"\x1b[1m{head}\x1b[0m" if colour else head) + "".join(wrapped[:1]))
        lines += [" " * margin + line for line in wrapped[1:]]
        previous = label
    return "\n".join(lines)


def table(rows: Sequence[Sequence[str]], width: int, colour: bool) -> str:
    """Aligned columns under a head. If they do not fit, the last goes on a line of its own."""
    rows = [[printable(cell) for cell in row] for row in rows]
    longest = [max(map(len, column)) for column in zip(*rows, strict=True)]
    # Where room is short, a long cell pushes aside the rest of its own row alone.
    capped = [min(each, 40) for each in longest]
    room = width - 2 * (len(longest) - 1)
    folded = sum(capped) > room
    widths = longest if sum(longest[:-1]) + capped[-1] <= room else capped
    lines = []
    for *cells, last in rows:
        line = "  ".join(cell.ljust(size) for cell, size in zip(cells, widths, strict=False))
        if folded:
            lines += textwrap.wrap(line, width, subsequent_indent="    ")
            lines += textwrap.wrap(last, width, initial_indent="    ", subsequent_indent="    ")
        else:
            lines.append(f"{line}  {last}".rstrip())
    if colour:
        lines[0] = f"\x1b[1m{lines[0]}\x1b[0m"
    return "\n".join(lines)
