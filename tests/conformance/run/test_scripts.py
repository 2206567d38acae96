"""A standalone script exits non-zero exactly when the judge fails the case."""

import dataclasses
import functools
import json
import runpy
import subprocess
import sys

import numpy as np
import pytest

from planted import REFERENCE
from refshard_backends import Answer, Buffer, Script
from refshard_backends._record.stage import Recorder
from refshard_conformance import Launch, SetupError, load_known_failures, standalone_script
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import expect
from refshard_conformance._generate.family import Target
from refshard_conformance._generate.profiles import families
from refshard_conformance._judge.judge import judge_answer
from refshard_conformance._judge.verdict import Verdict
from refshard_conformance._run.script import complete_script
from refshard_conformance._workers.session import Session

MOVE = "case/x=2,y=2@3,1,0,2/f32[4,2]@P((y,x),_)/reshard(v0,to=P(x,y))"
# No sharding in it is unreduced, but its result is.
GRADIENT = (
    "case/x=2:e/f32[2,3]:small@P(x,_);f32[2,3]:small@P(_,_,reduced=(x));f32[2,2]:small@P(x,_)"
    "/vjp(v0,v2,v1,body={einsum(v0,v1,inputs=((0,1),(1,2)),out_sharding=P(x,_),output=(0,2))},"
    "wrt=1)/jit"
)
UNEVEN = "case/x=4/f32[6]@P(x)"

# Runs each script as a program would, with refshard out of reach, and prints the exit statuses.
DRIVER = """
import contextlib, io, json, runpy, sys
for name in ("refshard", "refshard_backends", "refshard_conformance"):
    sys.modules[name] = None
statuses = []
for path in sys.argv[1:]:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            runpy.run_path(path, run_name="__main__")
    except SystemExit as stop:
        statuses.append(stop.code)
    except Exception as error:
        statuses.append(repr(error)[:200])
print(json.dumps(statuses))
"""


@functools.cache
def one_of_each_family():
    """Of the families for single ops, which are many and alike, only every fifth."""
    sampled = [family for family in families().values() if family.sample]
    ops = [family for family in sampled if family.name.startswith("op-")]
    chosen = [family for family in sampled if family not in ops] + ops[::5]
    return [next(family._draws(Target(), "scripts")) for family in chosen]


def status_of(text, path):
    path.write_text(text)
    try:
        runpy.run_path(str(path), run_name="__main__")
    except SystemExit as stop:
        return stop.code
    except Exception:
        return 1
    raise AssertionError("the script gave no status")


def giving(answer, outputs=0):
    """A backend's half that returns this answer."""
    recorder = Recorder()
    lists = [[] for _ in range(outputs or 1)]
    for s in answer.shards:
        index = s.index and tuple(slice(*bounds) for bounds in s.index)
        lists[s.output].append((s.device, index, s.data.numpy(), s.replica_id, s.memory))
    shards = lists if outputs else lists[0]
    recorder.line(f"def run(): return {recorder.source_of(dict(answer.facts) or shards)}")
    return Script(recorder.source())


def spoilt(answer):
    """The answer, and wrong versions of it. Whether each is really wrong is the judge's to say."""
    yield answer
    if answer.facts:
        yield Answer(facts=dict.fromkeys(answer.facts, "other"))
        return
    *others, last = answer.shards
    data = last.data.numpy()
    wide = data.astype(np.complex128)
    changes = [np.zeros_like(data), np.flip(data), data[None], data.astype(np.complex64)]
    if data.dtype.name in ("float32", "float64"):
        changes += [np.nextafter(data, np.inf), (wide.real + 0.0).astype(data.dtype), data * 1.001]
    for changed in changes:
        yield Answer([*others, dataclasses.replace(last, data=Buffer.of(changed))])
    yield Answer(others)
    for claim in ({"replica_id": 9}, {"memory": "elsewhere"}, {"index": answer.shards[0].index}):
        yield Answer([*others, dataclasses.replace(last, **claim)])


@pytest.mark.filterwarnings("ignore")
def test_the_check_agrees_with_the_judge(tmp_path):
    pending = "case/x=2,y=2:ee/f32[2,4]@P(x,y)/from_terms(v0,to=P(y,unreduced=(x)))"
    split = "case/x=2,y=2:ee/f32[4]@P(y,unreduced=(x))"
    listed = [MOVE, pending, split, "case/x=2/f32[8]:edge@P(x)", "case/x=2/bf16[8]:edge@P(x)"]
    listed += ["case/x=2/f32[2]:(1,1)@P(x)", "case/x=2/f32[2]@P(x,memory=pinned_host)"]
    listed += ["case/x=1/f32[8]:edge@P(x)"]
    listed += ["case/x=2/f32[4]:(0.1,0.2,0.3,0.7)@P(x)/cumsum(v0,axis=0,reverse=false)/jit,v0,v1"]
    signatures = set()
    for expectation in [*one_of_each_family(), *(expect(parse_id(each)) for each in listed)]:
        if expectation.refusal:
            continue
        for answer in spoilt(REFERENCE.run(expectation.case.question)):
            outcome = judge_answer(expectation, answer)
            half = giving(
                answer, len(expectation.outputs) * expectation.case.question.lists_outputs
            )
            text = complete_script(expectation, half)
            assert status_of(text, tmp_path / "script.py") == outcome.verdict.is_failure, text
            brief = complete_script(expectation, half, seen=outcome)
            assert status_of(brief, tmp_path / "script.py") == outcome.verdict.is_failure, brief
            assert outcome.signature != "values" or "claims" not in brief
            signatures.add(outcome.signature)
    assert signatures >= {"", "values", "bits", "dtype", "index", "replica id", "memory kind"}


@pytest.mark.parametrize(
    ("case", "body", "status"),
    [
        (UNEVEN, "raise ValueError('uneven')", 0),
        (UNEVEN, "raise ValueError('INTERNAL')", 1),
        (UNEVEN, "raise KeyError('x')", 1),
        ("case/x=2/f32[4]@P(z)", "return []", 1),
        (MOVE, "raise ValueError('no')", 1),
    ],
)
def test_only_an_allowed_refusal_passes(case, body, status, tmp_path):
    half = Script(f"import numpy as np\ndef run(): {body}", only_if="'INTERNAL' not in str(error)")
    assert status_of(complete_script(expect(parse_id(case)), half), tmp_path / "s.py") == status


def test_a_name_in_the_id_stays_text(tmp_path):
    expectation = expect(parse_id('case/"a\\nraise SystemExit(7)"=2,coding=2/f32[2]@P(coding)'))
    answer = REFERENCE.run(expectation.case.question)
    assert status_of(complete_script(expectation, giving(answer)), tmp_path / "s.py") == 0


def test_a_script_that_hangs_gives_up(tmp_path):
    half = Script("import time\ndef run(): time.sleep(60)")
    path = tmp_path / "hangs.py"
    path.write_text(complete_script(expect(parse_id(MOVE)), half, timeout=0.1))
    assert subprocess.run([sys.executable, path], capture_output=True, timeout=30).returncode == 1


@pytest.mark.slow
def test_jax_scripts_pass_and_fail_as_their_cases_do(tmp_path):
    with Session(Launch("jax")) as session:
        known = [entry for entry in load_known_failures() if entry.holds_for(session.description)]
        known = [entry for entry in known if not entry.witness.startswith("library:")]
        witnesses = [e.witness for e in known if set(e.verdicts) <= {"wrong", "error"}][::4]
        cases = [
            *one_of_each_family(),
            *(expect(parse_id(each)) for each in (*witnesses, GRADIENT)),
        ]
        # A script leaves its settings behind, and these all run in one process.
        cases.sort(key=lambda each: bool(each.case.config))
        failures, paths = [], []
        for number, expectation in enumerate(cases):
            verdict = session.run(expectation).verdict
            if verdict in (Verdict.PASS, Verdict.WRONG, Verdict.ERROR):
                failures.append(verdict.is_failure)
                paths.append(tmp_path / f"{number}.py")
                half = session.script(expectation.case.question)
                paths[-1].write_text(complete_script(expectation, half))
    ran = subprocess.run([sys.executable, "-c", DRIVER, *paths], capture_output=True, text=True)
    for status, failure, path in zip(json.loads(ran.stdout), failures, paths, strict=True):
        assert bool(status) == failure, f"{status}\n{path.read_text()}"
    assert failures.count(False) > 5
    assert failures.count(True) > 2


def test_a_jax_script_checks_what_jax_claims(tmp_path):
    script = standalone_script("case/x=2,y=2/f32[2]@P(x,memory=unpinned_host)")
    assert len(script.splitlines()) <= 44  # of which the comparison takes 9
    lies = {
        "s.replica_id": "0",
        "s.data.sharding.memory_kind": "'device'",
        " s.index": " np.s_[:1,]",
    }
    texts = [script, *(script.replace(*lie) for lie in lies.items())]
    paths = [tmp_path / f"{number}.py" for number in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        path.write_text(text)
    ran = subprocess.run([sys.executable, "-c", DRIVER, *paths], capture_output=True, text=True)
    assert json.loads(ran.stdout) == [0, 1, 1, 1]


def test_a_backend_with_no_scripts_says_so():
    with pytest.raises(SetupError, match="cannot write a script"):
        standalone_script(MOVE, Launch("reference"))
