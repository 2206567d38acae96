"""Runs `check` on every correct program and on every defect in a larger program, for one release.

    python tests/programs/survey.py [--backend NAME] [--python PATH] [--save FILE] [NAME...]

It fails on a false alarm, on a defect that is missed, and unless nine in ten are at the right line.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import embedding

from refshard_backends import Options
from refshard_conformance import CheckReport, Launch, load_known_failures
from refshard_conformance._check.culprit import Explainer, first_wrong_step
from refshard_conformance._run.remote import Remote
from refshard_conformance._workers.session import Session


class Passes:
    """The runs that passed, a line for each, so that a survey can be taken up again."""

    def __init__(self, file, backend):
        self._file, self._release = file, [backend.name, backend.version]
        self._saved = list(map(json.loads, file.read_text().splitlines())) if file.exists() else []

    def __contains__(self, run):
        return [*self._release, run] in self._saved

    def add(self, run):
        with self._file.open("a") as file:
            print(json.dumps([*self._release, run]), file=file)


def ask(session, source, name):
    target = {"kind": "program", "source": str(source), "name": name}
    subject = Remote.in_session(session, target)
    return subject, CheckReport(name, session.description, subject.judge())


def correct_runs(backend, folder, names, seeds):
    """A name for each run of a correct program, and a file whose ``build`` makes it."""
    module = embedding.file_of(backend, "correct")
    for function in embedding.functions_of(module):
        is_program = any(getattr(each, "id", "") == "program" for each in function.decorator_list)
        for seed in seeds if is_program and (not names or function.name in names) else ():
            file = folder / f"{function.name}_{seed}.py"
            file.write_text(
                f"import sys; sys.path.append({str(module.parent)!r}); import {module.stem}\n"
                f"build = lambda: {module.stem}.{function.name}({seed})\n"
            )
            yield f"{function.name}, seed {seed}", file


def agrees(session, run, file, passes):
    """None if the platform cannot run the program."""
    if run in passes:
        return True
    report = ask(session, file, "build")[1]
    print(f"{run}: {report}", flush=True)
    if report.summary.startswith("this platform lacks a kernel"):
        return None
    if report.verdict == "agrees":
        passes.add(run)
    return report.verdict == "agrees"


def finding(session, defect, explainer, passes):
    """Whether the defect was found, and whether at the right line."""
    if defect.name in passes:
        return True, True
    subject, report = ask(session, defect.file, defect.function)
    found, step = report.verdict == "differs", None
    if explainer:
        report = explainer.explain(subject, report)
        step = report.culprit
    elif found and report.ruling.differs_from_plain:
        step = first_wrong_step(subject, report.ruling)
    right = bool(step and step.file == str(defect.file) and step.line in defect.lines)
    place = f"{step.op} at {'the right' if right else 'ANOTHER'} line" if step else ""
    print(f"{defect.name}: {report.verdict}, {place or report.summary}", flush=True)
    if explainer:
        print(report, flush=True)
    if right:
        passes.add(defect.name)
    return found, right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="of correct programs and of known failures")
    parser.add_argument("--backend", default="jax")
    parser.add_argument("--python")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--only", choices=("correct", "defects"))
    parser.add_argument("--explain", action="store_true", help="print each defect's whole report")
    parser.add_argument("--save", type=Path, help="lists the runs that passed; they are skipped")
    given = parser.parse_args()
    options = Options(devices=2 if given.backend == "torch" else None)
    launch, agreed, results = Launch(given.backend, given.python, options, timeout=600), [], []
    explainer = Explainer(launch, load_known_failures()) if given.explain else None
    with tempfile.TemporaryDirectory() as name, Session(launch, 2**32) as session:
        folder, backend = Path(name), session.description
        passes = Passes(given.save or folder / "passes", backend)
        print(given.backend, backend.version)
        if given.only != "correct":
            defects = embedding.defects(session, folder, given.names)
            results = [finding(session, each, explainer, passes) for each in defects]
        if given.only != "defects":
            runs = correct_runs(backend, folder, given.names, given.seeds)
            verdicts = [agrees(session, *each, passes) for each in runs]
            agreed = [each for each in verdicts if each is not None]
    found, right = (sum(each[at] for each in results) for at in (0, 1))
    print(f"{sum(agreed)} of {len(agreed)} runs of correct programs agree")
    print(f"{found} of {len(results)} defects found, {right} at the right line")
    return not all(agreed) or found < len(results) or 10 * right < 9 * found


if __name__ == "__main__":
    sys.exit(main())
