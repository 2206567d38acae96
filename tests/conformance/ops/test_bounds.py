"""A bound holds for every order of evaluation, and is no wider than rounding explains."""

import functools
import itertools
import math

import ml_dtypes
import numpy as np
import pytest

from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._ops import DESCRIPTIONS
from refshard_conformance._ops.bounds import Bounded, reduction_error

pytestmark = pytest.mark.rule("OP-3")


def evaluate(op, *operands, **params):
    given = [each if isinstance(each, Bounded) else Bounded(each) for each in operands]
    return DESCRIPTIONS[op].evaluate(given, params)[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("op", "ufunc"), [("reduce_sum", np.add), ("reduce_prod", np.multiply)])
def test_every_order_lies_within_the_bound(op, ufunc, dtype):
    for seed in range(20):
        x = np.random.default_rng(seed).normal(size=5).astype(dtype)
        value, error = evaluate(op, x, axes=(0,))
        seen = [float(functools.reduce(ufunc, order)) for order in itertools.permutations(x)]
        assert max(abs(each - float(value)) for each in seen) <= error
        info = ml_dtypes.finfo(dtype)
        size = ufunc.reduce(np.maximum(abs(x.astype(float)), 1))
        assert error <= 6 * (float(info.eps) + float(info.tiny)) * size


def test_a_chain_inherits_its_operands_errors():
    a, b = np.random.default_rng(0).normal(size=(2, 4, 4)).astype(np.float32)
    product = evaluate("dot_general", a, b, dimension_numbers=(((1,), (0,)), ((), ())))
    result = evaluate("mul", evaluate("max", evaluate("sub", product, a), b), product)
    for direction in (-1, 1):
        other = product.value.astype(float) + direction * product.error
        assert (abs(np.maximum(other - a, b) * other - result.value) <= result.error).all()


def test_an_error_moves_with_its_element():
    x = Bounded(np.array([1, 2], np.float32), np.array([0.0, 0.5]))
    padded = evaluate("pad", x, padding_config=((1, 0, 1),), padding_value=7)
    assert padded.error.tolist() == [0, 0, 0, 0.5]


@pytest.mark.parametrize(
    "values", [[0.5, -0.25, 3], [math.inf, 1, 2], [math.nan, 1, 2], [2**22, 2**22, 1]]
)
def test_fractions_and_infinities_can_be_exact(values):
    x = np.array(values, np.float32)
    assert evaluate("reduce_sum", x, axes=(0,)).error is None
    assert reduction_error([Bounded(each) for each in x], "sum", x.sum()) is None


def test_a_sum_that_only_some_orders_round_is_not_exact():
    x = np.array([2**24, 1, -(2**24)], np.float32)
    assert evaluate("reduce_sum", x, axes=(0,)).error >= 1
    assert reduction_error([Bounded(each) for each in x], "sum", x.sum()) >= 1


def test_a_sum_of_one_term_may_flush_a_subnormal():
    x = np.array([1e-45, 1], np.float32)
    assert reduction_error([Bounded(x)], "sum", x).tolist() == [float(x[0]), 0]


def test_an_infinity_times_a_sum_that_may_be_factored_out_has_no_answer():
    x, y = np.array([2, -1], np.float32), np.array([math.inf, 1], np.float32)
    assert evaluate("einsum", x, y, inputs=((0,), (0,)), output=()).value == math.inf
    with pytest.raises(InvalidCase):
        evaluate("einsum", x, y, inputs=((0,), (1,)), output=(1,))
