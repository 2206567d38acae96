"""A backend that is always there to be asked: its worker is replaced when it fails or grows."""

from __future__ import annotations

import json
import os
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import refshard_backends
from refshard_backends import Description, Options, Question, Script
from refshard_backends._registry import known_backends
from refshard_backends._wire import PROTOCOL, Message, description_from_json, encode
from refshard_conformance._errors import SetupError
from refshard_conformance._expectation import Expectation
from refshard_conformance._judge import judge
from refshard_conformance._process import WorkerLost, WorkerProcess, nonsense
from refshard_conformance._verdict import Outcome, Verdict

_START_TIMEOUT = 180.0
_MEMORY_GROWTH = 2**30  # a worker that has grown by this much is replaced


class Stopped(Exception):
    """The session was stopped from another thread, so the case in flight has no verdict."""


@dataclass(frozen=True)
class Launch:
    """How to start a backend's worker, and how many seconds a case may take."""

    backend: str = "jax"
    python: str | None = None
    options: Options = field(default_factory=Options)
    timeout: float = 60.0

    @property
    def command(self) -> list[str]:
        worker = Path(refshard_backends.__file__).with_name("__main__.py")
        return [os.path.expanduser(self.python or sys.executable), str(worker)]

    @property
    def flags(self) -> list[str]:
        """The command-line flags that give this launch."""
        flags = ["--backend", self.backend, *(["--python", self.python] if self.python else [])]
        for name, value in vars(self.options).items():
            if value != getattr(Options(), name):
                flags += [f"--{name}", str(value)]
        return flags


class Session:
    """Asks one question at a time. Only `stop` may be called from another thread."""

    def __init__(self, launch: Launch) -> None:
        self.launch = launch
        self.history: list[Expectation] = []  # what the present worker has run, in order
        self._worker: WorkerProcess | None = None
        self._description: Description | None = None
        self._serial = 0
        self._memory_limit = 0
        self._lock = threading.Lock()
        self._stopped = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.retire()

    @property
    def description(self) -> Description:
        return self._description or self.start()

    def start(self) -> Description:
        """Starts a fresh worker. Raises `SetupError` if the backend is not to be had."""
        self.retire()
        launch = self.launch
        with self._lock:
            if self._stopped:
                raise Stopped
            self._worker = WorkerProcess(launch.command)
        hello = {"protocol": PROTOCOL, "backend": launch.backend, "options": launch.options}
        try:
            reply = self._exchange({"type": "start", **hello}, max(_START_TIMEOUT, launch.timeout))
            if reply.get("type") != "ready":
                raise ValueError(reply.get("message", "it did not say that it is ready"))
            if reply.get("protocol") != PROTOCOL:
                raise ValueError(f"it speaks protocol {reply.get('protocol')}, not {PROTOCOL}")
            self._description = description_from_json(reply["description"])
        except (WorkerLost, ValueError, LookupError, TypeError, AttributeError) as error:
            self.retire()
            log = error.outcome.log.strip().splitlines() if isinstance(error, WorkerLost) else []
            cause = " ".join(": ".join([str(error), *log[-1:]]).split())
            raise SetupError(f"cannot start backend {launch.backend}: {cause}") from None
        self._memory_limit = reply["memory"] + _MEMORY_GROWTH
        return self._description

    def retire(self) -> None:
        """Ends the worker. The next question starts another."""
        with self._lock:
            worker, self._worker, self.history = self._worker, None, []
        if worker is not None:
            worker.close()

    def stop(self) -> None:
        """Ends the worker for good; whoever is waiting for it gets `Stopped`."""
        with self._lock:
            self._stopped = True
            if self._worker is not None:
                self._worker.kill()

    def _exchange(self, request: Message, timeout: float) -> Message:
        if self._worker is None:
            raise Stopped
        self._serial += 1
        try:
            self._worker.send(encode({**request, "serial": self._serial}))
            line = self._worker.receive(timeout)
            try:
                reply = json.loads(line)
            except (ValueError, RecursionError):
                reply = None
            if not isinstance(reply, dict) or reply.get("serial") != self._serial:
                raise nonsense(f"it wrote {bytes(line[:80])!r}")
        except WorkerLost:
            self.retire()
            if self._stopped:
                raise Stopped from None
            raise
        if not isinstance(reply.get("memory"), int):
            reply["memory"] = 0
        return reply

    def ask(self, kind: str, timeout: float | None = None, **fields: Any) -> Message:
        """One request and its reply. Raises `WorkerLost` if there is none."""
        if self._worker is None:
            self.start()
        reply = self._exchange({"type": kind, **fields}, timeout or self.launch.timeout)
        if reply["memory"] > self._memory_limit:
            self.retire()
        return reply

    def run(self, expectation: Expectation, timeout: float | None = None) -> Outcome:
        """Runs a case once, and judges the reply."""
        if missing := expectation.missing_from(self.description):
            diagnosis = f"the backend does not declare {', '.join(missing)}"
            return Outcome(Verdict.UNSUPPORTED, missing[0], diagnosis)
        try:
            reply = self.ask("run", timeout, question=expectation.case.question)
        except WorkerLost as lost:
            return lost.outcome
        if self._worker is not None:
            self.history.append(expectation)
        try:
            return judge(expectation, reply, self.description)
        except ValueError as error:
            self.retire()
            return nonsense(str(error)).outcome

    def script(self, question: Question) -> Script | None:
        """The backend's standalone script for a question, if it can write one."""
        try:
            script = self.ask("script", question=question).get("script")
        except WorkerLost:
            return None
        return Script(**script) if isinstance(script, dict) else None


def probe_backends(launch: Launch) -> Iterator[tuple[str, Description | SetupError]]:
    """Starts each known backend in turn, and gives its description or why it is not to be had."""
    for name in known_backends():
        with Session(replace(launch, backend=name)) as session:
            try:
                found: Description | SetupError = session.description
            except SetupError as error:
                found = error
        yield name, found
