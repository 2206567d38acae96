"""Expected and actual buffers as grids of cells, tinted by the device on which each belongs."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from refshard_conformance._judge.verdict import Block, DeviceView

_MOST_DEVICES = 16
_MOST_COLUMNS = 16
_TINTS = 8  # as in page.css


class Cell(NamedTuple):
    text: str
    classes: str


class Grid(NamedTuple):
    """``omitted`` counts the elements past those that a report keeps."""

    title: str
    rows: list[list[Cell]]
    omitted: int


class Pair(NamedTuple):
    device: int
    is_wrong: bool
    expected: Grid
    actual: Grid


class Drawing(NamedTuple):
    pairs: list[Pair]
    omitted: int
    tinted: bool


def _tints(views: Sequence[DeviceView]) -> dict[str, int]:
    """A tint for each value, by its block; none unless most values belong to one block only."""
    blocks = dict.fromkeys(view.expected.values for view in views)
    owners: dict[str, set[int]] = {}
    for number, values in enumerate(blocks):
        for value in values:
            owners.setdefault(value, set()).add(number)
    tints = {value: min(each) % _TINTS for value, each in owners.items() if len(each) == 1}
    telling = sum(value in tints for values in blocks for value in values)
    return tints if len(blocks) > 1 and 2 * telling >= sum(map(len, blocks)) else {}


def _grid(block: Block, tints: Mapping[str, int], wrong: Collection[int]) -> Grid:
    cells = []
    for at, value in enumerate(block.values):
        classes = [f"t{tints[value]}"] if value in tints else []
        if at in wrong:
            classes.append("bad")
        short = value if value == "-0.0" else value.removesuffix(".0")
        cells.append(Cell(short, " ".join(classes)))
    # A row is the last dimension; a long one wraps.
    width = min(block.shape[-1] if block.shape else 1, _MOST_COLUMNS) or 1
    rows = [cells[start : start + width] for start in range(0, len(cells), width)]
    return Grid(f"{block.dtype}{list(block.shape)}", rows, math.prod(block.shape) - len(cells))


def draw(views: Sequence[DeviceView], first_wrong: int | None) -> Drawing:
    """Each device's pair of grids. If there are many devices, the wrong ones are kept."""

    def is_wrong(view: DeviceView) -> bool:
        return bool(view.wrong) or view.device == first_wrong

    tints = _tints(views)
    kept = sorted(views, key=lambda view: not is_wrong(view))[:_MOST_DEVICES]
    pairs = [
        Pair(v.device, is_wrong(v), _grid(v.expected, tints, ()), _grid(v.actual, tints, v.wrong))
        for v in sorted(kept, key=lambda view: view.device)
    ]
    return Drawing(pairs, len(views) - len(kept), bool(tints))
