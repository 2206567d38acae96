"""A backend's library as the suite sees it: its calls, their verdicts and their scripts.

Regression calls are the ``[[case]]`` tables of ``regressions/library/*.toml``. Each has an ``id``
and a ``note``. Its right value is the framework's own on one device.
"""

from __future__ import annotations

import time
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from refshard_backends import Description
from refshard_backends._protocol.library import PREFIX, Catalogue, LibraryCall
from refshard_conformance._case.errors import SetupError
from refshard_conformance._generate.family import Profile
from refshard_conformance._generate.profiles import selects
from refshard_conformance._judge.subjects import RunFailed, undecided
from refshard_conformance._judge.verdict import Outcome
from refshard_conformance._run.opinions import same_symptom
from refshard_conformance._run.remote import Remote
from refshard_conformance._workers.process import WorkerLost
from refshard_conformance._workers.session import Launch, Session

_REGRESSIONS = Path(__file__).parents[1] / "regressions" / "library"
_MOST_RUNS = 80  # to shrink one call
_CATALOGUE, _CALL = TypeAdapter(Catalogue), TypeAdapter(LibraryCall)
_LISTING_TIMEOUT = 180.0  # the first request imports the framework's list of its functions
# A backend whose devices are processes gets no more than its library's largest mesh.
_DEVICES = {"torch": 4}


def is_call_id(text: str) -> bool:
    return text.strip().startswith(PREFIX)


def _backend_of(call_id: str) -> str:
    return call_id.strip().removeprefix(PREFIX).partition("/")[0]


def with_few_devices(launch: Launch) -> Launch:
    options = launch.options
    if options.devices or options.processes or options.platform != "cpu":
        return launch
    return replace(launch, options=replace(options, devices=_DEVICES.get(launch.backend)))


def launch_for_call(call_id: str, launch: Launch) -> Launch:
    """An id names its backend, which serves where the flags left the default."""
    if launch.backend == Launch.backend:
        launch = replace(launch, backend=_backend_of(call_id))
    return with_few_devices(launch)


def regression_calls() -> list[str]:
    files = (tomllib.loads(path.read_text("utf-8")) for path in sorted(_REGRESSIONS.glob("*.toml")))
    return [case["id"] for file in files for case in file["case"]]


def selected_calls(backend: Description, profile: Profile, select: Sequence[str]) -> list[str]:
    """A pattern that begins ``library:`` is a whole id, unless it selects regression calls."""
    own = [each for each in regression_calls() if _backend_of(each) == backend.name]
    wants_all = "regression" in select or (profile == "full" and not select)
    chosen = own if wants_all and backend.mode != "local" else []  # some need real ranks
    for pattern in filter(is_call_id, select):
        chosen = chosen + ([each for each in own if selects(pattern, each)] or [pattern])
    return list(dict.fromkeys(chosen))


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

    def shrunk(
        self, call: LibraryCall, seen: Outcome, seconds: float
    ) -> tuple[LibraryCall, Outcome, int]:
        """The simplest call found in so many seconds to fail alike, how it does, and the runs."""
        deadline, tried = time.monotonic() + seconds, set[str]()
        smaller = self.smaller(call.id)
        while len(tried) < _MOST_RUNS and time.monotonic() < deadline:
            untried = next((each for each in smaller if each not in tried), None)
            if untried is None:
                break
            tried.add(untried)
            if same_symptom(outcome := self.judge(untried), seen):
                call, seen, smaller = self.describe(untried), outcome, self.smaller(untried)
        return call, seen, len(tried)
