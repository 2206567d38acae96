"""Writes the records of known failures again, and each run's report.

    python -m tools.records [--reports DIRECTORY] [--resume] [--jobs N] [ENVIRONMENT ...]

An environment is `dev`, which is this interpreter's JAX; `processes`, which is that in two
processes; `shardy`; or a folder of `.venvs`.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from refshard_backends import Options
from refshard_conformance import Launch, Report, Result, Verdict, conform, load_report
from refshard_conformance._case.ids import parse_id
from refshard_conformance._case.saved import save_text
from refshard_conformance._expect.expectation import expect
from refshard_conformance._generate.family import Target
from refshard_conformance._generate.profiles import every_case, expect_id, fixed_cases
from refshard_conformance._judge.records import RECORDS, Record
from refshard_conformance._judge.vocabulary import VOCABULARY, vocabulary_text
from refshard_conformance._workers.session import Session

ROOT = Path(__file__).parents[1]


def launch_of(environment: str) -> Launch:
    if environment == "dev":
        return Launch("jax")
    if environment == "processes":
        return Launch("jax", options=Options(processes=2))
    if environment == "shardy":
        return Launch("shardy", f"{ROOT}/.venvs/jax-0.12.1/bin/python")
    return Launch(environment.partition("-")[0], f"{ROOT}/.venvs/{environment}/bin/python")


def steady_failures(launch: Launch, report: Report) -> list[Result]:
    """The known failures, less wrong answers that differ in a fresh worker, in reverse order."""
    known, target = [each for each in report.results if each.known_as], Target.of(report.backend)
    with Session(launch) as session:
        return [
            each
            for each in reversed(known)
            if not each.outcome.digest
            or session.run(expect_id(each.id, target)).digest == each.outcome.digest
        ]


def record_of(report: Report, failures: Sequence[Result]) -> Record:
    """A pass needs no place in the record unless some entry could excuse its case."""
    entries, processes = report.known_failures, Target.of(report.backend).processes
    passed = (parse_id(each.id) for each in report.results if each.verdict is Verdict.PASS)
    expected = (expect(case, processes) for case in passed)
    return Record.of(
        report.backend,
        entries=(entry.name for entry in entries),
        failures=((str(f.known_as), parse_id(f.id), f.outcome.digest) for f in failures),
        passes=(e.case for e in expected if any(entry.fits(e.features) for entry in entries)),
    )


def _run(
    launch: Launch,
    file: Path,
    resume: bool,
    jobs: int | None,
    select: Sequence[str] = (),
) -> Report:
    def save(report: Report) -> None:
        save_text(file, report.to_json())

    saved = load_report(file) if resume and file.exists() else None
    report = conform(launch, select=select, jobs=jobs, records=False, save=save, resume=saved)
    save(report)
    if report.stopped:
        sys.exit(f"{file}: {report.stopped}; go on with --resume")
    return report


def write_record(environment: str, reports: Path, resume: bool, jobs: int | None) -> bool:
    """Says whether the run was clean. A failure that no pattern excuses is never recorded."""
    launch, file = launch_of(environment), reports / f"{environment}.json"
    quick = _run(launch, file, resume, jobs)
    fixed = {each.case.id for each in fixed_cases(Target.of(quick.backend))}
    others = sorted(fixed.difference(each.id for each in quick.results))
    rest = _run(launch, reports / f"{environment}.rest", resume, jobs, select=others)
    both = replace(quick, results=quick.results + rest.results)
    failures = steady_failures(launch, both)
    name, version = quick.backend.name, quick.backend.version.partition("+")[0]
    path = RECORDS / f"{name}-{version}{'-processes' if environment == 'processes' else ''}.json"
    save_text(path, record_of(both, failures).to_json())

    recorded = {each.id for each in failures}
    results = (replace(r, by_record=r.id in recorded) for r in quick.results)
    save_text(file, replace(quick, results=tuple(results)).to_json())
    faults = [
        *(f"new failure: {each.id}" for each in both.new_failures),
        *(f"its witness passes: {name}" for name in (*quick.stale, *quick.fixed)),
        *quick.undecided,
    ]
    print(f"{path.name}: {len(failures)} failures recorded; report in {file}", *faults, sep="\n  ")
    return not faults


def write_vocabulary() -> None:
    targets = Target(), Target(profile="smoke", processes=(0, 0, 0, 0, 1, 1, 1, 1))
    features = (one for at in targets for each in every_case(at, 0) for one in each.features)
    save_text(VOCABULARY, vocabulary_text(features))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environments", nargs="*", help="`words` writes the features' words")
    parser.add_argument("--reports", type=Path, default=ROOT / "build" / "reports")
    parser.add_argument("--resume", action="store_true", help="keep what the reports hold")
    parser.add_argument("--jobs", type=int)
    given = parser.parse_args()
    given.reports.mkdir(parents=True, exist_ok=True)
    clean = True
    for name in given.environments:
        if name == "words":
            write_vocabulary()
        else:
            clean &= write_record(name, given.reports, given.resume, given.jobs)
    sys.exit(0 if clean else 1)


if __name__ == "__main__":
    main()
