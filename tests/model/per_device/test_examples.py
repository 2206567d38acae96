import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.mark.parametrize(
    "name", ["collective_matmul", "mlp_step", "ring_attention", "halo_exchange"]
)
def test_an_example_gives_one_result_on_refshard_on_jax_and_unsharded(name, capsys):
    example = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert "bytes in" in capsys.readouterr().out
    results = example["run"](), example["run"](jax, jax.numpy, jax.jit), example["unsharded"]()
    for ours, theirs, whole in zip(*map(jax.tree.leaves, results), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, whole, rtol=1e-5, atol=1e-5)
        by_device = {shard.device.id: shard.data for shard in theirs.addressable_shards}
        for shard in ours.addressable_shards:
            np.testing.assert_allclose(shard.data, by_device[shard.device.id], rtol=1e-5, atol=1e-5)


def test_the_written_out_gradient_is_the_gradient():
    example = runpy.run_path(str(EXAMPLES / "mlp_step.py"))
    weights, x, y = example["WEIGHTS"], example["X"], example["Y"]
    slope = jax.jit(jax.grad(lambda w: ((jax.numpy.tanh(x @ w["up"]) @ w["down"] - y) ** 2).mean()))
    for name, updated in zip(("up", "down"), example["run"](), strict=False):
        expected = weights[name] - example["RATE"] * slope(weights)[name]
        np.testing.assert_allclose(updated, expected, atol=1e-6)
