"""Cases are drawn for what a backend declares, and a generator's own failure is ours."""

from dataclasses import replace

import pytest

from planted import REFERENCE
from refshard_conformance._case.errors import ModelError
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import expect
from refshard_conformance._generate import profiles
from refshard_conformance._generate.family import Family, Target
from refshard_conformance._generate.profiles import families, fixed_cases, plan
from refshard_conformance._judge.judge import judge_answer
from tools.faults.planting import planted_in

OPS = ("shard_map", "psum", "all_gather", "reduce_max")
FEATURES = frozenset({"dtype:float32", "dtype:int32", *(f"op:{op}" for op in OPS)})
YOUNG = replace(REFERENCE.describe(), features=FEATURES)


def cases_for(backend, family, seed=0):
    return families()[family].cases(Target.of(backend), seed)


def in_mesh_order(right, scope, x, axes, **params):
    return right(scope, x, axes=tuple(name for name, _ in scope.grid if name in axes), **params)


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.slow
def test_a_young_backend_that_gathers_in_mesh_order_is_caught(seed):
    backend = replace(YOUNG, features=FEATURES | {"spec:tuple"}) if seed else YOUNG
    cases = cases_for(backend, "all_gather", seed)
    assert len(cases) >= families()["all_gather"].count
    assert not any(each.missing_from(backend) for each in cases)
    with planted_in({"all_gather": in_mesh_order}):
        verdicts = [judge_answer(each, REFERENCE.run(each.case.question)).verdict for each in cases]
    assert verdicts.count("wrong") > 1


def test_a_backend_that_cannot_call_again_gets_each_kind_in_a_case_of_its_own():
    cases = cases_for(YOUNG, "op-reduce_max")
    assert not any(each.missing_from(YOUNG) for each in cases)
    fills = {each.case.inputs[0].fill for each in cases}
    assert fills >= {"negative", "fraction", "nans", "infinities", "ties", "wide"}


def test_a_family_that_a_backend_cannot_run_still_shows_as_unsupported():
    cases = cases_for(YOUNG, "op-rev")
    assert cases
    assert all("op:rev" in each.missing_from(YOUNG) for each in cases)


def test_a_typed_worker_can_opt_out_of_ragged_axes():
    everything = REFERENCE.describe()
    typed = replace(everything, limits={"ragged-axes": "an axis is a struct"})
    for mesh in ("x=2,2", "x=2,_=2", "x=2:ae", "x=2,x=2"):
        case = expect(parse_id(f"c/{mesh}/f32[4]@P()"))
        assert case.refusal
        assert not case.missing_from(everything)
        assert bool(case.missing_from(typed)) == (mesh != "x=2,x=2")


def test_the_fixed_cases_hold_those_of_any_seed(monkeypatch):
    few = {name: families()[name] for name in ("op-neg", "memory", "sort-indices")}
    monkeypatch.setattr(profiles, "families", lambda: few)
    fixed = {each.case.id for each in fixed_cases(Target())}
    for profile, seed in (("smoke", 1), ("quick", 2), ("quick", 3)):
        assert {each.case.id for each in plan(Target(profile=profile), seed)} < fixed


@pytest.mark.parametrize(
    "sample",
    [lambda rng, target: parse_id("c/x=2/f32[2]/neg(v7)"), lambda rng, target: rng.no_such_thing],
)
def test_a_generator_that_fails_is_our_error_and_is_not_asked_again(sample):
    with pytest.raises(ModelError, match="refshard's own generator"):
        Family("mine", sample, 1).cases(Target(), 0)
