"""Screening, the tour of pairs, and the shrinking of transforms."""

import dataclasses
from random import Random

import pytest

from planted import REFERENCE
from refshard_conformance import Launch, Outcome, Verdict
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import expect
from refshard_conformance._generate.transforming import TRANSFORMS, step_of, transformed
from refshard_conformance._hunt.causes import ops_of
from refshard_conformance._hunt.generator import BLOCK, Generator
from refshard_conformance._hunt.screening import Batcher, run_together
from refshard_conformance._hunt.tour import BETWEEN, Tour
from refshard_conformance._shrink.shrinker import Shrinker
from refshard_conformance._workers.session import Session

EVERYTHING = REFERENCE.describe()
GENERATOR = Generator(EVERYTHING, 0)
NEG = "c/x=2/f32[4]@P(x)/neg(v0)/jit,out=P()"
TWO = "c/x=2/s32[2]@P(x);s32[2]@P()/add(v0,v1);rev(v2,dimensions=(0))/jit,v2@P(x),v3@P()"
MAX_POOL = (
    "c/x=2/f32[4]:(1,1,1,1)@P(x);f32[4]:(4,3,2,1)@P(x)/vjp(v0,v1,body={reduce_window(v0,"
    "base_dilation=(1),computation=max,padding=((1,1)),window_dilation=(1),window_dimensions=(3),"
    "window_strides=(1))},wrt=0)/jit,out=P(x)"
)


def cases(*ids):
    return [expect(parse_id(each)) for each in ids]


def test_in_one_compile_only_the_wrong_program_is_blamed():
    refused = "c/x=2/f32[3]@P(x)/neg(v0)/jit"
    with Session(Launch("jax")) as session:
        outcomes = run_together(session, cases(TWO, MAX_POOL, NEG), 60)
        assert [each.verdict for each in outcomes] == ["pass", "wrong", "pass"]
        assert run_together(session, cases(NEG, refused), 60).verdict == "error"


def test_cases_like_those_that_ended_a_worker_run_alone():
    batcher, (neg, two, pool) = Batcher(EVERYTHING), cases(NEG, TWO, MAX_POOL)
    assert batcher.batches([neg, two, pool]) == [[neg, two, pool]]
    for each in [neg, two] * 20:
        batcher.note(each, Outcome(Verdict.PASS))
    batcher.note(pool, Outcome(Verdict.CRASH))
    assert batcher.batches([neg, pool, two]) == [[neg, two], [pool]]
    assert max([neg, pool, two], key=lambda e: batcher.suspicion(e, Outcome(Verdict.CRASH))) is pool


def test_a_shard_map_of_empty_blocks_runs_alone():
    mapped = "shard_map(v0,body={psum(v0,axes=(x))},in_specs=(P(x)),out_spec=P())/jit"
    empty, solid, neg = cases(f"c/x=2/f32[0]@P(x)/{mapped}", f"c/x=2/f32[2]@P(x)/{mapped}", NEG)
    assert Batcher(EVERYTHING).batches([solid, empty, neg]) == [[solid, neg], [empty]]


def test_a_backend_that_does_not_screen_gets_one_case_at_a_time():
    backend = dataclasses.replace(EVERYTHING, features=EVERYTHING.features - {"screening"})
    assert list(map(len, Batcher(backend).batches(cases(NEG, TWO)))) == [1, 1]


def test_most_of_a_block_shares_a_compile():
    block = [GENERATOR.case(number) for number in range(BLOCK, 2 * BLOCK)]
    assert len(Batcher(EVERYTHING).batches(block)) < BLOCK / 2


def test_the_tour_repeats_nothing_until_it_has_been_everywhere():
    tour = Tour("abc", Random(0))
    stops = [tour[number] for number in range(9 * len(BETWEEN))]
    assert len(set(stops)) == len(stops)
    assert len({(each.first, each.second) for each in stops[:9]}) == 9


def under(*transforms):
    chain = parse_id("c/x=2/f32[2]@P(x)/neg(v0);rev(v1,dimensions=(0));mul(v2,v2)/jit")
    for seed in range(50):
        try:
            return expect(transformed(Random(seed), chain, *transforms))
        except InvalidCase:
            continue
    raise AssertionError(transforms)


def ops_left(failing, *needed):
    shrinker = Shrinker(failing, GENERATOR.admit)
    while proposal := shrinker.propose():
        if set(needed) <= set(ops_of(proposal.case)):
            shrinker.accept(proposal)
    return ops_of(shrinker.best.case)


@pytest.mark.parametrize(
    "name", sorted(TRANSFORMS.keys() - {"shard_map", "named-vmap", "spmd-vmap"})
)
def test_shrinking_keeps_a_transform_only_if_the_failure_needs_it(name):
    assert ops_left(under(name, "vmap"), "rev") == ("rev",)
    assert ops_left(under(name, "remat"), name, "rev")[0] == step_of(name)
    assert {"remat", "neg", "mul"} & set(ops_left(under("remat", name), name, "rev")) <= {name}


def test_a_worker_that_aborts_is_replaced_without_a_new_start():
    abort = (
        "c/x=2/s32[0]@P(x)/reduce_window(v0,base_dilation=(1),computation=add,padding=((1,1)),"
        "window_dilation=(1),window_dimensions=(1),window_strides=(1))/jit,out=P(x)"
    )
    with Session(Launch("jax"), respawn=True) as session:
        outcomes = [session.run(each) for each in cases(NEG, abort, abort)]
        assert [each.signature for each in outcomes] == ["", "SIGFPE", "SIGFPE"]
        assert session.has_workers and not session.history
        assert session.run(*cases(NEG)).verdict == "pass"
        session.renew()
        assert session.has_workers and not session.history
        assert session.run(*cases(NEG)).verdict == "pass"
