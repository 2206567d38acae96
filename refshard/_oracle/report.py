"""What the oracle's answers share: choosing a sharding from the input, and laying out text."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from refshard._core.array import ShardedArray
from refshard._core.device import Ints
from refshard._core.errors import ShardingError, listing, wrong_type
from refshard._core.layout import is_even
from refshard._core.sharding import NamedSharding
from refshard._core.spec import PartitionSpec
from refshard._notation.find import Findings, Unreadable, find, shardings_of
from refshard._notation.jax import from_named
from refshard._notation.parsed import ParsedSharding, ShardingList, changed, reshaped
from refshard._notation.values import parse_dtype, parse_shape
from refshard._oracle.picture import printable
from refshard._per_device.sharding_spec import ShardingSpec

SCHEMA = 1

# What may lack a mesh, and then all that the oracle takes as a sharding.
Textual = str | bytes | PartitionSpec | ShardingSpec
Source = Textual | ParsedSharding | ShardingList | NamedSharding | ShardedArray


def findings_of(source: Source, mesh: Any, shape: Any, strict: bool = True) -> Findings:
    """What a text holds, or an object of the model in the same form."""
    if isinstance(source, str | bytes):
        return find(source, mesh, shape, strict)
    if isinstance(source, PartitionSpec | ShardingSpec):
        return find(repr(source), mesh, shape, strict)
    if isinstance(source, ShardedArray):
        shardings = [_of_array(source)]
    elif isinstance(source, NamedSharding):
        shardings = [from_named(source)]
    elif isinstance(source, ParsedSharding | ShardingList):
        shardings = [source] if isinstance(source, ParsedSharding) else list(source)
    else:
        raise wrong_type("the sharding", "text (such as its repr), or one of refshard's", source)
    if mesh is not None:
        raise ShardingError("PARSE-3", "a mesh goes with text or a spec, not with a whole sharding")
    if shape is not None:
        shardings = [reshaped(each, parse_shape(shape)) for each in shardings]
    return Findings(list(shardings))


def _of_array(array: ShardedArray) -> ParsedSharding:
    """An array does not keep its uneven policy, but its layout tells it."""
    sharding = changed(
        from_named(array.sharding), shape=array.shape, dtype=parse_dtype(array.dtype)
    )
    if is_even(array.layout):
        return sharding
    return changed(
        sharding, uneven="pad" if sharding.layout(uneven="pad") == array.layout else "nested"
    )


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
    widths = [min(max(map(len, column)), 40) for column in zip(*rows, strict=True)]
    folded = sum(widths) + 2 * len(widths) - 2 > width
    lines = []
    for *cells, last in rows:
        line = "  ".join(cell.ljust(room) for cell, room in zip(cells, widths, strict=False))
        if folded:
            lines += textwrap.wrap(line, width, subsequent_indent="    ")
            lines += textwrap.wrap(last, width, initial_indent="    ", subsequent_indent="    ")
        else:
            lines.append(f"{line}  {last}".rstrip())
    if colour:
        lines[0] = f"\x1b[1m{lines[0]}\x1b[0m"
    return "\n".join(lines)
