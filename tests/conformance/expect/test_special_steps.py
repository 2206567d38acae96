"""Long vectors, pending operands and host memory: what the model answers, and what JAX declines."""

from random import Random

import numpy as np
import pytest

from planted import first_catch
from refshard._ops import OPS
from refshard_conformance import Launch, Verdict, conform
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._case.ids import parse_id
from refshard_conformance._case.values import make_values
from refshard_conformance._expect.expectation import expect
from refshard_conformance._ops import DESCRIPTIONS
from refshard_conformance._ops.pointwise import Lazy, lazily

LONG = "iota(dimension=0,dtype=int64,shape=(1099511627776))"  # 2^40
TERMS = "c/x=2:e/f32[2,2]:(3,-1,-5,4)@P(x,_)/from_terms(v0,to=P(_,unreduced=(x)))"


@pytest.mark.parametrize(
    "name",
    [
        "slice",
        "rev",
        "roll",
        "pad",
        "concatenate",
        "dynamic_slice",
        "dynamic_update_slice",
        "take",
        "max",
    ],
)
def test_an_element_at_a_time_gives_the_whole_result(name):
    compared = 0
    for seed in range(40):
        x = make_values("int32", (7,), "shuffled", 0)
        use = DESCRIPTIONS[name].sample(Random(seed), x.shape, x.dtype)
        further = [
            make_values(dtype.name, shape, values or "position", 1)
            for shape, dtype, values in use.further
        ]
        arrays = use.arrange(x, further)
        (whole,) = OPS[name].apply(arrays, use.params)
        if whole.ndim == 1:
            lazy = lazily(name, list(map(Lazy.of, arrays)), use.params)
            assert [lazy.at(place) for place in range(lazy.length)] == whole.tolist()
            compared += 1
    assert compared > 5


def test_the_model_peeks_at_a_vector_of_any_length():
    case = parse_id(
        f"c/x=2//peek(body={{|{LONG};rev(v0,dimensions=(0))|v1}},offsets=(0,-1),to=P(x))/jit"
    )
    assert expect(case).outputs[0].value.tolist() == [2**40 - 1, 2**39, 2**39 - 1, 0]


def test_jax_declines_a_vector_that_it_would_have_to_hold():
    # Small enough to be harmless if it did run.
    steps = "iota(dimension=0,dtype=int32,shape=(16777216));with_sharding_constraint(v0,to=P(x))"
    body = f"{{|{steps};rev(v1,dimensions=(0))|v2}}"
    held = f"c/x=2//peek(body={body},offsets=(0,-1),to=P(x))/jit"
    (result,) = conform(Launch("jax"), select=[held], jobs=1).results
    assert (result.verdict, result.outcome.signature) == (Verdict.UNSUPPORTED, "long-vector")


def test_an_op_acts_on_the_outcome_of_a_pending_sum():
    expectation = expect(parse_id(f"{TERMS};abs(v1)/jit,out=P()"))
    assert np.asarray(expectation.outputs[0].value).tolist() == [2, 3]
    assert expectation.may_refuse
    assert "program:pending" in expectation.needs


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (f"{TERMS};abs(v1)/jit", "outputs need shardings"),
        (f"{TERMS.replace('-5', '0.5')};abs(v1)/jit,out=P()", "small whole numbers"),
        (f"c/x=2//peek(body={{|{LONG}|v0}},offsets=(0),to=P(x))/", "needs jit"),
        (f"c/x=2//peek(body={{|{LONG}|v0}},offsets=(),to=P(x))/jit", "equal blocks"),
        (
            f"c/x=2//peek(body={{|{LONG};reduce_sum(v0,axes=(0))|v1}},offsets=(0),to=P())/jit",
            "at a time",
        ),
        (
            f"c/x=2//peek(body={{|{LONG.replace('64', '32')}|v0}},offsets=(-1),to=P())/jit",
            "hold its places",
        ),
    ],
)
def test_a_case_without_an_answer_says_why(case, words):
    with pytest.raises(InvalidCase, match=words):
        expect(parse_id(case))


def test_a_softmax_that_counts_one_element_of_padding_is_caught():
    def with_padding(right, scope, x, **params):
        return right(scope, x, **params) + 1

    assert first_catch(["softmax-norm"], steps={"reduce_sum": with_padding})
