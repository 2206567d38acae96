"""Checking a user's program: in a worker for the command, or in their own process for a test."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from refshard_backends import Description, Options
from refshard_backends._protocol.subject import CannotCheck, Way
from refshard_backends._protocol.wire import to_json
from refshard_backends._record.target import Call
from refshard_backends._serve.check import in_process
from refshard_backends._serve.worker import reply_of
from refshard_conformance._check.culprit import Explainer, Progress
from refshard_conformance._check.report import CheckReport
from refshard_conformance._check.targets import launch_for, parse_target
from refshard_conformance._judge.known import KnownFailure, load_known_failures
from refshard_conformance._run.remote import Remote
from refshard_conformance._workers.session import Launch, Session

_SIDES = {"sharded": "sharded", "plain": "on one device", "reference": "the reference"}


class CheckFailed(AssertionError):
    """`check` found a difference, or could not decide. ``report`` says which."""

    def __init__(self, report: CheckReport) -> None:
        super().__init__(report)
        self.report = report


def _doing(way: Way) -> str:
    if way.nudge:
        return "measuring what rounding alone does"
    return f"running {_SIDES[way.side]}{' in float64' if way.wide else ''}"


def _examine(
    name: str,
    subject: Remote,
    backend: Description,
    explainer: Explainer,
) -> CheckReport:
    progress = explainer.progress
    progress(f"loading {name}")
    ruling = replace(subject, on_run=lambda way: progress(_doing(way))).judge()
    return explainer.explain(subject, CheckReport(name, backend, ruling))


def check_target(
    target: str,
    launch: Launch | None = None,
    *,
    known: Sequence[KnownFailure] | None = None,
    progress: Progress = lambda doing: None,
    issue: bool = False,
    timeout: float = 600.0,
) -> CheckReport:
    """What `refshard check` does: checks ``FILE.py:NAME``, ``MODULE:NAME`` or a dump in a worker.

    It returns the report whatever the verdict, and survives an abort. Raises `SetupError` if the
    target or the backend is not to be had. With ``issue``, the culprit has a report for upstream.
    A run of the program may take ``timeout`` seconds, and one of the culprit alone the launch's.
    """
    parsed = parse_target(target)
    launch = launch_for(parsed, launch or Launch())
    patient = replace(launch, timeout=timeout)
    known = load_known_failures() if known is None else known
    explainer = Explainer(launch, known, progress, issue)
    with Session(patient, memory_growth=2**62) as session:
        progress(f"starting {launch.backend}")
        subject = Remote.in_session(session, parsed)
        return _examine(target, subject, session.description, explainer)


def check(
    fn: Callable[..., Any], *args: Any, reference: Callable[..., Any] | None = None
) -> CheckReport:
    """Asserts that ``fn(*args)`` gives on every device what it gives on one device.

    With a ``reference``, it must also give what ``reference(*args)`` does on one device. Returns
    the report if the outputs agree. If they differ, or nothing could be decided, it raises
    `CheckFailed`, an `AssertionError`. It runs in this process, so ``fn`` may be a closure, and an
    abort of the framework ends the process as a call of ``fn`` would; `check_target` survives one.
    """
    __tracebackhide__ = True
    if not callable(fn) or not (reference is None or callable(reference)):
        raise TypeError("check takes a function and then its arguments, as in check(step, x, y)")
    try:
        server, backend = in_process(Call(fn, args, reference))
    except CannotCheck as error:
        raise TypeError(f"there is nothing to check: {error}") from None
    subject = Remote(lambda request: reply_of(lambda: server.serve(to_json(request))), {})
    launch = Launch(backend.name, options=Options(backend.platform, len(backend.devices)))
    name = getattr(fn, "__name__", "the function")
    report = _examine(name, subject, backend, Explainer(launch, load_known_failures()))
    if report.verdict != "agrees":
        raise CheckFailed(report)
    return report
