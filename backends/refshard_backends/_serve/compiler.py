"""Serving the requests that go to a backend's compiler."""

from __future__ import annotations

from refshard_backends._protocol.backend import Backend
from refshard_backends._protocol.compiler import Compiler, module_from_json
from refshard_backends._protocol.wire import Message, question_from_json
from refshard_backends._serve.environment import in_environment


def serve_compiler(backend: Backend, request: Message) -> Message:
    kind, compiler = request["type"], getattr(backend, "compiler", None)
    if not isinstance(compiler, Compiler):
        return {"type": "unavailable", "message": "it does not compile to StableHLO"}
    if kind == "snapshots":
        return {"type": kind, "snapshots": tuple(compiler.snapshots(request["dump"]))}
    if kind == "lower":
        return {"type": "module", "module": compiler.lower(question_from_json(request["question"]))}
    if kind == "short_script":
        script = compiler.short_script(question_from_json(request["question"]))
        return {"type": kind, "script": in_environment(script)}
    module = module_from_json(request["module"])
    if kind == "execute":
        shards = compiler.execute(module, request["dump"], request["run"])
    else:
        shards = compiler.interpret(module, request["text"], request["partitioned"])
    return {"type": "answer", "shards": tuple(shards)}
