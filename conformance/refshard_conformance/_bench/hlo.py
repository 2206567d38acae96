"""The collectives of a compiled module in which each runs once, as those of a reshard do."""

from __future__ import annotations

from dataclasses import dataclass

from refshard import ShardingError
from refshard._internals import CallGraph, Exchanges, HloModule
from refshard_conformance._case.errors import SetupError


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


def hlo_collectives(text: str) -> list[HloCollective]:
    """The collectives in a module after partitioning, as from JAX's ``compiled.as_text()``.

    Raises `SetupError` unless each runs once, and the text settles how much it moves.
    `refshard.module_traffic` counts loops and branches too.
    """
    try:
        module = HloModule(text)
        exchanges = list(Exchanges(module))
        runs = CallGraph(module, (each.computation for each in exchanges)).runs if exchanges else {}
    except ShardingError as error:
        raise SetupError(error.message) from None
    for each in exchanges:
        if each.doubt:
            raise SetupError(each.doubt)
        if each.computation in runs and runs[each.computation].exact != 1:
            raise SetupError(
                f"a {each.kind} stands in a loop, a branch or a repeated call; "
                "refshard.module_traffic tells how often it runs"
            )
    return [HloCollective(c.kind, c.result, c.groups, c.received) for c in exchanges]
