"""The collectives of an HLO module, and the bytes that one run of each brings to each device."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache

from refshard._core.dtype_names import itemsize
from refshard._notation.hlo import parse_replica_groups
from refshard._notation.hlo_calls import Bounds
from refshard._notation.hlo_module import (
    Computation,
    HloModule,
    Instruction,
    bracketed,
    malformed,
    number_after,
)
from refshard._notation.scanner import shortened
from refshard._notation.values import parse_hlo_shape

Groups = tuple[tuple[int, ...], ...]

# What a device receives, from its result's bytes, its group's size and its place in the group.
_RECEIVED: dict[str, Callable[[int, int, int], int]] = {
    "all-gather": lambda size, n, _: size * (n - 1) // n,
    "all-to-all": lambda size, n, _: size * (n - 1) // n,
    "reduce-scatter": lambda size, n, _: size * (n - 1),
    "all-reduce": lambda size, n, _: -(-2 * size * (n - 1) // n),  # as a ring
    "collective-broadcast": lambda size, _, at: size if at > 0 else 0,
    "collective-permute": lambda size, _, at: size if at > 0 else 0,
    "recv": lambda size, _, at: size if at > 0 else 0,
    "ragged-all-to-all": lambda size, _, __: size,  # at most: the data says how much
}
KINDS = (*_RECEIVED, "custom-call")
PAIRED_KINDS = ("collective-permute", "recv")
_MAY_LIST_REPLICAS = ("all-gather", "all-reduce", "reduce-scatter")
_MOST_DEVICES = 2**20

_GROUPS = re.compile(r"replica_groups=(.*?)(?=,\s*+(?!device_ids)\w++=|$)")
_PAIRS = re.compile(r'source_target_pairs="?(\{(?:[\s,]*+\{[0-9,\s]*+\})*+\s*+\})')
_ARRAY = re.compile(r"\b[a-z]\w*+\[[^\[\]]*+\]")
_COMMUNICATES = re.compile(r"has_communication\W{1,12}true")
# A permute of only some slices of its operand, or in only some turns of a pipelined loop.
_PARTIAL = re.compile(r"slice_sizes=|_xla_send_recv_validation=")


@dataclass(frozen=True, eq=False)
class Exchange:
    """One run of a collective. Devices are numbered by their position in the mesh.

    ``received`` is for each device. It is only an upper limit if ``bytes``, their sum, is inexact,
    and ``doubt`` then says why. The groups of a permute or a recv are senders with receivers.
    """

    computation: Computation
    instruction: Instruction
    kind: str
    results: tuple[str, ...]
    groups: Groups
    received: tuple[int, ...]
    bytes: Bounds
    doubt: str | None

    @property
    def result(self) -> str:
        alike = len(self.results) > 1 and len(set(self.results)) == 1
        return f"{len(self.results)} x {self.results[0]}" if alike else ", ".join(self.results)


def arrays_of(shape: str) -> list[str]:
    """The arrays of a shape, without their layouts: ``["f32[4,8]"]``."""
    return _ARRAY.findall(shape)


@lru_cache
def elements_of(array: str) -> int | None:
    (written,) = parse_hlo_shape(array)
    return None if written.shape is None else math.prod(written.shape)


@lru_cache
def _bytes_of(array: str) -> int | None:
    ((shape, dtype),) = parse_hlo_shape(array)
    return None if shape is None or dtype is None else math.prod(shape) * itemsize(dtype)


def _kind(instruction: Instruction) -> str | None:
    """None for what moves nothing between devices. Bytes count where they arrive: not at a send."""
    kind = instruction.opcode.removesuffix("-start")
    if kind == "custom-call":
        return kind if _COMMUNICATES.search(instruction.rest) else None
    if kind == "recv":
        return None if "is_host_transfer=true" in instruction.code else kind
    # A collective newer than this table is listed too, with unknown bytes.
    is_newer = kind.startswith(("all-", "collective-")) and not kind.endswith(("-done", "-update"))
    return kind if kind in _RECEIVED or is_newer else None


def _results(instruction: Instruction) -> list[str]:
    shape, opcode = instruction.shape, instruction.opcode
    if not shape.startswith("("):
        return arrays_of(shape)
    if opcode == "recv":  # the data, then a context and a token
        return arrays_of("".join(bracketed(shape)[0][:1]))
    if opcode.endswith("-start") and opcode != "all-reduce-start":  # operands, results, contexts
        return arrays_of("".join(bracketed(shape)[0][1:2]))
    return arrays_of(shape)


def _repeats(module: HloModule, found: list[tuple[Computation, Instruction, str]]) -> set[int]:
    """Which of ``found`` only carry on a collective that another has begun.

    For a TPU, XLA spreads a collective over several fusions, and prints it in each.
    """

    @cache
    def holds(computation: Computation, target: str) -> bool:
        calls = (each for each in computation.instructions.values() if each.opcode == "custom-call")
        return any(f'custom_call_target="{target}"' in each.rest for each in calls)

    begun, later = set(), []
    for at, (computation, instruction, kind) in enumerate(found):
        if computation is module.entry:
            continue
        channel = kind, instruction.number("channel_id")
        if holds(computation, "AsyncCollectiveStart"):
            begun.add(channel)
        elif holds(computation, "AsyncCollectiveDone") or computation.name.startswith(
            "async_collective_fusion"
        ):
            later.append((at, channel))
    return {at for at, channel in later if channel in begun}


class Exchanges:
    """The collectives of a module, in the order of its text.

    ``devices`` is for a module whose header does not say how many it runs on, as in older dumps.
    Failing that, the groups tell.
    """

    def __init__(self, module: HloModule, devices: int | None = None) -> None:
        found = [
            (computation, instruction, kind)
            for computation in module.computations.values()
            for instruction in computation.instructions.values()
            if (kind := _kind(instruction))
        ]
        repeats = _repeats(module, found)
        # A module has few distinct groups and sizes, and each may list thousands of devices.
        self._read_groups = cache(parse_replica_groups)
        self._groups = cache(self._groups_of)
        self._received = cache(self._received_by)
        written = [_written_groups(instruction, kind) for _, instruction, kind in found]
        partitions = number_after("num_partitions", module.header)
        replicas = number_after("replica_count", module.header)
        self._is_stated = bool(partitions or replicas)
        if not self._is_stated:
            listed = (group for text in set(written) if text for group in self._read_groups(text))
            partitions = devices or 1 + max((max(group, default=0) for group in listed), default=0)
            if found and partitions == 1 and not devices:
                raise malformed("the module does not say how many devices it runs on; give a mesh")
        self._partitions, self._replicas = partitions or 1, replicas or 1
        self.devices = self._partitions * self._replicas
        if self.devices > _MOST_DEVICES:
            raise malformed(f"{self.devices:,} devices are past the limit of {_MOST_DEVICES:,}")
        self.written_groups = list(dict.fromkeys(filter(None, written)))
        self._found = [
            self._exchange(*each, written[at]) for at, each in enumerate(found) if at not in repeats
        ]

    def __iter__(self) -> Iterator[Exchange]:
        return iter(self._found)

    def _numbering(self, instruction: Instruction, kind: str) -> str:
        """What the numbers in a collective's groups stand for: XLA's four group modes."""
        code = instruction.code
        if "use_global_device_ids=true" in code or self._partitions == 1:
            return "devices"
        if self._replicas > 1 and "channel_id=" not in code:
            return "replicas"
        return "whole replicas" if kind in _MAY_LIST_REPLICAS else "partitions"

    def _groups_of(self, written: str | None, numbering: str, are_pairs: bool) -> Groups:
        groups = self._read_groups(written) if written else []
        partitions, replicas = range(self._partitions), range(self._replicas)
        if numbering == "whole replicas" and self._replicas == 1:
            # The only replica is 0, so other numbers are those of replicas that went unstated.
            numbering = "devices"
            groups = [] if self._is_stated or groups == [[0]] else groups
        if numbering == "devices":
            count = self.devices
        else:
            count = len(partitions if numbering == "partitions" else replicas)
        if any(number >= count for group in groups for number in group):
            raise malformed(f"a collective names more devices than the module's {self.devices}")
        if not groups and not (are_pairs and written):
            groups = [list(range(count))]
        stride = len(partitions)
        if numbering == "partitions":
            groups = [[r * stride + p for p in group] for r in replicas for group in groups]
        elif numbering == "replicas":
            groups = [[r * stride + p for r in group] for p in partitions for group in groups]
        elif numbering == "whole replicas":
            groups = [[r * stride + p for p in partitions for r in group] for group in groups]
        return tuple(map(tuple, groups))

    def _received_by(
        self, kind: str, size: int, scatters: bool, grouping: tuple[str | None, str, bool]
    ) -> tuple[tuple[int, ...], int]:
        received = [0] * self.devices
        for group in self._groups(*grouping):
            if len(set(group)) > 1:  # a device that sends to itself receives nothing
                kept = -(-size // len(group)) if scatters else size
                for at, device in enumerate(group):
                    received[device] += _RECEIVED[kind](kept, len(group), at)
        return tuple(received), sum(received)

    def _exchange(
        self, computation: Computation, instruction: Instruction, kind: str, written: str | None
    ) -> Exchange:
        results = _results(instruction)
        sizes = [_bytes_of(array) for array in results]
        size = sum(filter(None, sizes))
        # For a TPU, XLA writes a reduce-scatter as a fusion of an all-reduce and a slice.
        scatters = kind == "all-reduce" and computation.name.startswith("all-reduce-scatter")
        if scatters:
            kind, results = "reduce-scatter", arrays_of(computation.root.shape)
        grouping = written, self._numbering(instruction, kind), kind in PAIRED_KINDS
        doubt = None
        if kind not in _RECEIVED or None in sizes or not sizes:
            received, limits = self._received("all-gather", 0, False, grouping)[0], Bounds(0, None)
            doubt = f"cannot tell the size of what a {kind} moves"
        else:
            unpaired = kind == "recv" and written is None  # then any device may receive it all
            counted_as = "ragged-all-to-all" if unpaired else kind
            received, total = self._received(counted_as, size, scatters, grouping)
            if counted_as == "ragged-all-to-all" or _PARTIAL.search(instruction.code):
                doubt = f"the bytes of a {kind} cannot be told from the program"
            elif dynamic := next((array for array in results if "<=" in array), None):
                doubt = f"cannot tell the size of {dynamic} in a {kind}"
            limits = Bounds(0 if doubt else total, total)
        groups = self._groups(*grouping)
        return Exchange(
            computation, instruction, kind, tuple(results), groups, received, limits, doubt
        )


def _written_groups(instruction: Instruction, kind: str) -> str | None:
    if kind not in PAIRED_KINDS:
        groups = _GROUPS.search(instruction.code)
        return groups[1].strip() if groups else None
    pairs = _PAIRS.search(instruction.rest if kind == "recv" else instruction.code)
    if pairs is None and kind != "recv":
        raise malformed(f"%{shortened(instruction.name)}, a {kind}, has no source_target_pairs")
    return pairs[1] if pairs else None
