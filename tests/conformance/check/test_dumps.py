"""`check` on a lowered module alone."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from refshard_conformance import Launch, check_target
from refshard_conformance._check.culprit import first_wrong_step
from refshard_conformance._run.remote import Remote
from refshard_conformance._workers.session import Session

MESH = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("x", "y"))


def given(shape, *spec, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(MESH, P(*spec)))


def dump(function, *arguments, platform="cpu", **options):
    traced = jax.jit(function, **options).trace(*arguments)
    return traced.lower(lowering_platforms=(platform,)).as_text(debug_info=True)


@pytest.fixture(scope="module")
def subject():
    with Session(Launch("jax")) as session:
        yield lambda text: Remote.in_session(session, {"kind": "dump", "text": text})


def training_step(table, w, variance, tokens, key):
    def loss(table, w):
        x = table[tokens].astype(jnp.bfloat16)
        x *= jax.random.bernoulli(key, 0.9, x.shape)
        x = lax.scan(lambda x, w: (jnp.tanh(x @ w.astype(x.dtype)), None), x, w)[0]
        return lax.top_k(jax.nn.log_softmax(x.astype(jnp.float32)), 2)[0].mean()

    value, (d_table, d_w) = jax.value_and_grad(loss, (0, 1))(table, w)
    return {"loss": value, "table": table - d_table, "w": w - d_w / jnp.sqrt(variance)}


def with_a_map(a, b):
    product = jax.shard_map(
        lambda a, b: lax.psum(a @ b, "y"),
        mesh=MESH,
        in_specs=(P("x", "y"), P("y")),
        out_specs=P("x"),
    )
    return jnp.cumsum(product(jnp.sin(a), b), 0)


def shifted(x):
    y = lax.with_sharding_constraint(jnp.exp(x), NamedSharding(MESH, P()))
    z = lax.pad(y, 0.0, [(1, -1, 0)])
    return z * 3


@pytest.mark.slow
def test_a_right_step_for_a_tpu_raises_no_alarm(subject):
    weights = given((2, 8, 8), None, "x", "y")
    arguments = given((16, 8), "y"), weights, weights, given((4, 6), "x", dtype="int32")
    text = dump(training_step, *arguments, jax.random.key(0), platform="tpu", donate_argnums=0)
    ruling = subject(text).judge()
    assert [each.verdict for each in ruling.outputs] == ["agrees"] * 3
    assert ruling.outputs[0].path == "result['loss']"
    assert not any("float64" in note for note in ruling.notes)


@pytest.mark.parametrize("shardy", [True, False])
def test_a_map_runs_on_both_sides(subject, shardy):
    with jax._src.config.use_shardy_partitioner(shardy):
        text = dump(with_a_map, given((4, 8), "x", "y"), given((8, 4), "y"), platform="cuda")
    ruling = subject(text).judge()
    assert ruling.verdict == "agrees"
    assert any("shard_map body ran on both sides" in note for note in ruling.notes)
    assert not any("float64" in note for note in ruling.notes)


def test_a_defect_is_found_at_its_line(subject):
    remote = subject(dump(shifted, given((8,)), out_shardings=NamedSharding(MESH, P("x"))))
    suspect = first_wrong_step(remote, remote.judge())
    assert (suspect.op, suspect.line) == ("pad", inspect.getsourcelines(shifted)[1] + 2)
    verdicts = [
        remote.variant(["until", last]).judge().verdict for last in (2, remote.count_steps() - 1)
    ]
    assert verdicts == ["agrees", "differs"]


@pytest.mark.slow
def test_a_step_in_a_loop_gets_a_case_a_script_and_a_workaround(tmp_path):
    def pooled(x):
        return lax.reduce_window(jnp.tanh(x), -np.inf, lax.max, (3,), (1,), "SAME").sum()

    def descent(x):
        return lax.fori_loop(0, 3, lambda _, x: x - jax.grad(pooled)(x), x)

    (tmp_path / "step.mlir").write_text(dump(descent, given((8,), "x"), platform="cuda"))
    report = check_target(str(tmp_path / "step.mlir"))
    culprit = report.culprit
    assert "lax.reduce_window" in culprit.source
    assert culprit.within == "the gradient, in turn 1 of a loop"
    assert report.known_as == "jax-select-and-scatter-stride-1"
    assert culprit.case.startswith("check/")
    assert "reduce_window" in culprit.script
    assert "P() for each array" in culprit.workaround


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: dump(jnp.linalg.inv, given((2, 4, 4), "x"), platform="tpu"), "which CPU lacks"),
        (lambda: dump(jnp.sin, given((2**20, 2**20), "x")), "too large"),
        (lambda: dump(jnp.sin, given((4,), "x"))[:300], "no StableHLO module"),
        (lambda: dump(jnp.sin, np.ones(4, np.float32)), "nothing in the program is sharded"),
    ],
)
def test_what_cannot_be_checked_is_undecided(subject, make, words):
    ruling = subject(make()).judge()
    assert ruling.verdict == "undecided"
    assert words in ruling.outcome.diagnosis


@pytest.mark.environments
@pytest.mark.parametrize("name", ["jax-0.6.2", "jax-0.12.1"])
def test_another_release_compiles_it(name, interpreter, tmp_path):
    text = dump(shifted, given((8,)), out_shardings=NamedSharding(MESH, P("x")))
    (tmp_path / "step.mlir").write_text(text, "utf-16")
    report = check_target(str(tmp_path / "step.mlir"), Launch("jax", interpreter(name)))
    assert (report.backend.version, report.verdict) == (name[4:], "differs")
    assert report.culprit.op == "pad"
