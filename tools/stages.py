"""Works out the guilty stage of each known failure of JAX and Shardy, and checks its module.

    python -m tools.stages [--write] [--missing] [--python ENVIRONMENT]... [NAME]...

Each witness runs in the first environment whose release has the defect. The status is 1 if a
recorded stage differs from the one found, or if a module does not fail as its witness does.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import refshard_conformance
from refshard_conformance import KnownFailure, Launch, SetupError, load_known_failures
from refshard_conformance._judge.known import witness_of
from refshard_conformance._run.stage import UNKNOWN, Blame, blame_case
from refshard_conformance._workers.session import Session

_FILES = Path(refshard_conformance.__file__).with_name("known_failures")
_ENVIRONMENTS = (sys.executable, ".venvs/jax-0.12.1", ".venvs/jax-0.6.2")


def record(name: str, stage: str) -> None:
    """Sets one entry's ``stage``, and leaves the rest of its file as it is."""
    for path in _FILES.glob("*.toml"):
        tables = re.split(r"(?m)^(?=\[\[failure\]\])", path.read_text("utf-8"))
        for number, table in enumerate(tables):
            if re.search(rf'(?m)^name = "{re.escape(name)}"$', table):
                table = re.sub(r"(?m)^stage = .*\n", "", table)
                line = f"stage = {json.dumps(stage)}\n"
                tables[number] = re.sub(r"(?m)^(?=witness = )", line, table, count=1)
                path.write_text("".join(tables), "utf-8")


def _blame(entry: KnownFailure, sessions: Sequence[Session]) -> Blame | None:
    """None if no environment here shows the defect."""
    for session in sessions:
        with contextlib.suppress(SetupError):
            if session.launch.backend == entry.backend and entry.holds_for(session.description):
                expectation = witness_of(entry)
                if (seen := session.run(expectation)).verdict.is_failure:
                    return blame_case(session, expectation, seen)
    return None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help="only the entries whose names hold one of these")
    parser.add_argument("--write", action="store_true", help="record the stages that are found")
    parser.add_argument("--missing", action="store_true", help="only the entries with no stage")
    parser.add_argument("--python", action="append", default=[], help="a further environment")
    given = parser.parse_args()
    entries = [
        entry
        for entry in load_known_failures()
        if entry.backend in ("jax", "shardy")
        and entry.has_case
        and not (entry.mode or (given.missing and entry.stage))
        and any(name in entry.name for name in given.names or [""])
    ]
    launches = [Launch("jax", each) for each in (*_ENVIRONMENTS, *given.python)]
    launches.append(Launch("shardy", ".venvs/jax-0.12.1"))
    compiled, shown, named, faults = 0, 0, 0, []
    with contextlib.ExitStack() as stack:
        sessions = [stack.enter_context(Session(each)) for each in launches]
        for entry in entries:
            blame = _blame(entry, sessions)
            print(f"{entry.name}: {blame or 'no environment here has it'}", flush=True)
            if blame is None:
                continue
            if blame.module:
                compiled += 1
                shown += blame.shown
                named += blame.stage != UNKNOWN
                if not blame.shown:
                    print("  its module does not show it")
                    faults += [] if blame.is_outside_module else [entry.name]
            if given.write:
                record(entry.name, blame.label)
            elif entry.stage != blame.label:
                print(f"  but it is recorded as {entry.stage!r}")
                faults.append(entry.name)
    print(f"{compiled} witnesses have a module: {shown} show the defect, {named} have a stage")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
