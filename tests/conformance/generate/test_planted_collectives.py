"""Faults in collectives, shard_map and pmap, each of which `quick` must catch."""

from dataclasses import replace

import numpy as np
import pytest

from planted import first_catch
from refshard._core.dtypes import kind_of, widened
from refshard._per_device.collectives import REDUCTIONS
from refshard_backends import Sharding
from refshard_conformance._generate.sampling import ALL_DTYPES
from refshard_conformance._generate.sampling_per_device import COLLECTIVES, accepts

SINGLE = (*COLLECTIVES, "pbroadcast")
GROUPED = (*REDUCTIONS, "all_gather", "psum_scatter", "all_to_all", "pswapaxes")


def caught(op, fault, family=None):
    return first_catch([family or op], steps={op: fault}) is not None


def with_params(change):
    return lambda right, run, *args, **params: right(run, *args, **params | change(params, run))


def with_blocks(value, change):
    return replace(value, blocks=[np.asarray(change(block)) for block in value.blocks])


def with_operand(change):
    return lambda right, run, x, **params: right(run, with_blocks(x, change), **params)


def with_result(change):
    return lambda right, run, *args, **params: with_blocks(right(run, *args, **params), change)


def in_mesh_order(params, run):
    return {"axes": tuple(sorted(params["axes"], key=run.question.meshes[0].names.index))}


def regrouped(change):
    return with_params(lambda p, run: {"groups": change(p["groups"])} if p.get("groups") else {})


def contiguous(groups):
    indices = iter(range(sum(map(len, groups))))
    return tuple(tuple(next(indices) for _ in group) for group in groups)


@pytest.mark.parametrize("op", [*SINGLE, "axis_index"])
def test_axes_counted_in_mesh_order(op):
    assert caught(op, with_params(in_mesh_order))


@pytest.mark.parametrize("op", GROUPED)
def test_groups_taken_as_contiguous(op):
    assert caught(op, regrouped(contiguous))


@pytest.mark.parametrize("op", [op for op in GROUPED if op not in REDUCTIONS])
def test_groups_sorted(op):
    assert caught(op, regrouped(lambda groups: tuple(tuple(sorted(each)) for each in groups)))


def group_size(run, params):
    groups = params.get("groups")
    return len(groups[0]) if groups else run.question.meshes[0].ways(params["axes"])


def one_element_wrong_when(applies):
    """The least that can go wrong: one element of the result, and only in some cases."""

    def flipped(block):
        block = block.copy()
        if block.size:
            block.flat[-1] = not block.flat[-1]
        return block

    def fault(right, run, x, **params):
        result = right(run, x, **params)
        return with_blocks(result, flipped) if applies(run, x, params) else result

    return fault


@pytest.mark.parametrize("op", SINGLE)
@pytest.mark.slow
def test_a_fault_for_one_group_size(op):
    for size in range(2, 9):
        fault = one_element_wrong_when(lambda run, x, p, size=size: group_size(run, p) == size)
        assert caught(op, fault), size


@pytest.mark.parametrize("op", [op for op in SINGLE if op not in ("pswapaxes", "pshuffle")])
@pytest.mark.slow
def test_a_fault_for_one_dtype(op):
    for dtype in (each for each in ALL_DTYPES if accepts(op, each)):
        fault = one_element_wrong_when(lambda run, x, p, name=dtype: x.blocks[0].dtype.name == name)
        assert caught(op, fault), dtype


def if_kind(kinds, change):
    return lambda block: (
        change(block).astype(block.dtype) if kind_of(block.dtype) in kinds else block
    )


def saturating(right, run, x, **params):
    result, dtype = right(run, x, **params), x.blocks[0].dtype
    if dtype.kind not in "iu":
        return result
    exact = right(run, with_blocks(x, widened), **params)
    return with_blocks(
        exact,
        lambda b: np.clip(b, *np.array([np.iinfo(dtype).min, np.iinfo(dtype).max], b.dtype)).astype(
            dtype
        ),
    )


def by_first_group_size(right, run, x, **params):
    result, groups = right(run, x, **params), params.get("groups") or [()]
    if len(set(map(len, groups))) == 1:
        return result
    return with_blocks(
        result, lambda b: (widened(b) * len(groups[1]) / len(groups[0])).astype(b.dtype)
    )


def keeps_own_block(right, run, x, *, perm, **params):
    idle = set(range(group_size(run, params))) - {destination for _, destination in perm}
    own = right(run, x, perm=tuple((k, k) for k in idle), **params).blocks
    sent = right(run, x, perm=perm, **params)
    pairs = zip(sent.blocks, own, strict=True)
    return replace(sent, blocks=[a if widened(a).any() else b for a, b in pairs])


def swapped_dimensions(params, run):
    return {"split_axis": params["concat_axis"], "concat_axis": params["split_axis"]}


def ragged_zeroes_the_rest(right, run, operand, output, *tables, **params):
    return right(run, operand, with_blocks(output, np.zeros_like), *tables, **params)


def ragged_reads_from_the_start(right, run, operand, output, reads, *tables, **params):
    return right(run, operand, output, with_blocks(reads, np.zeros_like), *tables, **params)


skips_nan = with_operand(if_kind("f", lambda b: np.nan_to_num(widened(b))))
loses_zero_sign = with_result(if_kind("f", lambda b: widened(b) + 0.0))


@pytest.mark.parametrize(
    ("op", "fault"),
    [
        ("psum", saturating),
        ("psum", with_params(lambda p, run: {} if p.get("groups") else {"axes": p["axes"][:1]})),
        (
            "psum",
            lambda right, run, x, **p: with_blocks(
                right(run, x, **p), lambda b: b.astype(x.blocks[0].dtype)
            ),
        ),
        ("pmean", by_first_group_size),
        ("pmean", with_result(if_kind("f", lambda b: np.floor(widened(b))))),
        ("pmax", skips_nan),
        ("pmax", with_result(if_kind("if", lambda b: np.maximum(widened(b), 0)))),
        ("pmin", skips_nan),
        ("pmin", with_result(if_kind("if", lambda b: np.minimum(widened(b), 0)))),
        ("all_gather", with_params(lambda p, run: {"axis": 0})),
        ("all_gather", with_params(lambda p, run: {"axis": max(p["axis"], 0)})),
        ("all_gather", loses_zero_sign),
        ("psum_scatter", saturating),
        ("psum_scatter", with_result(np.flip)),
        ("all_to_all", with_params(swapped_dimensions)),
        ("all_to_all", loses_zero_sign),
        ("pswapaxes", lambda right, run, x, **p: x),
        ("ppermute", with_params(lambda p, run: {"perm": tuple(pair[::-1] for pair in p["perm"])})),
        ("ppermute", keeps_own_block),
        ("pshuffle", with_params(lambda p, run: {"perm": tuple(np.argsort(p["perm"]).tolist())})),
        ("pbroadcast", with_params(lambda p, run: {"source": 0})),
        ("ragged_all_to_all", ragged_zeroes_the_rest),
        ("ragged_all_to_all", ragged_reads_from_the_start),
        ("pmap", with_params(lambda p, run: {"out_axis": p["out_axis"] and 0})),
    ],
)
def test_a_fault_in_one_op(op, fault):
    assert caught(op, fault)


def test_axis_size_of_the_first_axis_alone():
    assert caught("axis_size", with_params(lambda p, run: {"axes": p["axes"][:1]}), "axis_index")


def test_pmap_over_sorted_devices():
    def fault(question):
        (mesh,) = question.meshes
        return replace(question, meshes=(replace(mesh, devices=tuple(sorted(mesh.devices))),))

    assert first_catch(["pmap"], question=fault)


def minor_first(spec):
    return replace(spec, spec=tuple(axes[::-1] for axes in spec.spec))


@pytest.mark.parametrize(
    "change",
    [
        lambda p, run: {"in_specs": tuple(map(minor_first, p["in_specs"]))},
        lambda p, run: {"out_spec": minor_first(p["out_spec"])},
    ],
)
def test_shard_map_with_the_last_axis_major(change):
    assert caught("shard_map", with_params(change))


def test_shard_map_that_checks_no_replicas():
    def unchecked(right, run, *args, out_spec, **params):
        every = Sharding((tuple(run.question.meshes[0].names),))
        return right(run, *args, out_spec=out_spec if out_spec.axes else every, **params)

    outcome = first_catch(["per-device-rejection"], steps={"shard_map": unchecked})
    assert (outcome.verdict, outcome.signature) == ("accepted", "SMAP-4")


def test_nothing_is_caught_without_a_fault():
    assert first_catch([*SINGLE, "ragged_all_to_all", "axis_index", "shard_map", "pmap"]) is None
