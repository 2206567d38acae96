from random import Random

import jax
import pytest

from refshard_backends import Body
from refshard_backends._jax import per_device  # noqa: F401  (registers the steps)
from refshard_backends._jax.program import Program
from refshard_backends._record.stage import Stage
from refshard_conformance._case.case import Case, Operand
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import expect
from refshard_conformance._generate.sampling import random_mesh
from refshard_conformance._generate.sampling_per_device import random_shard_map


def in_body(body, operand="f32[4]", options=""):
    mapped = f"shard_map(v0,body={{{body}}},in_specs=(P(x)),{options or 'out_spec=P(x)'})"
    return parse_id(f"case/x=2/{operand}@P(x)/{mapped}/jit")


def test_a_random_shard_map_fits_its_value_and_reaches_the_edges():
    seen = set()
    for seed in range(300):
        rng = Random(seed)
        mesh, shape = random_mesh(rng, 8), rng.choice([(), (8,), (12, 2), (0, 4), (6, 4, 2)])
        if step := random_shard_map(rng, mesh, shape, "int32"):
            case = Case((mesh,), (Operand("int32", shape),), (step,), jit=True)
            assert parse_id(case.id) == case
            try:
                expectation = expect(case)
            except InvalidCase as error:
                assert "rounded" in str(error)
                continue
            assert expectation.refusal is None
            seen |= {feature.partition(":")[2] for feature in expectation.features}
    assert {"partial-manual", "size-1", "empty", "unequal-groups", "out-of-order"} <= seen


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (in_body("psum(v0,axes=(x));lt(v1,v0)", "bf16[2]:(256,1)"), "rounded"),
        (
            in_body("psum(v0,axes=(x));sort(v1,dimension=0,output=indices)", "f32[2]:(0.1,1)"),
            "rounded",
        ),
        (in_body("psum(v0,axes=(x))", "f8e5m2[2]:(8,1)"), "no comparison could fail"),
        (in_body("pmax(v0,axes=(x))", "f32[4]:edge"), "subnormals"),
        (in_body("", options="check_vma=false,out_spec=P()"), "SMAP-5"),
        (in_body("reshard(v0,to=P())"), "belongs outside the body"),
        (parse_id("case/x=2/f32[2]/psum(v0,axes=(x))"), "belongs inside the body"),
    ],
)
def test_the_model_gives_no_answer_where_none_is_promised(case, words):
    with pytest.raises(InvalidCase, match=words):
        expect(case)


def test_a_refusal_by_type_is_allowed_only_where_the_type_varies():
    gathered = expect(in_body("all_gather(v0,axes=(x))", options="out_spec=P()"))
    summed = expect(in_body("psum(v0,axes=(x))", options="out_spec=P()"))
    assert (gathered.may_refuse, gathered.must_refuse, summed.may_refuse) == (True, False, False)


RAGGED = (
    "case/x=2/f32[4];f32[4];s32[4]:(0,1,0,1);s32[4]:(1,1,1,1);s32[4]:(0,0,1,1)/"
    "shard_map(v0,v1,v2,v3,v4,body={ragged_all_to_all(v0,v1,v2,v3,v4,v3,axes=(x))},"
    "in_specs=(P(x),P(x),P(x),P(x),P(x)),out_spec=P(x))/jit"
)


@pytest.mark.parametrize(
    ("case", "value", "instruction"),
    [
        (in_body("pbroadcast(v0,axes=(x),source=1)"), [3, 4, 3, 4], "collective_broadcast"),
        (parse_id(RAGGED), [1, 3, 2, 4], "ragged_all_to_all"),
    ],
)
def test_what_no_cpu_runs_is_lowered_for_a_gpu(case, value, instruction):
    assert expect(case).outputs[0].value.tolist() == value
    question = case.question
    inputs = [each.value.numpy() for each in question.inputs]
    program = Program(Stage(), question, jax.devices())
    function = jax.jit(program.function("program", len(inputs), Body(question.steps)))
    assert instruction in function.trace(*inputs).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(("outer", "inner"), ["xy", "yx"])
@pytest.mark.parametrize(("axes", "out_of_order"), [("x,y", False), ("y,x", True)])
def test_the_order_of_axes_is_the_meshs_however_maps_nest(outer, inner, axes, out_of_order):
    body = f"ppermute(v0,axes=({axes}),perm=((0,1)))"
    for axis in (inner, outer):
        specs = f"in_specs=(P({axis})),out_spec=P({axis})"
        body = f"shard_map(v0,axis_names=({axis}),body={{{body}}},{specs})"
    expected = expect(parse_id(f"case/x=2,y=2/s32[4]@P(_)/{body}/jit"))
    assert expected.may_refuse == out_of_order
    assert ("ppermute:out-of-order" in expected.features) == out_of_order
