"""What each process sees: local meshes, addressable shards, host-local arrays and pmap."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from random import Random

import numpy as np

import refshard as rs
from refshard_backends import Mesh, Sharding, Step
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._case.features import CORNERS, EMPTY, ODD_MESH
from refshard_conformance._expect.run import model_outputs
from refshard_conformance._expect.types import model_mesh, model_spec
from refshard_conformance._generate.families import per_device
from refshard_conformance._generate.family import Family, Target
from refshard_conformance._generate.sampling import (
    mesh_of,
    random_factors,
    random_sharding,
    shape_for,
)

_OPS = ("local_mesh", "addressable_shards", "from_host_local", "to_host_local")


def _owned(target: Target) -> list[list[int]]:
    owners = target.processes or (0,) * target.devices
    return [[at for at, each in enumerate(owners) if each == p] for p in sorted(set(owners))]


def _mesh_of_boxes(rng: Random, target: Target) -> Mesh:
    """Every process gives as many devices, which fill a box. The boxes stand in any order."""
    owned, rank = _owned(target), rng.choice((1, 2, 2, 3))
    count = min(map(len, owned))
    count = rng.choice((count, count, rng.randint(1, count)))
    outer, inner = random_factors(rng, len(owned), rank), random_factors(rng, count, rank)
    shuffled = rng.random() < 0.5
    boxes = [rng.sample(devices, count) if shuffled else devices[:count] for devices in owned]
    if shuffled:
        rng.shuffle(boxes)
    paired = [dim for axis in range(rank) for dim in (axis, rank + axis)]
    devices = np.reshape(boxes, (*outer, *inner)).transpose(paired).ravel().tolist()
    return mesh_of([a * b for a, b in zip(outer, inner, strict=True)], devices=devices)


def _scattered(rng: Random, mesh: Mesh) -> Mesh:
    return mesh_of(mesh.sizes, devices=rng.sample(mesh.devices, len(mesh.devices)))


def _host_arrays(whole: Case, to: Sharding, target: Target) -> Operand:
    """Literal rows, since replicas in different processes must be equal."""
    (array,), mesh = model_outputs(whole.question, target.processes), whole.meshes[0]
    local = rs.global_array_to_host_local_array(
        array, model_mesh(mesh, target.processes), model_spec(to)
    )
    rows = np.stack(list(local.values()) if target.processes else [local])
    return Operand("int32", rows.shape, fill=tuple(rows.ravel().tolist()))


def _sample(rng: Random, target: Target) -> Case | None:
    if rng.random() < 0.4:
        return _pmap(rng, target)
    mesh, rank, op = _mesh_of_boxes(rng, target), rng.choice((1, 1, 2)), rng.choice(_OPS)
    if op in _OPS[:2] and rng.random() < 0.4:
        mesh = _scattered(rng, mesh)
    if op == "local_mesh":
        return Case((mesh,), (), (Step(op, (), {"process": rng.randrange(len(_owned(target)))}),))
    source, to = (random_sharding(rng, mesh, rank) for _ in range(2))
    shape = shape_for(rng, rank, [mesh], [source, to], empty=0)
    if math.prod(shape) > 32:
        return None
    if op == "addressable_shards":
        return Case((mesh,), (Operand("int32", shape, source),), (Step(op, (0,)),))
    if op == "to_host_local":
        operand = Operand("int32", shape, rng.choice((source, to)))
        return Case((mesh,), (operand,), (Step(op, (0,), {"to": to}),))
    rows = _host_arrays(Case((mesh,), (Operand("int32", shape, to),)), to, target)
    other = {"builder": "make_array_from_process_local_data"} if rng.random() < 0.4 else {}
    steps = [Step(op, (0,), {"to": to, **other}), Step("to_host_local", (1,), {"to": to})]
    return Case((mesh,), (rows,), tuple(steps[: rng.choice((1, 1, 2))]))


def _pmap(rng: Random, target: Target) -> Case | None:
    """A pmap in which every process has an equal run of the devices."""
    case, owned = per_device._pmap(rng, target), _owned(target)
    if case is None:
        return None
    count, left_over = divmod(case.meshes[0].sizes[0], len(owned))
    if left_over or count > min(map(len, owned)) or "default_devices" in case.steps[0].params:
        return None
    devices = [at for own in owned for at in rng.sample(own, count)]
    return case.replace(meshes=(mesh_of([len(devices)], devices=devices, names="i"),))


def _without_a_box(target: Target) -> Iterator[Case]:
    """A process with no device in the mesh, and two whose devices alternate."""
    first, *others = _owned(target)
    if others:
        yield Case((mesh_of([1]),), (), (Step("local_mesh", (), {"process": 1}),))
    if others and min(len(first), len(others[0])) > 1:
        alternating = itertools.chain(*zip(first[:2], others[0], strict=False))
        mesh = mesh_of([4], devices=list(alternating))
        yield Case((mesh,), (), (Step("local_mesh", (), {"process": 0}),))


FAMILIES = [
    Family(
        "processes",
        _sample,
        42,
        listed=_without_a_box,
        covers=CORNERS - {EMPTY, ODD_MESH} | {f"op:{op}" for op in _OPS},
        pooled=True,
    )
]
