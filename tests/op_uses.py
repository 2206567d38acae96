"""Small operands and parameters of ops, for the tests of the model and of the suite."""

import numpy as np

A = [[1, 2, 3], [4, 5, 6]]
V = [10, 20, 30, 40]
ROWS = ((1,), (0,), (0,), (), ())  # whole rows, by their index
ELEMENTS = ((), (0,), (0,), (), ())
RUNS = ((1,), (), (0,), (), ())  # windows of a vector
PER_ROW = ((), (1,), (1,), (0,), (0,))  # one element of each row
INT32_MIN = -(2**31)


def array(values):
    given = np.array(values)
    return given.astype({"i": np.int32, "f": np.float32}.get(given.dtype.kind, given.dtype))


def window(computation, size, stride=1, padding=(0, 0), base=1, dilation=1):
    return {
        "computation": computation,
        "window_dimensions": (size,),
        "window_strides": (stride,),
        "padding": (padding,),
        "base_dilation": (base,),
        "window_dilation": (dilation,),
    }


def conv(**changes):
    return {
        "window_strides": (1,),
        "padding": ((0, 0),),
        "lhs_dilation": (1,),
        "rhs_dilation": (1,),
        "dimension_numbers": ((0, 1, 2),) * 3,
        "feature_group_count": 1,
        "batch_group_count": 1,
        **changes,
    }


def gather(numbers, sizes, mode):
    return {"dimension_numbers": numbers, "slice_sizes": sizes, "mode": mode}


def scatter(numbers, mode="drop"):
    return {"dimension_numbers": numbers, "mode": mode}


def pad(*config, value=0):
    return {"padding_value": value, "padding_config": config}
