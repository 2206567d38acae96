"""The names of ``jax.debug``. The model runs in order, so each acts at once."""

from __future__ import annotations

import builtins
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from refshard._core.errors import ShardingError, wrong_type
from refshard._core.foreign import from_jax
from refshard._core.placement import device_get
from refshard._core.sharding import NamedSharding
from refshard._core.tree import leaves_by_path

__all__ = [
    "callback",
    "inspect_array_sharding",
    "print",
    "visualize_array_sharding",
    "visualize_sharding",
]


def callback(
    callback: Callable[..., Any],
    *args: Any,
    ordered: bool = False,
    partitioned: bool = False,
    **kwargs: Any,
) -> None:
    """Calls a function with the arrays' whole values; in per-device code, once for each device."""
    callback(*device_get(args), **device_get(kwargs))


def print(
    fmt: str, *args: Any, ordered: bool = False, partitioned: bool = False, **kwargs: Any
) -> None:
    """Prints ``fmt.format(...)`` of the arrays' values."""
    builtins.print(fmt.format(*device_get(args), **device_get(kwargs)))


def _sharding_of(array: Any) -> Any:
    if not hasattr(array, "sharding"):
        raise wrong_type("the value", "a sharded array, as from device_put", array)
    return array.sharding


def inspect_array_sharding(value: Any, *, callback: Callable[[NamedSharding], Any]) -> None:
    """Calls ``callback`` with the sharding of each array of a pytree."""
    for leaf in leaves_by_path(value).values():
        callback(_sharding_of(leaf))


def _grid(cells: Sequence[Sequence[str]]) -> str:
    width = max(len(cell) for row in cells for cell in row) + 4

    def rule(left: str, middle: str, right: str) -> str:
        return left + middle.join("─" * width for _ in cells[0]) + right

    rows = ["│" + "│".join(cell.center(width) for cell in row) + "│" for row in cells]
    return "\n".join([rule(*"┌┬┐"), f"\n{rule(*'├┼┤')}\n".join(rows), rule(*"└┴┘")])


def visualize_sharding(shape: Sequence[int], sharding: NamedSharding, **style: Any) -> None:
    """Prints the tiles of a vector or a matrix, each with the devices that hold it.

    ``style`` takes JAX's options of colour and size, which change nothing.
    """
    sharding = from_jax(sharding)
    if not isinstance(sharding, NamedSharding):
        raise wrong_type("sharding", "a NamedSharding", sharding)
    if len(shape) not in (1, 2):
        raise ShardingError(
            "USE-1", f"only ranks 1 and 2 are drawn, not shape {tuple(shape)}; see refshard.explain"
        )
    # With one element for each tile, a device's start is the place of its tile.
    counts = sharding._tiles(len(shape))
    layout, holders = sharding.layout(counts), defaultdict(list)
    for device, start in zip(layout.device_ids.tolist(), layout.starts.tolist(), strict=True):
        holders[(0, *start)[-2:]].append(device)
    rows, columns = map(range, (1, *counts)[-2:])
    cells = [[f"CPU {','.join(map(str, sorted(holders[r, c])))}" for c in columns] for r in rows]
    builtins.print(_grid(cells))


def visualize_array_sharding(arr: Any, **style: Any) -> None:
    """`visualize_sharding` of an array."""
    sharding = _sharding_of(arr)
    visualize_sharding(arr.shape, sharding, **style)
