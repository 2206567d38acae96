"""Tables as Markdown that is aligned, so that it also reads well in a terminal."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

# An underscore inside a word is no emphasis.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])")


class Code(str):
    """A cell to set as code."""


def _cell(value: object) -> str:
    text = "".join(c if c.isprintable() else " " for c in str(value))
    if isinstance(value, Code) and "`" not in text:
        return "`" + text.replace("|", r"\|") + "`"
    return _MARKUP.sub(r"\\\g<0>", text)


def markdown_table(
    header: Sequence[str], rows: Sequence[Sequence[object]], left: Collection[int] = (0,)
) -> str:
    """Cells stay text. Columns are right-aligned, but for those numbered in ``left``."""
    titles, *body = ([_cell(each) for each in row] for row in (header, *rows))
    widths = [max(3, *map(len, column)) for column in zip(titles, *body, strict=True)]
    rule = ["-" * (width - 1) + ("-" if at in left else ":") for at, width in enumerate(widths)]

    def line(cells: Sequence[str]) -> str:
        sized = enumerate(zip(cells, widths, strict=True))
        padded = (cell.ljust(n) if at in left else cell.rjust(n) for at, (cell, n) in sized)
        return f"| {' | '.join(padded)} |\n"

    return "".join(map(line, (titles, rule, *body)))
