"""Saving a run as it goes, and taking it up again."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

from refshard_conformance._case.errors import SetupError
from refshard_conformance._judge.verdict import Result, Verdict
from refshard_conformance._report.report import Report

_LEAST_PAUSE = 1.0  # seconds between saves
_PAUSE_PER_SAVE = 30  # a large report is saved less often, so that saving stays a small share


@contextlib.contextmanager
def saving_meanwhile(
    save: Callable[[Report], None] | None, so_far: Callable[[], Report], count: Callable[[], int]
) -> Iterator[None]:
    """Saves from a thread of its own whenever ``count`` has grown, since workers may all hang."""
    ended = threading.Event()

    def keep_saving() -> None:
        pause, saved = _LEAST_PAUSE, 0
        while save and not ended.wait(pause):
            if count() > saved:
                started, saved = time.thread_time(), count()
                with contextlib.suppress(SetupError):  # the last save reports a full disk
                    save(so_far())
                pause = max(_LEAST_PAUSE, _PAUSE_PER_SAVE * (time.thread_time() - started))

    saver = threading.Thread(target=keep_saving, daemon=True)
    saver.start()
    try:
        yield
    finally:
        ended.set()
        saver.join()


def _setting(report: Report) -> dict[str, object]:
    backend = report.backend
    return {
        "backend": f"{backend.name} {backend.version} {backend.mode}".strip(),
        "devices": f"{len(backend.devices)} {backend.platform}",
        "number of processes": len({device.process for device in backend.devices}),
        "flags": " ".join(report.flags) or "none",
        "profile": report.profile,
        "seed": report.seed,
    }


def reusable_results(saved: Report, run: Report) -> dict[str, Result]:
    """The saved results that still stand, by id. Raises `SetupError` for another run's report."""
    before = _setting(saved)
    for name, now in _setting(run).items():
        if before[name] != now:
            raise SetupError(f"cannot resume: the saved run has {name} {before[name]}, not {now}")
    same_entries = saved.known_failures == run.known_failures
    return {
        result.id: result
        for result in saved.results
        if result.verdict is not Verdict.INCONCLUSIVE
        and (same_entries or not result.verdict.is_failure)
    }
