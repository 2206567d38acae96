"""Runs `check` on every correct program and on every defect in a larger program, for one release.

    python tests/programs/survey.py [--python PATH] [--seeds N...] [--only KIND] [NAME...]

It fails on a false alarm, on a defect that is missed, and unless nine in ten are at the right line.
"""

import argparse
import re
import sys
import tempfile
from pathlib import Path

from refshard_conformance import CheckReport, Launch, load_known_failures
from refshard_conformance._case.ids import parse_id
from refshard_conformance._check.culprit import first_wrong_step
from refshard_conformance._expect.expectation import expect
from refshard_conformance._run.remote import Remote
from refshard_conformance._workers.session import Session

HERE = Path(__file__).parent
_CALL = re.compile(r"^( +)result = jax\.jit\(program(, .*)?\)\(((?:v\d+(?:, )?)*)\)$", re.MULTILINE)
# JAX computes these wrongly while it traces, so they are the same on one device.
_NEED_A_REFERENCE = ("jax-pmean-unequal-groups",)
_CALLS = {"select_and_scatter_add": "reduce_window"}  # as a script writes an op
# Put in the place of a witness's call: other work, on which its operands and results depend.
_LARGER = """

def larger(mesh, program, args, out_shardings=None):
    import jax.numpy as jnp

    def step(weights, *args):
        h, _ = jax.lax.scan(lambda h, w: (jnp.tanh(h @ w), None), weights[0], weights)
        sane = jnp.abs(h).max() <= 1
        pin = jax.lax.with_sharding_constraint if 'Auto' in str(mesh) else lambda x, _: x
        args = [pin(jnp.where(sane, x, jnp.zeros_like(x)), s) for x, s in zip(args, shardings)]
        return jax.tree.map(lambda y: jnp.where(sane, y, jnp.zeros_like(y)), program(*args)), h

    shardings = [x.sharding for x in args]
    weights = np.random.default_rng(0).normal(size=(3, 4, 4)).astype(np.float32)
    return jax.jit(step, out_shardings=(out_shardings, None)), (weights, *args)
"""


def ask(session, source, name):
    target = {"kind": "program", "source": str(source), "name": name}
    subject = Remote.in_session(session, target)
    return subject, CheckReport(name, session.description, subject.judge())


def functions_of(module, decorator=""):
    pattern = rf"^{decorator}def (\w+)\((?:seed=0)?\):"
    return re.findall(pattern, (HERE / module).read_text(), re.MULTILINE)


def false_alarms(session, folder, names, seeds):
    for name in functions_of("correct.py", "@program\n"):
        for seed in seeds if not names or name in names else ():
            file = folder / f"{name}_{seed}.py"
            file.write_text(
                f"import sys; sys.path.append({str(HERE)!r}); import correct\n"
                f"build = lambda: correct.{name}({seed})\n"
            )
            report = ask(session, file, "build")[1]
            print(f"{name}, seed {seed}: {report}", flush=True)
            yield report.verdict != "agrees"


def witnesses(session, folder, names):
    """For each wrong value that is listed: its name, its file, and the lines of its own steps."""
    for entry in load_known_failures():
        if not (entry.has_case and entry.holds_for(session.description) and entry.kind == "silent"):
            continue
        if names and entry.name not in names:
            continue
        case = parse_id(entry.witness)
        is_traced = case.jit and entry.name not in _NEED_A_REFERENCE and "peek" not in entry.witness
        if not is_traced or session.run(expect(case)).signature != "values":
            continue
        source = session.script(case.question).source
        source, calls = _CALL.subn(r"\1return larger(mesh, program, [\3]\2)", source)
        if calls:
            source = re.sub(
                r"with jax\.(sharding\.use|set)_mesh\(mesh\):",
                "if [jax.sharding.set_mesh(mesh)]:",
                source,
            )
            file = folder / f"{entry.name.replace('-', '_')}.py"
            file.write_text(source + _LARGER)
            ops = {
                each.removeprefix("op:").partition(":")[0]
                for f in entry.features
                for each in f.split("|")
            }
            ops = {_CALLS.get(op, op) for op in ops - {"with_sharding_constraint", "vjp"}}
            lines = enumerate(source.splitlines(), 1)
            yield (
                entry.name,
                file,
                "run",
                {n for n, text in lines if any(re.search(rf"\b{op}\(", text) for op in ops)},
            )


def marked_defects():
    """Those of defects.py, whose guilty line ends in a comment."""
    file = HERE / "defects.py"
    lines = file.read_text().splitlines()
    for name in functions_of("defects.py"):
        start = lines.index(f"def {name}():")
        yield (
            name,
            file,
            name,
            {next(n for n, x in enumerate(lines, 1) if n > start and "  # " in x)},
        )


def findings(session, defects, names):
    """For each defect: whether it must be found, whether it was, and whether at the right line."""
    for name, file, function, lines in defects:
        if not names or name in names:
            subject, report = ask(session, file, function)
            found = report.verdict == "differs"
            suspect = first_wrong_step(subject, report.ruling) if found else None
            right = bool(suspect and suspect.file == str(file) and suspect.line in lines)
            place = f"{suspect.op} at {'the right' if right else 'ANOTHER'} line" if suspect else ""
            print(f"{name}: {report.verdict}, {place or report.summary}", flush=True)
            yield function == "run", found, right


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--python")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--only", choices=("correct", "defects"))
    given = parser.parse_args()
    launch, alarms, results = Launch(python=given.python, timeout=600), [], []
    with tempfile.TemporaryDirectory() as folder, Session(launch, 2**32) as session:
        print(f"jax {session.description.version}")
        if given.only != "correct":
            defects = [*witnesses(session, Path(folder), given.names), *marked_defects()]
            results = list(findings(session, defects, given.names))
        if given.only != "defects":
            alarms = list(false_alarms(session, Path(folder), given.names, given.seeds))
    missed = sum(must and not found for must, found, _ in results)
    found, right = (sum(each[at] for each in results) for at in (1, 2))
    print(f"{sum(alarms)} of {len(alarms)} runs of correct programs did not agree")
    print(f"{found} defects found, {right} at the right line, {missed} missed")
    return any(alarms) or missed > 0 or 10 * right < 9 * found


if __name__ == "__main__":
    sys.exit(main())
