"""The generator, the shrinker and the steering, with no backend."""

import dataclasses
import functools

import pytest

from planted import REFERENCE
from refshard_conformance import SetupError
from refshard_conformance._case.features import CORNERS
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import expect
from refshard_conformance._hunt.causes import Cause, Steering
from refshard_conformance._hunt.generator import Generator
from refshard_conformance._hunt.shrinker import Shrinker, size_of

EVERYTHING = REFERENCE.describe()
GENERATOR = Generator(EVERYTHING, 0)


@functools.cache
def drawn():
    return [GENERATOR.case(number) for number in range(200)]


def shrunk(expectation, fails):
    shrinker = Shrinker(expectation, GENERATOR)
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
    assert {len(case.steps) for case in cases} == set(range(7))
    assert {len(case.meshes[0].devices) for case in cases} >= {2, 3, 4, 6, 8}
    wanted = CORNERS | {"op:shard_map", "op:vjp", "op:fori_loop", "uneven:nested", "spec:unreduced"}
    assert wanted <= set().union(*(each.features for each in drawn()))


def test_it_keeps_to_what_a_backend_declares():
    features = frozenset({"dtype:int32", "op:reshard", "op:rev", "uneven:nested"})
    settings = {"flatten": ("off", "on")}
    backend = dataclasses.replace(
        EVERYTHING, features=features, devices=EVERYTHING.devices[:3], settings=settings
    )
    cases = list(map(Generator(backend, 0).case, range(40)))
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


def test_any_generated_case_can_be_shrunk():
    for each in drawn()[:12]:
        ops = {feature for feature in each.needs if feature.startswith("op:")}
        best = shrunk(each, lambda proposal, ops=ops: ops <= proposal.features)
        assert size_of(best.case) <= size_of(each.case)
        assert parse_id(best.case.id).id == best.case.id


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
