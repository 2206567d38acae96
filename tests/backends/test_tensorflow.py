"""The TensorFlow adapter, against TensorFlow. `make test-all` also runs `smoke` and regressions."""

import itertools
import subprocess

import pytest

from refshard_backends import Options
from refshard_conformance import Launch, load_known_failures
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import expect
from refshard_conformance._generate.family import Target
from refshard_conformance._generate.profiles import families
from refshard_conformance._run.script import complete_script
from refshard_conformance._workers.session import Session

pytestmark = pytest.mark.environments

GATHER = "x=2/f32[2]@P(x)/reshard(v0,to=P(_))"
MISPLACED = "x=2@1,0/f32[2,2]@P(x,_)/reshard(v0,to=P(_,x))"

# Runs scripts in one process, which spares each the import of TensorFlow.
RUN_SCRIPTS = """
import contextlib, runpy, sys
for path in sys.argv[1:]:
    try:
        with contextlib.redirect_stdout(sys.stderr):
            runpy.run_path(path, run_name="__main__")
    except SystemExit as end:
        print(end.code)
"""


def case(text):
    return expect(parse_id(f"case/{text}"))


@pytest.fixture(scope="module")
def session(interpreter):
    with Session(Launch("tensorflow", interpreter("tensorflow"))) as session:
        yield session


@pytest.mark.parametrize(
    ("text", "verdict", "signature"),
    [
        ("x=2,y=3@5,3,1,0,2,4/bf16[3,2]:edge@P(y,x)", "pass", ""),
        ("x=2/bf16[]@P()", "pass", ""),
        ("x=2@1,0/s32[2,1]/from_buffers(v0,shape=(2),to=P(x))", "pass", ""),
        ("x=2;y=2@4,5/f32[2]@P()/reshard(v0,to=P(mesh=1))", "pass", ""),
        ("x=2/f32[3]@P(x)", "pass", ""),
        ("x=2/f32[2,2]@P(x,x)", "pass", ""),
        (MISPLACED, "wrong", "values"),
        ("x=2/f32[4]:edge@P(x)/reshard(v0,to=P(_))", "wrong", "bits"),
        ("x=2,y=2/f32[4]@P((x,y))", "unsupported", "spec:tuple"),
        ("x=2/s8[2,2]@P(x,_)/reshard(v0,to=P(_,x))", "unsupported", "dtype"),
        ("x=2/f32[2]@P(x)/concatenate(v0,v0,dimension=0)/jit,out=P(x)", "unsupported", "layout"),
        ("x=2;y=4/f32[2]@P()/reshard(v0,to=P(mesh=1))", "unsupported", "across-meshes"),
    ],
)
def test_verdicts(session, text, verdict, signature):
    outcome = session.run(case(text))
    assert (outcome.verdict, outcome.signature) == (verdict, signature), outcome.diagnosis


def test_a_failed_collective_does_not_fail_the_next_case(session):
    assert session.run(case("x=2/f32[2,0]@P(x,_)/reshard(v0,to=P(_,_))")).verdict == "error"
    assert session.run(case(GATHER)).verdict == "pass"


def test_every_step_passes_a_case_and_so_does_its_script(session, tmp_path):
    backend = session.description
    wanted = {feature for feature in backend.features if feature.startswith("op:")}
    others = {
        "op:reshard": "relayout",
        "op:from_buffers": "building",
        "op:replica_reduce": "replica",
        "op:with_sharding_constraint": "constraint",
        "op:vjp": "gradient",
    }
    by_hand = {  # what their families seldom or never give within the limits
        "op:pad": "x=2/f32[2,1]@P(x,_)/pad(v0,padding_config=((0,0,0),(1,2,0)),padding_value=-1)",
        "op:reduce_and": "x=2/bool[4,2]@P(x,_)/reduce_and(v0,axes=(0))",
    }
    chosen = [case("x=2/f32[3]@P(x)")]
    for op in sorted(wanted):
        family = families()[others.get(op, op.replace(":", "-"))]
        drawn = itertools.islice(family._draws(Target.of(backend), "pool"), 200)
        pool = [case(by_hand[op])] if op in by_hand else drawn
        usable = (e for e in pool if op in e.features and "corner:empty-shard" not in e.features)
        passing = next((each for each in usable if session.run(each).verdict == "pass"), None)
        assert passing, f"no case passes with {op}"
        chosen.append(passing)
    chosen.append(case(MISPLACED))

    paths = [tmp_path / f"case_{number}.py" for number in range(len(chosen))]
    for path, each in zip(paths, chosen, strict=True):
        path.write_text(complete_script(each, session.script(each.case.question)))
        assert "refshard_" not in path.read_text()
    run = subprocess.run(
        [session.launch.python, "-c", RUN_SCRIPTS, *paths], capture_output=True, text=True
    )
    assert run.stdout.split() == ["0"] * (len(chosen) - 1) + ["1"], run.stderr[-3000:]


def test_the_all_to_all_is_what_its_known_failures_blame(interpreter):
    blaming = [entry for entry in load_known_failures() if entry.mode == "all-to-all"]
    witnesses = {entry.name: expect(parse_id(entry.witness)) for entry in blaming}
    with Session(
        Launch("tensorflow", interpreter("tensorflow"), Options(mode="gather"))
    ) as session:
        verdicts = {
            name: session.run(each).verdict
            for name, each in witnesses.items()
            if "corner:empty-shard" not in each.features
        }
    # Without the all-to-all, DTensor says that it has not implemented this gradient.
    assert verdicts.pop("tensorflow-slice-gradient-all-to-all") == "unsupported"
    assert set(verdicts.values()) == {"pass"}
