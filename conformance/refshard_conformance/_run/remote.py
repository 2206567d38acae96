"""A subject as the suite sees it: the same methods, answered by a worker."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import TypeAdapter

from refshard_backends import Question, Shard
from refshard_backends._protocol.subject import Held, Key, Outline, Suspect, Way
from refshard_backends._protocol.wire import Message, buffer_from_json, question_from_json
from refshard_conformance._judge.subjects import Ruling, RunFailed, judge_subject, undecided
from refshard_conformance._workers.process import WorkerLost
from refshard_conformance._workers.session import Session

Ask = Callable[[Message], Message]  # a request to its reply; it may raise `WorkerLost`

_OUTLINE, _SUSPECT, _HELD = TypeAdapter(Outline), TypeAdapter(Suspect), TypeAdapter(Held)


def _shards(sent: Sequence[Message]) -> dict[int, list[Shard]]:
    """The shards of each output."""
    buffers = {(s["output"], s["device"]): buffer_from_json(s["data"]) for s in sent if "data" in s}
    shards: dict[int, list[Shard]] = {}
    for each in sent:
        data = buffers[each["output"], each.get("like", each["device"])]
        index = None if each["index"] is None else tuple(map(tuple, each["index"]))
        shards.setdefault(each["output"], []).append(Shard(each["device"], data, index))
    return shards


@dataclass(frozen=True)
class Remote:
    """``target`` is JSON with a ``kind``, and ``keys`` lead from its subject to a variant.

    `judge` gives the verdict. Every other method raises `RunFailed` if there is no result.
    """

    ask: Ask
    target: Mapping[str, Any]
    keys: tuple[Key, ...] = ()
    on_run: Callable[[Way], None] = lambda way: None

    @classmethod
    def in_session(cls, session: Session, target: Mapping[str, Any]) -> Remote:
        return cls(lambda request: session.ask("check", **request), target)

    def variant(self, key: Key) -> Remote:
        return Remote(self.ask, self.target, (*self.keys, key))

    def _answer(self, action: str, **fields: Any) -> Message:
        try:
            reply = self.ask({"target": self.target, "keys": self.keys, "action": action, **fields})
        except WorkerLost as lost:
            raise RunFailed(lost.incident) from None
        if reply["type"] != "answer":
            raise RunFailed(reply)
        return reply

    def _result(self, action: str, *arguments: Any) -> Any:
        return self._answer(action, arguments=arguments)["facts"]["result"]

    def outline(self) -> Outline:
        return _OUTLINE.validate_python(self._result("outline"))

    def run(self, way: Way) -> list[Held]:
        self.on_run(way)
        outputs: list[Held] = []
        while True:
            reply = self._answer("run", way=vars(way), first=len(outputs))
            shards = _shards(reply["shards"])
            for each in reply["facts"]["outputs"]:
                held = _HELD.validate_python(each)
                outputs.append(replace(held, shards=shards.get(len(outputs), [])))
            if len(outputs) >= reply["facts"]["count"]:
                return outputs

    def suspects(self, wide: bool) -> list[Suspect]:
        return list(map(_SUSPECT.validate_python, self._result("suspects", wide)))

    def count_steps(self) -> int:
        return int(self._result("count_steps"))

    def step(self, number: int) -> Suspect:
        return _SUSPECT.validate_python(self._result("step", number))

    def question(self) -> Question | None:
        found = self._result("question")
        return None if found is None else question_from_json(found)

    def script(self) -> str | None:
        found = self._result("script")
        return None if found is None else str(found)

    def judge(self) -> Ruling:
        try:
            outline = self.outline()
        except RunFailed as failed:
            return undecided(str(failed), "cannot be loaded")
        return judge_subject(outline, self.run)
