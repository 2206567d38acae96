"""The JAX adapter, against real JAX. `make conform` runs the whole of `quick` on it."""

import subprocess
import sys

import pytest

from command import refshard
from refshard_backends import Options
from refshard_backends._protocol.wire import answer_from_json
from refshard_conformance import Launch
from refshard_conformance._case.ids import parse_id
from refshard_conformance._workers.session import Session


@pytest.fixture(scope="module")
def jax():
    with Session(Launch("jax", options=Options(devices=4))) as session:
        yield lambda case: session.ask("run", question=parse_id(f"case/{case}").question)


def test_buffers_are_those_of_the_devices_asked_for(jax):
    shards = answer_from_json(jax("x=2,y=2@3,1,0,2/s64[2]:(5,1099511627776)@P(y)")).shards
    assert [(s.device, s.data.numpy().tolist(), s.index, s.replica_id) for s in shards] == [
        (3, [5], ((0, 1),), 0),
        (1, [2**40], ((1, 2),), 0),
        (0, [5], ((0, 1),), 1),
        (2, [2**40], ((1, 2),), 1),
    ]


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        ("x=2/f32[3]@P(x)", "rejected"),
        ("x=2/f32[2,2]@P(x,x)", "rejected"),
        ("x=2:e/f32[2]@P(x)/reshard(v0,to=P(_,unreduced=(x)))/jit,partitioner=gspmd", "error"),
    ],
)
def test_a_refusal_is_told_from_an_internal_error(jax, case, kind):
    assert jax(case)["type"] == kind


def test_a_case_chooses_the_partitioner_for_itself_alone(jax):
    query = "x=2//to_sdy(rank=1,sharding=P(x))"
    assert jax(f"{query}/partitioner=gspmd")["type"] != "answer"
    assert jax(query)["facts"] == {"sdy": '[{"x"}]'}


def test_a_platform_that_is_not_there_gives_one_line():
    done = refshard("conform", "--platform", "abacus")
    assert done.returncode == 2
    assert "no platform 'abacus'" in done.stderr
    assert len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("module", "absent"),
    [("refshard_cli._conform", "jax"), ("refshard_backends._jax.backend", "refshard")],
)
def test_the_runner_loads_no_framework_and_the_backend_no_model(module, absent):
    check = f"import sys, {module}; sys.exit({absent!r} in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
