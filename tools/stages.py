"""Works out the guilty stage of each known failure of JAX and Shardy, and checks its module.

    python -m tools.stages [--write] [--missing] [--python ENVIRONMENT]... [NAME]...

Each witness runs in the first environment whose release has the defect. A defect outside XLA's
partitioner is also tried under Shardy's, to tell whether it needs ``also_on``. The status is 1 if
what is recorded differs from what is found, or if a module does not fail as its witness does.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import refshard_conformance
from refshard_conformance import KnownFailure, Launch, load_known_failures
from refshard_conformance._judge.known import witness_of
from refshard_conformance._run.stage import PARTITIONER, UNKNOWN, Blame, blame_case
from refshard_conformance._workers.session import Session

_FILES = Path(refshard_conformance.__file__).with_name("known_failures")
_ENVIRONMENTS = (sys.executable, ".venvs/jax-0.12.1", ".venvs/jax-0.6.2")


def record(name: str, field: str, value: object) -> None:
    """Sets one field of one entry, and leaves the rest of its file as it is."""
    for path in _FILES.glob("*.toml"):
        tables = re.split(r"(?m)^(?=\[\[failure\]\])", path.read_text("utf-8"))
        for number, table in enumerate(tables):
            if re.search(rf'(?m)^name = "{re.escape(name)}"$', table):
                table = re.sub(rf"(?m)^{field} = .*\n", "", table)
                line = f"{field} = {json.dumps(value)}\n"
                tables[number] = re.sub(r"(?m)^(?=witness = )", line, table, count=1)
                path.write_text("".join(tables), "utf-8")


def _blame(entry: KnownFailure, sessions: Sequence[Session]) -> Blame | None:
    """None if no environment here shows the defect."""
    for session in sessions:
        if session.launch.backend == entry.backend and entry.holds_for(session.description):
            expectation = witness_of(entry)
            if (seen := session.run(expectation)).verdict.is_failure:
                return blame_case(session, expectation, seen)
    return None


def _is_shared(entry: KnownFailure, stage: str, shardy: Session) -> bool:
    """Whether a defect of JAX lies outside XLA's partitioner, and shows with Shardy's too."""
    shared, expectation = replace(entry, also_on=("shardy",)), witness_of(entry)
    if entry.backend != "jax" or stage == PARTITIONER or not shared.holds_for(shardy.description):
        return False
    return shared.matches(expectation, shardy.run(expectation), shardy.description)


def _chosen(names: Sequence[str], missing: bool) -> list[KnownFailure]:
    return [
        entry
        for entry in load_known_failures()
        if entry.backend in ("jax", "shardy")
        and entry.has_case
        and not (entry.mode or (missing and entry.stage))
        and any(name in entry.name for name in names or [""])
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", help="only the entries whose names hold one of these")
    parser.add_argument("--write", action="store_true", help="record what is found")
    parser.add_argument("--missing", action="store_true", help="only the entries with no stage")
    parser.add_argument("--python", action="append", default=[], help="a further environment")
    given = parser.parse_args()
    blames, faults = [], []
    with contextlib.ExitStack() as stack:
        shardy = stack.enter_context(Session(Launch("shardy", ".venvs/jax-0.12.1")))
        launches = (Launch("jax", each) for each in (*_ENVIRONMENTS, *given.python))
        sessions = [*(stack.enter_context(Session(each)) for each in launches), shardy]
        for entry in _chosen(given.names, given.missing):
            blame = _blame(entry, sessions)
            print(f"{entry.name}: {blame or 'no environment here has it'}", flush=True)
            if blame is None:
                continue
            blames.append(blame)
            if blame.module and not (blame.shown or blame.is_outside_module):
                faults.append(f"{entry.name}: its module does not show it")
            found: dict[str, object] = {"stage": blame.label}
            if _is_shared(entry, blame.stage, shardy):
                found["also_on"] = ("shardy",)
            for field, value in found.items():
                if given.write:
                    record(entry.name, field, value)
                elif getattr(entry, field) != value:
                    faults.append(f"{entry.name}: its {field} should be {json.dumps(value)}")
    compiled = [each for each in blames if each.module]
    print(
        f"\nOf {len(blames)} witnesses, {sum(each.stage != UNKNOWN for each in blames)} have a "
        f"named stage. Of the {len(compiled)} with a module, it shows the defect for "
        f"{sum(each.shown for each in compiled)}; for "
        f"{sum(each.is_outside_module for each in compiled)} the fault is in JAX's own code.",
        *faults,
        sep="\n",
    )
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
