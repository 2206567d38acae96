"""What is timed. Each workload is an ordinary case, and the same work in the model.

Inputs are integers from -3 to 4 in float32, so that every sum and product is exact in any order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import refshard as rs
from refshard._internals import KERNELS, Array, Region, buffers_of, read_only
from refshard_backends import Body, Buffer, Input, Mesh, Phase, Question, Sharding, Step, Trial
from refshard_backends._protocol.timing import filled
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._expect.reference import answer_of
from refshard_conformance._generate.sampling import mesh_of, sharding_of

DTYPE = "float32"
ITEMSIZE = np.dtype(DTYPE).itemsize

_PASSED_ON = ("ppermute", "pbroadcast")  # the model hands their blocks over, and moves no byte
_ROWS, _COLUMNS, _WHOLE = sharding_of("x", ""), sharding_of("", "x"), sharding_of("", "")


def named(mesh: Mesh, sharding: Sharding) -> rs.NamedSharding:
    """The model's form of a plain sharding."""
    devices = np.reshape(mesh.devices, mesh.sizes)
    return rs.NamedSharding(rs.Mesh(devices, mesh.names), rs.P(*sharding.spec))


@dataclass(frozen=True)
class Job:
    """A workload at one size and device count.

    ``model`` takes the result's sharding and the inputs. Bus bandwidth is algorithm bandwidth
    times ``bus_factor``. A job with ``flops`` has a rate of those in place of a bandwidth.
    """

    case: Case
    model: Callable[..., Any]
    phase: Phase = "steps"
    bus_factor: float | None = None
    flops: int | None = None

    @property
    def question(self) -> Question:
        """The case's question, with inputs that the worker is to make."""
        inputs = (Input(Buffer(x.dtype, x.shape, b""), x.sharding) for x in self.case.inputs)
        return replace(self.case.replace(inputs=()).question, inputs=tuple(inputs))

    def reference(self) -> Trial:
        """The model's run. Its result is the array that every backend must match."""
        question = filled(self.question)
        values = [each.value.numpy() for each in question.inputs]
        shardings = [named(question.meshes[0], each.sharding or _WHOLE) for each in question.inputs]
        out = named(question.meshes[0], question.out) if question.out else shardings[0]
        apart = list(map(_apart, values, shardings))

        def inputs() -> Sequence[Any]:
            return values if self.phase == "place" else [make() for make in apart]

        def timed(arguments: Sequence[Any]) -> Any:
            result = self.model(out, *arguments)
            buffers_of(result)
            return result

        return Trial(timed, lambda result: answer_of([result], question), inputs)


def _apart(value: Array, sharding: rs.NamedSharding) -> Callable[[], rs.ShardedArray]:
    """Makes arrays whose shards lie apart in memory, as they do on real devices.

    The model keeps an array whole where it can, and a reshard or a gather would then be free.
    """
    layout = sharding.layout(value.shape)
    buffers = [read_only(value[index].copy()) for index in layout.indices]
    return lambda: rs.ShardedArray(sharding, layout, buffers=buffers)


@dataclass(frozen=True)
class Workload:
    """``job(devices, side)`` is the work on a square of ``side`` elements each way."""

    name: str
    group: str
    summary: str
    job: Callable[[int, int], Job]


def side_for(size: int, counts: Sequence[int]) -> int:
    """The side of the square nearest to ``size`` bytes that each of the device counts divides."""
    unit = math.lcm(*counts)
    return unit * max(round(math.sqrt(size / ITEMSIZE) / unit), 1)


def _case(
    sizes: Sequence[int],
    shape: tuple[int, ...],
    shardings: Sequence[Sharding],
    steps: tuple[Step, ...] = (),
    out: Sharding | None = None,
) -> Case:
    inputs = tuple(Operand(DTYPE, shape, each, "small") for each in shardings)
    return Case((mesh_of(sizes),), inputs, steps, out, jit=out is not None, family="bench")


def _place(devices: int, side: int) -> Job:
    case = _case([devices], (side, side), [_ROWS])
    return Job(case, lambda out, x: rs.device_put(x, out), "place")


def _gather(devices: int, side: int) -> Job:
    def gather(out: rs.NamedSharding, x: rs.ShardedArray) -> rs.ShardedArray:
        return rs.ShardedArray(out, x.layout, terms=[np.asarray(x)])

    return Job(_case([devices], (side, side), [_ROWS]), gather, "gather")


def _reshard(name: str, summary: str, source: Sharding, target: Sharding) -> Workload:
    def job(devices: int, side: int) -> Job:
        minor = 2 - devices % 2
        sizes = (devices // minor, minor) if "y" in source.axes else (devices,)
        start, end = (named(mesh_of(sizes), each) for each in (source, target))
        needed = rs.plan_reshard((side, side), start, end, DTYPE).bytes_received
        case = _case(sizes, (side, side), [source], out=target)
        factor = int(needed.max()) / (side * side * ITEMSIZE)
        return Job(case, lambda out, x: rs.reshard(x, out), bus_factor=factor)

    return Workload(f"reshard-{name}", "reshard", summary, job)


def _copied(blocks: Sequence[Array]) -> list[Array]:
    """A copy of each block. Devices that share a block share its copy."""
    copies = {key: block.copy() for key, block in {id(x): x for x in blocks}.items()}
    return [copies[id(block)] for block in blocks]


def _collective(op: str, summary: str, factor: Callable[[int], float], **given: Any) -> Workload:
    """As in nccl-tests, the size is that of one device's larger buffer, before or after."""
    out = _WHOLE if op in ("psum", "pmean", "pmax", "pmin") else _ROWS

    def job(devices: int, side: int) -> Job:
        options = dict(given)
        if op == "ppermute":
            options["perm"] = tuple((at, (at + 1) % devices) for at in range(devices))
        body = Body((Step(op, (0,), {"axes": ("x",), **options}),))
        step = Step("shard_map", (0,), {"body": body, "in_specs": (_ROWS,), "out_spec": out})
        shape = (side if op == "all_gather" else devices * side, side)
        region = Region(rs.make_mesh((devices,), ("x",)))

        def model(result: rs.NamedSharding, x: rs.ShardedArray) -> Any:
            # The kernel alone: a backend's time leaves out the tracing of per-device code too.
            blocks = KERNELS[op](buffers_of(x), **options)
            if op in _PASSED_ON:
                blocks = _copied(blocks)
            return region.join(blocks, result.spec, check=False)

        case = _case([devices], shape, [_ROWS], (step,), out)
        return Job(case, model, bus_factor=factor(devices))

    return Workload(op, "collective", summary, job)


def _matmul(name: str, summary: str, left: Sharding, right: Sharding, out: Sharding) -> Workload:
    step = Step("dot_general", (0, 1), {"dimension_numbers": (((1,), (0,)), ((), ()))})

    def model(result: rs.NamedSharding, a: rs.ShardedArray, b: rs.ShardedArray) -> Any:
        return rs.device_put(np.asarray(a) @ np.asarray(b), result)

    def job(devices: int, side: int) -> Job:
        case = _case([devices], (side, side), [left, right], (step,), out)
        return Job(case, model, flops=2 * side**3)

    return Workload(f"matmul-{name}", "matmul", summary, job)


def _all_but_own(devices: int) -> float:
    return (devices - 1) / devices


def _twice_round(devices: int) -> float:
    return 2 * _all_but_own(devices)


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("place", "host", "host to rows", _place),
        Workload("gather", "host", "rows to host", _gather),
        _reshard("columns", "rows to columns", _ROWS, _COLUMNS),
        _reshard("replicate", "rows to replicas", _ROWS, _WHOLE),
        _reshard("swap", "P(x,y) to P(y,x)", sharding_of("x", "y"), sharding_of("y", "x")),
        _collective("psum", "all-reduce: sum", _twice_round),
        _collective("pmean", "all-reduce: mean", _twice_round),
        _collective("pmax", "all-reduce: maximum", _twice_round),
        _collective("pmin", "all-reduce: minimum", _twice_round),
        _collective("all_gather", "all-gather", _all_but_own, tiled=True),
        _collective("psum_scatter", "reduce-scatter", _all_but_own, tiled=True),
        _collective(
            "all_to_all", "all-to-all", _all_but_own, split_axis=0, concat_axis=0, tiled=True
        ),
        _collective("ppermute", "send and receive round a ring", lambda _: 1),
        _collective("pbroadcast", "broadcast from the first device", lambda _: 1, source=0),
        _matmul("data", "batch split, weights replicated", _ROWS, _WHOLE, _ROWS),
        _matmul("tensor", "contraction split, then summed", _COLUMNS, _ROWS, _WHOLE),
        _matmul("fsdp", "batch and weights both split", _ROWS, _ROWS, _ROWS),
    )
}
