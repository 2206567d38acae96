"""The model's side of the process steps and of pending reductions, against literal values."""

from dataclasses import replace

import numpy as np
import pytest

import refshard as rs
from planted import first_catch
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import expect
from refshard_conformance._expect.values import whole


def of_two_processes(case_id):
    return expect(parse_id(case_id), (0, 0, 1, 1))


def test_local_mesh():
    box = of_two_processes("t/x=2,y=2@3,0,2,1//local_mesh(process=1)")
    assert box.outputs[0].value == {"local mesh": [[3], [2]]}
    assert of_two_processes("t/x=2,y=2@0,2,3,1//local_mesh(process=1)").must_refuse


def test_addressable_shards():
    facts = (
        of_two_processes("t/x=2,y=2@2,3,0,1/s32[4]@P(y)/addressable_shards(v0)").outputs[0].value
    )
    assert facts["addressable in process 1"] == [2, 3]
    assert facts["fully addressable in process 0"] is False
    assert facts["shards in process 1"][:3] == [
        [0, [[0, 2]], 1],
        [1, [[2, 4]], 1],
        [2, [[0, 2]], 0],
    ]


def test_host_local_arrays_interleave_under_a_minor_axis():
    build = "t/x=2,y=2/s32[2,2]/from_host_local(v0,to=P((y,x)))"
    assert whole(of_two_processes(build).outputs[0].value).tolist() == [1, 3, 2, 4]
    back = of_two_processes(f"{build};to_host_local(v1,to=P(x))").outputs[0].value
    assert back == {"array of process 0": [1, 3], "array of process 1": [2, 4]}


def test_host_local_replicas_that_differ_make_no_case():
    with pytest.raises(InvalidCase, match="must hold the same block"):
        of_two_processes("t/x=2,y=2/s32[2,2]/from_host_local(v0,to=P(y))")


@pytest.mark.parametrize(
    ("reduction", "value"), [("mean", 2), ("max", 6), ("min", -3), ("product", -36)]
)
@pytest.mark.parametrize("then", ["P()", "P(unreduced=(y),reduction={})"])
def test_pending_reductions(reduction, value, then):
    terms = "f32[4]:(-3,6,4,1)" if reduction != "product" else "f32[4]:(-3,6,2,1)"
    pending = f"P(unreduced=(x,y),reduction={reduction})"
    steps = f"from_terms(v0,to={pending});reshard(v1,to={then.format(reduction)})"
    result = expect(parse_id(f"t/x=2,y=2:ee/{terms}@P((x,y))/{steps}")).outputs[0].value
    assert whole(result) == np.float32(value)


@pytest.mark.parametrize(("dtype", "reduction"), [("s32", "mean"), ("f32", "median")])
def test_a_reduction_that_has_no_meaning(dtype, reduction):
    with pytest.raises(InvalidCase, match=f"no pending {reduction}"):
        expect(parse_id(f"t/x=2:e/{dtype}[2]@P(_,unreduced=(x),reduction={reduction})"))


@pytest.mark.parametrize(
    ("asked", "done"), [("mean", "sum"), ("max", "min"), ("min", "sum"), ("product", "sum")]
)
def test_another_reduction_is_caught(asked, done):
    def confused(right, run, stacked, to):
        return right(run, stacked, to=replace(to, reduction=done) if to.reduction == asked else to)

    assert first_catch(["reductions"], steps={"from_terms": confused}).verdict == "wrong"


def test_a_reversed_host_local_array_is_caught():
    def backwards(right, run, x, to):
        reversed_data = rs.device_put(whole(x)[::-1], x.sharding)
        return right(run, reversed_data, to=to)

    assert first_catch(["processes"], steps={"to_host_local": backwards}).verdict == "wrong"
