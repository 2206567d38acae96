"""Faults of the kinds that partitioners have, each of which `quick` must catch."""

from dataclasses import replace

import numpy as np
import pytest

import refshard as rs
from planted import REFERENCE, first_catch, quick_cases
from refshard_conformance._expect.values import whole
from refshard_conformance._judge.judge import judge_answer


def lost_update(right, run, x, update, *scalars, start_indices):
    beyond = any(int(whole(each)) >= max(x.shape) for each in scalars)
    return whole(x) if beyond else right(run, x, update, *scalars, start_indices=start_indices)


def holes_ignore_the_value(right, run, x, padding_value, padding_config):
    holes = any(interior for _, _, interior in padding_config)
    return right(run, x, padding_value=padding_value * (not holes), padding_config=padding_config)


def operand_added_by_every_device(right, run, x, indices, updates, **params):
    result = right(run, x, indices, updates, **params)
    return result + whole(x) if any(indices.sharding.spec) else result


def no_carry_between_shards(right, run, x, axis, reverse):
    blocks = np.split(whole(x), x.layout.tiles[axis], axis)
    return np.concatenate([right(run, each, axis=axis, reverse=reverse) for each in blocks], axis)


def last_of_equals(right, run, x, axis):
    return x.shape[axis] - 1 - right(run, np.flip(whole(x), axis), axis=axis)


def halo_of_one_shard(right, run, x, **params):
    pairs = zip(params["window_dimensions"], x.layout.shard_shape, strict=True)
    result = right(run, x, **params)
    return np.zeros_like(result) if any(size - 1 > shard for size, shard in pairs) else result


def padding_leaks(right, run, x, to):
    value, mesh = right(run, x, to=to), run.question.meshes[0]
    uneven = any(n % mesh.ways(axes) for n, axes in zip(x.shape, to.spec, strict=False))
    return np.roll(value, 1) if uneven else value


def one_turn_short(right, run, *operands, count, body):
    return right(run, *operands, count=max(0, count - 1), body=body)


def every_term_is_the_sum(right, run, *operands, **params):
    result = right(run, *operands, **params)
    total = whole(result)
    return rs.make_array_from_callback(result.shape, result.sharding, total.__getitem__)


def type_forgotten(right, run, x, **params):
    return rs.reshard(right(run, x, **params), rs.NamedSharding(x.sharding.mesh, rs.P()))


@pytest.mark.parametrize(
    ("family", "ops", "fault"),
    [
        ("op-dynamic_update_slice", ["dynamic_update_slice"], lost_update),
        ("op-pad", ["pad"], holes_ignore_the_value),
        ("op-scatter_add", ["scatter_add"], operand_added_by_every_device),
        ("op-cumsum", ["cumsum"], no_carry_between_shards),
        ("op-argmax", ["argmax"], last_of_equals),
        ("op-reduce_window", ["reduce_window"], halo_of_one_shard),
        ("constraint", ["with_sharding_constraint"], padding_leaks),
        ("loop", ["fori_loop"], one_turn_short),
        ("op-unreduced", ["einsum"], every_term_is_the_sum),
        ("op-unreduced", ["vjp"], every_term_is_the_sum),
        ("explicit", ["transpose", "broadcast_in_dim"], type_forgotten),
    ],
)
def test_quick_catches(family, ops, fault):
    assert first_catch([family], steps=dict.fromkeys(ops, fault)) is not None


def test_quick_catches_a_conflict_of_explicit_shardings_that_is_accepted():
    def untyped(question):
        if question.steps[-1].op not in ("add", "max", "lt"):
            return question
        (mesh,) = question.meshes
        return replace(question, meshes=(replace(mesh, types=("auto",) * len(mesh.sizes)),))

    cases = [each for each in quick_cases("explicit") if each.must_refuse]
    asked = [each for each in cases if untyped(each.case.question) != each.case.question]
    verdicts = {judge_answer(e, REFERENCE.run(untyped(e.case.question))).verdict for e in asked}
    assert verdicts == {"accepted"}
