"""Features: the labels by which cases are chosen, skipped and matched to known failures."""

from __future__ import annotations

import math

from refshard._internals import KERNELS, OPS
from refshard_backends import Body, Mesh, Question, Sharding, Step
from refshard_conformance._case.values import DTYPES

# Where faults are. `quick` covers each of these in each family that can have it.
ONE_ELEMENT = "corner:one-element-shard"
EMPTY = "corner:empty-shard"
UNUSED_AXIS = "corner:unused-axis"
SIZE_1_AXIS = "corner:size-1-axis"
ODD_MESH = "corner:odd-mesh"
PERMUTED = "corner:permuted-devices"
OUT_OF_ORDER = "corner:axes-out-of-order"
CORNER_MEANINGS = {
    ONE_ELEMENT: "A split dimension leaves some shard one element",
    EMPTY: "Some shard or result has no element",
    UNUSED_AXIS: "A sharding leaves out an axis of the mesh, so it has replicas",
    SIZE_1_AXIS: "An axis of the mesh has size 1",
    ODD_MESH: "The number of devices is not a power of two",
    PERMUTED: "The mesh's devices are not in ascending order",
    OUT_OF_ORDER: "Axes are named in another order than the mesh's",
}
CORNERS = frozenset(CORNER_MEANINGS)

# What a backend may declare. A case that needs anything else of it is not sent.
DECLARED = {
    "op:*": "A step, by its name",
    "dtype:*": "A dtype of inputs and results, by NumPy's or ml_dtypes' name",
    "axis:explicit": "Explicit mesh axes, whose shardings are part of a value's type",
    "axis:manual": "Meshes with Manual axes",
    "meshes:several": "More than one mesh in a question",
    "memory:*": "A memory kind, by its name",
    "spec:tuple": "A dimension split over several axes",
    "spec:open": "A dimension that a spec leaves open",
    "spec:unreduced": "A reduction left pending along some axes",
    "spec:reduced": "Axes marked as reduced",
    "spec:logical-ids": "A sharding that permutes its mesh's devices",
    "spec:memory": "A sharding that names a memory kind",
    "reduction:*": "A pending `mean`, `max`, `min` or `product`; a sum needs only `spec:unreduced`",
    "uneven:reject": "An extent that its axes do not divide is refused",
    "uneven:pad": "Such an extent is padded once, as XLA does",
    "uneven:nested": "Such an extent is chunked axis by axis, as PyTorch does",
    "collective:groups": "Collectives within `groups` of an axis's indices",
    "shard_map:partial": "A `shard_map` that leaves some axes automatic",
    "compiler:stablehlo": "It takes the requests for modules and passes. No case needs this",
    "program:results": "Steps and bodies of several results, and a question's list of `outputs`",
    "program:pending": "Ops whose operand is unreduced, which the backend computes or refuses",
    "program:bodies": "Bodies that declare their arguments and results, and hold any step, nested",
    "program:calls": "Further calls of one program, and inputs that are reported after a call",
    "program:donation": "Inputs whose memory a compiled function may reuse",
    "screening": "Cheap code generation when `config` has `screening`. A hunt then joins programs",
}

# The settings of the built-in backends, which any other backend ignores.
SETTINGS = {
    "partitioner": ("shardy", "gspmd"),
    "enzyme_comms_opt": ("off", "on"),
    "source": ("local", "scatter"),
    "flatten": ("off", "on"),
}

# A backend that declares the limit of this name is sent no mesh for which `has_ragged_axes` holds.
RAGGED_AXES = "ragged-axes"


def has_ragged_axes(mesh: Mesh) -> bool:
    """Whether some axis lacks a name, a size or a type, which a typed language cannot express."""
    return None in mesh.names or not len(mesh.names) == len(mesh.sizes) == len(mesh.types)


# Without `program:bodies`, these are all that per-device code may hold.
_SIMPLE_PER_DEVICE = {
    *KERNELS,
    *("axis_index", "axis_size", "pvary", "pcast", "block_add", "block_reshape"),
}


def _has_simple_body(step: Step) -> bool:
    """Whether a backend can run the step's body without declaring ``program:bodies``."""
    body = step.params.get("body")
    if not isinstance(body, Body):
        return True
    if step.op in ("shard_map", "pmap"):
        return all(each.op in _SIMPLE_PER_DEVICE for each in body.steps)
    if step.op == "vjp":
        one_op = len(body.steps) == 1 and body.steps[0].op in OPS
        return one_op and body.steps[0].args == tuple(range(len(step.args) - 1))
    return True


def _needs_of_form(question: Question) -> set[str]:
    steps, bodies = question.all_steps(), question.all_bodies()
    several = (
        step.results != 1 or "out_specs" in step.params or isinstance(step.params.get("wrt"), tuple)
        for step in steps
    )
    present = {
        "program:results": bool(question.outputs) or any(several),
        "program:calls": question.calls > 1 or bool(question.kept),
        "program:donation": any(each.donated for each in question.inputs),
        "program:bodies": any(body.results is not None for body in bodies)
        or not all(map(_has_simple_body, steps)),
    }
    return {feature for feature, holds in present.items() if holds}


def depends_on(feature: str) -> list[str]:
    """The features that a backend must declare before a case for it can have this one."""
    head, _, trait = feature.partition(":")
    if feature in DECLARED or f"{head}:*" in DECLARED:
        return [feature]
    if trait.removeprefix("shows-") in DTYPES.values():
        return [f"dtype:{trait.removeprefix('shows-')}"]
    return ["collective:groups"] if head in KERNELS and "group" in trait else []


def needs_of(question: Question) -> set[str]:
    """The features that a backend must declare to be asked this."""
    needs = {f"op:{step.op}" for step in question.all_steps()} | _needs_of_form(question)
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
