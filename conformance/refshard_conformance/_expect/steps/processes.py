"""Steps that see a mesh or an array from the side of each process."""

from __future__ import annotations

from typing import Any

import numpy as np

import refshard as rs
from refshard._internals import value_of
from refshard_backends import Sharding
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._expect.notes import Notes
from refshard_conformance._expect.program import Definition, Site
from refshard_conformance._expect.steps.placement import note_blocks, note_layout, note_sharding
from refshard_conformance._expect.types import FACTS, Scope, ValueType, model_spec
from refshard_conformance._expect.values import Value, in_model

_BUILDERS = ("host_local_array_to_global_array", "make_array_from_process_local_data")


def _require_every_process(scope: Scope, mesh: Any) -> None:
    if scope.question.jit or len(mesh.processes) != len({0, *scope.processes}):
        raise InvalidCase("this step runs outside jit, on a mesh that spans every process")


def _note_processes(notes: Notes, scope: Scope, rule: str) -> None:
    notes.define_by(rule)
    notes.tag("processes:several" if any(scope.processes) else "processes:one")


class LocalMesh(Definition, ops="local_mesh"):
    """A query: the first mesh's local mesh, as positions. Only ``process`` answers."""

    stands = "outside"
    process: int

    def types(self, site: Site) -> list[ValueType]:
        if self.process not in (site.scope.processes or (0,)) or site.scope.question.jit:
            raise InvalidCase(
                f"local_mesh runs outside jit, in a process that exists, not {self.process}"
            )
        return [FACTS]

    def values(self, site: Site) -> list[Value]:
        with rs.as_process(self.process):
            local = site.scope.meshes[0].local_mesh
        return [Value(facts={"local mesh": local.device_ids.tolist()})]

    def note(self, site: Site, notes: Notes) -> None:
        notes.define_by("PROC-1")


class AddressableShards(Definition, ops="addressable_shards"):
    """A query: for each process, the shards that it can address, and each one's box and replica."""

    stands = "outside"

    def types(self, site: Site, x: ValueType) -> list[ValueType]:
        if x.sharding is None or x.pending or not x.size:
            raise InvalidCase("addressable_shards takes an array with elements, and no pending sum")
        _require_every_process(site.scope, x.sharding.mesh)
        return [FACTS]

    def values(self, site: Site, x: Value) -> list[Value]:
        array: Any = in_model(site.operands[0], x)
        layout = array.layout
        boxes = np.stack([layout.starts, layout.stops], axis=-1).tolist()
        rows = zip(layout.device_ids.tolist(), boxes, layout.replica_ids.tolist(), strict=True)
        shards = sorted(map(list, rows))
        facts: dict[str, Any] = {}
        for process in array.sharding.mesh.processes:
            with rs.as_process(process):
                own = sorted(shard.device.id for shard in array.addressable_shards)
                facts[f"addressable in process {process}"] = own
                facts[f"fully addressable in process {process}"] = array.is_fully_addressable
            facts[f"shards in process {process}"] = shards
        return [Value(facts=facts)]

    def note(self, site: Site, notes: Notes) -> None:
        _note_processes(notes, site.scope, "PROC-2")


class FromHostLocal(Definition, ops="from_host_local"):
    """Builds an array of which row k of the host array ``stacked`` is process k's part."""

    stands = "outside"
    to: Sharding
    builder: str = _BUILDERS[0]

    def types(self, site: Site, stacked: ValueType) -> list[ValueType]:
        mesh, to = site.scope.meshes[self.to.mesh], self.to
        _require_every_process(site.scope, mesh)
        rows = stacked.shape[:1] == (len(mesh.processes),)
        if self.builder not in _BUILDERS or not rows or to.unreduced:
            raise InvalidCase(f"from_host_local takes a row a process, and one of {_BUILDERS}")
        try:
            for process in mesh.processes:
                with rs.as_process(process):
                    local = rs.NamedSharding(mesh.local_mesh, model_spec(to))
            block = local.shard_shape(stacked.shape[1:])
        except rs.ShardingError as error:
            # The second builder also takes some meshes that have no local mesh.
            if error.rule != "PROC-1" or self.builder != _BUILDERS[0]:
                raise InvalidCase(str(error)) from None
            raise
        ways = [site.scope.question.meshes[to.mesh].ways(axes) for axes in to.spec]
        shape = tuple(n * k for n, k in zip(block, [*ways, *[1] * len(block)], strict=False))
        return [site.scope.placed(ValueType(shape, stacked.dtype), Sharding(to.spec, mesh=to.mesh))]

    def values(self, site: Site, stacked: Value) -> list[Value]:
        if stacked.whole.error is not None:
            raise InvalidCase("from_host_local takes arrays that were not rounded")
        parts, mesh = rs.HostLocal(list(stacked.whole.value)), site.scope.meshes[self.to.mesh]
        try:
            built = rs.host_local_array_to_global_array(parts, mesh, model_spec(self.to))
        except rs.ShardingError as error:
            raise InvalidCase(str(error)) from None
        return [Value.exactly(value_of(built))]

    def note(self, site: Site, notes: Notes) -> None:
        _note_processes(notes, site.scope, "PROC-3")
        notes.tag(f"builder:{self.builder}")
        note_sharding(notes, site.scope, self.to)
        note_blocks(notes, *(each.layout for each in site.results))


class ToHostLocal(Definition, ops="to_host_local"):
    """A query: each process's part of ``x``, as nested lists, once ``x`` is under ``to``."""

    stands = "outside"
    to: Sharding

    def types(self, site: Site, x: ValueType) -> list[ValueType]:
        mesh = site.scope.meshes[self.to.mesh]
        _require_every_process(site.scope, mesh)
        on_mesh = x.sharding is not None and x.sharding.mesh == mesh
        if x.dtype.kind not in "iu" or not on_mesh or x.pending or self.to.unreduced:
            raise InvalidCase("to_host_local takes integers on its own mesh, and no pending sum")
        site.scope.placed(x, self.to)
        return [FACTS]

    def values(self, site: Site, x: Value) -> list[Value]:
        mesh, spec = site.scope.meshes[self.to.mesh], model_spec(self.to)
        local = rs.global_array_to_host_local_array(x.whole.value, mesh, spec)
        parts = local if isinstance(local, rs.HostLocal) else {0: local}
        return [Value(facts={f"array of process {k}": part.tolist() for k, part in parts.items()})]

    def note(self, site: Site, notes: Notes) -> None:
        _note_processes(notes, site.scope, "PROC-3")
        note_layout(notes, site.scope, site.operands[0].shape, self.to)
        if site.results:
            note_blocks(notes, site.scope.placed(site.operands[0], self.to).layout)
