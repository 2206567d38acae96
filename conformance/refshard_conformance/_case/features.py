"""Features: the labels by which cases are chosen, skipped and matched to known failures."""

from __future__ import annotations

import math

from refshard_backends import Mesh, Question, Sharding

# Where faults are. `quick` covers each of these in each family that can have it.
ONE_ELEMENT = "corner:one-element-shard"
EMPTY = "corner:empty-shard"
UNUSED_AXIS = "corner:unused-axis"
SIZE_1_AXIS = "corner:size-1-axis"
ODD_MESH = "corner:odd-mesh"
PERMUTED = "corner:permuted-devices"
OUT_OF_ORDER = "corner:axes-out-of-order"
CORNERS = frozenset(
    {ONE_ELEMENT, EMPTY, UNUSED_AXIS, SIZE_1_AXIS, ODD_MESH, PERMUTED, OUT_OF_ORDER}
)


def needs_of(question: Question) -> set[str]:
    """The features that a backend must declare to be asked this."""
    needs = {f"op:{step.op}" for step in question.all_steps()}
    needs |= {f"dtype:{each.value.dtype}" for each in question.inputs}
    needs |= {f"axis:{kind}" for mesh in question.meshes for kind in mesh.types if kind != "auto"}
    if len(question.meshes) > 1:
        needs.add("meshes:several")
    for sharding in question.all_shardings():
        present = {
            "spec:tuple": any(len(axes or ()) > 1 for axes in sharding.spec),
            "spec:open": None in sharding.spec,
            "spec:unreduced": sharding.unreduced,
            "spec:reduced": sharding.reduced,
            "spec:logical-ids": sharding.logical_ids,
            "spec:memory": sharding.memory,
            f"reduction:{sharding.reduction}": sharding.reduction != "sum",
        }
        needs |= {feature for feature, holds in present.items() if holds}
    return needs


def out_of_order(mesh: Mesh, axes: tuple[str, ...] | None) -> bool:
    """Whether these axes, less those of size 1, stand in another order than in the mesh."""
    shape = mesh.shape
    real = [axis for axis in axes or () if shape.get(axis, 1) > 1]
    return real != [name for name in shape if name in real]


def mesh_corners(mesh: Mesh) -> set[str]:
    present = {
        SIZE_1_AXIS: 1 in mesh.sizes,
        ODD_MESH: math.prod(mesh.sizes).bit_count() > 1,
        PERMUTED: list(mesh.devices) != sorted(mesh.devices),
    }
    return {corner for corner, holds in present.items() if holds}


def sharding_corners(mesh: Mesh, sharding: Sharding) -> set[str]:
    used = {*sharding.axes, *sharding.unreduced}
    present = {
        UNUSED_AXIS: any(size > 1 and name not in used for name, size in mesh.shape.items()),
        OUT_OF_ORDER: any(out_of_order(mesh, axes) for axes in sharding.spec),
    }
    return {corner for corner, holds in present.items() if holds}
