"""Each collective under `shard_map`, at 4 MiB on each of 8 devices, beside JAX's compiled run."""

import jax
import numpy as np
import pytest

import refshard as rs
from refshard_conformance import Launch, bench, bench_markdown

DEVICES, SIDE = 8, 1024
RING = [(k, (k + 1) % DEVICES) for k in range(DEVICES)]
OPTIONS = {
    "psum": {},
    "pmean": {},
    "pmax": {},
    "pmin": {},
    "all_gather": {"tiled": True},
    "psum_scatter": {"tiled": True},
    "all_to_all": {"split_axis": 0, "concat_axis": 0, "tiled": True},
    "ppermute": {"perm": RING},
}
SHARED = ("psum", "pmean", "pmax", "pmin", "all_gather")  # all devices get the same result


def program(framework, name, value):
    mesh, rows = framework.make_mesh((DEVICES,), ("x",)), framework.P("x")
    sharding = framework.NamedSharding(mesh, rows)
    placed = framework.make_array_from_callback(value.shape, sharding, value.__getitem__)
    mapped = framework.shard_map(
        lambda block: getattr(framework.lax, name)(block, "x", **OPTIONS[name]),
        mesh=mesh,
        in_specs=rows,
        out_specs=framework.P() if name in SHARED else rows,
        check_vma=name != "all_gather",  # JAX cannot infer that a gathered block is replicated
    )
    run = jax.jit(mapped) if framework is jax else mapped
    return lambda: framework.block_until_ready(run(placed))


@pytest.mark.parametrize("name", OPTIONS)
def test_collective(compare, name):
    value = np.random.default_rng(0).integers(-9, 9, (DEVICES * SIDE, SIDE)).astype(np.float32)
    ours, theirs = program(rs, name, value), program(jax, name, value)
    result = compare(ours, compare.peer("JAX", theirs, within=1 if name in SHARED else 1.5))
    assert np.array_equal(result, theirs())
    held = (value.nbytes + compare.peak(ours)) / (value.nbytes + result.nbytes)
    compare.figure("peak memory / inputs and outputs", held, at_most=1.2)


def test_numpy_column_of_bench(benchmark, compare):
    """The same work, as `refshard bench` times it: JAX in a worker, and the model here."""
    options = {"sizes": ["4MiB"], "device_counts": [DEVICES], "runs": 21}
    report = benchmark.pedantic(bench, (Launch("jax"),), options, rounds=1)
    assert report.exit_status == 0
    for each in report.timed:
        if each.workload in OPTIONS:
            target = 1 if each.workload in SHARED else 1.5
            ratio = 1 / each.ratio_to_reference
            compare.figure(f"{each.workload}: time / JAX", ratio, at_most=target)
    compare.publish("command", bench_markdown(report).split("\n\n")[1] + "\n")
