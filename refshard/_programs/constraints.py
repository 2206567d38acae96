"""Saying how a value lies in the middle of a program, and who decides for each axis."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from refshard._core.aval import spec_along
from refshard._core.context import get_abstract_mesh, get_mesh, require_mesh, set_mesh
from refshard._core.errors import ShardingError
from refshard._core.foreign import from_jax
from refshard._core.host_view import HostView
from refshard._core.layout import Uneven
from refshard._core.mesh import AxisType, Mesh
from refshard._core.placement import device_put
from refshard._core.sharding import NamedSharding
from refshard._core.spec import UNCONSTRAINED, PartitionSpec, flatten_spec
from refshard._core.tree import tree_map, with_settings
from refshard._per_device.free_axes import lying
from refshard._per_device.lockstep import current_seat
from refshard._programs.results import inside_jit


def constrained(x: Any, target: Any, uneven: Uneven) -> Any:
    """``x`` under a sharding or spec. What that leaves open, devices or dimensions, x supplies."""
    target = from_jax(target)
    if isinstance(target, PartitionSpec):
        only_abstract = get_mesh().empty and not get_abstract_mesh().empty
        mesh = get_abstract_mesh() if only_abstract else require_mesh(f"the bare spec {target}")
        target = NamedSharding(mesh, target)
    if not isinstance(target, NamedSharding):
        return device_put(x, target)
    before = PartitionSpec()
    if isinstance(x, HostView) and x.sharding.mesh.shape_tuple == target.mesh.shape_tuple:
        before = x.sharding.spec
        if not isinstance(target.mesh, Mesh):
            target = target.update(mesh=x.sharding.mesh)
    spec = target.spec
    free = set(target.mesh.axis_names) - set(flatten_spec(spec)) - spec.unreduced - spec.reduced
    kept = spec_along(before, free, len(spec))
    entries = (kept[dim] if entry is UNCONSTRAINED else entry for dim, entry in enumerate(spec))
    return device_put(x, target.update(spec=spec.update(entries)), uneven=uneven)


def with_sharding_constraint(x: Any, shardings: Any) -> Any:
    """The pytree under these shardings or specs. An UNCONSTRAINED dimension stays as it lies.

    Inside `jit`, a dimension that does not divide is padded. In per-device code only the axes
    that are not manual count.
    """
    uneven: Uneven = "pad" if inside_jit.get() else "reject"

    def constrain(_: Any, leaf: Any, target: Any) -> Any:
        if target is None:
            return leaf
        seat = current_seat.get()
        return lying(seat, leaf, target) if seat else constrained(leaf, target, uneven)

    return with_settings(constrain, x, shardings, "shardings")


def _moved(tree: Any, source: Mesh, target: Mesh) -> Any:
    """The same buffers, with the arrays of one mesh now on its twin of other axis types."""

    def move(leaf: Any) -> Any:
        if not (isinstance(leaf, HostView) and leaf.sharding.mesh == source):
            return leaf
        return device_put(leaf, leaf.sharding.update(mesh=target))

    return tree_map(move, tree)


def _with_axes(kind: AxisType, f: Any, axes: Any, keyword: str, default: Any) -> Any:
    """``f`` with some axes of this kind. ``keyword`` gives specs where values become Explicit."""
    if f is None:
        return lambda function: _with_axes(kind, function, axes, keyword, default)

    @functools.wraps(f)
    def switched(*args: Any, **kwargs: Any) -> Any:
        specs = kwargs.pop(keyword, default)
        if specs is None:
            raise ShardingError("USE-1", f"{keyword} is missing; give it here or to the decorator")
        if current_seat.get():
            return f(*args, **kwargs)
        outer = require_mesh(f"a function with {kind.name} axes")
        names = outer.axis_names if axes is None else axes if isinstance(axes, tuple) else (axes,)
        inner = outer.update_axis_types(dict.fromkeys(names, kind))
        with set_mesh(inner):
            args, kwargs = _moved((args, kwargs), outer, inner)
            output = f(*(device_put(args, specs) if kind is AxisType.Explicit else args), **kwargs)
        return (
            _moved(output, inner, outer) if kind is AxisType.Explicit else device_put(output, specs)
        )

    return switched


def auto_axes(
    f: Callable[..., Any] | None = None, /, *, axes: Any = None, out_sharding: Any = None
) -> Any:
    """Runs ``f`` with ``axes`` of the current mesh Auto (by default all), and reshards its result.

    ``out_sharding`` is given here, or as a keyword of each call.
    """
    return _with_axes(AxisType.Auto, f, axes, "out_sharding", out_sharding)


def explicit_axes(
    f: Callable[..., Any] | None = None, /, *, axes: Any = None, in_sharding: Any = None
) -> Any:
    """Reshards the arguments, and runs ``f`` with ``axes`` of the current mesh Explicit.

    ``in_sharding`` is given here, or as a keyword of each call.
    """
    return _with_axes(AxisType.Explicit, f, axes, "in_sharding", in_sharding)
