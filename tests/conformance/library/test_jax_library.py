import subprocess
import sys
from dataclasses import replace

import pytest

from refshard_conformance import (
    KnownFailure,
    Launch,
    SetupError,
    conform,
    issue_report,
    load_known_failures,
    report_html,
)
from refshard_conformance._run.calls import RemoteLibrary, regression_calls
from refshard_conformance._run.checker import Checker
from refshard_conformance._workers.session import Session


@pytest.fixture(scope="module")
def session():
    with Session(Launch("jax")) as session:
        yield session


@pytest.fixture
def library(session):
    return RemoteLibrary(session)


def test_each_witness_in_the_library_is_a_regression_call():
    witnesses = {each.witness for each in load_known_failures()}
    own = {each for each in witnesses if each.startswith("library:jax/")}
    assert own
    assert own <= set(regression_calls())


def test_a_draw_depends_on_its_seed_and_number_alone(library):
    drawn = [library.draw(seed, 2) for seed in (0, 1, 0)]
    assert drawn[0] == drawn[2] != drawn[1]
    assert library.describe(drawn[0][1]).id == drawn[0][1]


@pytest.mark.environments
def test_the_first_lap_traces_every_function(interpreter):
    with Session(Launch("jax", interpreter("jax-0.12.1"))) as session:
        library = RemoteLibrary(session)
        functions = library.catalogue().functions
        drawn = [library.draw(0, number) for number in range(len(functions))]
    assert len(functions) > 500
    assert {each[0] for each in drawn if each} == set(functions)


@pytest.mark.parametrize(
    ("call", "verdict"),
    [
        ("x=2,y=2/f32[2,3]@P(y,x);f32[2,3]@P()/jnp.vdot(v0,v1)/vmap;grad=0+1;out=P(x+y)", "pass"),
        ("x=2/s32[]@P()/jax.random.bits(jax.random.key(v0),shape=(4,))/out=P(x)", "pass"),
        ("x=2/f32[4]@P(x);s32[2]:(1,1)@P(x);f32[2]@P(x)/v0.at[v1].set(v2)", "inconclusive"),
        ("x=2/f32[4]@P(x)/jnp.sum(v0,axis=3)", "inconclusive"),
        ("x=2/f32[4]@P()/jnp.sum(v0)", "inconclusive"),
    ],
)
def test_verdicts(library, call, verdict):
    assert library.judge(f"library:jax/{call}").verdict == verdict


@pytest.mark.parametrize(
    "rest",
    [
        *("jnp.load('x')", "jnp.save('x',v0)", "jax.config.update('a',1)", "open('x')", "v1"),
        *("v0.__class__", "jnp.sum.__globals__", "[v0 for v0 in v0]", "jnp.sum(", "jnp.empty(4)"),
        *("jnp.split(v0,1000000)", "v0/grad=1", "v0/out=P(z)", "v0/out=P(x,x)", "v0/fast"),
    ],
)
def test_an_id_can_only_compute_on_arrays(library, rest):
    with pytest.raises(SetupError, match="is not a call of JAX's library"):
        library.describe(f"library:jax/x=2/f32[2]@P(x)/{rest}")


def test_a_wrong_value_is_shrunk_matched_and_scripted(session, library):
    operand = "f32[2,2]:(1,2,nan,3)@P(x,y)"
    call = library.describe(f"library:jax/x=2,y=2/{operand}/jnp.max(jnp.flip(v0),keepdims=True)")
    seen = library.judge(call.id)
    assert library.shrunk(call, seen, seconds=0) == (call, seen, 0)
    small, _, _ = RemoteLibrary(session, screening=True).shrunk(call, seen, 600)
    assert small.id == "library:jax/x=2/f32[2]:(1,nan)@P(x)/jnp.max(v0)"
    assert set(small.features) < set(call.features)
    result = Checker(session, load_known_failures()).check(small)
    assert result.known_as == "jax-extreme-loses-nan"
    script = library.script(small.id)
    alone = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "refshard" not in script
    assert "AssertionError" in alone.stderr


def test_a_script_passes_where_the_sides_agree(library):
    call = "x=2/c64[3]:(1j,2,3)@P(x)/jax.scipy.linalg.toeplitz(v0)/grad=0;cotangent=P(x);out=P(x)"
    subprocess.run([sys.executable, "-c", library.script(f"library:jax/{call}")], check=True)


LOSES_NAN = "library:jax/x=2/f32[2]:(1,nan)@P(x)/jnp.max(v0)"


@pytest.mark.parametrize(
    ("features", "spares", "excused"),
    [
        (["library:jax.numpy.max"], ["library:jax/x=2/f32[2]@P(x)/jnp.max(v0)"], True),
        (["library:jax.numpy.max"], [LOSES_NAN], False),
        (["library:jax.numpy.flip"], [], False),  # which shrinking takes out
    ],
)
def test_an_entry_excuses_a_call_only_for_its_own_defect(
    session, library, features, spares, excused
):
    call = library.describe(LOSES_NAN.replace("(v0)", "(jnp.flip(v0))"))
    entry = KnownFailure("mine", "jax", "", "library:", ("wrong",), features, "values")
    assert entry.fits(call.features)
    result = Checker(session, [replace(entry, spares=spares, schema=2)]).check(call)
    assert (result.verdict, result.known_as) == ("wrong", "mine" if excused else None)


def test_a_call_is_run_and_reported_like_a_case():
    case = "placement/x=2/f32[2]@P(x)"
    report = conform(select=[LOSES_NAN, case], jobs=1, known=[])
    assert [(each.id, each.verdict) for each in report.results] == [
        (case, "pass"),
        (LOSES_NAN, "wrong"),
    ]
    assert "import jax" in report_html(report, Launch())
    issue = issue_report(LOSES_NAN)
    assert all(part in issue for part in ("jnp.max(v0)", "[] nan", "`jax-extreme-loses-nan`"))
