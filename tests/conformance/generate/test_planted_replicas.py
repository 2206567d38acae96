"""Faults in a strategy's reduce, each of which `quick` must catch."""

import numpy as np
import pytest

from planted import first_catch
from refshard_conformance._case.errors import InvalidCase
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import expect


def stacked(x):
    return np.stack([shard.data for shard in x.global_shards])


def negative_axis_off_by_one(right, run, x, op, axis):
    return right(run, x, op=op, axis=axis + 1 if axis is not None and axis < 0 else axis)


def sum_for_mean(right, run, x, op, axis):
    return right(run, x, op="SUM", axis=axis).astype(right(run, x, op=op, axis=axis).dtype)


def last_replica_left_out(right, run, x, op, axis):
    total, last = right(run, x, op=op, axis=axis), stacked(x)[-1]
    return (total - last).astype(x.dtype) if op == "SUM" and axis is None else total


def mean_divided_by_replicas_alone(right, run, x, op, axis):
    result = right(run, x, op=op, axis=axis)
    if op == "SUM" or axis is None:
        return result
    return (result * x.layout.shard_shape[axis]).astype(result.dtype)


def mean_of_truncated_means(right, run, x, op, axis):
    if op == "SUM" or axis is None or x.dtype.kind == "f":
        return right(run, x, op=op, axis=axis)
    return np.asarray(np.trunc(np.trunc(stacked(x).mean(1 + axis % x.ndim)).mean(0)))


@pytest.mark.parametrize(
    "fault",
    [
        negative_axis_off_by_one,
        sum_for_mean,
        last_replica_left_out,
        mean_divided_by_replicas_alone,
        mean_of_truncated_means,
    ],
)
def test_a_faulty_reduce_is_caught(fault):
    outcome = first_catch(["replica"], steps={"replica_reduce": fault})
    assert outcome is not None
    assert outcome.verdict == "wrong"


def test_a_right_reduce_is_not_blamed():
    assert first_catch(["replica"]) is None


@pytest.mark.parametrize(
    "rest",
    [
        "f32[2]@P()/replica_reduce(v0,axis=none,op=SUM)",
        "f32[2,2]@P(_,batch)/replica_reduce(v0,axis=none,op=SUM)",
        "f32[2]@P(batch)/replica_reduce(v0,axis=1,op=SUM)",
        "f32[2]@P(batch)/replica_reduce(v0,axis=0,op=MAX)",
        "s32[2]@P(batch)/replica_reduce(v0,axis=0,op=MEAN)",
        "s8[2]:(100,100)@P(batch)/replica_reduce(v0,axis=0,op=SUM)",
    ],
)
def test_what_no_rule_requires_is_no_case(rest):
    with pytest.raises(InvalidCase):
        expect(parse_id(f"case/batch=2/{rest}"))
