"""What `check` costs beside the program's own compile and run, in processor time."""

import sys
import time
from pathlib import Path

import jax
import optax
from jax import lax

from refshard_backends._protocol.wire import to_json
from refshard_backends._record.target import Call
from refshard_backends._serve.check import in_process
from refshard_backends._serve.worker import reply_of
from refshard_conformance._check.culprit import first_wrong_step
from refshard_conformance._run.remote import Remote

sys.path.append(str(Path(__file__).parents[1] / "tests" / "programs"))
import correct


class Pooled(correct.Transformer):
    """With a max-pool along a split dimension, whose gradient JAX gets wrong."""

    def __call__(self, batch):
        logits = super().__call__(batch)
        logits = lax.with_sharding_constraint(logits, correct.on("data", "model"))
        return lax.reduce_window(logits, -float("inf"), lax.max, (1, 3, 1), (1, 1, 1), "SAME")


def _step(model):
    return correct.train_step(model, optax.adam(1e-3), correct.fsdp, 0)


def _cold(work):
    """The processor seconds of a call that finds nothing compiled, and its result."""
    jax.clear_caches()
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def _judged(fn, args):
    server, _ = in_process(Call(fn, args))
    subject = Remote(lambda request: reply_of(lambda: server.serve(to_json(request))), {})
    return subject, subject.judge()


def _own_run(model):
    fn, args = _step(model)
    return _cold(lambda: jax.block_until_ready(fn(*args)))[0]


def test_a_verdict_on_a_transformer(benchmark, compare):
    own, built = _own_run(correct.Transformer()), _step(correct.Transformer())
    seconds, (_, ruling) = benchmark.pedantic(_cold, (lambda: _judged(*built),), rounds=1)
    assert ruling.verdict == "agrees"
    compare.figure("time / its own run", seconds / own, at_most=4, note=f"{seconds:.1f} s")


def test_a_culprit_in_a_transformer(benchmark, compare):
    own, built = _own_run(Pooled()), _step(Pooled())
    seconds, suspect = benchmark.pedantic(
        _cold, (lambda: first_wrong_step(*_judged(*built)),), rounds=1
    )
    assert suspect.op == "select_and_scatter_add"
    compare.figure("time / its own run", seconds / own, at_most=10, note=f"{seconds:.1f} s")


def test_growth_at_ten_times_the_equations(benchmark, compare):
    def located(layers):
        def loss(weights, h):
            for each in weights:
                h = h + jax.nn.gelu(jax.nn.standardize(h) @ each)
            return lax.reduce_window(h, -float("inf"), lax.max, (3, 1), (1, 1), "SAME").sum()

        weights = [correct.normal(n, (8, 8), None, "model") for n in range(layers)]
        args = weights, correct.normal(0, (16, 8), "data")
        seconds, suspect = _cold(lambda: first_wrong_step(*_judged(jax.grad(loss), args)))
        assert suspect.op == "select_and_scatter_add"
        return seconds

    tenth, whole = located(2), benchmark.pedantic(located, (20,), rounds=1)
    compare.figure("time / a tenth", whole / tenth, at_most=12, note=f"{whole:.1f} s")
