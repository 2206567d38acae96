"""The worker: serves one backend over standard input and output."""

from __future__ import annotations

import importlib
import json
import os
import resource
import signal
import sys
import traceback
from collections.abc import Callable
from typing import BinaryIO

from refshard_backends._protocol.backend import Answer, Backend, Rejected, Unavailable, Unsupported
from refshard_backends._protocol.compiler import REQUESTS
from refshard_backends._protocol.timing import Schedule
from refshard_backends._protocol.wire import (
    PROTOCOL,
    Message,
    encode,
    options_from_json,
    question_from_json,
    to_json,
)
from refshard_backends._serve.blame import foreign_traceback, own_mistake
from refshard_backends._serve.check import server_of
from refshard_backends._serve.compiler import serve_compiler
from refshard_backends._serve.environment import described, in_environment
from refshard_backends._serve.hosts import placed, this_host
from refshard_backends._serve.library import serve_library
from refshard_backends._serve.ranks import Turns, fork_ranks
from refshard_backends._serve.registry import load_backend
from refshard_backends._serve.successors import fork_successors
from refshard_backends._serve.timing import time_question
from refshard_backends._serve.watchdog import end_with_runner


def _take_streams() -> tuple[BinaryIO, BinaryIO]:
    """Keeps the pipes for the protocol. Whatever the framework prints goes to standard error."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr  # which keeps no line back, so that a crash loses none
    return requests, replies


def _memory() -> int:
    """Resident bytes. On Linux the peak will not do: a child inherits its parent's."""
    try:
        with open("/proc/self/statm") as pages:
            return int(pages.read().split()[1]) * resource.getpagesize()
    except OSError:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _unavailable(error: Exception) -> Message:
    if isinstance(error, ModuleNotFoundError):
        message = (
            f"{error.name} is not installed for {sys.executable}; "
            "install it there, or name another interpreter with --python"
        )
    elif isinstance(error, Unavailable):
        message = str(error)
    else:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        ours = frame.filename == __file__ or frame.filename.startswith("<")
        place = "" if ours else f" (at {frame.filename}:{frame.lineno})"
        message = f"{type(error).__name__}: {error}{place}"
    return {"type": "unavailable", "message": message}


def _served(backend: Backend, request: Message) -> Message:
    kind = request["type"]
    if kind in REQUESTS:
        return serve_compiler(backend, request)
    if kind == "library":
        return serve_library(backend, request)
    if kind == "check":
        return server_of(backend).serve(request)
    if kind not in ("run", "script", "hlo", "time"):
        return {"type": "unavailable", "message": f"the worker knows no request {kind!r}"}
    question = question_from_json(request["question"])
    if kind == "script":
        return {"type": "script", "script": in_environment(backend.script(question))}
    if kind == "hlo":
        return {"type": "hlo", "hlo": backend.hlo(question)}
    if kind == "time":
        return time_question(backend, question, request["phase"], Schedule(**request["schedule"]))
    answer: object = backend.run(question)
    if not isinstance(answer, Answer):
        raise TypeError(f"run must return an Answer, not {type(answer).__name__}")
    return {"type": "answer", "shards": tuple(answer.shards), "facts": answer.facts}


def reply_to(backend: Backend, request: Message) -> Message:
    """The reply to one request, as JSON data. It raises nothing that the backend raised."""
    return reply_of(lambda: _served(backend, request))


def reply_of(serve: Callable[[], Message]) -> Message:
    """What ``serve`` returns, as JSON data; or the reply that stands for what it raises."""
    try:
        return dict(to_json(serve()))
    except Unsupported as error:
        return {"type": "unsupported", "limit": str(error)}
    except Exception as error:
        failed = {"type": "error", "message": f"{type(error).__name__}: {error}"}
        if mistake := own_mistake(error):
            return {**failed, "log": traceback.format_exc(), "ours": mistake}
        if isinstance(error, Rejected):
            return {"type": "rejected", "message": str(error)}
        return {**failed, "log": foreign_traceback(error)}


class _Worker:
    def __init__(self) -> None:
        self.requests, self.replies = _take_streams()
        self.request: Message = {}
        self.process = self.predecessors = 0
        self.renews = False
        self.turns = Turns()
        end_with_runner(self.replies)

    def receive(self) -> bool:
        line = self.requests.readline()
        self.request = json.loads(line) if line else {}
        return bool(line)

    def send(self, reply: Message) -> None:
        envelope = {"serial": self.request["serial"], "process": self.process}
        line = encode({**reply, **envelope, "memory": _memory()})
        with self.turns.take():
            self.replies.write(line)
            self.replies.flush()

    def start(self) -> Backend:
        self.process, *others = self.request.get("ranks", [self.request.get("process", 0)])
        if self.request["protocol"] != PROTOCOL:
            raise Unavailable(
                f"the worker speaks protocol {PROTOCOL}, not {self.request['protocol']}"
            )
        kind = load_backend(self.request["backend"])
        options = options_from_json(self.request["options"])
        forks = kind.forkable and sys.platform == "linux"
        if "ranks" not in self.request and (size := kind.group_size(options)) > 1:
            self.send({"type": "group", "processes": size, "forks": forks, "host": this_host()})
            if not self.receive():
                sys.exit()
            return self.start()
        if others:
            self.turns.share()
            self.process, self.requests = fork_ranks(self.request["ranks"], self.requests)
            if os.getpgrp() != os.getppid():  # or else it ends with its parent's process group
                end_with_runner(self.replies)
        if self.request.get("respawn") and "ranks" not in self.request and forks:
            for name in kind._late_imports:
                importlib.import_module(name)
            self.predecessors = fork_successors(self.requests, self.replies)
            self.renews = True
        return kind(placed(options, self.process, self.request.get("hosts", ())))


def serve() -> None:
    worker = _Worker()
    if not worker.receive():
        return
    try:
        backend = worker.start()
        if not worker.predecessors:
            ready = {"type": "ready", "protocol": PROTOCOL, "description": described(backend)}
            worker.send(ready | {"renews": True} if worker.renews else ready)
    except Exception as error:
        worker.send(_unavailable(error))
        return
    while worker.receive():
        if worker.renews and worker.request["type"] == "renew":
            os.kill(os.getpid(), signal.SIGKILL)
        worker.send(reply_to(backend, worker.request))
