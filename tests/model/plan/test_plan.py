import itertools
import math
import pickle
import random
from collections import Counter, defaultdict

import numpy as np
import pytest

import naive
import refshard as rs
from random_shardings import counting, every_spec, random_mesh, random_sharding, with_terms
from refshard import P

MESH = rs.make_mesh((4, 2), ("x", "y"))


def on(spec, mesh=MESH):
    return rs.NamedSharding(mesh, spec)


def random_moves(count, source_pending=False, target_pending=False):
    rng = random.Random(count)
    for _ in range(count):
        shape = tuple(rng.choice([0, 1, 2, 3, 4, 4, 5, 6, 8]) for _ in range(rng.randrange(4)))
        mesh = random_mesh(rng)
        source = random_sharding(rng, len(shape), source_pending, mesh)
        target = random_sharding(rng, len(shape), target_pending, rng.choice([mesh, None]))
        yield shape, source, target, rng.choice(["pad", "nested"]), rng.choice(["pad", "nested"])


def buffers(array):
    return {shard.device.id: shard.data for shard in array.global_shards}


def assert_same_buffers(actual, expected):
    assert actual.keys() == expected.keys()
    for device, buffer in expected.items():
        np.testing.assert_array_equal(actual[device], buffer, strict=True)


def test_the_move_that_needs_224_bytes():
    plan = rs.plan_reshard((8, 8, 8), on(P("y", None, "x")), on(P(None, ("x", "y"))), np.float32)
    assert plan.bytes_received.tolist() == plan.bytes_sent.tolist() == [224] * 8
    assert (plan.total_bytes, plan.is_minimal) == (1792, True)
    assert "1,792 bytes" in repr(plan)
    assert pickle.loads(pickle.dumps(plan)).total_bytes == 1792


@pytest.mark.rule("PLAN-2", "PLAN-3", "PLAN-4")
@pytest.mark.parametrize("pending", [False, True])
def test_transfers_bring_each_missing_element_once(pending):
    for shape, source, target, first, second in random_moves(250, pending):
        source, target = source.layout(shape, first), target.layout(shape, second)
        plan = rs.plan_reshard(shape, source, target, np.int16)
        missing, held = naive.missing_elements(source, target), naive.held_elements(source)
        assert plan.bytes_received.tolist() == [2 * len(each) for each in missing.values()]

        brought, sent = defaultdict(list), Counter()
        for move in plan.transfers():
            box = itertools.product(*map(range, move.start, move.stop))
            elements = [(move.term, at) for at in box]
            assert held[move.sender] >= set(elements) and move.nbytes == 2 * len(elements) > 0
            brought[move.receiver] += elements
            sent[move.sender] += move.nbytes
        assert all(sorted(brought[device]) == sorted(missing[device]) for device in missing)
        assert plan.bytes_sent.tolist() == [sent[device] for device in held]
        assert np.abs(plan.bytes_sent - plan.bytes_sent[source.first_replicas]).max() <= 2


@pytest.mark.rule("PLAN-4", "PLAN-6")
@pytest.mark.parametrize("pending", list(itertools.product([False, True], repeat=2)))
def test_executing_a_plan_gives_the_target(pending):
    for shape, source, target, first, second in random_moves(150, *pending):
        array, terms = with_terms(shape, source, first)
        plan = rs.plan_reshard(shape, array.layout, target.layout(shape, second), np.int32)
        result = plan.execute(array)
        if source.mesh == target.mesh or not all(pending):
            assert_same_buffers(result, buffers(rs.reshard(array, target, uneven=second)))
        built = rs.make_array_from_single_device_arrays(shape, target, result, uneven=second)
        np.testing.assert_array_equal(rs.device_put(built, rs.Device(0)), sum(terms))
        moved = sum(move.nbytes for move in plan.transfers())
        assert moved == plan.total_bytes == plan.bytes_sent.sum()


@pytest.mark.parametrize("reduction", ["mean", "max", "min", "product"])
@pytest.mark.parametrize("before", [set(), {"x"}, {"x", "y"}])
@pytest.mark.parametrize("after", [{"x"}, {"y"}, {"x", "y"}])
def test_other_reductions_keep_the_value(reduction, before, after):
    def layout(axes):
        plain = on(P(unreduced=axes)).layout((3,))
        rows = plain.device_ids, plain.starts, plain.stops, plain.term_ids
        return rs.Layout((3,), plain.tiles, *rows, reduction if axes else None)

    def value(layout, blocks):
        terms = [blocks[row] for row in np.flatnonzero(layout.replica_ids == 0)]
        return getattr(np, reduction.replace("product", "prod"))(terms, axis=0).tolist()

    source, target = layout(before), layout(after)
    blocks = [counting((3,), float) * (term - 2.5) for term in source.term_ids]
    result = rs.plan_reshard((3,), source, target, float).execute(blocks)
    assert value(target, result) == value(source, blocks)


@pytest.mark.parametrize("pending", list(itertools.product([False, True], repeat=2)))
def test_one_devices_transfers_are_its_part_of_them_all(pending):
    for shape, source, target, first, second in random_moves(100, *pending):
        source, target = source.layout(shape, first), target.layout(shape, second)
        plan = rs.plan_reshard(shape, source, target, np.int16)
        moves = list(plan.transfers())
        for device in {*source.device_ids.tolist(), *target.device_ids.tolist(), 10**6}:
            received = [move for move in moves if move.receiver == device]
            sent = [move for move in moves if move.sender == device]
            assert list(plan.transfers(device)) == received + sent


def test_the_last_device_of_many_finds_its_transfers():
    mesh = rs.make_mesh((256, 256), ("x", "y"))
    plan = rs.plan_reshard((256, 256), on(P("x"), mesh), on(P(None, "x"), mesh), np.int8)
    moves = list(plan.transfers(65_535))
    assert sum(move.nbytes for move in moves if move.receiver == 65_535) == 255
    assert sum(move.nbytes for move in moves if move.sender == 65_535) == 255


@pytest.mark.parametrize(
    ("name", "size"), [("bf16", 2), ("bfloat16", 2), ("f32", 4), ("f8e4m3fn", 1), ("f4", 4)]
)
def test_a_dtype_may_be_any_frameworks_name(name, size):
    assert rs.plan_reshard((4,), on(P("x")), on(P()), name).bytes_received[0] == 3 * size


def test_a_pending_figure_is_not_called_minimal():
    plan = rs.plan_reshard((8,), on(P(unreduced={"x"})), on(P()), np.int8)
    assert (plan.bytes_received.tolist(), plan.is_minimal) == ([24] * 8, False)
    still = on(P("y", unreduced={"x"}))
    assert rs.plan_reshard((8,), still, still, np.int8).total_bytes == 0


def run_collective(collective, blocks, target):
    """The collective by its textbook definition."""
    if collective.kind == "collective_permute":
        assert len(set(collective.groups[:, 0])) == len(collective.groups)
        return {int(receiver): blocks[sender] for sender, receiver in collective.groups}
    result = {}
    for group in collective.groups.tolist():
        for member, device in enumerate(group):
            pieces = [blocks[other] for other in group]
            shape = target[device].shape
            if collective.split_dims:
                pieces = [cut(piece, collective.split_dims, shape)[member] for piece in pieces]
            if collective.concat_dims:
                result[device] = np.zeros(shape, np.int32)
                places = cut(result[device], collective.concat_dims, pieces[0].shape)
                for place, piece in zip(places, pieces, strict=True):
                    place[...] = piece
            else:
                result[device] = sum(pieces)
    return result


def cut(block, dims, shape):
    pieces = [block]
    for dim in dims:
        ways = block.shape[dim] // shape[dim]
        pieces = [part for piece in pieces for part in np.split(piece, ways, dim)]
    return pieces


@pytest.mark.rule("PLAN-5")
def test_a_named_collective_does_the_move():
    rng, kinds, shape = random.Random(0), Counter(), (24, 24)
    for _ in range(500):
        mesh = random_mesh(rng)
        source = random_sharding(rng, 2, rng.random() < 0.4, mesh)
        other = mesh if rng.random() < 0.8 else mesh.update(mesh.device_ids[::-1])
        target = random_sharding(rng, 2, rng.random() < 0.2, other)
        plan = rs.plan_reshard(shape, source, target, np.int32)
        if plan.collective:
            kinds[plan.collective.kind] += 1
            array, _ = with_terms(shape, source)
            wanted = plan.execute(array)
            assert_same_buffers(run_collective(plan.collective, buffers(array), wanted), wanted)
    assert len(kinds) == 5


X_GROUPS = [[0, 2, 4, 6], [1, 3, 5, 7]]


@pytest.mark.parametrize(
    ("source", "target", "text", "groups"),
    [
        (P("x"), P(), "all_gather in 2 groups of 4, joining dimension 0", X_GROUPS),
        (P(("y", "x")), P("y"), "all_gather in 2 groups of 4", X_GROUPS),
        (P(("y", "x")), P(), "all_gather in 1 group of 8", [[0, 2, 4, 6, 1, 3, 5, 7]]),
        (P("x", "y"), P(), "joining dimensions 0, 1", [list(range(8))]),
        (P("x"), P(None, "x"), "all_to_all in 2 groups of 4, splitting dimension 1", X_GROUPS),
        (P("y", unreduced={"x"}), P("y"), "all_reduce", X_GROUPS),
        (P(unreduced={"x", "y"}), P(unreduced={"y"}), "all_reduce", X_GROUPS),
        (P(unreduced={"x"}), P(None, "x"), "reduce_scatter", X_GROUPS),
        (
            P(("x", "y")),
            P(("y", "x")),
            "collective_permute of 6 of 8 blocks",
            [[0, 0], [1, 2], [2, 4], [3, 6], [4, 1], [5, 3], [6, 5], [7, 7]],
        ),
    ],
)
def test_the_usual_collectives_are_found(source, target, text, groups):
    collective = rs.plan_reshard((8, 8), on(source), on(target), np.int8).collective
    assert text in str(collective)
    assert collective.groups.tolist() == groups


def test_dropping_minor_axes_is_always_an_all_gather():
    mesh = rs.make_mesh((2, 3, 2), ("x", "y", "z"), devices=np.arange(12)[::-1] * 1000)
    for first, second in every_spec(mesh.axis_names, 2):
        if first:
            source, target = on(P(first, second), mesh), on(P(first[:-1], second), mesh)
            collective = rs.plan_reshard((12, 12), source, target, np.int8).collective
            assert (collective.kind, collective.concat_dims) == ("all_gather", (0,))


@pytest.mark.parametrize(("source", "target"), [(P(), P("x")), (P("x"), P("x")), (P("x"), P("y"))])
def test_no_collective_for_a_local_or_a_mixed_move(source, target):
    assert rs.plan_reshard((8, 8), on(source), on(target), np.int8).collective is None


def test_one_receiver_draws_on_every_replica():
    alone = rs.NamedSharding(rs.Mesh([2**40], "x"), P())
    plan = rs.plan_reshard((5, 7), on(P()), alone, np.int8)
    assert plan.bytes_sent.tolist() == [5, 5, 5, 4, 4, 4, 4, 4]
    value = counting((5, 7), np.int8)
    assert_same_buffers(plan.execute([value] * 8), {2**40: value})


@pytest.mark.rule("LIMIT-2")
@pytest.mark.parametrize("shape", [(2**62, 2**62), (2**63 - 1, 3), (2**30, 2**29), (2**29, 2**27)])
def test_byte_counts_never_wrap(shape):
    plan = rs.plan_reshard(shape, on(P("x")), on(P()), np.float64, uneven="pad")
    whole = math.prod(shape) * 8
    assert plan.total_bytes == plan.bytes_received.sum() == plan.bytes_sent.sum() == 6 * whole
    assert sum(move.nbytes for move in plan.transfers()) == 6 * whole


def test_a_large_plan_lists_nothing_until_asked():
    mesh = rs.AbstractMesh((256, 256), ("x", "y"))
    source, target = on(P(("x", "y")), mesh), on(P(None, ("x", "y")), mesh)
    plan = rs.plan_reshard((2**16, 2**16), source, target, np.int8)
    assert set(plan.bytes_received.tolist()) == set(plan.bytes_sent.tolist()) == {2**16 - 1}
    assert next(plan.transfers()) == (0, 1, (0, 1), (1, 2), 0, 1)
    assert plan.collective.groups.shape == (1, 2**16)


def test_refusals():
    lopsided = rs.Layout((2,), (2,), np.arange(3), np.c_[[0, 0, 1]], np.c_[[1, 1, 2]])
    plan = rs.plan_reshard((8,), on(P("x")), on(P()), np.int32)
    for rule, call in [
        ("PLAN-1", lambda: rs.plan_reshard((4,), on(P()).layout((8,)), on(P()), int)),
        ("PLAN-1", lambda: rs.plan_reshard((2,), lopsided, on(P()), int).bytes_sent),
        ("USE-1", lambda: rs.plan_reshard((8,), P("x"), on(P()), int)),
        ("USE-1", lambda: rs.plan_reshard((8,), on(P()), on(P()), "float33")),
        ("USE-1", lambda: rs.plan_reshard((8,), on(P()), on(P()), "f16")),
        ("USE-1", lambda: rs.plan_reshard((8,), on(P()), on(P()), str)),
        ("LAYOUT-5", lambda: rs.plan_reshard((7,), on(P("x")), on(P()), int)),
        ("PLAN-6", lambda: plan.execute(rs.device_put(counting((8,)), on(P("y"))))),
        ("ARRAY-2", lambda: plan.execute(rs.device_put(counting((8,), float), on(P("x"))))),
    ]:
        with pytest.raises(rs.ShardingError, match=rule):
            call()
