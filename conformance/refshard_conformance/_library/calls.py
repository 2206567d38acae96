"""A backend's library as the suite sees it: its calls, their verdicts and their scripts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import TypeAdapter

from refshard_backends._protocol.library import PREFIX, Catalogue, LibraryCall
from refshard_conformance._case.errors import SetupError
from refshard_conformance._check.remote import Remote
from refshard_conformance._judge.known import KnownFailure
from refshard_conformance._judge.subjects import RunFailed, undecided
from refshard_conformance._judge.verdict import Outcome, Result
from refshard_conformance._workers.process import WorkerLost
from refshard_conformance._workers.session import Launch, Session

_CATALOGUE, _CALL = TypeAdapter(Catalogue), TypeAdapter(LibraryCall)
_LISTING_TIMEOUT = 180.0  # the first request imports the framework's list of its functions
# A backend whose devices are processes gets no more than its library's largest mesh.
_DEVICES = {"torch": 4}


def is_call_id(text: str) -> bool:
    return text.strip().startswith(PREFIX)


def backend_of(call_id: str) -> str:
    return call_id.strip().removeprefix(PREFIX).partition("/")[0]


def with_few_devices(launch: Launch) -> Launch:
    options = launch.options
    if options.devices or options.processes or options.platform != "cpu":
        return launch
    return replace(launch, options=replace(options, devices=_DEVICES.get(launch.backend)))


@dataclass(frozen=True)
class RemoteLibrary:
    """A `Library` in a worker. Its methods raise `SetupError` if that cannot answer."""

    session: Session
    screening: bool = False

    def _result(self, action: str, *arguments: Any) -> Any:
        try:
            reply = self.session.ask(
                "library", _LISTING_TIMEOUT, action=action, arguments=arguments
            )
        except WorkerLost as lost:
            raise SetupError(f"the library did not answer: {lost.incident.account}") from None
        if reply["type"] != "answer":
            raise SetupError(str(reply.get("limit") or reply.get("message")))
        return reply["facts"]["result"]

    def catalogue(self) -> Catalogue:
        return _CATALOGUE.validate_python(self._result("catalogue"))

    def draw(self, seed: int, number: int) -> tuple[str, str] | None:
        drawn = self._result("draw", seed, number)
        return None if drawn is None else (drawn[0], drawn[1])

    def describe(self, call_id: str) -> LibraryCall:
        return _CALL.validate_python(self._result("describe", call_id))

    def smaller(self, call_id: str) -> list[str]:
        return list(self._result("smaller", call_id))

    def _subject(self, call_id: str) -> Remote:
        target = {"kind": "library", "id": call_id, "screening": self.screening}
        return Remote.in_session(self.session, target)

    def judge(self, call_id: str) -> Outcome:
        """The verdict on a call. The diagnosis of a wrong value ends with the output's name."""
        ruling = self._subject(call_id).judge()
        wrong = next((each for each in ruling.outputs if each.verdict == "differs"), None)
        if ruling.verdict == "agrees" and ruling.outputs[0].verdict == "undecided":
            return undecided(ruling.outputs[0].why).outcome  # the others may be its operands
        if wrong is None:
            return ruling.outcome
        return replace(ruling.outcome, diagnosis=f"{ruling.outcome.diagnosis} (in {wrong.path})")

    def script(self, call_id: str) -> str | None:
        try:
            return self._subject(call_id).script()
        except RunFailed:
            return None

    def result(self, call: LibraryCall, outcome: Outcome, known: Sequence[KnownFailure]) -> Result:
        """The outcome with the known failure that it is: the call's own, or else the first."""
        backend = self.session.description
        fitting = [each for each in known if each.describes(call.features, outcome, backend)]
        own = [each for each in fitting if each.witness == call.id]
        name = next((each.name for each in own + fitting), None)
        return Result(call.id, outcome, (), call.features, name)
