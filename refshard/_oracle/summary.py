"""The facts of a sharding that need no Layout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from refshard._core.dtype_names import itemsize
from refshard._core.limits import Shape
from refshard._notation.axes import Part, factors, merged, ref_of, ref_text, ways
from refshard._notation.parsed import ParsedSharding, dims_at, placed_ids, ranked


class Summary:
    """What can be said of a sharding without laying it out, and so quickly at any size."""

    def __init__(self, sharding: ParsedSharding, dtype: str | None) -> None:
        self.sharding, self.dtype = ranked(sharding), dtype
        self.roles, self.mesh, self.shape = self.sharding._roles, sharding.mesh, sharding.shape
        self.dims = self.roles.dims if self.shape is None else dims_at(sharding, self.shape)
        self.tiles = tuple(ways(dim.parts) for dim in self.dims)
        self.shard_shape = None
        if self.shape is not None:
            self.shard_shape = tuple(
                -(-n // w) for n, w in zip(self.shape, self.tiles, strict=True)
            )

    def bytes_of(self, shape: Shape | None) -> int | None:
        return None if shape is None or not self.dtype else math.prod(shape) * itemsize(self.dtype)

    @property
    def spare(self) -> list[Part]:
        """The parts along which devices are replicas."""
        placing = self.roles.placing
        return [p for p in factors(self.mesh, placing) if p not in placing] if self.mesh else []

    def axes(self, parts: Sequence[Part]) -> list[str]:
        mesh = self.mesh if self.sharding._named else None
        return [ref_text(ref_of(mesh, part)) for part in merged(parts)] if mesh else []

    def over(self, parts: Sequence[Part], joint: str | None = None) -> str:
        """The axes, between ``joint`` or else as in ``a, b and c``."""
        names = self.axes([part for part in parts if part.size > 1] or parts)
        if joint is None and len(names) > 2:
            names = [", ".join(names[:-1]), names[-1]]
        return f" over {(joint or ' and ').join(names)}" if names else ""

    def brief(self) -> str:
        """One line, such as ``dim 0 split 4 ways over x; 2 copies``."""
        if self.mesh is None:
            return self.sharding._everywhere
        if self.mesh.size == 1:
            return f"on device {placed_ids(self.sharding)[0]} alone"
        roles = self.roles
        facts = [
            f"dim {number} split {count} ways{self.over(dim.parts, ',')}"
            for number, (dim, count) in enumerate(zip(self.dims, self.tiles, strict=True))
            if count > 1
        ]
        if ways(roles.unreduced) > 1:
            facts.append(
                f"{roles.reduction} of {ways(roles.unreduced)}{self.over(roles.unreduced, ',')}"
            )
        if ways(roles.manual) > 1:
            facts.append(f"{ways(roles.manual)} manual{self.over(roles.manual, ',')}")
        if (copies := ways(self.spare)) > 1:
            facts.append(f"{copies} copies" if facts else f"replicated on {copies}")
        if any(dim.is_open for dim in self.dims):
            facts.append("open")
        return "; ".join(facts)

    def to_json(self) -> dict[str, Any]:
        sharding, roles, mesh = self.sharding, self.roles, self.mesh

        def group(parts: Sequence[Part], role: str) -> dict[str, Any]:
            unknown = mesh is None and sharding._everywhere == role
            return {"size": None if unknown else ways(parts), "axes": self.axes(parts)}

        pending = ways(roles.unreduced) > 1 or sharding._everywhere == "unreduced"
        return {
            "name": sharding.name,
            "line": sharding.line,
            "notation": sharding.notation,
            "text": sharding.text,
            "mesh": {str(n): s for n, s in mesh.shape_tuple} if mesh and sharding._named else None,
            "num_devices": mesh.size if mesh else None,
            "shape": None if self.shape is None else list(self.shape),
            "dtype": self.dtype,
            "dimensions": [
                {"tiles": count, "axes": self.axes(dim.parts), "open": dim.is_open}
                | {"priority": dim.priority, "unstacked": dim.unstacked}
                for dim, count in zip(self.dims, self.tiles, strict=True)
            ],
            "replicated": group(self.spare, "replicated"),
            "unreduced": group(roles.unreduced, "unreduced"),
            "reduction": roles.reduction if pending else None,
            "manual": group(roles.manual, "manual"),
            "uneven": sharding.uneven,
            "memory_kind": sharding.memory_kind,
            "shard_shape": None if self.shard_shape is None else list(self.shard_shape),
            "bytes_per_device": self.bytes_of(self.shard_shape),
            "assumptions": list(sharding.assumptions),
        }
