"""Transforms in the model, against values worked out by hand."""

import numpy as np
import pytest

from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import expect
from refshard_conformance._expect.values import whole

PSUM = "shard_map(v0,body={psum(v0,axes=(x))},in_specs=(P(x)),out_spec=P())"
CUBE = "{mul(v0,v0);mul(v1,v0)}"
DOUBLING = "while_loop(v0,v1,body={add(v0,v0)},condition={lt(v0,v1)})"


def expected(program, mesh="x=2"):
    return expect(parse_id(f"c/{mesh}/{program}"))


def per_device(step):
    return f"shard_map(v0,v1,body={{{step}}},in_specs=(P(x),P()),out_spec=P(x))"


@pytest.mark.parametrize(
    ("program", "right"),
    [
        (
            "s32[2,3];s32[2]:(10,20)/vmap(v0,v1,body={add(v0,v1)},in_axes=(1,none),out_axes=(0))/jit",
            [[[11, 24], [12, 25], [13, 26]]],
        ),
        (f"s32[2,2]/vmap(v0,body={{{PSUM}}},in_axes=(1),out_axes=(1))/jit", [[[4, 6]]]),
        (
            "s32[3]/vmap(v0,axis_name=i,body={ppermute(v0,axes=(i),perm=((0,1),(1,2),(2,0)))},"
            "in_axes=(0),out_axes=(0))/jit",
            [[3, 1, 2]],
        ),
        (
            "s32[4];s32[]/"
            + per_device("vmap(v0,axis_name=i,body={psum(v0,axes=(i))},in_axes=(0),out_axes=(0))")
            + "/jit",
            [[3, 3, 7, 7]],
        ),
        (
            "s32[]:(10);s32[3]:(1,2,3)/scan(v0,v1,body={v0,v1|sub(v1,v0)|v2,v0},carried=1,reverse=true,"
            "scanned=1):2/jit,v2,v3",
            [-8, [9, -7, 10]],
        ),
        (
            "bool[2]:(1,0);s32[2]:(1,2)/vmap(v0,v1,body={cond(v0,v1,body={neg(v0)},"
            "otherwise={mul(v0,v0)})},in_axes=(0,0),out_axes=(0))/jit",
            [[-1, 4]],
        ),
        (f"s32[]:(20);s32[]:(9)/{DOUBLING}/jit", [20]),
        (
            "s32[2]:(1,5);s32[]:(9)/"
            + per_device(
                "reshape(v0,new_sizes=());"
                + DOUBLING.replace("(v0,v1,", "(v2,v1,")
                + ";reshape(v3,new_sizes=(1))"
            )
            + "/jit",
            [[16, 10]],
        ),
        (f"f32[2]:(1,-2);f32[2]:(2,3)/jvp(v0,v1,body={CUBE},wrt=0)/jit", [[12, -54]]),
        (
            f"f32[2]:(1,1);f32[2]:(2,3)/vjp(v0,v1,body={{remat(v0,body={CUBE})}},wrt=0)/jit",
            [[12, 27]],
        ),
        (
            f"f32[2]:(1,1);f32[2]:(2,3)/jvp(v0,v0,v1,body={{vjp(v0,v1,body={CUBE},wrt=0)}},wrt=1)/jit",
            [[12, 18]],
        ),
    ],
)
def test_values(program, right):
    for output, literal in zip(expected(program).outputs, right, strict=True):
        np.testing.assert_allclose(whole(output.value), literal, rtol=1e-4)


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (f"s32[]:(0);s32[]:(9)/{DOUBLING}", "must end within"),
        ("s32[2];s32[3]/vmap(v0,v1,body={add(v0,v1)},in_axes=(0,0),out_axes=(0))", "one extent"),
        (f"s32[2,2]/vmap(v0,body={{{PSUM}}},in_axes=(0),out_axes=(0),spmd_axis_name=(x))", "free"),
        ("s32[2];s32[2]/scan(v0,v1,body={neg(v1)},carried=1,scanned=1)", "same shapes"),
        ("f32[2]:(1,2);f32[2]:(3,3)/jvp(v0,v1,body={reduce_max(v0,axes=(0))},wrt=0)", "tie"),
        (
            "s32[2];s32[]:(2)/"
            + per_device(
                "reshape(v0,new_sizes=());lt(v2,v1);cond(v3,v0,"
                "body={ppermute(v0,axes=(x),perm=((0,1),(1,0)))},otherwise={neg(v0)})"
            ),
            "devices disagree",
        ),
    ],
)
def test_what_has_no_answer(program, words):
    with pytest.raises(InvalidCase, match=words):
        expected(f"{program}/jit")


@pytest.mark.rule("TRANS-9")
def test_a_while_loop_need_have_a_tangent_but_no_gradient():
    derivative = "f32[]:(1);f32[]:(1);f32[]:(9)/%s(v0,v1,v2,body={" + DOUBLING + "},wrt=0)/jit"
    tangent, gradient = expected(derivative % "jvp"), expected(derivative % "vjp")
    assert (tangent.may_refuse, gradient.may_refuse) == (False, True)
    assert whole(tangent.outputs[0].value) == whole(gradient.outputs[0].value) == 16


def test_on_explicit_axes_a_vmap_passes_its_axes_on():
    batched = "s32[2,2]@P(x,y)/vmap(v0,body={%s},in_axes=(0),out_axes=(1))/jit"
    plain = expected(batched % "neg(v0)", "x=2,y=2:ee")
    assert tuple(plain.outputs[0].value.sharding.spec) == ("y", "x")
    assert not plain.may_refuse
    sliced = batched % "dynamic_slice(v0,slice_sizes=(2),start_indices=(0))"
    assert expected(sliced, "x=2,y=2:ee").may_refuse
