"""The sharding of a result: Explicit mode's where that has a rule, and else the model's choice."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from refshard._core.aval import spec_along, typeof
from refshard._core.context import get_mesh
from refshard._core.dtypes import shape_of
from refshard._core.errors import IndivisibleError, ShardingError, listing
from refshard._core.host_view import HostView
from refshard._core.limits import Shape
from refshard._core.mesh import AbstractMesh, AxisName, AxisType, Mesh
from refshard._core.sharding import NamedSharding, concrete_mesh, whole_on
from refshard._core.spec import PartitionSpec, flatten_spec
from refshard._ops import Op
from refshard._ops.apply import explicit_ruling
from refshard._ops.explicit import UNSETTLED, Ruling
from refshard._ops.op import Params
from refshard._per_device.free_axes import spec_on


def common_mesh(values: Sequence[Any], strict: bool = True) -> Mesh | None:
    """The mesh of the sharded arrays among these. One on a single device goes where it is needed.

    Of meshes that differ in their axes, it is the current one, or else the first.
    """
    meshes = [concrete_mesh(x.sharding) for x in values if isinstance(x, HostView)]
    meshes = [mesh for mesh in meshes if mesh.axis_names] or meshes[:1]
    for mesh in meshes[1:] if strict else ():
        first, other = (each.device_ids.ravel() for each in (meshes[0], mesh))
        if first.tobytes() != other.tobytes():
            raise ShardingError(
                "JIT-2",
                f"the operands lie on incompatible devices, [{listing(first.tolist())}] and "
                f"[{listing(other.tolist())}]; move them to one mesh with device_put",
            )
    return get_mesh() if get_mesh() in meshes else next(iter(meshes), None)


def _spec_on(mesh: Mesh, operand: Any) -> PartitionSpec:
    """An operand counts as whole if it is on no such mesh, or is cut unevenly."""
    if spec := spec_on(mesh, operand):
        with suppress(IndivisibleError):
            operand.sharding.shard_shape(shape_of(operand))
            return PartitionSpec(*spec)
    return PartitionSpec()


def _written(mesh: Mesh, entries: Sequence[Any], specs: Sequence[PartitionSpec]) -> NamedSharding:
    """As JAX writes a spec: in full with Explicit axes; else as an operand does, or in short."""
    full = PartitionSpec(*entries)
    if mesh.explicit_axes:
        return NamedSharding(mesh, full)
    used = max((dim + 1 for dim, entry in enumerate(full) if entry is not None), default=0)
    alike = (spec for spec in specs if spec_along(spec, mesh.axis_names, len(full)) == full)
    return NamedSharding(mesh, next(alike, PartitionSpec(*full[:used])))


def result_sharding(
    mesh: Mesh, op: Op, operands: Sequence[Any], params: Params, shape: Shape, strict: bool
) -> NamedSharding:
    """Where the result lies, by JIT-3. If ``strict``, Explicit mode's refusals are raised."""
    if not mesh.axis_names:
        return whole_on(mesh)
    shapes, specs = list(map(shape_of, operands)), [_spec_on(mesh, x) for x in operands]
    split = [k for k, spec in enumerate(specs) if spec.count(None) < len(spec)]
    if not split:
        return _written(mesh, [None] * len(shape), [])
    every, explicit = mesh.axis_names, mesh.explicit_axes
    typed = AbstractMesh(mesh.axis_sizes, every, (AxisType.Explicit,) * len(every))

    def ruled(of_first: Collection[AxisName], of_others: Collection[AxisName]) -> Ruling:
        """The op's rule, if it sees only these axes of the first split operand and the others."""
        shardings = [
            NamedSharding(typed, spec_along(spec, of_first if k == split[0] else of_others, 0))
            for k, spec in enumerate(specs)
        ]
        return explicit_ruling(op, shapes, shardings, **params)

    if strict and (ruling := ruled(explicit, explicit)).dims is None and ruling.rule != UNSETTLED:
        raise ShardingError(
            ruling.rule,
            f"{op.name} of {', '.join(str(typeof(x)) for x in operands)} has no sharding in "
            f"Explicit mode: {ruling.why}; reshard the operands first, or use auto_axes",
        )
    views = [(every, every), (every, explicit), (every, ())]
    if any(set(flatten_spec(spec)) & set(explicit) for spec in specs):
        views.append((explicit, explicit))
    for seen in views:
        if (dims := ruled(*seen).dims) is not None:
            return _written(mesh, dims, specs)
    kept = next((specs[k] for k in split if shapes[k] == shape), PartitionSpec())
    return _written(mesh, list(spec_along(kept, every, len(shape))), specs)
