"""Serving a ``check`` request: finding its subject, and sending what that gives."""

from __future__ import annotations

import functools
import importlib
import json
import math
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from refshard_backends._protocol.backend import Backend
from refshard_backends._protocol.question import Buffer
from refshard_backends._protocol.subject import CannotCheck, Held, Subject, Way
from refshard_backends._protocol.wire import Message
from refshard_backends._record.target import Call

# For a backend and a kind of target, the module whose ``load(backend, target)`` gives the subject.
_LOADERS = {
    ("jax", "program"): "refshard_backends._jax.check.loading",
    ("shardy", "program"): "refshard_backends._jax.check.loading",
    ("jax", "library"): "refshard_backends._serve.library",
    ("shardy", "library"): "refshard_backends._serve.library",
    ("jax", "dump"): "refshard_backends._jax.dump.subject",
    ("shardy", "dump"): "refshard_backends._jax.dump.subject",
    ("torch", "program"): "refshard_backends._torch.check.loading",
    ("torch", "library"): "refshard_backends._serve.library",
}
# For a framework, the module whose ``subject_of(call)`` gives a subject in the user's own process,
# or None if the call has none of its arrays. Its ``describe()`` describes the framework there.
_IN_PROCESS = {
    "jax": "refshard_backends._jax.check.loading",
    "torch": "refshard_backends._torch.check.loading",
}

_PAGE = 2**21  # elements of outputs after which a reply is full
_KEPT = 4  # subjects that stay in memory


def _shards(outputs: Sequence[Held], first: int) -> list[Message]:
    """A buffer that several devices hold is sent once. The others say which they are ``like``."""
    sent = []
    for number, held in enumerate(outputs, first):
        holders: dict[Buffer, int] = {}
        for shard in held.shards:
            holder = holders.setdefault(shard.data, shard.device)
            data = {"data": shard.data} if holder == shard.device else {"like": holder}
            sent.append({"output": number, "device": shard.device, "index": shard.index, **data})
    return sent


class CheckServer:
    """Answers requests about subjects. Each request names its subject in full, so none is lost."""

    def __init__(
        self, load: Callable[[Mapping[str, Any]], Subject], process: int = 0, preamble: str = ""
    ) -> None:
        self._load = load
        self._preamble = preamble  # what every script must do first
        self._process = process
        self._target: tuple[Mapping[str, Any], Subject] | None = None
        self._variant = functools.lru_cache(_KEPT)(lambda of, key: of.variant(json.loads(key)))
        self._last_run: Sequence[Held] = ()

    def _subject(self, target: Mapping[str, Any]) -> Subject:
        if self._target is None or self._target[0] != target:
            self._target = target, self._load(target)
        return self._target[1]

    def _page(self, subject: Subject, way: Way, first: int) -> Message:
        if first == 0 or not self._last_run:
            self._last_run = subject.run(way)
        end, size = first, 0
        while end < len(self._last_run) and size < _PAGE:
            held = self._last_run[end]
            size += math.prod(held.shape)
            end += 1
        page, count = self._last_run[first:end], len(self._last_run)
        outputs = [{**vars(held), "shards": ()} for held in page]
        speaks = way.side == "sharded" or self._process == 0
        shards = _shards(page, first) if speaks else []
        return {"shards": shards, "facts": {"outputs": outputs, "count": count}}

    def _answer(self, subject: Subject, request: Message) -> Message:
        for key in request["keys"]:
            subject = self._variant(subject, json.dumps(key))
        action = request["action"]
        if action == "run":
            return self._page(subject, Way(**request["way"]), request["first"])
        if action not in ("outline", "suspects", "count_steps", "step", "question", "script"):
            raise CannotCheck(f"the worker knows no action {action!r}")
        result = getattr(subject, action)(*request["arguments"])
        if action == "script" and result and not result.startswith(self._preamble):
            result = self._preamble + result
        return {"facts": {"result": result}}

    def serve(self, request: Message) -> Message:
        """The reply. It raises what the subject raised, other than `CannotCheck`."""
        try:
            subject = self._subject(request["target"])
            with subject.context():
                return {"type": "answer", **self._answer(subject, request)}
        except CannotCheck as error:
            return {"type": "unsupported", "limit": str(error)}


@functools.cache
def server_of(backend: Backend) -> CheckServer:
    def load(target: Mapping[str, Any]) -> Subject:
        name = backend.describe().name
        module = _LOADERS.get((name, target["kind"]))
        if module is None:
            raise CannotCheck(f"the backend {name} cannot check a {target['kind']}")
        subject: Subject = importlib.import_module(module).load(backend, target)
        return subject

    return CheckServer(load, backend.options.process, getattr(backend, "preamble", str)())


def in_process(call: Call) -> tuple[CheckServer, Any]:
    """A server for a call in the user's own process, and the `Description` of its framework."""
    for framework, name in _IN_PROCESS.items():
        if framework in sys.modules:
            module = importlib.import_module(name)
            if (subject := module.subject_of(call)) is not None:
                break
    else:
        raise CannotCheck(f"no argument is an array of {' or '.join(_IN_PROCESS)}")
    found: Subject = subject
    return CheckServer(lambda _: found), module.describe()
