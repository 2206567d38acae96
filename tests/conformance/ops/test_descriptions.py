"""What the suite knows of each op: gradients, exactness, edges and the roles of parameters."""

import inspect

import ml_dtypes
import numpy as np
import pytest

from op_uses import (
    ELEMENTS,
    A,
    V,
    array,
    conv,
    pad,
    scatter,
    window,
)
from refshard._ops import OPS
from refshard_conformance._generate.programs import Variable, results_of
from refshard_conformance._ops import DESCRIPTIONS
from refshard_conformance._ops.bounds import Bounded, is_exact


def test_every_op_is_described_in_its_own_terms():
    assert DESCRIPTIONS.keys() == OPS.keys()
    for name, description in DESCRIPTIONS.items():
        assert description.roles.keys() <= inspect.signature(OPS[name].shape).parameters.keys()
        assert description.kin is None or DESCRIPTIONS[description.kin].kin is None


@pytest.mark.parametrize(
    ("op", "cotangent", "operands", "params", "right"),
    [
        ("pad", [1, 2, 3, 4], [V], pad((-2, -1, 1), value=9), [0, 1, 3, 0]),
        ("take", [1, 2, 4], [V, [3, 0, 9]], {"axis": 0}, [2, 0, 0, 5]),
        ("dynamic_update_slice", V, [V, [7], 9], {"start_indices": (None,)}, [10, 20, 30, 0]),
        ("dynamic_update_slice", V, [V, [7], 9], {"start_indices": (None,), "wrt": 1}, [40]),
        ("cumsum", [1, 2, 3, 4], [V], {"axis": 0, "reverse": False}, [10, 9, 7, 4]),
        ("sub", A, [A, [7, 7, 7]], {"wrt": 1}, [-5, -7, -9]),
        (
            "einsum",
            [1, -1],
            [A, V[:3]],
            {"inputs": ((0, 1), (1,)), "output": (0,), "wrt": 1},
            [-3] * 3,
        ),
    ],
)
def test_a_gradient_is_the_transpose(op, cotangent, operands, params, right):
    data = OPS[op].data_positions(len(operands))
    arrays = [np.array(x, np.float32 if at in data else np.int32) for at, x in enumerate(operands)]
    params = dict(params)
    weights, wrt = Bounded(np.float32(cotangent)), params.pop("wrt", 0)
    gradient = DESCRIPTIONS[op].transpose(weights, list(map(Bounded, arrays)), wrt, params)
    assert (gradient.value.tolist(), gradient.error) == (right, None)


def bf16(values):
    return np.array(values, ml_dtypes.bfloat16)


@pytest.mark.parametrize(
    ("op", "operands", "params", "exact"),
    [
        ("reduce_sum", [bf16([200, 55, 1])], {"axes": (0,)}, True),
        ("reduce_sum", [bf16([256, 1, -256])], {"axes": (0,)}, False),  # only in some orders
        ("reduce_sum", [array([0.1, 1.0])], {"axes": (0,)}, False),
        ("reduce_prod", [np.int8([0, 100, 100])], {"axes": (0,)}, False),
        ("sub", [np.uint8([1]), np.uint8([2])], {}, False),
        ("neg", [np.int8([-128])], {}, False),
        ("conv_general_dilated", [array([[[1.0]]]), array([[[np.inf]]])], conv(), False),
        ("sort_key_val", [array([-0.0, 0.0]), array([1, 2])], {"dimension": 0}, False),
        ("convert_element_type", [array([300.0])], {"new_dtype": "int8"}, False),
        ("convert_element_type", [array([100.0])], {"new_dtype": "int8"}, True),
        ("convert_element_type", [np.int64([2**60 + 1])], {"new_dtype": "float64"}, False),
        ("convert_element_type", [array([200])], {"new_dtype": "int8"}, True),
        ("iota", [], {"dtype": "bfloat16", "shape": (300,), "dimension": 0}, False),
        ("scatter", map(array, [V, [[1], [1]], [1, 2]]), scatter(ELEMENTS), False),
        ("scatter", map(array, [V, [[9], [9]], [1, 2]]), scatter(ELEMENTS), True),
        ("scatter", map(array, [V, [[9], [3]], [1, 2]]), scatter(ELEMENTS, "clip"), False),
        ("sort", [array([np.nan, 1.0])], {"dimension": 0, "output": "values"}, False),
        ("top_k", [array([-0.0, 0.0])], {"k": 1, "output": "indices"}, False),
        ("reduce_window", [np.int8([100, 100])], window("add", 2), False),
        ("reduce_window", [np.int8([100, 100])], window("max", 2), True),
    ],
)
@pytest.mark.rule("OP-3")
def test_only_a_use_with_one_right_result_is_exact(op, operands, params, exact):
    results = results_of(op, list(map(Variable, operands)), params)
    assert bool(results and is_exact(results)) is exact


@pytest.mark.parametrize(
    ("op", "operands", "params", "features"),
    [
        ("pad", [V], pad((-4, 0, 0)), {"negative-padding", "empty-result"}),
        ("pad", [V], pad((1, 0, 0)), set()),
        ("pad", [V], pad((1, -1, 0)), {"negative-padding", "shift"}),
        ("pad", [V], pad((1, 0, 1)), {"interior-padding", "interior-and-low"}),
        (
            "dynamic_update_slice",
            [V, [1], 4],
            {"start_indices": (None,)},
            {"out-of-range", "run-time-index"},
        ),
        ("dynamic_update_slice", [V, [1]], {"start_indices": (-1,)}, {"negative-index"}),
        ("take", [V, [3, 4]], {"axis": 0}, {"out-of-range", "repeated-indices"}),
        ("reduce_window", [V], window("max", 4), {"window-max", "wide-halo"}),
    ],
)
def test_a_use_names_its_edges(op, operands, params, features):
    assert DESCRIPTIONS[op].features(list(map(array, operands)), params) == features
