"""The conformance suite: cases, the runner that asks a backend, and the verdicts."""

from refshard_conformance._checker import Result
from refshard_conformance._errors import SetupError
from refshard_conformance._known import KnownFailure, load_known_failures
from refshard_conformance._report import Report
from refshard_conformance._runner import conform, replay
from refshard_conformance._session import Launch, probe_backends
from refshard_conformance._verdict import Outcome, Verdict

__all__ = [
    "KnownFailure",
    "Launch",
    "Outcome",
    "Report",
    "Result",
    "SetupError",
    "Verdict",
    "conform",
    "load_known_failures",
    "probe_backends",
    "replay",
]
