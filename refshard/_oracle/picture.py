"""Pictures of a Layout: its blocks and their devices, for a terminal or as SVG."""

from __future__ import annotations

import html
import itertools
import math
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from refshard._core.device import Ints
from refshard._core.layout import Layout

# Pale, so that black text reads on each; with the nearest of a terminal's 256 colours.
_PALETTE = (
    ("#a8d1f0", 153),
    ("#ffd3a5", 223),
    ("#b5e6b0", 157),
    ("#f7b7c3", 218),
    ("#d4c2f0", 183),
    ("#f5eea0", 229),
    ("#a6e6df", 159),
    ("#dcc5ae", 180),
    ("#d3dca0", 187),
    ("#d5d8de", 252),
    ("#f2b096", 216),
)
_OPERATORS = {"sum": " + ", "product": " * "}
_MOST_ROWS, _MOST_COLUMNS, _MOST_PANELS = 8, 8, 4


class Cell(NamedTuple):
    """A block: the devices of each of its terms. No colour means that it is empty."""

    terms: list[Ints]
    colour: int | None
    marked: bool


class Panel(NamedTuple):
    """The blocks along two dimensions. None stands for tiles that are left out."""

    title: str
    rows: list[str | None]
    columns: list[str | None]
    cells: list[list[Cell | None]]


def device_text(ids: Ints, width: int) -> str:
    """Devices in ``width`` characters if that can be: all, a range, or a few and a count."""
    ordered = np.sort(ids)
    first, steps = ordered[: max(width, 8)].tolist(), np.diff(ordered)
    spellings = [",".join(map(str, first))] if len(ids) <= width else []
    if len(ids) > 2 and (steps == 1).all():
        spellings.insert(1 if len(ids) < 4 else 0, f"{first[0]}-{ordered[-1]}")
    elif len(ids) > 4 and (steps == steps[0]).all():
        spellings.append(f"{first[0]},{first[1]},..,{ordered[-1]}")
    spellings += [
        f"{','.join(map(str, first[:count]))} +{len(ids) - count} more"
        for count in range(min(len(ids) - 1, 8), 0, -1)
    ]
    spellings = spellings or [str(first[0])]
    return next((each for each in spellings if len(each) <= width), min(spellings, key=len))


def _label(cell: Cell, reduction: str | None, width: int) -> str:
    mark = "*" if cell.marked else ""
    if reduction is None or len(cell.terms) == 1:
        return mark + device_text(cell.terms[0], width - len(mark))
    shown = cell.terms if len(cell.terms) <= 4 else [*cell.terms[:2], cell.terms[-1]]
    terms = [device_text(ids, width // 2) for ids in shown]
    terms = [f"({term})" if len(cell.terms[0]) > 1 else term for term in terms]
    if len(cell.terms) > 4:
        terms.insert(2, "..")
    operator = _OPERATORS.get(reduction)
    text = operator.join(terms) if operator else f"{reduction}({', '.join(terms)})"
    if len(text) > width:
        text = min(text, f"{reduction} of {len(cell.terms)}", key=len)
    return mark + text


def _shown(count: int, most: int, keep: int | None) -> list[int | None]:
    """Which of ``count`` things to draw: the first few, the last, and ``keep``."""
    if count <= most:
        return list(range(count))
    ends = {*range(max(min(most - 2, 3), 1)), count - 1} if most > 1 else set()
    shown: list[int | None] = []
    for previous, number in itertools.pairwise([-1, *sorted({*ends, keep or 0}), count]):
        shown += [None, number] if number > previous + 1 else [number]
    return shown[:-1]


class Picture:
    """A Layout as panels. The last two dimensions that are cut run down and across each.

    ``device`` is marked. Without ``extents``, tiles are labelled by number, not by range.
    ``remark`` is added to the caption.
    """

    def __init__(
        self, layout: Layout, device: int | None = None, extents: bool = True, remark: str = ""
    ) -> None:
        self._layout, self._extents, self._remark = layout, extents, remark
        self._tile_of: list[Ints] = []
        self._ranges: list[tuple[Ints, Ints]] = []
        for starts, stops in zip(layout.starts.T, layout.stops.T, strict=True):
            # Tiles do not overlap, so start + stop orders them, the empty ones too.
            keys = starts.astype(np.uint64) + stops.astype(np.uint64)
            _, firsts, tile_of = np.unique(keys, return_index=True, return_inverse=True)
            self._tile_of.append(tile_of)
            self._ranges.append((starts[firsts], stops[firsts]))
        self._counts = [len(starts) for starts, _ in self._ranges]
        rank = len(layout.shape)
        cut = [dim for dim in range(rank) if self._counts[dim] > 1]
        plane = sorted([*cut[::-1], *(dim for dim in range(rank) if dim not in cut)][:2])
        self.down, self.across = [None, None, *plane][-2:]
        self._outer = [dim for dim in cut if dim not in plane]
        rows = np.flatnonzero(layout.device_ids == device)
        self._marked = int(rows[0]) if len(rows) else None

    def _tile_label(self, dim: int | None, tile: int | None) -> str | None:
        if tile is None:
            return None
        if dim is None:
            return ""
        if self._extents:
            return "{}:{}".format(*(edges[tile] for edges in self._ranges[dim]))
        return f"tile {tile}" if self._counts[dim] > 1 else "all"

    def _along(self, dim: int | None, most: int) -> list[int | None]:
        if dim is None:
            return [0]
        keep = None if self._marked is None else int(self._tile_of[dim][self._marked])
        return _shown(self._counts[dim], most, keep)

    def _within(self, rows: Ints, dim: int | None, tile: int) -> Ints:
        return rows if dim is None else rows[self._tile_of[dim][rows] == tile]

    def _cell(self, rows: Ints, colour: int) -> Cell:
        layout = self._layout
        by_term = rows[np.argsort(layout.term_ids[rows], kind="stable")]
        terms = list(layout.device_ids[by_term].reshape(layout.num_terms, -1))
        empty = (layout.starts[rows[0]] == layout.stops[rows[0]]).any()
        return Cell(terms, None if empty else colour % len(_PALETTE), self._marked in rows)

    def _band(
        self, rows: Ints, row: int | None, across: Sequence[int | None], colours: Iterator[int]
    ) -> list[Cell | None]:
        """The cells of one row of a panel."""
        if row is None:
            return [None] * len(across)
        band = self._within(rows, self.down, row)
        return [
            None if at is None else self._cell(self._within(band, self.across, at), next(colours))
            for at in across
        ]

    def panels(self, most_columns: int = _MOST_COLUMNS) -> list[Panel | None]:
        down, across = self._along(self.down, _MOST_ROWS), self._along(self.across, most_columns)
        counts = [self._counts[dim] for dim in self._outer]
        keep = None
        if self._marked is not None and counts:
            tiles = [self._tile_of[dim][self._marked] for dim in self._outer]
            keep = int(np.ravel_multi_index(tiles, counts))
        panels: list[Panel | None] = []
        colours = itertools.count()
        for number in _shown(math.prod(counts), _MOST_PANELS, keep):
            if number is None:
                panels.append(None)
                continue
            rows, titles = np.arange(self._layout.num_devices), []
            for dim, tile in zip(
                self._outer, np.unravel_index(number, counts or [1]), strict=False
            ):
                rows = self._within(rows, dim, int(tile))
                titles.append(f"dim {dim}: {self._tile_label(dim, int(tile))}")
            cells = [self._band(rows, row, across, colours) for row in down]
            row_labels = [self._tile_label(self.down, tile) for tile in down]
            column_labels = [self._tile_label(self.across, tile) for tile in across]
            panels.append(Panel(", ".join(titles), row_labels, column_labels, cells))
        return panels

    @property
    def caption(self) -> str:
        directions = (("down", self.down), ("across", self.across))
        axes = " and ".join(f"dim {dim} runs {way}" for way, dim in directions if dim is not None)
        reduction = self._layout.reduction
        held = f"the devices whose terms make its {reduction}" if reduction else "its devices"
        shown = f"{held}; {axes}" if axes else held
        return f"Each block shows {shown}. {self._remark}".rstrip()

    def _widths(self, panels: Sequence[Panel], room: int) -> tuple[int, int]:
        """The characters of the row labels, and of a cell that has ``room`` for its devices."""
        labels = [
            _label(cell, self._layout.reduction, room)
            for panel in panels
            for cell in itertools.chain(*panel.cells)
            if cell
        ]
        margin = max(len(label or ":") for label in panels[0].rows)
        return margin, max(5, *map(len, labels), *(len(each or "") for each in panels[0].columns))

    def text(self, width: int = 80, colour: bool = False, unicode: bool = True) -> str:
        """For a terminal of ``width`` columns. Tiles are left out until the picture fits."""
        for most in range(_MOST_COLUMNS, 0, -1):
            panels = self.panels(most)
            drawn = [panel for panel in panels if panel]
            columns, (margin, _) = drawn[0].columns, self._widths(drawn, 0)
            gaps = columns.count(None)
            room = min((width - margin - 2 - 4 * gaps) // (len(columns) - gaps) - 3, 24)
            inner = self._widths(drawn, room)[1]
            if inner <= room:
                break
        lines = textwrap.wrap(self.caption, max(width, 20))
        for panel in panels:
            if panel is None:
                lines += ["", f"{'':{margin}} ..."]
            else:
                lines += ["", panel.title] if panel.title else [""]
                lines += self._panel_lines(panel, margin, inner, colour, unicode)
        return "\n".join(line.rstrip() for line in lines)

    def _panel_lines(
        self, panel: Panel, margin: int, inner: int, colour: bool, unicode: bool
    ) -> list[str]:
        top, middle, bottom, (dash, bar) = (
            ("┌┬┐", "├┼┤", "└┴┘", "─│") if unicode else ("+++", "+++", "+++", "-|")
        )

        widths = [3 if label is None else inner + 2 for label in panel.columns]

        def rule(left: str, joint: str, right: str) -> str:
            dashes = [dash * wide for wide in widths]
            return f"{'':{margin}} {left}{joint.join(dashes)}{right}"

        def painted(cell: Cell | None, wide: int) -> str:
            text = f"{_label(cell, self._layout.reduction, inner) if cell else '...':^{wide}}"
            if not (colour and cell):
                return text
            style = "2" if cell.colour is None else f"38;5;16;48;5;{_PALETTE[cell.colour][1]}"
            bold = ";1" if cell.marked else ""
            return f"\x1b[{style}{bold}m{text}\x1b[0m"

        heads = " ".join(map(str.center, (label or "" for label in panel.columns), widths))
        lines = [f"{'':{margin}}  {heads}"] if any(panel.columns) else []
        for number, (label, cells) in enumerate(zip(panel.rows, panel.cells, strict=True)):
            lines.append(rule(*(middle if number else top)))
            row = bar.join(map(painted, cells, widths))
            lines.append(f"{label or '':>{margin}} {bar}{row}{bar}")
        return [*lines, rule(*bottom)]

    def svg(self, title: str = "") -> str:
        """A standalone image, with its own background, that can also be put inline in HTML."""
        panels = self.panels()
        drawn = [panel for panel in panels if panel]
        margin, inner = self._widths(drawn, 20)
        rows, columns = len(drawn[0].rows), len(drawn[0].columns)
        left, wide = 22 + 8 * margin, max(8 * inner + 20, 240 // columns)
        high = max(34, min(120 // rows, 72))
        panel_width, panel_height = left + columns * wide + 8, 50 + rows * high
        abreast = max(min(900 // panel_width, len(panels)), 1)
        width = max(abreast * panel_width + 12, 400)
        lines = [
            *textwrap.wrap(title, width // 8 - 4),
            *textwrap.wrap(self.caption, width // 8 - 4),
        ]
        marks = [_text(14, 22 + 18 * n, line, "start") for n, line in enumerate(lines)]
        top = 18 * len(lines) + (12 if drawn[0].title else -6)
        for number, panel in enumerate(panels):
            x = left + number % abreast * panel_width
            y = top + 44 + number // abreast * panel_height
            if panel is None:
                marks.append(_text(x + columns * wide // 2, y + rows * high // 2, "..."))
            else:
                marks += self._panel_marks(panel, x, y, wide, high)
        height = top + -(-len(panels) // abreast) * panel_height + 8
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" role="img" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="DejaVu Sans Mono, Menlo, Consolas, '
            f'monospace" font-size="13" fill="#1b1f24"><title>{_escaped(title or self.caption)}'
            f'</title><rect width="{width}" height="{height}" fill="#fff"/>{"".join(marks)}</svg>'
        )

    def _panel_marks(self, panel: Panel, x: int, y: int, wide: int, high: int) -> list[str]:
        marks = [_text(x, y - 26, panel.title, "start")]
        for column, label in enumerate(panel.columns):
            marks.append(_text(x + column * wide + wide // 2, y - 7, label or "", grey=True))
        for row, (label, cells) in enumerate(zip(panel.rows, panel.cells, strict=True)):
            baseline = y + row * high + high // 2 + 4
            marks.append(_text(x - 8, baseline, label or "", "end", grey=True))
            for column, cell in enumerate(cells):
                if cell:
                    fill = "#fff" if cell.colour is None else _PALETTE[cell.colour][0]
                    dashes = ' stroke-dasharray="4 3"' if cell.colour is None else ""
                    marks.append(
                        f'<rect x="{x + column * wide + 1}" y="{y + row * high + 1}" rx="3" '
                        f'width="{wide - 3}" height="{high - 3}" fill="{fill}" stroke="#57606a" '
                        f'stroke-width="{3 if cell.marked else 1}"{dashes}/>'
                    )
                text = _label(cell, self._layout.reduction, 20) if cell else "..."
                marks.append(_text(x + column * wide + wide // 2, baseline, text))
        return marks


def printable(text: str) -> str:
    """The text with control characters escaped, which a terminal obeys and XML forbids."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def _escaped(text: str) -> str:
    return html.escape(printable(text))


def _text(x: int, y: int, text: str, anchor: str = "middle", grey: bool = False) -> str:
    fill = ' fill="#57606a"' if grey else ""
    mark = f'<text x="{x}" y="{y}" text-anchor="{anchor}"{fill}>{_escaped(text)}</text>'
    return mark if text else ""


def layout_svg(layout: Layout, title: str = "", device: int | None = None) -> str:
    """The blocks of a Layout and their devices as SVG, with the block of ``device`` marked."""
    return Picture(layout, device).svg(title)
