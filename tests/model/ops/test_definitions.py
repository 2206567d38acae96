"""Each op against values worked out without the model."""

import ml_dtypes
import numpy as np
import pytest

import refshard as rs
from op_uses import (
    ELEMENTS,
    INT32_MIN,
    PER_ROW,
    ROWS,
    RUNS,
    A,
    V,
    array,
    conv,
    gather,
    pad,
    scatter,
    window,
)
from refshard._ops import OPS
from refshard._ops.op import ArrayType


def operand(values):
    return values if isinstance(values, np.ndarray) else array(values)


def slide(*args, **kwargs):
    return {
        name: each for name, each in window("", *args, **kwargs).items() if name != "computation"
    }


def solve(**changes):
    return {
        "left_side": True,
        "lower": True,
        "transpose_a": False,
        "unit_diagonal": False,
        **changes,
    }


LITERALS = [
    ("add", [A, [10, 20, 30]], {}, [[11, 22, 33], [14, 25, 36]]),
    ("sub", [A, [[1], [2]]], {}, [[0, 1, 2], [2, 3, 4]]),
    ("mul", [A, 2], {}, [[2, 4, 6], [8, 10, 12]]),
    ("max", [[1.0, np.nan, 3.0], [2.0, 2.0, 2.0]], {}, [2.0, np.nan, 3.0]),
    ("min", [[1, 5], [2, 2]], {}, [1, 2]),
    ("lt", [[1, 2, 3], 2], {}, [True, False, False]),
    ("eq", [[1, 2, 3], 2], {}, [False, True, False]),
    ("neg", [[1, -2]], {}, [-1, 2]),
    ("abs", [[1, -2]], {}, [1, 2]),
    ("select", [[True, False], [1, 2], [3, 4]], {}, [1, 4]),
    ("convert_element_type", [[0, -2]], {"new_dtype": "bool"}, [False, True]),
    ("convert_element_type", [[3, -2]], {"new_dtype": np.float32}, [3.0, -2.0]),
    ("transpose", [[A]], {"permutation": (2, 0, 1)}, [[[1, 4]], [[2, 5]], [[3, 6]]]),
    ("reshape", [A], {"new_sizes": [3, 2]}, [[1, 2], [3, 4], [5, 6]]),
    (
        "broadcast_in_dim",
        [[1, 2]],
        {"shape": (2, 2), "broadcast_dimensions": (0,)},
        [[1, 1], [2, 2]],
    ),
    ("rev", [A], {"dimensions": (1,)}, [[3, 2, 1], [6, 5, 4]]),
    ("roll", [V], {"shift": 5, "axis": 0}, [40, 10, 20, 30]),
    ("concatenate", [A, [[7], [8]]], {"dimension": 1}, [[1, 2, 3, 7], [4, 5, 6, 8]]),
    ("slice", [V], {"start_indices": (1,), "limit_indices": (4,), "strides": (2,)}, [20, 40]),
    ("pad", [V], pad((-1, 2, 1), value=-1), [-1, 20, -1, 30, -1, 40, -1, -1]),
    ("pad", [A], pad((1, -1, 0), (0, -2, 0)), [[0], [1]]),
    ("pad", [V], pad((5, -6, 0), value=7), [7, 7, 7]),
    ("iota", [], {"dtype": "int32", "shape": (2, 2), "dimension": 0}, [[0, 0], [1, 1]]),
    ("dynamic_slice", [V, 40], {"start_indices": (None,), "slice_sizes": (2,)}, [30, 40]),
    ("dynamic_slice", [V, -3], {"start_indices": (None,), "slice_sizes": (2,)}, [20, 30]),
    ("dynamic_slice", [A, -9], {"start_indices": (1, None), "slice_sizes": (1, 2)}, [[4, 5]]),
    ("dynamic_update_slice", [V, [-5], 40], {"start_indices": (None,)}, [10, 20, 30, -5]),
    ("dynamic_update_slice", [V, [1, 2]], {"start_indices": (-1,)}, [10, 20, 1, 2]),
    ("take", [A, [2, -1, 9]], {"axis": 1}, [[3, 1, 3], [6, 4, 6]]),
    ("gather", [A, [[1], [5]]], gather(ROWS, (1, 3), "clip"), [[4, 5, 6], [4, 5, 6]]),
    ("gather", [V, [[1], [3], [-1]]], gather(RUNS, (2,), "fill"), [[20, 30], [0, 0], [0, 0]]),
    ("gather", [A, [[2], [0]]], gather(PER_ROW, (1, 1), "clip"), [3, 4]),
    ("scatter", [V, [[3], [0]], [[1, 2], [3, 4]]], scatter(RUNS), [3, 4, 30, 40]),
    ("scatter", [A, [[2], [0]], [8, 9]], scatter(PER_ROW), [[1, 2, 8], [9, 5, 6]]),
    ("scatter_add", [V, [[1], [1], [9]], [1, 2, 4]], scatter(ELEMENTS), [10, 23, 30, 40]),
    ("scatter_add", [V, [[-1], [9]], [1, 2]], scatter(ELEMENTS, "clip"), [11, 20, 30, 42]),
    ("scatter_mul", [V, [[0], [0]], [2, 3]], scatter(ELEMENTS), [60, 20, 30, 40]),
    ("scatter_max", [V, [[0], [3]], [25, 25]], scatter(ELEMENTS), [25, 20, 30, 40]),
    ("scatter_min", [V, [[0], [3]], [25, 25]], scatter(ELEMENTS), [10, 20, 30, 25]),
    ("reduce_sum", [A], {"axes": (0,)}, [5, 7, 9]),
    ("reduce_prod", [A], {"axes": (0, 1)}, 720),
    ("reduce_max", [A], {"axes": (1,)}, [3, 6]),
    ("reduce_min", [A], {"axes": (1,)}, [1, 4]),
    ("reduce_and", [[6, 3]], {"axes": (0,)}, 2),
    ("reduce_or", [[[True, False], [False, False]]], {"axes": (1,)}, [True, False]),
    ("argmax", [[1, 7, 7, 0]], {"axis": 0}, 1),
    ("argmin", [[1, 0, 7, 0]], {"axis": 0}, 1),
    ("cumsum", [V], {"axis": 0, "reverse": True}, [100, 90, 70, 40]),
    ("cumprod", [A], {"axis": 1, "reverse": False}, [[1, 2, 6], [4, 20, 120]]),
    ("cummax", [[2, 1, 3, 0]], {"axis": 0, "reverse": False}, [2, 2, 3, 3]),
    ("cummin", [[2, 1, 3, 4]], {"axis": 0, "reverse": True}, [1, 1, 3, 4]),
    ("sort", [[[3, 1], [2, 4]]], {"dimension": 0, "output": "values"}, [[2, 1], [3, 4]]),
    ("sort", [[5, 1, 5, 1]], {"dimension": 0, "output": "indices"}, [1, 3, 0, 2]),
    ("top_k", [[5, 1, 9, 5]], {"k": 3, "output": "values"}, [9, 5, 5]),
    ("top_k", [[5, 1, 9, 5]], {"k": 3, "output": "indices"}, [2, 0, 3]),
    ("dot_general", [A, A], {"dimension_numbers": (((1,), (1,)), ((), ()))}, [[14, 32], [32, 77]]),
    ("dot_general", [A, A], {"dimension_numbers": (((0,), (0,)), ((1,), (1,)))}, [17, 29, 45]),
    ("einsum", [A, [1, -1]], {"inputs": ((0, 1), (0,)), "output": (1,)}, [-3, -3, -3]),
    ("einsum", [[[1, 2], [3, 4]]], {"inputs": ((0, 0),), "output": ()}, 5),
    ("reduce_window", [V], window("add", 3, padding=(2, -1)), [10, 30, 60]),
    ("reduce_window", [V], window("add", 2, stride=3, base=2), [10, 30]),
    ("reduce_window", [V], window("min", 2, dilation=2), [10, 20]),
    ("reduce_window", [[-1, -2]], window("max", 2, padding=(2, 0)), [INT32_MIN, -1, -1]),
    ("conv_general_dilated", [[[V]], [[[1, 2]]]], conv(padding=((1, 0),)), [[[20, 50, 80, 110]]]),
    ("conv_general_dilated", [[[V]], [[[1, 2]]]], conv(rhs_dilation=(3,)), [[[90]]]),
    (
        "conv_general_dilated",
        [[A], [[[1, 1]], [[1, -1]]]],
        conv(feature_group_count=2),
        [[[3, 5], [-1, -1]]],
    ),
    (
        "conv_general_dilated",
        [[[[1, 2]], [[3, 4]]], [[[10]], [[-1]]]],
        conv(batch_group_count=2),
        [[[10, 20], [-3, -4]]],
    ),
    ("div", [[1.0, -3.0], 4.0], {}, [0.25, -0.75]),
    ("exp", [[0.0, 1.0, -np.inf]], {}, [1.0, np.e, 0.0]),
    ("log", [[1.0, 0.0, -1.0]], {}, [0.0, -np.inf, np.nan]),
    ("rsqrt", [[4.0, 0.25]], {}, [0.5, 2.0]),
    ("bitcast_convert_type", [[1.0]], {"old_dtype": "float32", "new_dtype": "int32"}, [127 << 23]),
    (
        "fft",
        [np.complex64([1, 2, 3, 4])],
        {"fft_rank": 1},
        np.complex64([10, -2 + 2j, -2, -2 - 2j]),
    ),
    ("ifft", [np.complex64([[4, 8], [0, 0]])], {"fft_rank": 2}, np.complex64([[3, -1], [3, -1]])),
    ("rfft", [[1.0, 2, 3, 4]], {"fft_rank": 1}, np.complex64([10, -2 + 2j, -2])),
    ("irfft", [np.complex64([10, -2 + 2j, -2])], {"fft_rank": 1, "odd": False}, [1.0, 2, 3, 4]),
    ("reduce", [A], {"monoid": "add_plus_one", "axes": (1,)}, [8, 17]),
    (
        "variadic_reduce_window",
        [V],
        {"monoid": "add_plus_one", **slide(2, stride=2, padding=(1, 0))},
        [10, 51],
    ),
    ("variadic_sort", [[3, 1, 2]], {"dimension": 0, "num_keys": 1}, [1, 2, 3]),
    (
        "select_and_scatter_add",
        [[1.0, 10, 100, 1000], [4.0, 3, 2, 1]],
        {"select": "max", "window_dimensions": (3,), "window_strides": (1,), "padding": ((1, 1),)},
        [11.0, 100, 1000, 0],
    ),
    ("ragged_dot", [[[1], [2], [3]], [[[10]], [[7]], [[-1]]], [2, 0, 1]], {}, [[10], [20], [-3]]),
    ("cholesky", [[[4.0, 2], [2, 10]]], {}, [[2.0, 0], [1, 3]]),
    ("triangular_solve", [[[2.0, 9], [1, 4]], [[2.0], [9]]], solve(), [[1.0], [2]]),
    ("triangular_solve", [[[2.0, 9], [1, 4]], [[4.0], [8]]], solve(transpose_a=True), [[1.0], [2]]),
    ("triangular_solve", [[[2.0, 9], [1, 4]], [[4.0, 8]]], solve(left_side=False), [[1.0, 2]]),
    (
        "top_k",
        [[np.inf, np.nan, -np.nan, -np.inf, 3]],
        {"k": 5, "output": "indices"},
        [1, 0, 4, 3, 2],
    ),
    ("neg", [np.uint8([0, 1])], {}, np.uint8([0, 255])),
    ("lt", [[False, True, False], [True, True, False]], {}, [True, False, False]),
    ("reduce_max", [[[False, True], [False, False]]], {"axes": (1,)}, [True, False]),
    ("convert_element_type", [[1, 200]], {"new_dtype": "int8"}, np.int8([1, -56])),
]


@pytest.mark.parametrize(("op", "operands", "params", "right"), LITERALS)
def test_an_op_gives_the_literal_result(op, operands, params, right):
    result = rs.apply_op(op, *map(operand, operands), **params)
    np.testing.assert_array_equal(result, operand(right), strict=True)


def test_every_op_has_a_literal_result():
    assert {op for op, *_ in LITERALS} | {"sort_key_val"} == set(OPS)


@pytest.mark.rule("OP-12")
def test_an_op_of_several_results_gives_a_tuple():
    keys, values = rs.apply_op(
        "sort_key_val", np.float32([3, 1, 3, 0]), np.int8([0, 1, 2, 3]), dimension=0
    )
    np.testing.assert_array_equal(keys, np.float32([0, 1, 3, 3]), strict=True)
    np.testing.assert_array_equal(values, np.int8([3, 1, 0, 2]), strict=True)


def test_tuples_are_compared_entry_by_entry():
    x, y = array([7, 9, 9, 7]), array([4.0, 1, 2, 3])
    assert rs.apply_op("reduce", x, y, monoid="lexical_max", axes=(0,)) == (9, 2)
    for keys, right in (1, [4, 3, 1, 2]), (2, [3, 4, 1, 2]):
        assert rs.apply_op("variadic_sort", x, y, dimension=0, num_keys=keys)[1].tolist() == right


def test_types_need_no_data():
    keys, values = (ArrayType((2**40, 2), np.dtype(name)) for name in ("float32", "complex64"))
    assert OPS["sort_key_val"].result_types([keys, values], {"dimension": 0}) == (keys, values)
    assert OPS["argmax"].result_types([keys], {"axis": 1}) == (((2**40,), np.int32),)
    with pytest.raises(rs.ShardingError, match="but got complex64"):
        OPS["sort_key_val"].result_types([values, keys], {"dimension": 0})


@pytest.mark.parametrize(
    ("op", "operands", "params", "words"),
    [
        ("padd", [V], {}, "try 'pad'"),
        ("pad", [V], {}, r"pad takes \(x, padding_value, padding_config\)"),
        ("pad", [V], pad((-5, 0, 0)), "negative"),
        ("sort_key_val", [V, [1]], {"dimension": 0}, "one shape"),
        ("add", [V, A], {}, "do not broadcast"),
        ("add", [[1], [1.0]], {}, "one dtype"),
        ("reduce_sum", [V], {"axes": (-1,)}, "from 0 to 0"),
        ("reshape", [V], {"new_sizes": (3,)}, "4 elements"),
        ("take", [V, [0.5]], {"axis": 0}, "must be integers"),
        ("dynamic_slice", [V], {"start_indices": (None,), "slice_sizes": (1,)}, "scalar operand"),
        ("gather", [A, [[0]]], gather(ROWS, (1, 4), "clip"), "must fit"),
        ("scatter", [V, [[0]], [1, 2]], scatter(ELEMENTS), "updates must have shape"),
        ("convert_element_type", [V], {"new_dtype": "float99"}, "no dtype"),
        ("conv_general_dilated", [[A], [[[1]]]], conv(), "do not fit"),
        ("slice", [V], {"start_indices": (0,), "limit_indices": (5,), "strides": (1,)}, "within"),
        ("roll", [V], {"shift": 1, "axis": 0.0}, "axis cannot hold 0.0"),
        ("reshape", [V], {"new_sizes": (4.0,)}, "new_sizes cannot hold 4.0"),
        ("pad", [V], {**pad((1, 0, 0)), "padding_value": [1, 2]}, "is a number"),
        ("convert_element_type", [V], {"new_dtype": "f16"}, "no dtype"),
        ("convert_element_type", [V], {"new_dtype": "U3"}, "not a dtype of numbers"),
    ],
)
def test_a_malformed_use_is_refused(op, operands, params, words):
    with pytest.raises(rs.ShardingError, match=words) as refusal:
        rs.apply_op(op, *map(array, operands), **params)
    assert refusal.value.rule == "OP-2"


def test_an_index_past_int64_is_clipped_to_the_end():
    far = np.uint64([2**63])
    assert rs.apply_op("take", V, far, axis=0).tolist() == [40]
    assert rs.apply_op("gather", A, far[None], **gather(ROWS, (1, 3), "clip")).tolist() == [A[1]]


def test_a_window_pads_narrow_integers_with_their_own_extremes():
    x = np.array([-3, -5], ml_dtypes.int4)
    assert rs.apply_op("reduce_window", x, **window("max", 2, 1, (2, 0))).tolist() == [-8, -3, -3]
