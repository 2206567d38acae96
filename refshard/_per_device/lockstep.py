"""Per-device code in lock step: all devices reach the same collective, or the run is refused."""

from __future__ import annotations

import inspect
import math
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any, NamedTuple

from refshard._core.dtypes import Array, as_array
from refshard._core.errors import ShardingError, listing, plural, wrong_type
from refshard._core.mesh import Mesh
from refshard._core.tree import Path, leaves_by_path, path_text
from refshard._per_device.baton import Relay, Returned
from refshard._per_device.collectives import CollectiveCall, Grid, apply, groups_of
from refshard._per_device.loans import shared_by
from refshard._per_device.trace import CollectiveRecord, open_traces

MAX_RUN_DEVICES = 4096

Blocks = dict[Path, list[Array]]
"""For each leaf of a pytree, the block of each device."""


class DisagreementError(ShardingError):
    """Devices do not run the same collectives on the same types, or return different types."""


def check_run_size(count: int) -> None:
    if count > MAX_RUN_DEVICES:
        raise ShardingError(
            "LIMIT-3",
            f"running a function on {count:,} devices is past the limit of {MAX_RUN_DEVICES:,}; "
            "use a smaller mesh, or make fewer axes manual",
        )


@dataclass(frozen=True)
class Request:
    """What a device hands in at a collective, with the ``source`` line of its call.

    A device that is running a nested map hands in the blocks of all that map's points, whose
    axes are ``inner``.
    """

    collective: CollectiveCall
    operands: Blocks
    source: str
    inner: Grid = ()


def _types(blocks: Blocks) -> dict[Path, Any]:
    return {path: (each[0].dtype, each[0].shape) for path, each in blocks.items()}


def _types_text(blocks: Blocks) -> str:
    leaves = [
        f"{path_text(path)}{'=' if path else ''}{dtype}{list(shape)}"
        for path, (dtype, shape) in _types(blocks).items()
    ]
    return ", ".join(leaves) or "nothing"


def _merged(parts: Sequence[Blocks]) -> Blocks:
    return {path: [block for part in parts for block in part[path]] for path in parts[0]}


def own_block(leaf: Any) -> Array:
    if (shared := shared_by(leaf)) is not None:
        return shared
    block = as_array(leaf)
    if block.dtype.kind in "OSU":
        raise wrong_type("what a device sends or returns", "arrays or numbers", leaf)
    return block.copy()


def own_blocks(tree: Any) -> Blocks:
    """What a device sends or returns, copied if the next device could overwrite it."""
    return {path: [own_block(leaf)] for path, leaf in leaves_by_path(tree).items()}


def caller_line() -> str:
    """The file and line from which user code called into this package."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") in ("refshard", __package__):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _definition(function: Any) -> str:
    function = inspect.unwrap(getattr(function, "func", function))
    code = getattr(function, "__code__", None)
    return f"{code.co_name}, {code.co_filename}:{code.co_firstlineno}" if code else "the function"


class Seat(NamedTuple):
    """Which device the calling thread plays: point number ``point`` of a run's own axes."""

    run: Run
    point: int

    @property
    def coordinates(self) -> tuple[int, ...]:
        """Its coordinates on the run's whole grid, outer axes first."""
        own, rest = [], self.point
        for _, size in reversed(self.run.axes):
            rest, coordinate = divmod(rest, size)
            own.append(coordinate)
        outer = self.run.parent.coordinates if self.run.parent else ()
        return (*outer, *reversed(own))

    def exchange(self, request: Request) -> Blocks:
        """Waits for the other devices, and returns this one's results, read-only if shared."""
        self.run.relay.pause(self.point, request)
        if isinstance(answer := self.run.answer, Exception):
            raise answer
        count = math.prod(size for _, size in request.inner)
        start = self.point * count
        return {path: blocks[start : start + count] for path, blocks in answer.items()}


current_seat: ContextVar[Seat | None] = ContextVar("refshard_seat", default=None)


class Run:
    """One call of ``function`` at each point of ``axes``, on the devices ``device_ids``."""

    def __init__(
        self, mesh: Mesh, axes: Grid, device_ids: Sequence[int], function: Callable[..., Any]
    ) -> None:
        self.mesh, self.axes, self._device_ids, self._function = mesh, axes, device_ids, function
        self.parent = current_seat.get()
        self.grid: Grid = (*self.parent.run.grid, *axes) if self.parent else axes
        check_run_size(math.prod(size for _, size in self.grid))
        self.answer: Blocks | Exception = {}
        self._normalised: dict[int, tuple[Any, Any]] = {}

    def once(self, normalise: Callable[[Any], Any], argument: Any) -> Any:
        """``normalise(argument)``, shared by the devices that pass that same object in a round.

        A ``perm`` has an entry for each device, so reading it on each would take quadratic time.
        """
        if id(argument) not in self._normalised:
            self._normalised[id(argument)] = argument, normalise(argument)
        return self._normalised[id(argument)][1]

    def __call__(self, call: Callable[[int], Any]) -> tuple[Any, Blocks]:
        """Runs ``call(point)``, which calls the function with that point's arguments.

        Returns the first device's output, and every device's blocks. Each block is let go as soon
        as it has served, since a copy into fresh memory is several times slower.
        """

        def work(point: int) -> Any:
            current_seat.set(Seat(self, point))
            output = call(point)
            return None if point else output, own_blocks(output)

        self.relay = Relay(len(self._device_ids), work, self._name)
        last: Request | None = None
        with self.relay:
            while True:
                states = self.relay.round()
                self._normalised.clear()
                self._check_agreement(states, last)
                if isinstance(states[0], Returned):
                    return states[0].value[0], _merged([state.value[1] for state in states])
                last, self.answer = states[0], self._answer(states)

    def _answer(self, requests: Sequence[Request]) -> Blocks | Exception:
        operands = _merged([request.operands for request in requests])
        for request in requests:
            request.operands.clear()
        whole = replace(requests[0], operands=operands, inner=self.axes + requests[0].inner)
        try:
            return (self.parent.exchange if self.parent else self._compute)(whole)
        except ShardingError as error:  # the first device raises it, from the line at fault
            return error.with_traceback(None)

    def _name(self, point: int) -> str:
        if self.parent:
            return f"device {point} of the nested map"
        where = zip(self.axes, Seat(self, point).coordinates, strict=True)
        coordinates = ", ".join(f"{name}={index}" for (name, _), index in where)
        return f"device {self._device_ids[point]} ({coordinates})"

    def _compute(self, request: Request) -> Blocks:
        collective, operands, grid = request.collective, request.operands, request.inner
        results: Blocks
        if collective.name == "ragged_all_to_all":  # the one collective with several operands
            results = {(): apply(grid, collective, *operands.values())}
        else:
            results = {path: apply(grid, collective, blocks) for path, blocks in operands.items()}
        for trace in open_traces.get():
            trace.append(self._record(request, results))
        return results

    def _record(self, request: Request, results: Blocks) -> CollectiveRecord:
        grid, mesh = request.inner, self.mesh
        names = [name for name, _ in grid]
        if len(set(names)) == len(names) and set(grid) <= set(mesh.shape_tuple):
            grid, ids = mesh.shape_tuple, mesh.device_ids.ravel().tolist()
        else:  # a nested pmap adds axes to the mesh, and its devices are numbered row-major
            ids = list(range(math.prod(size for _, size in grid)))
        groups = groups_of(grid, request.collective)
        return CollectiveRecord(
            request.collective.name,
            request.collective.axes,
            tuple(tuple(ids[point] for point in group) for group in groups),
            sum(blocks[0].nbytes for blocks in request.operands.values()),
            sum(blocks[0].nbytes for blocks in results.values()),
            request.source,
        )

    def _check_agreement(self, states: Sequence[Request | Returned], last: Request | None) -> None:
        first = _signature(states[0])
        if all(_signature(state) == first for state in states[1:]):
            return
        parties: dict[str, list[int]] = {}
        for device, state in zip(self._device_ids, states, strict=True):
            parties.setdefault(self._doing(state, last), []).append(device)
        lines = [
            f"  {plural(len(devices), 'device')} {listing(devices)}: {doing}"
            for doing, devices in list(parties.items())[:8]
        ]
        if len(parties) > len(lines):
            lines.append(f"  and {len(parties) - len(lines)} more")
        raise DisagreementError(
            "SMAP-9",
            "\n".join(
                [
                    "the devices disagree about what comes next:",
                    *lines,
                    "all must call the same collectives in the same order, and return, with the "
                    "same arguments, shapes and dtypes",
                ]
            ),
        )

    def _doing(self, state: Request | Returned, last: Request | None) -> str:
        if isinstance(state, Request):
            return f"{state.collective} of {_types_text(state.operands)} at {state.source}"
        since = f", after {last.collective.name} at {last.source}" if last else ""
        returned = _types_text(state.value[1])
        return f"returned {returned} from {_definition(self._function)}{since}"


def _signature(state: Request | Returned) -> tuple[Any, ...]:
    if isinstance(state, Returned):
        return (_types(state.value[1]),)
    return state.collective, state.inner, _types(state.operands)
