"""`smap`: `shard_map` over one axis of the current mesh, with dimensions in the place of specs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from refshard._core.errors import wrong_type
from refshard._core.mesh import AxisName
from refshard._core.spec import PartitionSpec
from refshard._per_device.pmap import check_axes, map_axes
from refshard._per_device.shard_map import Default, shard_map


def smap(
    f: Callable[..., Any] | None = None,
    /,
    *,
    in_axes: Any = Default.INFER,
    out_axes: Any,
    axis_name: AxisName,
) -> Callable[..., Any]:
    """`shard_map` with ``axis_name`` alone manual.

    ``in_axes`` and ``out_axes`` give the dimension that it splits, or None, as pytrees or prefixes.
    By default each argument keeps its own.
    """

    def spec(dim: int | None) -> PartitionSpec:
        if dim is not None and dim < 0:
            raise wrong_type("a dimension for smap", "counted from 0", dim)
        return PartitionSpec() if dim is None else PartitionSpec(*[None] * dim, axis_name)

    def specs(axes: Any, what: str) -> Any:
        check_axes(axes, what)
        return map_axes(spec, axes)

    in_specs = in_axes if in_axes is Default.INFER else specs(in_axes, "in_axes")
    out_specs = specs(out_axes, "out_axes")
    return shard_map(f, in_specs=in_specs, out_specs=out_specs, axis_names={axis_name})
