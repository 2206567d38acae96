"""`quick` has each kind of trouble for each op, and no case of an op that could not fail."""

import functools

import numpy as np
import pytest

from planted import quick_cases
from refshard._internals import KERNELS, OPS
from refshard_conformance._expect.expectation import values_of
from refshard_conformance._generate.directed_collectives import LARGE_SHARD
from refshard_conformance._generate.families.ops import splits_an_operand
from refshard_conformance._generate.work import Probe, Reach

COLLECTIVES = sorted(set(KERNELS) - {"ragged_all_to_all"})
# Drawing the cases of all ops takes most of a minute, so most wait for the slow tests.
FEW_OPS = ("add", "max", "pad", "gather", "cumsum", "reduce_max")
EVERY_OP = [op if op in FEW_OPS else pytest.param(op, marks=pytest.mark.slow) for op in OPS]
ROW = np.arange(1, 9, dtype=np.float32)


@functools.cache
def fills(family):
    inputs = (x for each in quick_cases(family) for x in each.case.inputs)
    return {fill for x in inputs for fill in (x.fill, *x.later)}


def features(family):
    return set().union(*(each.features for each in quick_cases(family)))


@pytest.mark.parametrize("op", EVERY_OP)
def test_each_op_meets_uneven_shards_rank_4_and_a_consumer(op):
    cases, found = quick_cases(f"op-{op}"), features(f"op-{op}")
    assert "with_sharding_constraint:uneven" in found or op == "cholesky"
    assert "rank:4-or-more" in found or op == "ragged_dot"
    assert any(step.op == op for each in cases for step in each.case.steps[:-1])
    assert "op:convert_element_type" in found


@pytest.mark.parametrize(
    "family",
    [
        *(f"op-{op}" for op in FEW_OPS),
        *("op-scatter_add", "op-dot_general", "op-reduce_window", "reshard", "reshard-jit"),
        *COLLECTIVES,
    ],
)
def test_every_kind_of_values_is_tried(family):
    assert fills(family) >= {"negative", "fraction", "nans", "infinities"}
    assert fills(family) & {"wide", "spike"}


@pytest.mark.parametrize("family", [*COLLECTIVES, "reshard", "reshard-jit"])
def test_moves_get_large_shards_and_rank_4(family):
    def shard_bytes(case):
        (x,) = case.inputs
        return 4 * np.prod(x.shape) // case.meshes[0].ways(x.sharding.axes)

    assert max(shard_bytes(each.case) for each in quick_cases(family)) >= LARGE_SHARD
    assert any(len(each.case.inputs[0].shape) == 4 for each in quick_cases(family))


@pytest.mark.parametrize("op", ["reduce_max", "reduce_min", "pmax", "pmin"])
def test_nan_in_a_maximum_masks_no_other_call(op):
    cases = quick_cases(op if op in KERNELS else f"op-{op}")
    later = [(x.fill, *x.later) for each in cases for x in each.case.inputs if x.later]
    assert later
    assert not any("nans" in each for each in later)


@pytest.mark.parametrize("op", EVERY_OP)
def test_each_case_of_an_op_splits_something(op):
    assert all(splits_an_operand(each.case) for each in quick_cases(f"op-{op}"))


@pytest.mark.parametrize("family", ["op-dynamic_update_slice", "explicit", "constraint", "calls"])
def test_no_update_covers_its_whole_operand(family):
    updates = [
        [values_of(each.case)[at].value.shape for at in step.args[:2]]
        for each in quick_cases(family)
        for step in each.case.steps
        if step.op == "dynamic_update_slice" and not each.refusal
    ]
    assert updates
    assert not [x for x, update in updates if x == update and 0 not in x]


def test_a_probe_tells_what_an_op_ignores():
    def update(length):
        return Probe("dynamic_update_slice", [ROW, ROW[:length]], {"start_indices": (0,)})

    assert update(8).ignores(0)
    assert not update(8).ignores(1)
    assert not update(7).ignores(0)


@pytest.mark.parametrize(
    ("op", "params", "reach"),
    [
        ("neg", {}, Reach(0, 0)),
        ("cumsum", {"axis": 0, "reverse": False}, Reach(3, 0)),
        ("cummin", {"axis": 0, "reverse": True}, Reach(0, 3)),
        ("pad", {"padding_value": 0, "padding_config": ((3, -3, 0),)}, Reach(2, 0)),
        ("reduce_sum", {"axes": (0,)}, Reach(3, 3)),
    ],
)
def test_a_probe_tells_how_far_data_travel(op, params, reach):
    assert Probe(op, [ROW], params).reach(0, 0, 4) == reach
