"""Running a suite against a backend, on several workers at once."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import replace
from typing import get_args

from refshard_backends import Description
from refshard_conformance._case.errors import SetupError
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import Expectation
from refshard_conformance._generate.family import Profile, Target
from refshard_conformance._generate.profiles import distinct, every_case, expect_id, plan
from refshard_conformance._judge.known import KnownFailure, load_known_failures, witness_of
from refshard_conformance._judge.verdict import Result, Verdict
from refshard_conformance._report.report import INTERRUPTED, UNFINISHED, Report
from refshard_conformance._run.backlog import Backlog, Planned
from refshard_conformance._run.calls import (
    RemoteLibrary,
    is_call_id,
    launch_for_call,
    selected_calls,
    with_few_devices,
)
from refshard_conformance._run.checker import Checker
from refshard_conformance._run.ctrl_c import noting_ctrl_c
from refshard_conformance._run.resuming import reusable_results, saving_meanwhile
from refshard_conformance._workers.session import Launch, Session, Stopped

# Called with each result and the number of cases planned so far, from any thread.
Progress = Callable[[Result, int], None]

_MOST_JOBS = 128
_CTRL_C_DELAY = 0.05  # seconds, at most, before the workers are stopped


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return cores or 1


def default_jobs(launch: Launch) -> int:
    """One worker for each core, up to 8. Accelerators, groups and other machines are not shared."""
    options = launch.options
    if options.platform != "cpu" or (options.processes or 1) > 1 or launch.launchers:
        return 1
    return min(usable_cores(), 8)


def check_devices(launch: Launch, backend: Description) -> None:
    """Refuses fewer devices than were asked for, and a lone one that was not asked for."""
    found, asked = len(backend.devices), launch.options.devices
    if found < (asked or 1):
        raise SetupError(f"{backend.name} has {found} {backend.platform} device(s), not {asked}")
    if found == 1 and asked is None:
        raise SetupError(
            f"{backend.name} found only one {backend.platform} device, on which nothing is "
            "sharded; give --devices 1 to run anyway"
        )


def run_on_sessions(sessions: Sequence[Session], work: Callable[[Session], None]) -> str | None:
    """Runs ``work`` on a thread for each session. Returns why it ended early, if it did.

    However it ends, every worker has ended when this returns.
    """
    errors: list[BaseException] = []

    def stop_all() -> None:
        for session in sessions:
            session.stop()

    def serve(session: Session) -> None:
        try:
            with session:
                work(session)
        except Stopped:
            pass
        except BaseException as error:
            errors.append(error)
            stop_all()

    threads = [threading.Thread(target=serve, args=(each,), daemon=True) for each in sessions]
    with noting_ctrl_c() as interrupted:
        for thread in threads:
            thread.start()
        for thread in threads:
            while thread.is_alive():
                thread.join(_CTRL_C_DELAY)
                if interrupted:
                    stop_all()
    if errors and not isinstance(errors[0], SetupError):
        raise errors[0]
    if interrupted:
        return INTERRUPTED
    return str(errors[0]) if errors else None


def passing_entries(known: Sequence[KnownFailure], results: Sequence[Result]) -> list[KnownFailure]:
    """The known failures whose witnesses ran and passed."""
    passed = {result.id for result in results if result.verdict is Verdict.PASS}
    return [e for e in known if (parse_id(e.witness).id if e.has_case else e.witness) in passed]


def stale_entries(
    known: Sequence[KnownFailure], results: Sequence[Result], backend: Description
) -> tuple[str, ...]:
    """The names of those that pass on the very release and platform where they were seen."""
    return tuple(e.name for e in passing_entries(known, results) if e.was_seen_on(backend))


def _witnesses(known: Sequence[KnownFailure], target: Target) -> list[Expectation]:
    cases = (entry for entry in known if entry.has_case)
    fitting = (e for e in cases if parse_id(e.witness).devices_needed <= target.devices)
    return [witness_of(entry, target.processes) for entry in fitting]


def plan_run(
    session: Session,
    profile: Profile,
    seed: int,
    select: Sequence[str],
    known: Sequence[KnownFailure] | None,
) -> tuple[Iterable[Expectation], list[KnownFailure]]:
    """The cases for this session's backend, and the known failures that hold for it.

    Without ``select`` the cases are generated lazily, but bad arguments are refused at once.
    """
    if profile not in get_args(Profile):
        raise SetupError(f"there is no profile {profile!r}; choose smoke, quick or full")
    backend = session.description
    check_devices(session.launch, backend)
    target = Target.of(backend, profile)
    known = load_known_failures() if known is None else known
    known = [entry for entry in known if entry.holds_for(backend)]
    if select:
        return plan(target, seed, [select] if isinstance(select, str) else select), known
    witnesses = [] if profile == "smoke" else _witnesses(known, target)
    return distinct(itertools.chain(every_case(target, seed), witnesses)), known


def _plan_with_calls(
    session: Session,
    profile: Profile,
    seed: int,
    select: Sequence[str],
    known: Sequence[KnownFailure] | None,
) -> tuple[Iterable[Planned], list[KnownFailure]]:
    """`plan_run`, and after its cases the library calls that are selected."""
    patterns = [each for each in select if not is_call_id(each)]
    cases, known = plan_run(session, profile, seed, patterns, known)
    ids = selected_calls(session.description, profile, select)
    calls = list(map(RemoteLibrary(session).describe, ids))
    if not select:
        return itertools.chain(cases, calls), known
    return [*(cases if patterns else ()), *calls], known


def conform(
    launch: Launch | None = None,
    *,
    profile: Profile = "quick",
    select: Sequence[str] = (),
    seed: int = 0,
    jobs: int | None = None,
    known: Sequence[KnownFailure] | None = None,
    progress: Progress | None = None,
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
    if select and all(map(is_call_id, select)):
        launch = with_few_devices(launch)
    started = time.monotonic()
    with Session(launch, respawn=True) as first:
        backend = Description(launch.backend, "", launch.options.platform, (), frozenset())
        try:
            backend = first.description
            cases, known = _plan_with_calls(first, profile, seed, select, known)
        except KeyboardInterrupt:
            nothing = Report(backend, tuple(launch.flags), profile, seed, (), stopped=INTERRUPTED)
            return replace(resume or nothing, stopped=INTERRUPTED)
        blank = Report(backend, tuple(launch.flags), profile, seed, (), tuple(known))
        saved = reusable_results(resume, blank) if resume else {}
        backlog = Backlog()
        results: dict[int, Result] = {}

        def report(stopped: str | None) -> Report:
            ordered = tuple(result for _, result in sorted(results.copy().items()))
            if stopped:  # what was saved before must outlast this stop too
                ordered = tuple((saved | {result.id: result for result in ordered}).values())
            stale = stale_entries(blank.known_failures, ordered, backend)
            passing = passing_entries(blank.known_failures, ordered)
            return replace(
                blank,
                results=ordered,
                stale=stale,
                fixed=tuple(entry.name for entry in passing if entry.name not in stale),
                planned=max(backlog.planned, len(ordered)),
                seconds=time.monotonic() - started + (resume.seconds if resume else 0),
                stopped=stopped,
            )

        planner = Session(launch)  # it starts no worker: the others run while it plans

        def work(session: Session) -> None:
            if session is planner:
                backlog.fill(cases, lambda: session.stopped)
                return
            checker = Checker(session, blank.known_failures, None if records else ())
            session.description  # noqa: B018  (a worker that is still starting holds no case)
            for number, case in backlog:
                case_id = case.case.id if isinstance(case, Expectation) else case.id
                results[number] = saved.get(case_id) or checker.check(case)
                if progress:
                    progress(results[number], backlog.planned)

        # Another worker costs seconds to start, which a few cases do not repay.
        useful = 1 + len(cases) // 20 if isinstance(cases, Sized) else _MOST_JOBS
        count = min(jobs or default_jobs(launch), useful)
        sessions = [first, *(Session(launch, respawn=True) for _ in range(count - 1))]
        with saving_meanwhile(save, lambda: report(UNFINISHED), lambda: len(results)):
            stopped = run_on_sessions([planner, *sessions], work)
    return report(stopped)


def launch_for(case_id: str, launch: Launch | None) -> Launch:
    """How to start a worker for one case or library call. A bad case id is refused first."""
    if is_call_id(case_id):
        return launch_for_call(case_id, launch or Launch())
    parse_id(case_id)
    return launch or Launch()


def read_id(session: Session, case_id: str) -> Planned:
    """The case or the library call that an id names."""
    if is_call_id(case_id):
        return RemoteLibrary(session).describe(case_id)
    return expect_id(case_id, Target.of(session.description))


def replay(
    case_id: str,
    launch: Launch | None = None,
    *,
    after: Sequence[str] = (),
    known: Sequence[KnownFailure] | None = None,
) -> Report:
    """Runs one case in a fresh worker, ``after`` other cases if its failure depends on them."""
    if after and any(map(is_call_id, (*after, case_id))):
        raise SetupError("a library call runs alone; leave out --after")
    for each in after:
        parse_id(each)  # a bad id is refused before a worker is started for it
    launch, started = launch_for(case_id, launch), time.monotonic()
    with Session(launch) as session:
        backend, case = session.description, read_id(session, case_id)
        for earlier in [expect_id(each, Target.of(backend)) for each in after]:
            session.run(earlier)
        known = load_known_failures() if known is None else known
        result = Checker(session, known).check(case, recheck=False)
    return Report(
        backend=backend,
        flags=tuple(launch.flags),
        profile="replay",
        seed=0,
        results=(result,),
        known_failures=tuple(entry for entry in known if entry.name == result.known_as),
        planned=1,
        seconds=time.monotonic() - started,
    )
