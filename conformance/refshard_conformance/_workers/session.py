"""A backend that is always there to be asked: its workers are replaced if one fails or grows."""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

from refshard_backends import Description, Question, Script
from refshard_backends._protocol.wire import (
    PROTOCOL,
    Message,
    description_from_json,
    script_from_json,
)
from refshard_backends._serve.registry import known_backends
from refshard_conformance._case.errors import SetupError
from refshard_conformance._expect.expectation import Expectation
from refshard_conformance._judge.incidents import broke_protocol
from refshard_conformance._judge.rulings import judge_incident, judge_joined, judge_undeclared
from refshard_conformance._judge.verdict import Outcome
from refshard_conformance._workers.group import MAX_PROCESSES, Group, join
from refshard_conformance._workers.launch import Launch, coordinator_of, worker_command
from refshard_conformance._workers.process import WorkerLost, WorkerReplaced

__all__ = ["Launch", "Session", "Stopped", "probe_backends"]

_START_TIMEOUT = 180.0
_MEMORY_GROWTH = 2**30  # a worker that has grown by this much is replaced
_COMPLAINT = re.compile(r"(error|exception|fatal|panic)\w*\b.*:", re.IGNORECASE)
_FINAL = ("error", "unsupported")  # replies after which no other process can change the verdict


class Stopped(Exception):
    """The session was stopped from another thread, so the case in flight has no verdict."""


def _agreed_description(replies: Sequence[Message], launch: Launch) -> Description:
    """What every process says of the backend. Raises `ValueError` if that will not do."""
    for reply in sorted(replies, key=lambda reply: reply["type"] == "ready"):
        if reply["type"] != "ready":
            raise ValueError(reply.get("message", "it did not say that it is ready"))
        if reply.get("protocol") != PROTOCOL:
            raise ValueError(f"it speaks protocol {reply.get('protocol')}, not {PROTOCOL}")
    first, *others = (description_from_json(reply["description"]) for reply in replies)
    for process, other in enumerate(others, 1):
        for name, value in vars(other).items():
            if value != getattr(first, name):
                raise ValueError(
                    f"processes 0 and {process} differ in their {name}: "
                    f"{getattr(first, name)!s:.100} and {value!s:.100}"
                )
    owners, options = len({device.process for device in first.devices}), launch.options
    if options.processes not in (None, owners):
        raise ValueError(f"it runs in {owners} process(es), not {options.processes}")
    if options.platform != "cpu" and first.platform == "cpu":  # cpu is also the default
        raise ValueError(f"it runs on cpu, not on {options.platform}")
    if options.mode not in ("", first.mode):
        raise ValueError(f"it has no mode {options.mode!r}")
    if len(launch.launchers) > len(replies):
        raise ValueError(
            f"{len(launch.launchers)} launchers are too many for {len(replies)} worker(s)"
        )
    return first


def _last_complaint(log: str) -> list[str]:
    """The last line that names an error, or else the last line, of what a worker printed."""
    lines = log.strip().splitlines()
    return ([line for line in lines if _COMPLAINT.search(line)] or lines)[-1:]


class Session:
    """Asks one question at a time. Only `stop` may be called from another thread.

    With ``respawn``, a worker that can fork replaces itself after a crash, which is quicker.
    """

    def __init__(
        self, launch: Launch, memory_growth: int = _MEMORY_GROWTH, *, respawn: bool = False
    ) -> None:
        self.launch = launch
        self._respawn = respawn
        self._renews = False  # whether the present worker is a fork that another can follow
        self._memory_growth = memory_growth
        self.history: list[Expectation] = []  # what the present worker has run, in order
        self._group: Group | None = None
        self._description: Description | None = None
        self._serial = 0
        self._memory_limit = 0
        self._lock = threading.Lock()
        self.stopped = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.retire()

    @property
    def description(self) -> Description:
        return self._description or self.start()

    def start(self) -> Description:
        """Starts fresh workers. Raises `SetupError` if the backend is not to be had."""
        self.retire()
        try:
            replies = self._greet()
            self._description = _agreed_description(replies, self.launch)
        except SetupError:
            self.retire()
            raise
        except (WorkerLost, ValueError, LookupError, TypeError, AttributeError) as error:
            self.retire()
            log = error.incident.log if isinstance(error, WorkerLost) else ""
            cause = " ".join(": ".join([str(error), *_last_complaint(log)]).split())
            raise SetupError(f"cannot start backend {self.launch.backend}: {cause}") from None
        self._renews = bool(replies[0].get("renews"))
        self._memory_limit = sum(reply["memory"] for reply in replies) + self._memory_growth
        return self._description

    @property
    def has_workers(self) -> bool:
        return self._group is not None

    def _spawn(self, process: int, processes: int) -> Group:
        with self._lock:
            if self.stopped:
                raise Stopped
            self._group = self._group or Group()
            self._group.add(worker_command(self.launch, process, processes))
            return self._group

    def _greet(self) -> list[Message]:
        """Starts one worker, and then the rest of the group if that one asks for a group."""
        launch, coordinator = self.launch, coordinator_of(self.launch)
        timeout = max(_START_TIMEOUT, launch.timeout)
        hello: Message = {"type": "start", "protocol": PROTOCOL, "backend": launch.backend}
        if self._respawn:
            hello["respawn"] = True
        group = self._spawn(0, 1)
        first = self._exchange([{**hello, "options": launch.options}], timeout)[0]
        if first["type"] != "group":
            return [first]
        size = first["processes"]
        if type(size) is not int or not 0 < size <= MAX_PROCESSES:
            raise ValueError(f"it asks for {size!r:.20} processes; the limit is {MAX_PROCESSES}")
        group.size, address = size, group.meeting_point(*coordinator)
        if first.get("forks") and not launch.launchers:  # one import serves all
            shares = [list(range(size))]
        else:
            shares = [[process] for process in range(size)]
        for process in range(1, len(shares)):
            self._spawn(process, size)
        if "host" in first and len(shares) == 1:
            hello["hosts"] = [first["host"]] * size
        elif "host" in first:  # the first request again, so that each says where it is
            asked = [{**hello, "options": launch.options, "process": at} for at in range(size)]
            replies = list(self._exchange(asked, timeout).values())
            if others := [reply for reply in replies if reply["type"] != "group"]:
                return others
            hello["hosts"] = [reply["host"] for reply in replies]
        hello["options"] = replace(launch.options, processes=size, coordinator=address)
        requests = [{**hello, "ranks": share} for share in shares]
        return list(self._exchange(requests, timeout).values())

    def retire(self) -> None:
        """Ends the workers. The next question starts others."""
        with self._lock:
            group, self._group, self.history = self._group, None, []
        if group is not None:
            group.close()

    def renew(self) -> None:
        """Has the next question go to a fresh worker: a fork, if one is to be had."""
        if self._renews and self._group is not None:
            with contextlib.suppress(WorkerLost):
                self._exchange([{"type": "renew"}], self.launch.timeout)
                self.retire()  # it has answered, and so lives on
        else:
            self.retire()

    def stop(self) -> None:
        """Ends the workers for good; whoever is waiting for them gets `Stopped`."""
        with self._lock:
            self.stopped = True
            if self._group is not None:
                self._group.kill()

    def _exchange(
        self, requests: Sequence[Message], timeout: float, final: Collection[str] = ()
    ) -> dict[int, Message]:
        if self._group is None:
            raise Stopped
        self._serial += 1
        numbered = [{**request, "serial": self._serial} for request in requests]
        try:
            return self._group.exchange(numbered, timeout, final)
        except WorkerReplaced:
            self.history = []
            raise
        except WorkerLost:
            self.retire()
            if self.stopped:
                raise Stopped from None
            raise

    def ask(
        self,
        kind: str,
        timeout: float | None = None,
        final: Collection[str] = _FINAL,
        **fields: Any,
    ) -> Message:
        """One request, and all processes' replies as one. Raises `WorkerLost` if there is none."""
        if self._group is None:
            self.start()
        size = self._group.size if self._group else 1
        replies = self._exchange([{"type": kind, **fields}], timeout or self.launch.timeout, final)
        try:
            reply = join(replies, size, self.description)
        except WorkerLost:
            self.retire()
            raise
        # Processes that parted ways may have left a collective half done.
        if reply["split"] or reply["memory"] > self._memory_limit:
            self.retire()
        return reply

    def run(self, expectation: Expectation, timeout: float | None = None) -> Outcome:
        """Runs a case once, and has the judge rule on what happened."""
        if missing := expectation.missing_from(self.description):
            return judge_undeclared(missing)
        final = _FINAL if expectation.may_refuse else (*_FINAL, "rejected")
        try:
            reply = self.ask("run", timeout, final, question=expectation.case.question)
        except WorkerLost as lost:
            return judge_incident(lost.incident)
        if self._group is not None:
            self.history.append(expectation)
        try:
            return judge_joined(expectation, reply, self.description)
        except ValueError as error:
            self.retire()
            return judge_incident(broke_protocol(error))

    def script(self, question: Question) -> Script | None:
        """The backend's standalone script for a question, if it can write one."""
        try:
            return script_from_json(self.ask("script", question=question).get("script"))
        except (WorkerLost, ValueError):
            return None


def probe_backends(launch: Launch) -> Iterator[tuple[str, Description | SetupError]]:
    """Starts each known backend in turn, and gives its description or why it is not to be had."""
    for name in known_backends():
        with Session(replace(launch, backend=name)) as session:
            try:
                found: Description | SetupError = session.description
            except SetupError as error:
                found = error
        yield name, found
