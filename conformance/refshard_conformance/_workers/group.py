"""The processes of one backend. All get every request, and their replies are joined into one."""

from __future__ import annotations

import json
import random
import selectors
import socket
import threading
import time
from collections.abc import Collection, Mapping, Sequence

from refshard_backends import Description
from refshard_backends._protocol.wire import Message, encode
from refshard_conformance._judge.incidents import Disagreed, TimedOut, broke_protocol
from refshard_conformance._judge.judge import signature_of
from refshard_conformance._workers.process import LOG_SHOWN, WorkerLost, WorkerProcess

MAX_PROCESSES = 1024

# Once one process has failed, the others may wait for it for ever. The verdict no longer depends
# on them, and this is only the time in which they can spare the group a restart.
_GRACE = 2.0
# When processes reply differently, the first of these types counts.
_PRECEDENCE = ("unavailable", "error", "unsupported", "rejected")

_leased: set[int] = set()
_leasing = threading.Lock()


def _lease_port(host: str | None, first: int | None) -> int:
    """A port that no other group of this runner has. On another host it may yet be in use."""
    if first is None and host is None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            first = free.getsockname()[1]
    port = first or random.SystemRandom().randrange(20000, 30000)
    with _leasing:
        while port in _leased:
            port += 1
        _leased.add(port)
    return port


def _named(processes: Collection[int]) -> str:
    noun = "processes" if len(processes) > 1 else "process"
    return f"{noun} {', '.join(map(str, sorted(processes)))}"


def _nonsense(what: str) -> WorkerLost:
    return WorkerLost(broke_protocol(what))


class Group:
    """Workers that stand or fall together. One worker may speak for several processes."""

    def __init__(self) -> None:
        self.size = 1  # the number of processes, and so of replies to a request
        self._workers: list[WorkerProcess] = []
        self._port: int | None = None

    def add(self, command: Sequence[str]) -> None:
        self._workers.append(WorkerProcess(command))

    def meeting_point(self, host: str | None, port: int | None) -> str:
        """The address on which process 0 is to listen."""
        self._port = _lease_port(host, port)
        return f"{host or '127.0.0.1'}:{self._port}"

    def kill(self) -> None:
        """Any thread may call this."""
        for worker in self._workers:
            worker.kill()

    def close(self) -> None:
        if self.size > 1 and len(self._workers) == 1:  # it forked the other processes
            self._workers[0].terminate()
        self.kill()
        for worker in self._workers:
            worker.close()
        _leased.discard(self._port)

    def exchange(
        self, requests: Sequence[Message], timeout: float, final: Collection[str]
    ) -> dict[int, Message]:
        """Sends each worker its request (or all the same one), and returns the replies by process.

        After a reply of a ``final`` type, the other processes are not waited for, and their
        replies may be missing. Raises `WorkerLost`.
        """
        lines = [encode(request) for request in requests]
        replies: dict[int, Message] = {}
        deadline, decided = time.monotonic() + timeout, False
        with selectors.DefaultSelector() as selector:
            for number, worker in enumerate(self._workers):
                worker.send(lines[number % len(lines)], selector)
            while len(replies) < self.size and (left := deadline - time.monotonic()) > 0:
                ready = {key.fd for key, _ in selector.select(min(left, 0.2))}
                for number, worker in enumerate(self._workers):
                    for line in worker.receive(ready, selector):
                        reply = self._parse(line, requests[0]["serial"])
                        process = reply.get("process", number)
                        if process not in range(self.size) or process in replies:
                            raise _nonsense(f"an extra reply from process {process!r:.20}")
                        replies[process] = reply | {"printed": worker.log[-LOG_SHOWN:]}
                        if reply["type"] == "unavailable":  # it may now exit, which is no crash
                            return replies
                        if reply["type"] in final:
                            deadline, decided = min(deadline, time.monotonic() + _GRACE), True
        if len(replies) < self.size and not decided:
            raise self._timeout(replies, timeout)
        return dict(sorted(replies.items()))

    def _parse(self, line: bytes, serial: int) -> Message:
        try:
            reply = json.loads(line)
        except (ValueError, RecursionError):
            reply = None
        if not isinstance(reply, dict):
            raise _nonsense(f"it wrote {line[:80]!r}, not a JSON object; logs go to standard error")
        if reply.get("serial") != serial:
            raise _nonsense(f"the reply to request {serial} lacks that `serial`: {line[:80]!r}")
        if not isinstance(reply.get("memory"), int):
            reply["memory"] = 0
        return reply | {"type": str(reply.get("type"))}

    def _timeout(self, replies: Mapping[int, Message], timeout: float) -> WorkerLost:
        silent = "the worker" if self.size == 1 else _named(set(range(self.size)) - set(replies))
        account = f"{silent} gave no answer within {timeout:g} s"
        for process, reply in replies.items():
            if reply["type"] == "rejected":
                account += f", after process {process} refused: {reply.get('message')}"
                break
        log = "\n".join(worker.log for worker in self._workers)[-LOG_SHOWN:]
        return WorkerLost(TimedOut(account, log))


def _joined_answer(replies: Mapping[int, Message], backend: Description) -> Message:
    """All processes' shards, each as it was sent, and the facts on which they must agree."""
    owners = dict(enumerate(device.process for device in backend.devices))
    shards: list[Message] = []
    facts: Message = {}
    try:
        for process, reply in replies.items():
            for shard in reply.get("shards") or ():
                if owners.get(at := shard["device"], process) != process:
                    account = f"process {process} reports device {at} of process {owners[at]}"
                    raise WorkerLost(Disagreed(account, about="devices", device=at))
                shards.append(shard)
            for name, fact in (reply.get("facts") or {}).items():
                if facts.setdefault(name, fact) != fact:
                    account = f"process {process} gives {name} as {fact}, another {facts[name]}"
                    raise WorkerLost(Disagreed(account, about=name))
    except (LookupError, TypeError, AttributeError) as error:
        raise _nonsense(f"{type(error).__name__}: {error}") from None
    return {"type": "answer", "shards": shards, "facts": facts}


def _joined_timing(replies: Mapping[int, Message], backend: Description) -> Message:
    """A run takes as long as its slowest process."""
    every = list(replies.values())
    try:
        times = {
            "runs": list(map(max, zip(*(reply["runs"] for reply in every), strict=True))),
            "first": max(reply["first"] for reply in every),
            "compile": max(reply.get("compile") or 0 for reply in every) or None,
        }
    except (LookupError, TypeError, ValueError) as error:
        raise _nonsense(f"{type(error).__name__}: {error}") from None
    return replies[0] | times | {"shards": _joined_answer(replies, backend)["shards"]}


def _signature(reply: Message) -> str:
    return signature_of(str(reply.get("message", "")))


def join(replies: Mapping[int, Message], size: int, backend: Description | None) -> Message:
    """The group's reply. If its processes parted ways, ``split`` says how.

    A process that answers with nothing has no device in the case, and does not count as parting.
    """
    if size == 1:
        return replies[0] | {"split": ""}
    memory = {"memory": sum(reply["memory"] for reply in replies.values()), "split": ""}
    kinds = {reply["type"] for reply in replies.values()}
    if kinds == {"answer"} and backend is not None:
        return _joined_answer(replies, backend) | memory
    if kinds == {"timing"} and backend is not None:
        return _joined_timing(replies, backend) | memory
    kind = next((each for each in _PRECEDENCE if each in kinds), None)
    if kind is None:
        if len(kinds) > 1:
            raise _nonsense(f"its processes replied {' and '.join(sorted(kinds))}")
        return replies[0] | memory

    first = next(reply for reply in replies.values() if reply["type"] == kind)
    ways: dict[str, list[int]] = {}
    for process in range(size):
        reply = replies.get(process)
        if reply is None:
            way = "no reply"
        elif reply["type"] == "answer" and not (reply.get("shards") or reply.get("facts")):
            continue
        elif reply["type"] == "error" and _signature(reply) != _signature(first):
            way = "another error"
        else:
            way = reply["type"]
        ways.setdefault(way, []).append(process)
    split = "; ".join(f"{_named(processes)}: {way}" for way, processes in ways.items())
    return first | memory | {"split": split if len(ways) > 1 else ""}
