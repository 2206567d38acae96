"""Shardy's form of a sharding, as a structure and as MLIR text."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from refshard._core.mesh import AxisName


def quoted(name: AxisName) -> str:
    """An MLIR string: printable ASCII as it is, every other byte as an escape."""
    escaped = (
        "\\\\" if byte == 92 else chr(byte) if 32 <= byte < 127 and byte != 34 else f"\\{byte:02X}"
        for byte in str(name).encode(errors="surrogatepass")
    )
    return f'"{"".join(escaped)}"'


def dim_text(axes: Iterable[str], is_open: bool) -> str:
    """One dimension: ``{"x", "y"}``, or ``{"x", ?}`` if it is open."""
    return f"{{{', '.join([*axes, '?'] if is_open else axes)}}}"


@dataclass(frozen=True)
class SdyDim:
    """The axes that split one dimension, major first. An open one may be split further."""

    axes: tuple[AxisName, ...]
    is_open: bool

    def __post_init__(self) -> None:
        object.__setattr__(self, "axes", tuple(self.axes))

    def replace(self, **changes: Any) -> SdyDim:
        return dataclasses.replace(self, **changes)

    def __str__(self) -> str:
        return dim_text(map(quoted, self.axes), self.is_open)


@dataclass(frozen=True, kw_only=True)
class SdyArray:
    """A Shardy sharding. ``str`` gives its attribute, and `mesh_text` the mesh it refers to."""

    mesh_shape: tuple[tuple[AxisName, int], ...] | None
    dim_shardings: tuple[SdyDim, ...]
    logical_device_ids: tuple[int, ...] | None = None
    replicated_axes: frozenset[AxisName] = frozenset()
    unreduced_axes: frozenset[AxisName] = frozenset()

    def __post_init__(self) -> None:
        # Lists and sets are taken too, and copied, so that the result is immutable and hashable.
        for field in ("mesh_shape", "dim_shardings", "logical_device_ids"):
            if (given := getattr(self, field)) is not None:
                object.__setattr__(self, field, tuple(given))
        for role in ("replicated_axes", "unreduced_axes"):
            object.__setattr__(self, role, frozenset(getattr(self, role)))

    def replace(self, **changes: Any) -> SdyArray:
        return dataclasses.replace(self, **changes)

    @property
    def mesh_text(self) -> str:
        axes = ", ".join(f"{quoted(name)}={size}" for name, size in self.mesh_shape or ())
        ids = list(self.logical_device_ids or ())
        order = "" if ids == sorted(ids) else f", device_ids={ids}"
        return f"sdy.mesh @mesh = <[{axes}]{order}>"

    def __str__(self) -> str:
        parts = ["@mesh", f"[{', '.join(map(str, self.dim_shardings))}]"]
        for role, axes in (
            ("replicated", self.replicated_axes),
            ("unreduced", self.unreduced_axes),
        ):
            if axes:
                in_mesh_order = (name for name, _ in self.mesh_shape or () if name in axes)
                parts.append(f"{role}={{{', '.join(map(quoted, in_mesh_order))}}}")
        return f"#sdy.sharding<{', '.join(parts)}>"
