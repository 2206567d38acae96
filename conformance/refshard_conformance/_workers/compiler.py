"""Asking a backend's compiler. A worker that is lost gives a reply like any other."""

from __future__ import annotations

import secrets
from dataclasses import replace
from typing import Any

from refshard_backends import Question
from refshard_backends._protocol.compiler import FEATURE, Module, Snapshot, module_from_json
from refshard_backends._protocol.wire import Message
from refshard_conformance._workers.process import WorkerLost
from refshard_conformance._workers.session import Session


def ask_compiler(session: Session, kind: str, **fields: Any) -> Message:
    """The reply. Its type is ``unavailable`` if there is no compiler, and ``lost`` if no reply."""
    if FEATURE not in session.description.features:
        return {"type": "unavailable", "message": "it does not compile to StableHLO"}
    try:
        return session.ask(kind, **fields)
    except WorkerLost as lost:
        return {"type": "lost", "message": lost.incident.account, "log": lost.incident.log}


def lowered(session: Session, question: Question) -> Module | Message:
    """The question's first call as one module, or else the reply that says why there is none."""
    reply = ask_compiler(session, "lower", question=replace(question, jit=True))
    return module_from_json(reply["module"]) if reply["type"] == "module" else reply


def compiled_with_snapshots(session: Session, module: Module) -> tuple[Message, list[Snapshot]]:
    """How compilation ended, and the program after each pass that it got through."""
    dump = secrets.token_hex(8)
    reply = ask_compiler(session, "execute", module=module, dump=dump, run=False)
    found = ask_compiler(session, "snapshots", dump=dump).get("snapshots", ())
    return reply, [Snapshot(**each) for each in found]
