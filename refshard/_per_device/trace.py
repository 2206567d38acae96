"""A record of the collectives that per-device code runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from refshard._core.errors import listing
from refshard._core.mesh import AxisName


@dataclass(frozen=True)
class CollectiveRecord:
    """One collective that every device ran.

    ``groups`` lists device ids, each group in its own order. The byte counts are those of one
    device's operands and results. ``source`` is the file and line of the first device's call.
    """

    name: str
    axes: tuple[AxisName, ...]
    groups: tuple[tuple[int, ...], ...]
    operand_bytes: int
    result_bytes: int
    source: str

    def __str__(self) -> str:
        groups = " ".join(f"[{listing(group)}]" for group in self.groups[:4])
        more = f" and {len(self.groups) - 4} more" if len(self.groups) > 4 else ""
        return (
            f"{self.name} over {listing(self.axes)}: {self.operand_bytes:,} bytes in and "
            f"{self.result_bytes:,} out per device, groups {groups}{more} ({self.source})"
        )


class CollectiveTrace(list[CollectiveRecord]):
    """The records in the order run. It prints one a line."""

    def __str__(self) -> str:
        return "\n".join(map(str, self)) or "no collectives"


open_traces: ContextVar[tuple[CollectiveTrace, ...]] = ContextVar("refshard_traces", default=())


@contextmanager
def trace_collectives() -> Iterator[CollectiveTrace]:
    """Records the collectives of each `shard_map` and `pmap` that this thread calls inside."""
    trace = CollectiveTrace()
    token = open_traces.set((*open_traces.get(), trace))
    try:
        yield trace
    finally:
        open_traces.reset(token)
