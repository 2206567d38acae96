"""The workloads of `refshard bench` on JAX: sharded, beside one device and the NumPy reference.

Small by default. For others: `REFSHARD_BENCH_SIZES=1MiB,16MiB pytest benchmarks/test_workloads.py`.
"""

import os

import jax
import numpy as np
import pytest

from refshard_backends import Options
from refshard_backends._jax.backend import JaxBackend
from refshard_backends._protocol.timing import Schedule, filled, time_trial
from refshard_conformance._bench.sizes import parse_size
from refshard_conformance._bench.workloads import WORKLOADS, side_for
from refshard_conformance._expect.expectation import expect

DEVICES, RUNS = 8, 11
SIZES = os.environ.get("REFSHARD_BENCH_SIZES", "64KiB").split(",")


@pytest.fixture(scope="module")
def backend():
    """The adapter changes JAX's settings, which other benchmarks in this process must not see."""
    names = ("jax_enable_x64", "jax_use_shardy_partitioner")
    before = {name: getattr(jax.config, name) for name in names}
    yield JaxBackend(Options(devices=DEVICES))
    for name, value in before.items():
        jax.config.update(name, value)


def held(trial):
    return {
        shard.device: shard.data.numpy() for shard in trial.read(trial.run(trial.before())).shards
    }


def median(trial):
    return np.median(time_trial(trial, Schedule(runs=RUNS, seconds=0))[0]["runs"])


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(benchmark, compare, backend, name, size):
    workload, side = WORKLOADS[name], side_for(parse_size(size), [DEVICES])
    if missing := expect(workload.job(DEVICES, DEVICES).case).missing_from(backend.describe()):
        pytest.skip(f"JAX does not declare {', '.join(missing)} here")
    jobs = workload.job(DEVICES, side), workload.job(1, side)
    sharded, single = (backend.prepare(filled(job.question), job.phase) for job in jobs)
    for job, trial in zip(jobs, (sharded, single), strict=True):
        np.testing.assert_equal(held(trial), held(job.reference()))

    # A gather needs a fresh array for each run, and making one must stay off the clock.
    benchmark.pedantic(sharded.run, setup=lambda: ((sharded.before(),), {}), rounds=RUNS)
    ours = median(sharded)
    for peer, trial in {"one device": single, "NumPy": jobs[0].reference()}.items():
        theirs = median(trial)
        note = f"{ours * 1e3:.4g} ms, against {theirs * 1e3:.4g}"
        compare.figure(f"time / {peer}", ours / theirs, note=note)
