"""The bytes that a compiled reshard moves, beside the fewest that it could."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import refshard as rs
from refshard import __version__
from refshard._internals import ParsedSharding, parse, parse_dtype, parse_mesh, parse_shape
from refshard_backends import Buffer, Description, Input, Mesh, Question, Sharding
from refshard_backends._protocol.question import numpy_dtype
from refshard_backends._protocol.wire import to_json
from refshard_conformance._bench.hlo import HloCollective, hlo_collectives
from refshard_conformance._bench.workloads import named
from refshard_conformance._case.errors import SetupError
from refshard_conformance._generate.families.placement import every_sharding
from refshard_conformance._generate.sampling import mesh_of
from refshard_conformance._report.report import INTERRUPTED
from refshard_conformance._report.scoreboard import backend_name
from refshard_conformance._report.tables import Code, markdown_table
from refshard_conformance._workers.launch import Launch
from refshard_conformance._workers.process import WorkerLost
from refshard_conformance._workers.session import Session

SCHEMA = 1

_MOST_DEVICES = 4096
_MOST_RESHARDS = 12_000  # each is a compilation


@dataclass(frozen=True)
class Traffic:
    """One reshard. ``needed`` and ``moved`` are the bytes received by each device, in mesh order.

    If the backend could not compile it, ``error`` says why, and ``moved`` is empty.
    """

    source: rs.PartitionSpec
    target: rs.PartitionSpec
    needed: tuple[int, ...]
    moved: tuple[int, ...] = ()
    collectives: tuple[HloCollective, ...] = ()
    error: str | None = None

    @property
    def excess(self) -> int:
        """The bytes moved beyond those needed, over all devices."""
        return sum(self.moved) - sum(self.needed) if self.moved else 0

    @property
    def ratio(self) -> float:
        """Moved over needed. It is infinite if something moves where nothing must."""
        if not self.excess:
            return 1.0
        return sum(self.moved) / sum(self.needed) if any(self.needed) else math.inf


def _spec_text(spec: rs.PartitionSpec) -> str:
    return f"P({', '.join(map(repr, spec))})"


def _mean(counts: Sequence[int]) -> str:
    whole, rest = divmod(sum(counts), len(counts))
    return f"{whole + rest / len(counts):,.1f}" if rest else f"{whole:,}"


def _row(each: Traffic) -> list[str]:
    ratio = f"{each.ratio:.1f}x" if math.isfinite(each.ratio) else "needless"
    kinds = ", ".join(c.kind.removeprefix("collective-") for c in each.collectives)
    ends = Code(_spec_text(each.source)), Code(_spec_text(each.target))
    return [*ends, _mean(each.needed), _mean(each.moved), ratio, kinds]


def _in_detail(each: Traffic) -> list[str]:
    """The collectives of one reshard, and each device's bytes if they are not all alike."""
    rows = []
    for c in each.collectives:
        groups = " ".join(f"{{{','.join(map(str, group))}}}" for group in c.groups)
        groups = groups if len(groups) <= 72 else f"{groups[:68]} ..."
        rows.append([c.kind, Code(c.result), groups, _mean(c.bytes_received)])
    header = ["Collective", "Result", "Groups", "Moved"]
    tables = [markdown_table(header, rows, left=(0, 1, 2))] if rows else []
    if len(set(pairs := list(zip(each.needed, each.moved, strict=True)))) > 1:
        devices = [[at, f"{needed:,}", f"{moved:,}"] for at, (needed, moved) in enumerate(pairs)]
        tables.append(markdown_table(["Device", "Needed", "Moved"], devices, left=()))
    return tables


@dataclass(frozen=True)
class TrafficReport:
    """The reshards of one array, the most wasteful first. ``stopped`` says why it ended early."""

    backend: Description
    mesh: Mapping[str, int]
    shape: tuple[int, ...]
    dtype: str
    config: Mapping[str, str]
    reshards: tuple[Traffic, ...]
    stopped: str | None = None

    @property
    def interrupted(self) -> bool:
        return self.stopped == INTERRUPTED

    def to_markdown(self, top: int = 10) -> str:
        """The worst reshards as a table; a single one also with its collectives."""
        compiled = [each for each in self.reshards if each.error is None]
        mesh = ",".join(f"{name}={size}" for name, size in self.mesh.items())
        backend = ", ".join([backend_name(self.backend), self.backend.platform])
        parts = [
            f"{', '.join([backend, *self.config.values()])}: {self.dtype}{list(self.shape)} on "
            f"{mesh}; bytes received by a device, on average\n"
        ]
        if compiled:
            header = ["From", "To", "Needed", "Moved", "Ratio", "Collectives"]
            parts.append(markdown_table(header, list(map(_row, compiled[:top])), left=(0, 1, 5)))
        if len(compiled) == 1:
            parts += _in_detail(compiled[0])
        elif compiled:
            wasteful = sum(each.excess > 0 for each in compiled)
            needed = sum(sum(each.needed) for each in compiled)
            moved = sum(sum(each.moved) for each in compiled)
            overall = f"; all together move {moved / needed:.2f}x the minimum" if needed else ""
            parts.append(
                f"{wasteful} of {len(compiled)} reshards move more than needed{overall}.\n"
            )
        parts += [
            f"Not compiled: {_spec_text(each.source)} to {_spec_text(each.target)}: {each.error}\n"
            for each in self.reshards
            if each.error is not None
        ]
        if self.stopped:
            parts.append(f"The run ended early: {self.stopped}.\n")
        return "\n".join(parts)

    def to_json(self) -> str:
        reshards = [
            {"source": list(each.source), "target": list(each.target)}
            | {name: getattr(each, name) for name in ("needed", "moved", "error")}
            | {"collectives": list(map(asdict, each.collectives))}
            for each in self.reshards
        ]
        document = {"schema": SCHEMA, "kind": "traffic", "refshard": __version__}
        names = ("backend", "mesh", "shape", "dtype", "config", "stopped")
        document |= {name: to_json(getattr(self, name)) for name in names}
        return json.dumps(document | {"reshards": reshards}) + "\n"


def _plain_sharding(given: Any, mesh: Mesh, shape: tuple[int, ...]) -> Sharding:
    """A sharding in any notation, as a spec of whole axes of the mesh."""
    text = given if isinstance(given, str | bytes) else str(given)
    parsed = parse(text, mesh.shape, shape=shape)
    if isinstance(parsed, ParsedSharding):
        layout, names = parsed.layout(shape, "reject"), list(mesh.shape)
        dims = parsed._roles.dims
        spec = tuple(tuple(names[p.axis] for p in dim.parts if p.axis < len(names)) for dim in dims)
        spec += ((),) * (len(shape) - len(spec))
        axes = Sharding(spec).axes
        if len(set(axes)) == len(axes) and named(mesh, Sharding(spec)).layout(shape) == layout:
            return Sharding(spec)
    raise SetupError(
        f"{text!r:.80} is not one PartitionSpec of this mesh's whole axes, with nothing unreduced; "
        f"give one such as P({next(iter(mesh.shape))!r})"
    )


def _choices(given: Any, mesh: Mesh, shape: tuple[int, ...]) -> Iterator[Sharding]:
    """The given sharding, or every one that divides the shape."""
    if given is not None:
        yield _plain_sharding(given, mesh, shape)
        return
    real = {name: size for name, size in mesh.shape.items() if size > 1}
    every = every_sharding(mesh_of(list(real.values()), names=list(real)), len(shape))
    for number, each in enumerate(every):
        if number > _MOST_RESHARDS:
            raise SetupError("there are too many shardings to try; give a source and a target")
        if not any(n % mesh.ways(axes) for n, axes in zip(shape, each.spec, strict=True)):
            yield each


def _pairs(
    source: Any, target: Any, mesh: Mesh, shape: tuple[int, ...]
) -> list[tuple[Sharding, Sharding]]:
    sources, targets = (list(_choices(each, mesh, shape)) for each in (source, target))
    if len(sources) * len(targets) > _MOST_RESHARDS:
        raise SetupError(
            f"{len(sources) * len(targets):,} reshards are past the limit of {_MOST_RESHARDS:,}; "
            "give a source, a target or both"
        )
    chosen = source is not None and target is not None
    pairs = [(a, b) for a, b in itertools.product(sources, targets) if chosen or a != b]
    if not pairs:
        raise SetupError(f"no axis of the mesh divides a dimension of {shape}, so nothing can move")
    return pairs


def _compile(session: Session, question: Question) -> list[HloCollective] | str:
    """The collectives, or why there are none to count."""
    try:
        reply = session.ask("hlo", question=question)
    except WorkerLost as lost:
        return lost.incident.account
    if reply["type"] not in ("hlo", "unavailable"):
        return str(reply.get("message") or reply.get("limit") or reply["type"])[:600]
    if not isinstance(reply.get("hlo"), str):
        name = session.description.name
        raise SetupError(f"backend {name} shows no compiled HLO; this needs one on XLA, as jax is")
    return hlo_collectives(reply["hlo"])


def _measure(session: Session, question: Question, target: Sharding) -> Traffic:
    (mesh,), (given,) = question.meshes, question.inputs
    start, end = named(mesh, given.sharding or Sharding()), named(mesh, target)
    plan = rs.plan_reshard(given.value.shape, start, end, numpy_dtype(given.value.dtype))
    blank = Traffic(start.spec, end.spec, tuple(plan.bytes_received.tolist()))
    found = _compile(session, replace(question, out=target))
    if isinstance(found, str):
        return replace(blank, error=found)
    moved = tuple(sum(each.bytes_received[at] for each in found) for at in mesh.devices)
    return replace(blank, moved=moved, collectives=tuple(found))


def _dtype_name(given: Any) -> str:
    name = parse_dtype(given)
    try:
        return numpy_dtype(name).name
    except TypeError:
        raise SetupError(f"there is no dtype {name}; give one such as f32 or f8e4m3fn") from None


def _config(backend: Description, partitioner: str | None) -> dict[str, str]:
    offered = backend.settings.get("partitioner", ())
    if partitioner is not None and partitioner.lower() not in offered:
        raise SetupError(
            f"{backend_name(backend)} has no partitioner {partitioner!r}"
            + (f"; choose {' or '.join(offered)}" if offered else "")
        )
    return {"partitioner": (partitioner or offered[0]).lower()} if offered else {}


def traffic(
    mesh: Any,
    shape: str | Sequence[int],
    source: Any = None,
    target: Any = None,
    *,
    dtype: Any = "float32",
    launch: Launch | None = None,
    partitioner: str | None = None,
    progress: Callable[[Traffic, int], None] | None = None,
) -> TrafficReport:
    """Compiles reshards on a backend, and sets the bytes that they move beside `plan_reshard`'s.

    Shardings are specs, or text in any notation. One that is None stands for every sharding that
    divides the shape. Nothing is run, so the array may be of any size.
    """
    launch, extents, dtype = launch or Launch(), parse_shape(shape), _dtype_name(dtype)
    axes = parse_mesh(mesh)
    if not 1 < axes.size <= _MOST_DEVICES:
        raise SetupError(f"the mesh has {axes.size} device(s); give from 2 to {_MOST_DEVICES}")
    grid = mesh_of(axes.axis_sizes, names=list(map(str, axes.axis_names)))
    pairs = _pairs(source, target, grid, extents)
    if launch.options.platform == "cpu" and launch.options.devices is None:
        launch = replace(launch, options=replace(launch.options, devices=axes.size))
    reshards, stopped = [], None
    with Session(launch) as session:
        backend = session.description
        if len(backend.devices) < axes.size:
            raise SetupError(f"the mesh needs {axes.size} devices, not {len(backend.devices)}")
        config = _config(backend, partitioner)
        try:
            for start, end in pairs:
                inputs = (Input(Buffer(dtype, extents, b""), start),)
                question = Question((grid,), inputs, jit=True, config=config)
                reshards.append(_measure(session, question, end))
                if progress:
                    progress(reshards[-1], len(pairs))
        except KeyboardInterrupt:
            stopped = INTERRUPTED
    reshards.sort(key=lambda each: (each.ratio, each.excess), reverse=True)
    return TrafficReport(backend, grid.shape, extents, dtype, config, tuple(reshards), stopped)
