"""Steps that see a mesh or an array from the side of each process."""

from __future__ import annotations

from typing import Any

import numpy as np

import refshard as rs
from refshard._internals import Array, HostLocal
from refshard_backends import Sharding
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._expect.evaluation import Evaluation, is_pending, step

_BUILDERS = ("host_local_array_to_global_array", "make_array_from_process_local_data")


def _mesh_of_all(run: Evaluation, number: int) -> rs.Mesh:
    mesh = run.meshes[number]
    if run.question.jit or len(mesh.processes) != len({0, *run.processes}):
        raise InvalidCase("this step runs outside jit, on a mesh that spans every process")
    run.tag("processes:several" if mesh.is_multi_process else "processes:one")
    return mesh


@step("local_mesh")
def local_mesh(run: Evaluation, process: int) -> dict[str, Any]:
    """The first mesh's local mesh, as positions. Only ``process`` answers."""
    if process not in (run.processes or (0,)) or run.question.jit:
        raise InvalidCase(f"local_mesh runs outside jit, in a process that exists, not {process}")
    run.test("PROC-1")
    with rs.as_process(process):
        return {"local mesh": run.meshes[0].local_mesh.device_ids.tolist()}


@step("addressable_shards")
def addressable_shards(run: Evaluation, x: rs.ShardedArray) -> dict[str, Any]:
    """For each process, by device: whether it can address the shard, its box and its replica id."""
    mesh = _mesh_of_all(run, [mesh == x.sharding.mesh for mesh in run.meshes].index(True))
    if is_pending(x) or x.size == 0:
        raise InvalidCase("addressable_shards takes an array with elements, and no pending sum")
    run.test("PROC-2")
    layout = x.layout
    boxes = np.stack([layout.starts, layout.stops], axis=-1).tolist()
    rows = sorted(zip(layout.device_ids.tolist(), boxes, layout.replica_ids.tolist(), strict=True))
    facts: dict[str, Any] = {}
    for process in mesh.processes:
        with rs.as_process(process):
            own = sorted(shard.device.id for shard in x.addressable_shards)
            facts[f"addressable in process {process}"] = own
            facts[f"fully addressable in process {process}"] = x.is_fully_addressable
        facts[f"shards in process {process}"] = list(map(list, rows))
    return facts


@step("from_host_local")
def from_host_local(
    run: Evaluation, stacked: Array, to: Sharding, builder: str = _BUILDERS[0]
) -> rs.ShardedArray:
    """Row k of the host array ``stacked`` is the array of process k."""
    mesh = _mesh_of_all(run, to.mesh)
    if builder not in _BUILDERS or len(stacked) != len(mesh.processes) or to.unreduced:
        raise InvalidCase(f"from_host_local takes a row for each process, and one of {_BUILDERS}")
    run.test("PROC-3")
    run.tag(f"builder:{builder}")
    try:
        built: rs.ShardedArray = rs.host_local_array_to_global_array(
            HostLocal(list(stacked)), mesh, run.spec(to)
        )
    except rs.ShardingError as error:
        # The second builder also takes some meshes that have no local mesh.
        if error.rule != "PROC-1" or builder != _BUILDERS[0]:
            raise InvalidCase(str(error)) from None
        raise
    run.note_blocks(built.layout)
    return built


@step("to_host_local")
def to_host_local(run: Evaluation, x: rs.ShardedArray, to: Sharding) -> dict[str, Any]:
    """Each process's array, as nested lists, once ``x`` is under ``to``."""
    mesh = _mesh_of_all(run, to.mesh)
    if x.dtype.kind not in "iu" or x.sharding.mesh != mesh or is_pending(x) or to.unreduced:
        raise InvalidCase("to_host_local takes integers on its own mesh, and no pending sum")
    local = rs.global_array_to_host_local_array(run.place(x, to), mesh, run.spec(to))
    run.test("PROC-3")
    arrays = local if isinstance(local, HostLocal) else {0: local}
    return {f"array of process {process}": array.tolist() for process, array in arrays.items()}
