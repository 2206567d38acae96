"""`check` in the user's own process, on the real JAX."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from refshard_backends._jax.check.promises import broken_promise
from refshard_conformance import CheckFailed, check

MESH = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("x", "y"))
VALUES = np.random.default_rng(0).normal(size=(4, 4)).astype(np.float32)


def split(value=VALUES, spec=("x", "y"), mesh=MESH):
    return jax.device_put(value, NamedSharding(mesh, P(*spec)))


def struct(shape, dtype, *spec):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(MESH, P(*spec)))


def per_device(body, out_specs, **options):
    return jax.shard_map(body, mesh=MESH, in_specs=P("x", "y"), out_specs=out_specs, **options)


def failure(fn, *args, **options):
    with pytest.raises(CheckFailed) as raised:
        check(fn, *args, **options)
    assert isinstance(raised.value, AssertionError)
    assert raised.value.report.summary in str(raised.value)
    return raised.value.report


def test_a_closure_over_a_pytree_agrees_and_its_donated_arguments_survive():
    scale, x = jnp.bfloat16(3), split()

    @functools.partial(jax.jit, donate_argnums=0, static_argnums=3)
    def step(tree, key, rate, name):
        noise = jax.random.normal(key, (4, 4), jnp.bfloat16)
        return {name: (tree["w"] @ tree["w"]).astype(jnp.bfloat16) * scale * rate + noise}, key

    report = check(step, {"w": x}, jax.random.key(0), jnp.asarray(0.5), "out")
    outputs = [(each.path, each.dtype, each.verdict) for each in report.ruling.outputs]
    assert outputs == [
        ("result[0]['out']", "bfloat16", "agrees"),
        ("result[1]", "uint32", "agrees"),
    ]
    np.testing.assert_array_equal(x, VALUES)


def test_a_mean_in_place_of_a_sum_is_found_only_with_a_reference():
    total = per_device(lambda block: lax.pmean(block.sum(0), "x"), P("y"))
    assert "ran on both sides" in check(total, split()).ruling.notes[0]
    report = failure(total, split(), reference=lambda x: x.sum(0))
    assert (report.verdict, report.ruling.against, report.culprit) == ("differs", "reference", None)
    assert "0.5 times the right one" in str(report)


def test_a_small_update_of_float32_weights_beside_bfloat16_is_held_to_the_reference():
    def stepping(total):
        return lambda w, x: w - 1e-3 * total(jnp.tanh(x.astype(jnp.bfloat16))).astype(w.dtype)

    args, reference = (split(VALUES[0], ["y"]), split()), stepping(lambda h: h.sum(0))
    right = stepping(per_device(lambda h: lax.psum(h.sum(0), "x"), P("y")))
    wrong = stepping(per_device(lambda h: lax.pmean(h.sum(0), "x"), P("y")))
    assert check(right, *args, reference=reference).verdict == "agrees"
    assert failure(wrong, *args, reference=reference).verdict == "differs"


def test_a_constant_that_only_one_function_rounds_is_no_slip():
    def thirds(x):
        return (x.astype(jnp.bfloat16) * (1 / 3)).astype(np.float32).sum() * 3

    assert check(thirds, split(abs(VALUES)), reference=jnp.sum).verdict == "agrees"


def test_a_reference_may_be_numpy_in_its_own_dtype():
    def reference(x):
        return np.asarray(x, np.float64).sum(0)

    assert check(lambda x: x.sum(0), split(), reference=reference).verdict == "agrees"
    assert failure(lambda x: x.mean(0), split(), reference=reference).verdict == "differs"


def test_replicas_that_disagree_are_found_without_a_reference():
    report = failure(per_device(lambda block: block.sum(0), P("y"), check_vma=False), split())
    assert report.ruling.outputs[0].devices == (2, 3)
    assert "replicas disagree" in report.ruling.outputs[0].why
    assert "is right" not in str(report)
    assert report.culprit.op == "shard_map"
    assert "over 'x' may be missing" in report.culprit.slip


def test_collectives_on_one_device_are_those_of_the_backend():
    def body(block):
        axes, groups = ("x", "y"), [[3, 0], [1, 2]]
        return [
            lax.psum(block, axes, axis_index_groups=groups),
            lax.pmax(block, "y") + lax.axis_index(("y", "x")),
            lax.all_gather(block, ("y", "x"), axis=1, tiled=True),
            lax.all_gather(block, axes, axis_index_groups=groups),
            lax.psum_scatter(block, "x", scatter_dimension=1, tiled=True),
            lax.psum_scatter(block, "y")[None],
            lax.all_to_all(block, "y", 0, 1, tiled=True),
            lax.all_to_all(block, "x", 1, 0),
            lax.ppermute(block, axes, [(0, 3), (3, 1)]),
        ]

    x = split(np.arange(16, dtype=np.int32).reshape(4, 4))
    assert len(check(per_device(body, P("y", "x"), check_vma=False), x).outputs("agrees")) == 9


def test_a_block_that_starts_past_int32_is_found_on_one_device():
    firsts = jax.shard_map(lambda x: x[:1], mesh=MESH, in_specs=P("x"), out_specs=P("x"))
    with jax.enable_x64():
        report = check(
            lambda x: firsts(lax.iota(np.uint32, 2**32)) + x, split(np.int8([1, 2]), "x")
        )
    assert report.verdict == "agrees"


def test_a_function_may_set_its_own_explicit_mesh():
    mesh = Mesh(MESH.devices, MESH.axis_names, axis_types=(AxisType.Explicit,) * 2)

    @jax.jit
    def product(x):
        return jnp.einsum("ab,cb->ac", jax.reshard(x, P(None, "y")), x, out_sharding=P("x"))

    def step(x):
        with jax.set_mesh(mesh):
            return product(x)

    assert check(step, split(mesh=mesh), reference=lambda x: x @ x.T).verdict == "agrees"
    assert jax.sharding.get_abstract_mesh().empty


def test_a_function_that_reads_values_runs_without_jit():
    report = check(lambda x: x * 2 if float(x.max()) > 0 else x, split())
    assert "without jit" in report.ruling.notes[0]


def test_seeded_indices_are_in_range_and_variances_positive():
    seen = []

    def step(table, tokens, variance):
        rows = jnp.take(table, tokens, axis=0)  # which is NaN out of range
        return rows * lax.rsqrt(variance), jax.pure_callback(record, tokens, tokens, table)

    def record(tokens, table):
        seen.append((int(tokens.max()), bool((table < 0).any())))
        return tokens

    args = struct((16, 4), "float32", "x"), struct((16,), "int32"), struct((4,), "float32", "y")
    assert check(step, *args).outputs("undecided") == []
    assert seen[-1] == (15, True)


def test_rounding_that_decides_an_output_is_no_alarm():
    def signs(x):
        h = jnp.tanh(x)
        return jnp.sign((h - h.mean(0)).sum(0)), h

    x = split(np.random.default_rng(1).normal(size=(16, 32)).astype(np.float32), [("x", "y")])
    (unchecked,) = check(signs, x).outputs("undecided")
    assert (unchecked.path, "rounding" in unchecked.why) == ("result[0]", True)


@pytest.mark.parametrize(
    ("fn", "argument", "why"),
    [
        (lambda x: (jnp.log(-abs(x)), x.size), split(), "every value is NaN"),
        (jnp.sin, VALUES, "nothing in the program is sharded"),
        (lambda x: None, split(), "no values"),
        (lambda x: jax.ffi.ffi_call("a_gpu_kernel", x)(x), split(), "a_gpu_kernel"),
        (
            lambda x: (x.sum() * jax.random.normal(jax.random.key(0), (2**20,) * 2)).sort()[0],
            split(),
            "shrink the model",
        ),
    ],
    ids=["NaN", "unsharded", "no outputs", "no kernel", "large inside"],
)
def test_what_was_not_looked_at_does_not_pass(fn, argument, why):
    report = failure(fn, argument)
    assert (report.verdict, report.exit_status) == ("undecided", 2)
    assert why in report.summary


@pytest.mark.parametrize(
    ("fn", "argument", "why"),
    [
        (jnp.sin, struct((2**20, 2**20), "float32", "x"), "keep the mesh"),
        (lambda x: x @ x[:3], split(), "test_in_a_test.py:"),
    ],
    ids=["large input", "bad function"],
)
def test_what_cannot_be_loaded_does_not_pass(fn, argument, why):
    report = failure(fn, argument)
    assert (report.verdict, why in report.summary) == ("undecided", True)


def test_an_index_that_breaks_its_promise_is_no_defect():
    def window(x, start):
        numbers = lax.GatherDimensionNumbers((0,), (), (0,))
        taken = lax.gather(x, start, numbers, (2,), mode="promise_in_bounds")
        return lax.with_sharding_constraint(taken, NamedSharding(MESH, P("x")))

    report = failure(window, split(VALUES[0, :3], ()), split(np.int32([9]), ()))
    assert (report.verdict, report.culprit.op) == ("undecided", "gather")
    assert "out of bounds" in report.summary


@pytest.mark.parametrize(("indices", "collide"), [([0, 1], False), ([1, 1], True)])
def test_updates_that_collide_have_no_one_result(indices, collide):
    operands = np.zeros(2, np.float32), np.int32(indices)[:, None], np.ones(2, np.float32)
    numbers = lax.ScatterDimensionNumbers((), (0,), (0,))
    (eqn,) = jax.make_jaxpr(lambda *given: lax.scatter(*given, numbers))(*operands).eqns
    assert ("any of them may win" in broken_promise(eqn, operands)) == collide


def test_weights_from_a_key_are_nudged_and_the_function_is_traced_once():
    def signs(key, rate):
        weights = split(jax.random.normal(key, (16, 32)) + np.random.rand(), [("x", "y")])
        h = lax.with_sharding_constraint(jnp.tanh(weights), NamedSharding(MESH, P(("x", "y"))))
        return jnp.sign((h - h.mean(0)).sum(0)) * rate, h

    assert check(signs, jax.random.key(0), np.float32([2])).verdict == "agrees"


@pytest.mark.slow
def test_a_defect_of_float32_beside_bfloat16_is_found_and_scripted_without_a_case(
    monkeypatch, tmp_path
):
    monkeypatch.setattr("refshard_conformance._check.culprit.as_case", lambda *_: None)

    def loss(x):
        h = (x.astype(jnp.bfloat16) @ VALUES.astype(jnp.bfloat16)).astype(np.float32) + x
        return lax.reduce_window(h, -np.inf, lax.max, (3, 1), (1, 1), "SAME").sum()

    culprit = failure(jax.grad(loss), split(np.tile(VALUES, (2, 1)))).culprit
    assert "(8, 4)" not in culprit.script
    (tmp_path / "alone.py").write_text(culprit.script)
    done = subprocess.run([sys.executable, tmp_path / "alone.py"], capture_output=True, text=True)
    assert "Mismatched elements" in done.stderr


def test_a_mistake_of_our_own_is_not_blamed_on_the_backend(monkeypatch):
    monkeypatch.delattr("refshard_backends._jax.check.traced.held")
    report = failure(jnp.sin, split())
    assert (report.verdict, "refshard itself failed" in report.summary) == ("undecided", True)


def test_the_function_comes_first():
    with pytest.raises(TypeError, match="a function and then its arguments"):
        check(split(), jnp.sin)
