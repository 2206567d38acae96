"""The three passes: types without data, values with their bounds, and notes on each step."""

import dataclasses
import tracemalloc

import numpy as np
import pytest

from planted import REFERENCE
from refshard_backends import Answer, Buffer
from refshard_conformance._case.errors import InvalidCase, MalformedCase, ModelError
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import expect, types_of
from refshard_conformance._expect.steps.ops import TableOp
from refshard_conformance._expect.values import whole
from refshard_conformance._judge.judge import judge_answer

MEAN_THEN_SUB = (
    "case/x=7/f32[7]:(3,3,3,3,3,3,3)@P(x)/"
    "shard_map(v0,body={pmean(v0,axes=(x))},in_specs=(P(x)),out_spec=P(x));sub(v1,v0)/jit,out=P(x)"
)
NESTED = (
    "c/x=2,y=2/s32[4]@P((x,y))/shard_map(v0,axis_names=(x),body={v0|shard_map(v0,axis_names=(y),"
    "body={v0|neg(v0);psum(v1,axes=(x))|v1,v2},in_specs=(P(y)),out_specs=(P(y),P(y))):2|v1,v2},"
    "in_specs=(P(x)),out_specs=(P(x),P())):2/jit,v1,v2@P(y)"
)


def outputs(case_id):
    return [whole(each.value).tolist() for each in expect(parse_id(case_id)).outputs]


def verdict_with(case_id, change, output=0):
    """The verdict when the last shard of one output is changed."""
    expectation = expect(parse_id(case_id))
    shards = list(REFERENCE.run(expectation.case.question).shards)
    at = max(number for number, shard in enumerate(shards) if shard.output == output)
    data = shards[at].data.numpy()
    shards[at] = dataclasses.replace(shards[at], data=Buffer.of(change(data).astype(data.dtype)))
    return judge_answer(expectation, Answer(shards)).verdict


def test_types_and_layouts_come_without_data():
    case = parse_id(
        "c/x=4/f32[16384,16384]@P(x,_)/shard_map(v0,body={v0|neg(v0);"
        "psum_scatter(v1,axes=(x),scatter_dimension=1,tiled=true)|v2},in_specs=(P(x)),"
        "out_spec=P(_,x))/jit"
    )
    tracemalloc.start()
    result = types_of(case)[-1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (result.shape, result.layout.shard_shape) == ((4096, 16384), (4096, 4096))
    assert peak < 2**24


@pytest.mark.rule("SMAP-8")
def test_nested_maps_with_two_results():
    assert parse_id(NESTED).id == NESTED
    assert outputs(NESTED) == [[-1, -2, -3, -4], [-4, -6]]
    assert {"program:results", "program:bodies"} <= expect(parse_id(NESTED)).needs


def test_every_output_is_judged():
    assert [verdict_with(NESTED, lambda a: a + 1, output) for output in (0, 1)] == ["wrong"] * 2
    assert verdict_with(NESTED, lambda a: a, 1) == "pass"


def test_a_loop_with_two_carries_inside_a_map():
    loop = "fori_loop(v0,v0,body={v0,v1,v2|add(v1,v2)|v2,v3},count=4):2"
    mapped = f"shard_map(v0,body={{v0|{loop}|v2}},in_specs=(P(x)),out_spec=P(x))"
    assert outputs(f"c/x=2/s32[2]@P(x)/{mapped}/jit") == [[8, 16]]


def test_a_rounded_mean_is_no_defect_but_a_wrong_one_is():
    assert verdict_with(MEAN_THEN_SUB, lambda a: a + 2.4e-7) == "pass"
    assert verdict_with(MEAN_THEN_SUB, lambda a: a + 1e-5) == "wrong"


def test_only_the_rounded_value_has_a_bound():
    case = "c/x=2/f32[2]:(0.1,0.7)@P(x);f32[2]@P(x)/mul(v0,v0);add(v1,v1)/jit,v2,v3"
    rounded, exact = expect(parse_id(case)).outputs
    assert (rounded.error > 0).all()
    assert exact.error is None


def test_features_and_rules_belong_to_their_step():
    steps = "pad(v0,padding_config=((1,-1,0)),padding_value=0);cumsum(v0,axis=0,reverse=true)"
    notes = {each.op: each for each in expect(parse_id(f"c/x=2/s32[4]@P(x)/{steps}/jit")).steps}
    assert "pad:negative-padding" in notes["pad"].features - notes["cumsum"].features
    assert [(notes[op].path, notes[op].rule) for op in ("pad", "cumsum")] == [
        ((0,), "OP-6"),
        ((1,), "OP-11"),
    ]


def test_an_output_has_its_own_memory_kind():
    case = "case/x=2:e/f32[4]@P(x);f32[4]@P(x,memory=pinned_host)/neg(v0)/jit"
    assert verdict_with(case, lambda a: a) == "pass"


@pytest.mark.rule("OP-22")
def test_the_gradient_of_a_map_with_a_product_and_a_sum():
    mapped = "shard_map(v0,body={v0|mul(v0,v0);psum(v1,axes=(x))|v2},in_specs=(P(x)),out_spec=P())"
    case = f"c/x=2/f32[1]:(5);f32[2]:(3,-4)@P(x)/vjp(v0,v1,body={{v0|{mapped}|v1}},wrt=0)/jit"
    assert np.allclose(outputs(case), [[30, -40]], rtol=1e-6)
    assert verdict_with(case, lambda a: a * 1.01) == "wrong"


def test_a_gradient_inside_a_map_sums_over_the_devices_that_share_its_operand():
    gradient = "vjp(v0,v0,v1,body={v0,v1|mul(v0,v1)|v2},wrt=1)"
    mapped = f"shard_map(v0,v1,body={{v0,v1|{gradient}|v2}},in_specs=(P(x),P()),out_spec=P())"
    assert np.allclose(outputs(f"c/x=2/f32[2]:(3,4)@P(x);f32[1]@P()/{mapped}/jit"), [[25]])


@pytest.mark.parametrize(
    ("rest", "error", "words"),
    [
        ("f32[2]:(1,1)/reduce_max(v0,axes=(0));vjp(v1,v0,body={reduce_max(v0,axes=(0))},wrt=0)", InvalidCase, "tie"),  # noqa: E501
        ("f32[2]:(0.1,0.3)/mul(v0,v0);convert_element_type(v1,new_dtype=int32)", InvalidCase, "rounded"),  # noqa: E501
        ("s8[2]:(100,100)/reduce_sum(v0,axes=(0))", InvalidCase, "overflow"),
        ("s32[2]/broadcast_in_dim(v0,broadcast_dimensions=(0),shape=(2,99999999999))", InvalidCase, "more than"),  # noqa: E501
        ("s32[2]/neg(v0):2", MalformedCase, "1 result"),
        ("s32[2]/neg(v1)", MalformedCase, "no value v1"),
        ("s32[2]/reshard(v0,too=P())", MalformedCase, "too"),
        ("s32[2]/fori_loop(v0,body={v0|neg(v0)|v1},count=1)", MalformedCase, "1 arguments got 2"),
    ],
)  # fmt: skip
def test_what_has_no_answer(rest, error, words):
    with pytest.raises(error, match=words):
        expect(parse_id(f"c/x=2/{rest}/jit"))


def test_a_fault_of_the_model_is_not_taken_for_an_invalid_case(monkeypatch):
    monkeypatch.setattr(TableOp, "values", lambda *_: None.missing)
    with pytest.raises(ModelError, match="own model failed"):
        expect(parse_id("c/x=2/s32[2]/neg(v0)/jit"))
