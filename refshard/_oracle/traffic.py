"""What one call of a compiled program communicates."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from refshard._core.errors import ShardingError, counted, listing, wrong_type
from refshard._core.mesh import Mesh, ids_of
from refshard._notation.axes import listed
from refshard._notation.find import given_mesh
from refshard._notation.hlo_calls import ZERO, Bounds, CallGraph
from refshard._notation.hlo_collectives import PAIRED_KINDS, Exchange, Exchanges, Groups
from refshard._notation.hlo_module import HOW_TO_COMPILE, Computation, HloModule, Origin, malformed
from refshard._notation.meshes import TextMesh
from refshard._oracle.report import SCHEMA, first_numbers, labelled, size_text, table
from refshard._oracle.waste import Waste, WasteFinder

_ASKS_TO_PARTITION = re.compile(r'custom_call_target="(?:Sharding|SPMD\w+Shape|xla\.sdy\.)')
_SHARDED = re.compile(r"sharding=\{(?:\{|devices|mesh)|sdy\.sharding")
# The scopes that JAX puts round an op for a jit, a loop or a call: every op has them.
_PLUMBING = re.compile(r"(?<![^/])(?:p?jit\([^/]*\)|while/body|closed_call|jvp\(\))/")


@dataclass(frozen=True)
class ModuleCollective:
    """One collective of a compiled module. Bytes are what a device receives, on average.

    ``result`` is its shape on a device. ``groups`` number the devices as the module does, by their
    position in the mesh; those of a permute are senders with receivers. ``axes`` are the mesh axes
    that it crosses, or None without a mesh, and ``over`` says the same in words.
    """

    name: str
    kind: str
    result: str
    groups: Groups
    axes: tuple[str, ...] | None
    over: str
    runs: Bounds
    bytes_per_run: Bounds
    bytes: Bounds
    op_name: str | None
    file: str | None
    line: int | None
    waste: tuple[Waste, ...]

    @property
    def source(self) -> str:
        """The op without the scopes that every op has, and its file's name and line."""
        return _source_text(Origin(self.op_name, self.file, self.line))


def _source_text(origin: Origin) -> str:
    file = re.split(r"[/\\]", origin.file or "")[-1]
    place = f"{file}:{origin.line}" if file and origin.line else file
    return f"{place} {op_text(origin.op_name)}".strip() or "(no source)"


def op_text(op_name: str | None) -> str:
    return _PLUMBING.sub("", op_name or "").replace("transpose(jvp())/", "backward/")


def bounds_text(amount: Bounds, as_bytes: bool = True) -> str:
    """``4 KiB``, ``0 B to 4 KiB``, ``4 KiB or more``, or ``unknown``."""

    def shown(number: float) -> str:
        return size_text(math.ceil(number)) if as_bytes else f"{number:,}"

    if amount.most is None:
        return f"{shown(amount.least)} or more" if amount.least else "unknown"
    if amount.least == amount.most:
        return shown(amount.least)
    return f"{shown(amount.least)} to {shown(amount.most)}"


def bounds_json(name: str, amount: Bounds) -> dict[str, Any]:
    """``name`` is null unless the number is known, so that no reader takes a limit for it."""
    return {name: amount.exact, f"least_{name}": amount.least, f"most_{name}": amount.most}


def largest_first(amount: Bounds) -> tuple[float, float]:
    return -(math.inf if amount.most is None else amount.most), -amount.least


@dataclass(frozen=True, repr=False)
class ModuleTraffic:
    """What a device receives in one call of a compiled module, averaged over the devices.

    ``collectives`` and the totals have the largest first. ``device_ids`` gives the device at each
    position, if the mesh does. ``notes`` say what is unknown, or was assumed.
    """

    name: str
    devices: int
    mesh: dict[str, int] | None
    device_ids: tuple[int, ...] | None
    collectives: tuple[ModuleCollective, ...]
    total: Bounds
    by_kind: dict[str, Bounds]
    by_axes: dict[str, Bounds]
    by_source: dict[str, Bounds]
    notes: tuple[str, ...]

    @property
    def total_bytes(self) -> float | None:
        """None if the module does not settle it; ``total`` then has its limits."""
        return self.total.exact

    def _summary(self) -> Iterator[tuple[str, str]]:
        axes = ",".join(f"{name}={size}" for name, size in (self.mesh or {}).items())
        on = counted(self.devices, "device")
        yield "Module", f"{self.name}, on {on}" + (f" as {axes}" if axes else "")
        if not self.collectives:
            yield "Received", "nothing: the module has no collective"
            return
        count = counted(len(self.collectives), "collective")
        amount = bounds_text(self.total)
        if self.total_bytes is not None and self.total_bytes >= 1024:
            amount += f" ({math.ceil(self.total_bytes):,} B)"
        yield "Received", f"{amount} by a device in one call, from {count}"
        yield from (("Note", note) for note in self.notes)

    def text(self, width: int = 100, colour: bool = False, top: int = 10) -> str:
        """The ``top`` collectives, the totals, and what looks wasteful."""

        def cut(rows: Sequence[Sequence[str]]) -> str:
            more = len(rows) - 1 - top
            shown = table(rows[: top + 1], width, colour)
            return f"{shown}\n... and {more:,} more (--top N lists N)" if more > 0 else shown

        parts = [labelled(list(self._summary()), width, colour)]
        if not self.collectives:
            return parts[0]
        rows = [["Received", "Runs", "Each", "Collective", "Over", "Result", "Source"]]
        for each in self.collectives:
            amounts = bounds_text(each.runs, as_bytes=False), bounds_text(each.bytes_per_run)
            result = each.result if len(each.result) <= 28 else _brief(each.result)
            rows.append(
                [bounds_text(each.bytes), *amounts, each.kind, each.over, result, each.source]
            )
        parts.append(cut(rows))
        totals = {"By kind": self.by_kind, "By axes": self.by_axes, "By source": self.by_source}
        for title, amounts_by in totals.items():
            lines = [[bounds_text(amount), key] for key, amount in amounts_by.items()]
            parts.append(cut([["Received", title], *lines]))
        wasteful = [
            ("Wasteful", f"%{each.name}, from {each.source}: {waste.message}.")
            for each in self.collectives
            for waste in each.waste
        ]
        if len(wasteful) > top:
            wasteful[top:] = [("Wasteful", f"... and {len(wasteful) - top:,} more")]
        if wasteful:
            parts.append(labelled(wasteful, width, colour))
        return "\n\n".join(parts)

    def to_json(self) -> dict[str, Any]:
        """What `refshard traffic --json` prints for a module."""
        # Groups are listed once, since thousands of collectives may share thousands of devices.
        groupings = {id(each.groups): each.groups for each in self.collectives}
        numbers = {key: number for number, key in enumerate(groupings)}
        collectives = [
            {"name": each.name, "kind": each.kind, "result": each.result}
            | {"axes": each.axes and list(each.axes), "over": each.over}
            | {"grouping": numbers[id(each.groups)]}
            | bounds_json("runs", each.runs)
            | bounds_json("bytes_per_run", each.bytes_per_run)
            | bounds_json("bytes", each.bytes)
            | {"op_name": each.op_name, "file": each.file, "line": each.line}
            | {"waste": [waste._asdict() for waste in each.waste]}
            for each in self.collectives
        ]
        totals = {"by_kind": self.by_kind, "by_axes": self.by_axes, "by_source": self.by_source}
        return {
            "schema": SCHEMA,
            "kind": "module-traffic",
            "module": self.name,
            "devices": self.devices,
            "mesh": self.mesh,
            "device_ids": self.device_ids and list(self.device_ids),
            **bounds_json("total_bytes", self.total),
            **{
                title: {key: bounds_json("bytes", amount) for key, amount in amounts.items()}
                for title, amounts in totals.items()
            },
            "collectives": collectives,
            "groupings": [list(map(list, groups)) for groups in groupings.values()],
            "notes": list(self.notes),
        }

    def __repr__(self) -> str:
        return self.text()


def _brief(result: str) -> str:
    first, *others = result.split(", ")
    return f"{first} and {len(others)} more" if others else first


class _AxisNamer:
    """Says which axes of a mesh a collective's groups cross."""

    def __init__(self, on: TextMesh | None) -> None:
        self._on = on
        self._known: dict[int, tuple[tuple[str, ...] | None, str]] = {}

    def __call__(self, exchange: Exchange) -> tuple[tuple[str, ...] | None, str]:
        key = id(exchange.groups)  # equal groups are one object, and slow to hash
        if key not in self._known:
            self._known[key] = self._named(exchange.groups, exchange.kind in PAIRED_KINDS)
        return self._known[key]

    def _named(self, groups: Groups, are_pairs: bool) -> tuple[tuple[str, ...] | None, str]:
        moving = [group for group in groups if len(set(group)) > 1]
        if not moving:
            return None if self._on is None else (), "no axis"
        if self._on is None and are_pairs:
            return None, "pairs"
        if self._on is None:
            first = f"{{{first_numbers(moving[0], 4, ',')}}}"
            return None, f"{first},..." if len(moving) > 1 else first
        mesh, order = self._on.mesh, self._on.order
        places = np.arange(mesh.size) if order is None else np.argsort(listed(order))
        members = places[[device for group in moving for device in group]]
        leaders = places[[group[0] for group in moving for _ in group]]
        crossed = {
            str(name): size
            for name, size, own, leader in zip(
                mesh.axis_names,
                mesh.axis_sizes,
                np.unravel_index(members, mesh.axis_sizes),
                np.unravel_index(leaders, mesh.axis_sizes),
                strict=True,
            )
            if (own != leader).any()
        }
        words = ",".join(crossed)
        is_whole = are_pairs or {len(group) for group in moving} == {math.prod(crossed.values())}
        return tuple(crossed), words if is_whole else f"part of {words}"


def _own_mesh(exchanges: Exchanges) -> TextMesh | None:
    """The mesh that the module's groups name, if they agree on one. XLA's own are axis_0, ..."""
    meshes = {
        text.rpartition("{")[0].strip()
        for text in exchanges.written_groups
        if text.startswith("mesh") and "'axis_0'" not in text
    }
    on = given_mesh(meshes.pop()) if len(meshes) == 1 else None
    return on if on and on.mesh.size == exchanges.devices else None


def _check_compiled(module: HloModule, exchanges: Exchanges) -> None:
    """Before partitioning a module has few of its collectives or none, which would look good."""
    if "is_scheduled=true" in module.header or "_spmd" in module.entry.name:
        return
    has_none = next(iter(exchanges), None) is None
    if _ASKS_TO_PARTITION.search(module.text) or (has_none and _SHARDED.search(module.text)):
        raise malformed(
            f"the module is from before partitioning, which adds the collectives; {HOW_TO_COMPILE}"
        )


def _origin(graph: CallGraph, exchange: Exchange) -> Origin:
    """A collective inside a fusion or an asynchronous wrapper may leave its metadata to that."""
    origin = graph.module.origin(exchange.instruction)
    calls = graph.callers.get(exchange.computation, [])
    if origin == Origin() and len(calls) == 1 and calls[0].attribute == "calls":
        return graph.module.origin(calls[0].instruction)
    return origin


def _notes(
    graph: CallGraph, exchanges: Sequence[Exchange], trips: int | None, is_named: bool
) -> Iterator[str]:
    if graph.open_loops:
        loops = listing((f"%{name}" for name in graph.open_loops), 3).replace("'", "")
        if trips is None:
            yield f"The dump does not say how many turns {loops} takes (--trips N assumes N)."
        else:
            yield f"The dump does not say how many turns {loops} takes, so {trips:,} are assumed."
    opcodes = {call.instruction.opcode for calls in graph.callers.values() for call in calls}
    if "conditional" in opcodes:
        yield "Some collectives stand in a branch, and run only if it is taken."
    if "custom-call" in opcodes:
        yield "Some collectives are run by a custom call, any number of times."
    for doubt in list(dict.fromkeys(each.doubt for each in exchanges if each.doubt))[:4]:
        yield f"{doubt[0].upper()}{doubt[1:]}."
    if exchanges and not is_named:
        yield "Axes are shown as groups of devices (--mesh names them)."


def _mean(amount: Bounds, devices: int) -> Bounds:
    def mean(total: float) -> float:
        return total // devices if total % devices == 0 or total > 2**53 else total / devices

    return Bounds(mean(amount.least), None if amount.most is None else mean(amount.most))


def module_traffic(module: Any, mesh: Any = None, *, trips: int | None = None) -> ModuleTraffic:
    """Every collective of a compiled program, how often it runs, and the bytes that it moves.

    ``module`` is HLO text from after partitioning, or JAX's ``Compiled``, whose ``as_text()`` gives
    it. ``mesh`` names the axes. ``trips`` is assumed for each loop of unknown length.
    """
    if trips is not None and (not isinstance(trips, int) or trips < 0):
        raise wrong_type("trips", "a whole number, 0 or more", trips)
    read = HloModule(module.as_text() if hasattr(module, "as_text") else module)
    if read.flaw:
        raise malformed(read.flaw)
    on = given_mesh(mesh)
    exchanges = Exchanges(read, on.mesh.size if on else None)
    _check_compiled(read, exchanges)
    devices = exchanges.devices
    if on and on.mesh.size != devices:
        raise ShardingError(
            "PARSE-3", f"the mesh has {on.mesh.size:,} devices, but the module runs on {devices:,}"
        )
    on = on or _own_mesh(exchanges)
    graph = CallGraph(read, (each.computation for each in exchanges), trips)
    reached = [each for each in exchanges if each.computation in graph.runs]
    name_axes, find_waste = _AxisNamer(on), WasteFinder(graph)
    collectives = []
    costs: dict[Computation, dict[tuple[str, str], Bounds]] = {}
    for each in reached:
        runs, origin = graph.runs[each.computation], _origin(graph, each)
        axes, over = name_axes(each)
        collectives.append(
            ModuleCollective(
                name=each.instruction.name,
                kind=each.kind,
                result=each.result,
                groups=each.groups,
                axes=axes,
                over=over,
                runs=runs,
                bytes_per_run=_mean(each.bytes, devices),
                bytes=_mean(each.bytes * runs, devices),
                **origin._asdict(),
                waste=tuple(find_waste(each)),
            )
        )
        cost = costs.setdefault(each.computation, {})
        keys = {"total": "", "kind": each.kind, "axes": over, "source": _source_text(origin)}
        for key in keys.items():
            cost[key] = cost.get(key, ZERO) + each.bytes
    totals = sorted(graph.totals(costs).items(), key=lambda item: (largest_first(item[1]), item[0]))

    def by(wanted: str) -> dict[str, Bounds]:
        return {key: _mean(amount, devices) for (sort, key), amount in totals if sort == wanted}

    notes = list(_notes(graph, reached, trips, on is not None))
    if mesh is not None and any(each.over.startswith("part of") for each in collectives):
        notes.append("Some groups span only part of an axis. Is the mesh in the program's order?")
    return ModuleTraffic(
        name=read.name,
        devices=devices,
        mesh={str(name): size for name, size in on.mesh.shape.items()} if on else None,
        device_ids=tuple(ids_of(on.mesh).tolist()) if on and isinstance(on.mesh, Mesh) else None,
        collectives=tuple(sorted(collectives, key=lambda each: largest_first(each.bytes))),
        total=by("total").get("", ZERO),
        by_kind=by("kind"),
        by_axes=by("axes"),
        by_source=by("source"),
        notes=tuple(notes),
    )
