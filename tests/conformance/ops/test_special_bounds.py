"""Bounds of ops that round: native arithmetic lies within them, and a small fault does not."""

import ml_dtypes
import numpy as np
import pytest

from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._ops import DESCRIPTIONS
from refshard_conformance._ops.bounds import Bounded

SOLVE = {"left_side": True, "lower": True, "transpose_a": False, "unit_diagonal": False}
POOL = {"select": "max", "window_dimensions": (2,), "window_strides": (1,), "padding": ((0, 0),)}


def evaluate(op, *operands, **params):
    given = [each if isinstance(each, Bounded) else Bounded(each) for each in operands]
    return DESCRIPTIONS[op].evaluate(given, params)[0]


def assert_tight(bounded, native, share):
    """The native result is within the bound, which is at most a share of the largest element."""
    value = bounded.value.astype(complex)
    assert (abs(native.astype(complex) - value) <= bounded.error).all()
    assert bounded.error.max() <= share * abs(value).max()


@pytest.mark.parametrize(("dtype", "share"), [(np.float32, 1e-5), (ml_dtypes.bfloat16, 0.06)])
@pytest.mark.rule("SPECIAL-8")
def test_functions_computed_another_way_lie_within_their_bounds(dtype, share):
    x, y = np.random.default_rng(0).uniform(0.5, 4, (2, 64)).astype(dtype)
    wide = x.astype(np.float32)
    assert_tight(evaluate("div", x, y), x * (1 / y).astype(dtype), share)
    assert_tight(evaluate("exp", x), np.exp2(wide * np.float32(np.log2(np.e))).astype(dtype), share)
    assert_tight(evaluate("log", x), (np.log2(wide) * np.float32(np.log(2))).astype(dtype), share)
    assert_tight(evaluate("rsqrt", x), np.sqrt(1 / wide).astype(dtype), share)


@pytest.mark.parametrize(
    ("op", "function"), [("exp", np.exp), ("log", np.log), ("rsqrt", lambda x: x**-0.5)]
)
@pytest.mark.rule("SPECIAL-8")
def test_a_function_passes_on_its_operands_error(op, function):
    x = Bounded(np.float32([0.5, 3]), np.array([0.01, 0.02]))
    for sign in (-1, 1):
        assert_tight(evaluate(op, x), function(x.value + sign * x.error), 0.03)


@pytest.mark.rule("SPECIAL-8")
def test_a_transform_by_a_rounded_matrix_lies_within_the_bound():
    x = np.random.default_rng(0).normal(size=(3, 24)).astype(np.complex64)
    angles = np.outer(range(24), range(24)).astype(np.float32) * np.float32(2 * np.pi / 24)
    assert_tight(evaluate("fft", x, fft_rank=1), x @ np.exp(-1j * angles), 1e-4)
    assert_tight(evaluate("ifft", x, fft_rank=1), x @ np.exp(1j * angles) / 24, 1e-4)


@pytest.mark.rule("SPECIAL-8")
def test_native_solves_lie_within_their_bounds():
    rng = np.random.default_rng(0)
    a = (np.tril(rng.normal(size=(6, 6))) / 2 + 3 * np.eye(6)).astype(np.float32)
    b, square = rng.normal(size=(6, 2)).astype(np.float32), a @ a.T
    assert_tight(evaluate("triangular_solve", a, b, **SOLVE), np.linalg.inv(a) @ b, 1e-4)
    assert_tight(evaluate("cholesky", square), a, 1e-4)


@pytest.mark.parametrize(
    ("op", "operands", "params"),
    [
        ("div", [[1], [0]], {}),
        ("div", [[1], Bounded(np.float32([0.1]), np.array([0.2]))], {}),
        ("rsqrt", [[0]], {}),
        ("exp", [[100]], {}),
        ("fft", [Bounded(np.complex64([np.inf, 1]))], {"fft_rank": 1}),
        ("reduce", [[2**24, 1]], {"monoid": "add", "axes": (0,)}),
        ("variadic_sort", [[0.0, -0.0], [1, 2]], {"dimension": 0, "num_keys": 1}),
        ("select_and_scatter_add", [[1], [5, 5]], POOL),
        ("ragged_dot", [[[1], [2]], [[[3]]], Bounded(np.int32([1]))], {}),
        ("triangular_solve", [[[0]], [[1]]], SOLVE),
        ("cholesky", [[[1, 2], [2, 1]]], {}),
        ("cholesky", [[[1, 1], [1, 1.000001]]], {}),
        ("bitcast_convert_type", [[0]], {"old_dtype": "float32", "new_dtype": "int32"}),
    ],
)
@pytest.mark.rule("SPECIAL-8")
def test_a_use_without_one_answer_is_refused(op, operands, params):
    arrays = [each if isinstance(each, Bounded) else np.float32(each) for each in operands]
    with pytest.raises(InvalidCase):
        evaluate(op, *arrays, **params)
