"""`conform`, `replay` and `standalone_script` as users get them: for library calls too.

Regression calls are the ``[[case]]`` tables of ``regressions/library/*.toml``. Each has an ``id``
and a ``note``. Its right value is the framework's own on one device.
"""

from __future__ import annotations

import time
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from refshard_conformance._case.errors import SetupError
from refshard_conformance._generate.family import Profile
from refshard_conformance._generate.profiles import selects
from refshard_conformance._judge.known import KnownFailure, load_known_failures
from refshard_conformance._judge.verdict import Result, Verdict
from refshard_conformance._library.calls import (
    RemoteLibrary,
    backend_of,
    is_call_id,
    with_few_devices,
)
from refshard_conformance._report.report import INTERRUPTED, Report
from refshard_conformance._run import runner, script
from refshard_conformance._workers.session import Launch, Session

_REGRESSIONS = Path(__file__).parents[1] / "regressions" / "library"


def regression_calls() -> list[str]:
    files = (tomllib.loads(path.read_text("utf-8")) for path in sorted(_REGRESSIONS.glob("*.toml")))
    return [case["id"] for file in files for case in file["case"]]


def _launch_for(call_id: str, launch: Launch) -> Launch:
    """An id names its backend, which serves where the flags left the default."""
    if launch.backend == Launch.backend:
        launch = replace(launch, backend=backend_of(call_id))
    return with_few_devices(launch)


def _selected(backend: str, profile: Profile, select: Sequence[str]) -> list[str]:
    """A pattern that begins ``library:`` is a whole id, unless it selects regression calls."""
    own = [each for each in regression_calls() if backend_of(each) == backend]
    chosen = own if "regression" in select or (profile == "full" and not select) else []
    for pattern in filter(is_call_id, select):
        chosen = chosen + ([each for each in own if selects(pattern, each)] or [pattern])
    return list(dict.fromkeys(chosen))


def _run_calls(
    ids: Sequence[str],
    launch: Launch,
    known: Sequence[KnownFailure],
    profile: str,
    progress: Callable[[Result], None] = lambda result: None,
) -> Report:
    started, results, stopped = time.monotonic(), [], None
    with Session(launch) as session:
        library, backend = RemoteLibrary(session), session.description
        known = [entry for entry in known if entry.holds_for(backend)]
        try:
            for call in map(library.describe, ids):
                results.append(library.result(call, library.judge(call.id), known))
                progress(results[-1])
        except KeyboardInterrupt:
            stopped = INTERRUPTED
    passed = {each.id for each in results if each.verdict is Verdict.PASS}
    return Report(
        backend=backend,
        flags=tuple(launch.flags),
        profile=profile,
        seed=0,
        results=tuple(results),
        known_failures=tuple(known),
        fixed=tuple(entry.name for entry in known if entry.witness in passed),
        planned=len(ids),
        seconds=time.monotonic() - started,
        stopped=stopped,
    )


def conform(
    launch: Launch | None = None,
    *,
    profile: Profile = "quick",
    select: Sequence[str] = (),
    seed: int = 0,
    jobs: int | None = None,
    known: Sequence[KnownFailure] | None = None,
    progress: runner.Progress | None = None,
    save: Callable[[Report], None] | None = None,
    resume: Report | None = None,
    records: bool = True,
) -> Report:
    """Holds a backend to the model. ``known`` defaults to the shipped known failures.

    ``save`` is given the report so far every few seconds, and ``resume`` takes such a report and
    runs only what it lacks. Without ``records``, known failures excuse by their patterns alone.
    Raises `SetupError` if nothing can be run. Ctrl-C gives the report of what has run.
    """
    launch, select = launch or Launch(), [select] if isinstance(select, str) else select
    known = load_known_failures() if known is None else known
    patterns = [each for each in select if not is_call_id(each)]
    ids = _selected(launch.backend, profile, select)
    if select and not patterns:
        return replace(_run_calls(ids, with_few_devices(launch), known, profile), seed=seed)
    report = runner.conform(
        launch,
        profile=profile,
        select=patterns,
        seed=seed,
        jobs=jobs,
        known=known,
        progress=progress,
        save=save,
        resume=resume,
        records=records,
    )
    if not ids or report.stopped or launch.options.mode == "local":  # a simulation confirms nothing
        return report
    planned, show = report.planned + len(ids), progress or (lambda result, planned: None)
    calls = _run_calls(ids, with_few_devices(launch), known, profile, lambda r: show(r, planned))
    return replace(
        report,
        results=report.results + calls.results,
        fixed=report.fixed + calls.fixed,
        planned=planned,
        seconds=report.seconds + calls.seconds,
        stopped=calls.stopped,
    )


def replay(
    case_id: str,
    launch: Launch | None = None,
    *,
    after: Sequence[str] = (),
    known: Sequence[KnownFailure] | None = None,
) -> Report:
    """Runs one case in a fresh worker, ``after`` other cases if its failure depends on them."""
    if not is_call_id(case_id):
        return runner.replay(case_id, launch, after=after, known=known)
    if after:
        raise SetupError("a library call runs alone; leave out --after")
    known = load_known_failures() if known is None else known
    report = _run_calls([case_id], _launch_for(case_id, launch or Launch()), known, "replay")
    met = {result.known_as for result in report.results}
    return replace(report, known_failures=tuple(each for each in known if each.name in met))


def standalone_script(case_id: str, launch: Launch | None = None) -> str:
    """A script for a case that needs only the framework and NumPy."""
    if not is_call_id(case_id):
        return script.standalone_script(case_id, launch)
    with Session(_launch_for(case_id, launch or Launch())) as session:
        library = RemoteLibrary(session)
        source = library.script(library.describe(case_id).id)
    if source is None:
        raise SetupError("the backend cannot write a script for this call; replay it to see why")
    return source
