"""What it costs to move a whole model from one placement to another."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from refshard._core.errors import ShardingError, counted, wrong_type
from refshard._core.mesh import Mesh
from refshard._notation.axes import mesh_text
from refshard._oracle.report import SCHEMA, box_text, labelled, size_text, table
from refshard._oracle.whole.display import NO_SHARDINGS, shared_name, starred
from refshard._oracle.whole.memory import DeviceTotals, MemoryReport
from refshard._oracle.whole.placing import Placed, sharding_text
from refshard._plan.plan import ReshardPlan, Transfer, plan_reshard

_MOST_TRANSFERS = 1_000_000  # that are listed by default, or walked to tell hosts apart
_MOST_ROWS = 8


class _Alike(NamedTuple):
    """Tensors that move in the same way, and the plan for one of them."""

    names: list[str]
    source: Placed
    target: Placed
    plan: ReshardPlan


def _paired(source: MemoryReport, target: MemoryReport) -> list[_Alike]:
    before, kinds = {each.tensor.name: each for each in source._tensors}, {}
    for after in target._tensors:
        name, shape = after.tensor.name, after.tensor.shape
        if name not in before or before[name].tensor.shape != shape:
            found = f"has shape {before[name].tensor.shape}" if name in before else "is missing"
            raise ShardingError(
                "MODEL-5", f"the target has {name} of shape {shape}, which {found} in the source"
            )
        start = before[name]
        if (kind := (start.kind, after.kind)) not in kinds:
            plan = plan_reshard(shape, start.layout(), after.layout(), start.tensor.dtype)
            kinds[kind] = _Alike([], start, after, plan)
        kinds[kind].names.append(name)
    return list(kinds.values())


class ModelMove:
    """Who sends and receives how many bytes when a model changes placement (MODEL-5).

    ``bytes_sent`` and ``bytes_received`` are by device id. `explain_move` makes it.
    """

    bytes_sent: dict[int, int]
    bytes_received: dict[int, int]

    def __init__(
        self, source: MemoryReport, target: MemoryReport, devices_per_host: int | None
    ) -> None:
        self._source, self._target, self._kinds = source, target, _paired(source, target)
        sent, received = (DeviceTotals([*source._tensors, *target._tensors]) for _ in range(2))
        for names, _, _, plan in self._kinds:
            sent.add(plan.source.device_ids, plan.bytes_sent * len(names))
            received.add(plan.target.device_ids, plan.bytes_received * len(names))
        self.bytes_sent, self.bytes_received = sent.as_dict(), received.as_dict()
        if devices_per_host is not None:
            self._hosts = {device: device // devices_per_host for device in self.bytes_sent}
        else:
            self._hosts = dict.fromkeys(self.bytes_sent, 0)
            for mesh in sent.meshes:
                if isinstance(mesh, Mesh) and mesh.is_multi_process:
                    ids, processes = mesh.device_ids.ravel(), mesh.process_indices.ravel()
                    self._hosts.update(zip(ids.tolist(), processes.tolist(), strict=True))

    @property
    def total_bytes(self) -> int:
        return sum(self.bytes_received.values())

    def transfers(self, device: int | None = None) -> Iterator[tuple[str, Transfer]]:
        """Each transfer with its tensor's name; with ``device``, only those that it is part of."""
        if device is not None and device not in self._hosts:
            raise ShardingError("USE-1", f"neither placement has a device {device}")
        for kind in self._kinds:
            for name in kind.names:
                yield from zip(itertools.repeat(name), kind.plan.transfers(device))

    @cached_property
    def _between_hosts(self) -> tuple[Counter[int], Counter[int]] | None:
        """What each host sends to and receives from the others; None if that takes too long."""
        hosts, sent, received = self._hosts, Counter[int](), Counter[int]()
        if len(set(hosts.values())) == 1:
            return sent, received
        walk = ((len(kind.names), each) for kind in self._kinds for each in kind.plan.transfers())
        for count, each in itertools.islice(walk, _MOST_TRANSFERS):
            if hosts[each.sender] != hosts[each.receiver]:
                sent[hosts[each.sender]] += count * each.nbytes
                received[hosts[each.receiver]] += count * each.nbytes
        return None if next(walk, None) else (sent, received)

    def hosts(self) -> list[dict[str, int | None]]:
        """For each host: what its devices send and receive, and how much of it crosses hosts."""
        sent, received = Counter[int](), Counter[int]()
        for device, host in self._hosts.items():
            sent[host] += self.bytes_sent[device]
            received[host] += self.bytes_received[device]
        between = self._between_hosts
        return [
            {
                "host": host,
                "bytes_sent": sent[host],
                "bytes_received": received[host],
                "bytes_sent_to_other_hosts": None if between is None else between[0][host],
                "bytes_received_from_other_hosts": None if between is None else between[1][host],
            }
            for host in sorted(sent)
        ]

    def _doubts(self) -> Iterator[str]:
        """What may be amiss with the two placements themselves."""
        problems = 0
        for side, flag, report in (
            ("source", "--rules", self._source),
            ("target", "--to-rules", self._target),
        ):
            if NO_SHARDINGS in report.notes:
                yield f"The {side} records no shardings, so it is replicated; give {flag}."
            else:
                problems += len(report.problems)
        if problems:
            yield f"`refshard memory` reports {counted(problems, 'problem')} with these placements."

    def _notes(self) -> list[str]:
        notes = []
        if left := len(self._source._tensors) - len(self._target._tensors):
            notes.append(f"The target lacks {counted(left, 'tensor')} of the source, left behind.")
        if any(each.source.tensor.dtype != each.target.tensor.dtype for each in self._kinds):
            notes.append("Tensors move in the source's dtype, and are cast afterwards.")
        if len(set(self._hosts.values())) == 1:
            notes.append(
                "All devices are taken to be on one host; --devices-per-host says otherwise."
            )
        elif self._between_hosts is None:
            notes.append("There are too many transfers to count those that cross hosts.")
        if not self._source.bytes_by_device.keys().isdisjoint(self._target.bytes_by_device):
            notes.append("Devices with the same id are the same device, and keep what they hold.")
        return notes

    def to_json(
        self, *, device: int | None = None, transfers: int = _MOST_TRANSFERS
    ) -> dict[str, Any]:
        """What `refshard plan --json` prints for a model, with at most so many transfers."""
        every = self.transfers(device)
        listed = [
            {"tensor": name, **each._asdict()}
            for name, each in itertools.islice(every, max(transfers, 0))
        ]
        devices = [
            {
                "device": at,
                "host": host,
                "bytes_sent": self.bytes_sent[at],
                "bytes_received": self.bytes_received[at],
            }
            for at, host in self._hosts.items()
        ]
        return {
            "schema": SCHEMA,
            "kind": "model-move",
            "total_bytes": self.total_bytes,
            "devices": devices,
            "hosts": self.hosts(),
            "notes": self._notes(),
            "transfers_complete": next(every, None) is None,
            "transfers": listed,
        }

    def _tensor_table(self) -> list[list[str]]:
        groups = []
        for kind in self._kinds:
            alike = defaultdict(list)
            for name in kind.names:
                alike[starred(name)].append(name)
            groups += [
                (len(names) * kind.plan.total_bytes, names, kind) for names in alike.values()
            ]
        rows = [["Moved", "From", "To", "Tensors"]]
        groups.sort(key=lambda each: -each[0])
        for moved, names, kind in groups[:_MOST_ROWS]:
            ends = (sharding_text(each.sharding) for each in (kind.source, kind.target))
            label = shared_name(names) + (f" (x{len(names)})" if len(names) > 1 else "")
            rows.append([size_text(moved), *ends, label])
        if rest := groups[_MOST_ROWS:]:
            others = f"{sum(len(names) for _, names, _ in rest):,} more"
            rows.append([size_text(sum(moved for moved, _, _ in rest)), "", "", others])
        return rows

    def _host_table(self) -> list[list[str]]:
        hosts = sorted(self.hosts(), key=lambda each: -(each["bytes_received"] or 0))
        rows = [["Host", "Sends", "Receives", "To other hosts", "From other hosts"]]
        for row in hosts[:_MOST_ROWS]:
            host, *counts = row.values()
            rows.append([str(host), *("?" if n is None else size_text(n) for n in counts)])
        return rows + ([["...", "", "", "", ""]] if len(hosts) > _MOST_ROWS else [])

    def _transfer_table(self, device: int | None, most: int) -> list[list[str]]:
        rows = [["From", "To", "Bytes", "Box", "Tensor"]]
        for name, each in itertools.islice(self.transfers(device), max(most, 0)):
            box, size = box_text(each.start, each.stop), size_text(each.nbytes)
            rows.append([str(each.sender), str(each.receiver), size, box, name])
        return rows

    def text(
        self,
        width: int = 100,
        colour: bool = False,
        *,
        device: int | None = None,
        transfers: int | None = None,
    ) -> str:
        """What `refshard plan` prints for a model. It lists transfers if asked for some."""

        def spread(of_all: dict[int, int], side: MemoryReport) -> str:
            counts = {device: of_all[device] for device in side.bytes_by_device}
            busiest = max(counts, key=counts.__getitem__)
            most, least = size_text(counts[busiest]), size_text(min(counts.values()))
            return f"{most} each" if most == least else f"{least} to {most} (device {busiest})"

        ends = [
            (label, f"{mesh_text(each._mesh)}, with {size_text(each.bytes_per_device)} a device")
            for label, each in (("From", self._source), ("To", self._target))
        ]
        rows = [
            ("Moved", f"{size_text(self.total_bytes)} in all"),
            *ends,
            ("Devices receive", spread(self.bytes_received, self._target)),
            ("Devices send", spread(self.bytes_sent, self._source)),
        ]
        parts = [labelled(rows, width, colour), table(self._tensor_table(), width, colour)]
        if len(set(self._hosts.values())) > 1:
            parts.append(table(self._host_table(), width, colour))
        if device is not None or transfers:
            most = 2 * _MOST_ROWS if transfers is None else transfers
            parts.append(table(self._transfer_table(device, most), width, colour))
        if notes := [*self._doubts(), *self._notes()]:
            parts.append(labelled([("Note", each) for each in notes], width, colour))
        return "\n\n".join(parts)

    __str__ = text


def explain_move(
    source: MemoryReport, target: MemoryReport, *, devices_per_host: int | None = None
) -> ModelMove:
    """Plans the move of a model between two placements, each as `explain_memory` gives it.

    Device d is on host ``d // devices_per_host``; by default, on that of its process.
    """
    for what, report in (("the source", source), ("the target", target)):
        if not isinstance(report, MemoryReport):
            raise wrong_type(what, "a placement, from explain_memory(model, mesh, rules)", report)
    if devices_per_host is not None and devices_per_host < 1:
        raise ShardingError("USE-1", f"a host has at least one device, not {devices_per_host}")
    return ModelMove(source, target, devices_per_host)
