"""The worker: serves one backend over standard input and output."""

from __future__ import annotations

import json
import os
import resource
import signal
import sys
import threading
import time
import traceback
from typing import BinaryIO

from refshard_backends._backend import Backend, Options, Rejected, Unavailable, Unsupported
from refshard_backends._registry import load_backend
from refshard_backends._timing import Schedule, time_question
from refshard_backends._wire import PROTOCOL, Message, encode, question_from_json


def _take_streams() -> tuple[BinaryIO, BinaryIO]:
    """Keeps the pipes for the protocol. Whatever the framework prints goes to standard error."""
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return requests, replies


def _end_with_parent(parent: int) -> None:
    """A runner that is killed outright cannot end a worker that hangs, so the worker watches."""
    while os.getppid() == parent:
        time.sleep(1)
    if os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _peak_memory() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def _start(request: Message) -> Backend:
    if request["protocol"] != PROTOCOL:
        raise Unavailable(f"the worker speaks protocol {PROTOCOL}, not {request['protocol']}")
    try:
        return load_backend(request["backend"])(Options(**request["options"]))
    except ModuleNotFoundError as error:
        raise Unavailable(
            f"{error.name} is not installed for {sys.executable}; "
            "install it there, or name another interpreter with --python"
        ) from None


def reply_to(backend: Backend, request: Message) -> Message:
    """The reply to one request. It raises nothing that the backend raised."""
    try:
        question = question_from_json(request["question"])
        if request["type"] == "script":
            return {"type": "script", "script": backend.script(question)}
        if request["type"] == "hlo":
            return {"type": "hlo", "hlo": backend.hlo(question)}
        if request["type"] == "time":
            schedule = Schedule(**request["schedule"])
            return time_question(backend, question, request["phase"], schedule)
        answer = backend.run(question)
        return {"type": "answer", "shards": answer.shards, "facts": answer.facts}
    except Rejected as error:
        return {"type": "rejected", "message": str(error)}
    except Unsupported as error:
        return {"type": "unsupported", "limit": str(error)}
    except Exception as error:
        message = f"{type(error).__name__}: {error}"
        return {"type": "error", "message": message, "log": traceback.format_exc()}


def serve() -> None:
    requests, replies = _take_streams()
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()

    def send(request: Message, reply: Message) -> None:
        replies.write(encode({**reply, "serial": request["serial"], "memory": _peak_memory()}))
        replies.flush()

    first = json.loads(requests.readline())
    try:
        backend = _start(first)
        send(first, {"type": "ready", "protocol": PROTOCOL, "description": backend.describe()})
    except Exception as error:
        cause = "" if isinstance(error, Unavailable) else f"{type(error).__name__}: "
        send(first, {"type": "unavailable", "message": f"{cause}{error}"})
        return
    for line in requests:
        request = json.loads(line)
        send(request, reply_to(backend, request))
