"""The generator, the shrinker and the steering, with no backend."""

import dataclasses
import functools

import pytest

from planted import REFERENCE, quick_cases
from refshard_conformance import SetupError
from refshard_conformance._case.features import CORNERS
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import expect
from refshard_conformance._hunt.causes import Cause, Steering
from refshard_conformance._hunt.generator import Generator
from refshard_conformance._ops import DESCRIPTIONS
from refshard_conformance._shrink.shrinker import Shrinker, size_of

EVERYTHING = REFERENCE.describe()
GENERATOR = Generator(EVERYTHING, 0)


@functools.cache
def drawn():
    return [GENERATOR.case(number) for number in range(200)]


def shrunk(expectation, fails):
    shrinker = Shrinker(expectation, GENERATOR.admit)
    while not shrinker.is_done:
        if (proposal := shrinker.propose()) and fails(proposal):
            shrinker.accept(proposal)
    return shrinker.best


def test_a_case_depends_on_the_seed_and_its_number_alone():
    ids = [each.case.id for each in drawn()[:20]]
    again, other = Generator(EVERYTHING, 0), Generator(EVERYTHING, 1)
    assert [again.case(number).case.id for number in reversed(range(20))] == ids[::-1]
    assert {other.case(number).case.id for number in range(20)}.isdisjoint(ids)


def test_programs_are_valid_and_varied():
    cases = [each.case for each in drawn()]
    assert all(each.refusal is None for each in drawn())
    assert all(parse_id(case.id).id == case.id for case in cases)
    assert {len(case.steps) for case in cases} >= set(range(6))
    assert {len(case.meshes[0].devices) for case in cases} >= {2, 3, 4, 6, 8}
    wanted = CORNERS | {"op:shard_map", "op:vjp", "op:fori_loop", "uneven:nested", "spec:unreduced"}
    assert wanted <= set().union(*(each.features for each in drawn()))


def test_programs_have_the_newer_forms_too():
    questions = [each.case.question for each in drawn()]
    maps = [step for each in questions for step in each.all_steps() if step.op == "shard_map"]
    inside = {inner.op for step in maps for inner in step.params["body"].steps}
    assert "shard_map" in inside
    assert len(inside & DESCRIPTIONS.keys()) > 2
    assert {step.results for step in maps} == {1, 2}
    assert any(len(each.outputs) > 1 for each in questions)


def test_it_keeps_to_what_a_backend_declares():
    features = frozenset({"dtype:int32", "op:reshard", "op:rev", "uneven:nested"})
    settings = {"flatten": ("off", "on")}
    backend = dataclasses.replace(
        EVERYTHING, features=features, devices=EVERYTHING.devices[:3], settings=settings
    )
    cases = list(map(Generator(backend, 0).case, range(0, 400, 5)))
    assert set().union(*(each.needs for each in cases)) == features
    assert max(each.case.devices_needed for each in cases) == 3
    assert {each.case.config.get("flatten") for each in cases} == {None, "on"}


def test_a_backend_that_declares_nothing_is_refused(monkeypatch):
    monkeypatch.setattr("refshard_conformance._hunt.generator._ATTEMPTS", 20)
    with pytest.raises(SetupError, match="too few features"):
        Generator(dataclasses.replace(EVERYTHING, features=frozenset()), 0).case(0)


def test_shrinking_leaves_only_what_the_failure_needs():
    case = parse_id(
        "hunt/x=2,y=3@5,4,3,2,1,0/s8[6,4]:small@P(y,x)/neg(v0);"
        "pad(v1,padding_config=((-2,5,1),(1,1,0)),padding_value=-1);rev(v2,dimensions=(0))/jit"
    )
    needed = {"pad:negative-padding", "corner:odd-mesh"}
    best = shrunk(expect(case), lambda each: needed <= each.features).case
    assert best.id in {  # either is least, short of an empty result
        "hunt/y=3/f32[2]@P(_)/pad(v0,padding_config=((-1,0,0)),padding_value=0)/jit",
        "hunt/y=3/f32[1]@P(_)/pad(v0,padding_config=((-1,1,0)),padding_value=0)/jit",
    }


def test_a_collective_is_fitted_to_a_smaller_mesh():
    case = parse_id(
        "hunt/x=4,y=2/f32[16]@P((x,y))/shard_map(v0,body={psum(v0,axes=(y));"
        "pshuffle(v1,axes=(x),perm=(3,1,0,2))},in_specs=(P((x,y))),out_spec=P((x,y)))/jit"
    )
    best = shrunk(
        expect(case), lambda each: "op:pshuffle" in each.features and each.case.devices_needed > 1
    )
    assert best.case.devices_needed == 2
    assert "op:psum" not in best.features


@pytest.mark.parametrize("op", [name for name in DESCRIPTIONS if name != "iota"])
@pytest.mark.slow
def test_a_failure_of_any_op_shrinks_to_that_op_on_one_device(op):
    first = max(quick_cases(f"op-{op}"), key=lambda each: size_of(each.case))
    best = shrunk(first, lambda each: f"op:{op}" in each.features).case
    assert [step.op for step in best.steps] == [op]
    assert best.devices_needed == 1 < first.case.devices_needed
    assert size_of(best).sharded_axes == 0


def test_a_long_program_shrinks_to_the_step_that_fails():
    long = [each for each in drawn() if len(each.case.steps) > 3][:8]
    assert len(long) == 8
    for each in long:
        op = each.case.steps[-2].op
        best = shrunk(each, lambda proposal, op=op: f"op:{op}" in proposal.features).case
        assert [step.op for step in best.steps] == [op], each.case.id
        assert parse_id(best.id).id == best.id


TWO_RESULTS = (
    "hunt/x=2/s32[4]@P(x)/shard_map(v0,body={v0|neg(v0);abs(v0);psum(v2,axes=(x))|v1,v3},"
    "in_specs=(P(x)),out_specs=(P(x),P())):2;rev(v1,dimensions=(0))/jit,v3@P(x),v2@P()"
)
NESTED = (
    "hunt/x=2,y=2/s32[4]@P((x,y))/shard_map(v0,axis_names=(x),body={v0|abs(v0);shard_map(v1,"
    "axis_names=(y),body={v0|neg(v0);psum(v1,axes=(y))|v1,v2},in_specs=(P(y)),"
    "out_specs=(P(y),P())):2|v3},in_specs=(P(x)),out_spec=P(x))/jit"
)
SORTED = (
    "hunt/x=2/s32[4]:shuffled@P(x)/iota(dimension=0,dtype=int32,shape=(4));"
    "sort_key_val(v0,v1,dimension=0):2;neg(v3)/jit,v2@P(x),v4@P(x)"
)


@pytest.mark.parametrize(
    ("case", "failing", "left"),
    [
        (TWO_RESULTS, "neg", [("shard_map", 1), ("neg", 1)]),
        (TWO_RESULTS, "psum", [("shard_map", 1), ("psum", 1)]),
        (TWO_RESULTS, "rev", [("rev", 1)]),
        (NESTED, "abs", [("shard_map", 1), ("abs", 1)]),
        (NESTED, "psum", [("shard_map", 1), ("shard_map", 1), ("psum", 1)]),
        (SORTED, "sort_key_val", [("sort_key_val", 2)]),
        (SORTED, "neg", [("neg", 1)]),
    ],
)
def test_other_outputs_results_and_inner_steps_are_shrunk_away(case, failing, left):
    best = shrunk(expect(parse_id(case)), lambda each: f"op:{failing}" in each.features).case
    assert [(step.op, step.results) for step in best.question.all_steps()] == left
    assert len(best.question.wanted) == 1


def test_a_failure_that_needs_two_results_keeps_both():
    def fails(each):
        computed = [out for out in each.case.outputs if out.value >= len(each.case.inputs)]
        return len(computed) == 2 and {"op:neg", "op:psum"} <= each.features

    best = shrunk(expect(parse_id(TWO_RESULTS)), fails).case
    assert [step.op for step in best.question.all_steps()] == ["shard_map", "neg", "psum"]
    assert [output.value for output in best.outputs] == [1, 2]


@pytest.mark.parametrize(("seconds", "avoided"), [(3.0, True), (0.01, False)])
def test_only_a_costly_defect_is_avoided(seconds, avoided):
    steering = Steering()
    cause = Cause(None, None, None, frozenset({"op:shard_map"}), hits=0)
    alike = [each for each in drawn() if cause.common <= each.features]
    for each in drawn():
        hit = each in alike[::3]
        cause.hits += hit
        steering.note(each, seconds if hit else 0.1, cause if hit else None)
    skipped = [each for each in drawn() if steering.skips(1, each, [cause])]
    assert skipped == (alike if avoided else [])
    assert not steering.skips(10, alike[0], [cause])
