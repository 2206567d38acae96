"""The collectives of a compiled HLO module, and the bytes that each brings to each device."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

from refshard._internals import itemsize, parse_hlo_shape, parse_replica_groups
from refshard_conformance._case.errors import SetupError

# What a device receives, from its result's bytes, its group's size and its place in the group.
_RECEIVED: dict[str, Callable[[int, int, int], int]] = {
    "all-gather": lambda size, n, _: size * (n - 1) // n,
    "all-to-all": lambda size, n, _: size * (n - 1) // n,
    "reduce-scatter": lambda size, n, _: size * (n - 1),
    "all-reduce": lambda size, n, _: -(-2 * size * (n - 1) // n),  # as a ring
    "collective-broadcast": lambda size, _, at: size if at > 0 else 0,
    "collective-permute": lambda size, _, at: size if at > 0 else 0,
}
_UNCOUNTABLE = ("ragged-all-to-all", "recv")

_STRING = re.compile(r'"(?:[^"\\\n]|\\.)*+"')
_COMMENT = re.compile(r"/\*[^*\n]*+\*/")
_INSTRUCTION = re.compile(
    r"\s*+(?:ROOT )?[%\w.-]++ = (?P<shape>(?:[^=<]|<=)+?) "
    rf"(?P<kind>{'|'.join([*_RECEIVED, *_UNCOUNTABLE])})(?P<start>-start)?\((?P<rest>.*)"
)
_PAIRS = re.compile(r"source_target_pairs=(\{[^=]*\})")
_MOST_DEVICES = 2**20


@dataclass(frozen=True)
class HloCollective:
    """One instruction. ``result`` is its shape on a device, such as ``f32[4,8]``.

    Devices are numbered by their position in the mesh. A permute's ``groups`` are pairs of a
    sender and a receiver.
    """

    kind: str
    result: str
    groups: tuple[tuple[int, ...], ...]
    bytes_received: tuple[int, ...]


def _count(text: str, name: str) -> int:
    found = re.search(rf"^ *HloModule .*\b{name}=(\d{{1,9}})", text, re.M)
    return int(found[1]) if found else 1


def _results(found: re.Match[str]) -> list[tuple[str, int]]:
    """Each array that the instruction gives: its text and its bytes."""
    texts = re.findall(r"\w+\[[^\]]*\]", found["shape"])
    arrays = []
    for text, (shape, dtype) in zip(texts, parse_hlo_shape(found["shape"]), strict=True):
        if shape is None or dtype is None or "<=" in text:
            raise SetupError(f"cannot tell the size of {text} in a {found['kind']}")
        arrays.append((text, math.prod(shape) * itemsize(dtype)))
    if found["start"] and found["kind"] != "all-reduce":  # operands, results, then any context
        operands = re.sub(r"\[[^\]]*\]|\{[^}]*\}", "", found["rest"]).partition(")")[0]
        count = operands.count(",") + 1
        return arrays[count : 2 * count]
    return arrays


def _groups(kind: str, attributes: str, partitions: int, devices: int) -> list[list[int]]:
    if kind == "collective-permute":
        pairs = _PAIRS.search(attributes)
        if pairs is None:
            raise SetupError("a collective-permute has no source_target_pairs")
        return parse_replica_groups(pairs[1])
    groups = parse_replica_groups(attributes) if "replica_groups=" in attributes else []
    # Without global ids these three list replicas, and every partition takes part.
    lists_replicas = kind in ("all-gather", "all-reduce", "reduce-scatter") and (
        "use_global_device_ids=true" not in attributes
    )
    return [list(range(devices))] if not groups or (lists_replicas and partitions > 1) else groups


def _collective(found: re.Match[str], partitions: int, devices: int) -> HloCollective:
    kind = found["kind"]
    if kind in _UNCOUNTABLE:
        raise SetupError(f"the bytes of a {kind} cannot be told from the program")
    results, groups = _results(found), _groups(kind, found["rest"], partitions, devices)
    if any(device >= devices for group in groups for device in group):
        raise SetupError(f"a {kind} names more devices than the module's {devices}")
    size, received = sum(size for _, size in results), [0] * devices
    for group in groups:
        if len(set(group)) > 1:  # a device that sends to itself receives nothing
            for at, device in enumerate(group):
                received[device] += _RECEIVED[kind](size, len(group), at)
    texts = [text for text, _ in results]
    alike = len(texts) > 1 and len(set(texts)) == 1
    result = f"{len(texts)} x {texts[0]}" if alike else ", ".join(texts)
    return HloCollective(kind, result, tuple(map(tuple, groups)), tuple(received))


def hlo_collectives(text: str) -> list[HloCollective]:
    """The collectives in a module after partitioning, as from JAX's ``compiled.as_text()``.

    Raises `SetupError` if the text does not settle how often one runs, or how much it moves.
    """
    text = _COMMENT.sub("", _STRING.sub('""', text.removeprefix("\ufeff")))
    if not re.search(r"^ *HloModule ", text, re.M):
        raise SetupError("the text is no HLO module; give that of a compiled program")
    partitions, replicas = _count(text, "num_partitions"), _count(text, "replica_count")
    if min(partitions, replicas) > 1 or partitions * replicas > _MOST_DEVICES:
        raise SetupError(f"cannot count for {replicas} replicas of {partitions} partitions")
    branches = re.search(r" (?:while|conditional|call)\(", text)
    collectives, in_entry = [], False
    for line in text.splitlines():
        if line.rstrip().endswith("{"):
            in_entry = line.lstrip().startswith("ENTRY ")
        elif found := _INSTRUCTION.match(line):
            if branches and not in_entry:
                raise SetupError(
                    f"a {found['kind']} may stand in a loop, a branch or a call, so the text "
                    "does not say how often it runs"
                )
            collectives.append(_collective(found, partitions, partitions * replicas))
    return collectives
