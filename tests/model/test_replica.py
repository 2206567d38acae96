import json
import pickle
import subprocess

import ml_dtypes
import numpy as np
import pytest

import refshard as rs
from refshard import P, replica
from refshard.replica import DTensorDistributedValue, PerReplica

MESH = rs.Mesh([5, 2], "batch")
STRATEGY = replica.MirroredStrategy(MESH)
BLOCKS = np.arange(8, dtype=np.float32).reshape(2, 2, 2)


def placed(value, *spec):
    return rs.device_put(np.asarray(value), rs.NamedSharding(MESH, P(*spec)))


def packed(values):
    return replica.convert_per_replica_to_dtensor(PerReplica(values), MESH)


@pytest.mark.rule("REPLICA-1")
def test_a_sharded_array_as_components():
    array = placed(BLOCKS.reshape(4, 2), "batch")
    value = DTensorDistributedValue(array)
    assert value.get_dtensor() is array
    assert np.array_equal(pickle.loads(pickle.dumps(value)).values, BLOCKS)
    assert np.array_equal(np.asarray(value, np.float32), BLOCKS.reshape(4, 2))


@pytest.mark.rule("REPLICA-2")
def test_packing():
    shards = packed(BLOCKS).addressable_shards
    assert [(s.device.id, s.data.tolist()) for s in shards] == list(
        zip([5, 2], BLOCKS.tolist(), strict=True)
    )
    assert packed([1.0, 2.0]).tolist() == [1.0, 2.0]
    assert packed(np.zeros((2, 0, 3))).shape == (0, 3)


def test_components_are_copies():
    source = BLOCKS.copy()
    value = PerReplica(source)
    source += 1
    assert np.array_equal(value.values, BLOCKS)
    assert not pickle.loads(pickle.dumps(value)).values[0].flags.writeable


@pytest.mark.rule("REPLICA-3")
def test_inputs():
    foreign = rs.device_put(BLOCKS, rs.Device(9))
    assert replica.convert_inputs_to_dtensor(foreign, MESH) is foreign
    assert replica.convert_inputs_to_dtensor(DTensorDistributedValue(foreign), MESH) is foreign
    assert replica.convert_inputs_to_dtensor(replica.Mirrored([3, 3]), MESH).tolist() == [3, 3]
    assert list(map(replica.is_distributed_value, [foreign, PerReplica([]), BLOCKS])) == [1, 1, 0]


@pytest.mark.rule("REPLICA-4", "REPLICA-5")
@pytest.mark.parametrize("wrap", [PerReplica, packed, lambda b: DTensorDistributedValue(packed(b))])
@pytest.mark.parametrize(
    ("axis", "total", "count"),
    [
        (None, [[4, 6], [8, 10]], 2),
        (0, [12, 16], 4),
        (-2, [12, 16], 4),
        (1, [10, 18], 4),
        (-1, [10, 18], 4),
        ((0, 1), 28, 8),
    ],
)
def test_reduce(wrap, axis, total, count):
    total = np.float32(total)
    for op, expected in [("sum", total), (replica.ReduceOp.MEAN, total / count)]:
        np.testing.assert_array_equal(
            STRATEGY.reduce(op, wrap(BLOCKS), axis), expected, strict=True
        )


@pytest.mark.rule("REPLICA-6")
def test_dtypes():
    mean = STRATEGY.reduce("MEAN", PerReplica(np.int32([[0, 1], [1, 2]])), 0)
    assert (mean, mean.dtype) == (1.0, np.float64)
    assert STRATEGY.reduce("SUM", PerReplica(np.int8([100, 100])), None) == -56
    halves = np.array([[256, 1], [1, 0]], ml_dtypes.bfloat16)
    assert STRATEGY.reduce("SUM", PerReplica(halves), 0) == 258
    assert np.isnan(STRATEGY.reduce("MEAN", PerReplica(np.zeros((2, 0))), 0))


@pytest.mark.rule("REPLICA-7")
def test_other_components():
    assert STRATEGY.reduce("SUM", PerReplica([1.0, 2.0]), None).tolist() == 3.0
    assert STRATEGY.reduce("SUM", packed([1.0, 2.0]), None).tolist() == [3.0]
    assert STRATEGY.reduce("MEAN", PerReplica([[0.0, 1, 2, 3], [4.0, 5]]), 0) == 2.5
    assert STRATEGY.reduce("SUM", placed(BLOCKS[0], None, "batch"), None).tolist() == [[1], [5]]


@pytest.mark.rule("REPLICA-8", "REPLICA-9")
def test_replicated_and_plain_values():
    assert STRATEGY.reduce("SUM", placed(BLOCKS[1]), None).tolist() == [[4, 5], [6, 7]]
    assert STRATEGY.reduce("SUM", placed(BLOCKS[1]), -1).tolist() == [9, 13]
    assert STRATEGY.reduce("MEAN", 3.0, None) == 3.0
    assert STRATEGY.reduce("SUM", 0.0, None) == 0.0
    assert replica.MirroredStrategy(rs.Mesh([0], "batch")).reduce("SUM", 3.0, None) == 3.0


@pytest.mark.rule("REPLICA-10")
def test_run_sees_global_values_once():
    seen = []

    def step(inputs, scale):
        context = replica.get_replica_context()
        seen.append((context.replica_id_in_sync_group, context.num_replicas_in_sync))
        return {"y": placed(np.asarray(inputs["x"]) * scale.item(), "batch")}

    inputs = STRATEGY.experimental_distribute_values_from_function(
        lambda context: {"x": BLOCKS[context.replica_id_in_sync_group]}
    )
    result = STRATEGY.run(step, (inputs,), {"scale": placed(3)})
    assert seen == [(0, 2)]
    assert np.array_equal(result["y"].values, BLOCKS * 3)


@pytest.mark.parametrize(
    "name", ["merge_call", "all_reduce", "all_gather", "_update", "_replica_id"]
)
def test_local_operations_are_refused(name):
    with pytest.raises(NotImplementedError, match="REPLICA-10"):
        STRATEGY.run(lambda: getattr(replica.get_replica_context(), name)("SUM", 1))
    assert replica.get_replica_context() is None


@pytest.mark.parametrize(
    ("rule", "call"),
    [
        ("REPLICA-1", lambda: DTensorDistributedValue(BLOCKS)),
        ("REPLICA-1", lambda: np.asarray(DTensorDistributedValue(packed(BLOCKS)), int)),
        ("REPLICA-1", lambda: STRATEGY.run(lambda: 1.0)),
        ("REPLICA-2", lambda: packed([1, 2, 3])),
        ("REPLICA-2", lambda: packed([1, 2.0])),
        ("REPLICA-2", lambda: packed([1, [2]])),
        ("REPLICA-3", lambda: replica.MirroredStrategy(rs.Mesh([0, 1], "x"))),
        ("REPLICA-3", lambda: STRATEGY.run(print, (BLOCKS,))),
        ("REPLICA-3", lambda: STRATEGY.run(print, ([None],))),
        ("REPLICA-3", lambda: STRATEGY.reduce("MEAN", BLOCKS, 0)),
        ("REPLICA-3", lambda: STRATEGY.reduce("MEAN", None, None)),
        ("REPLICA-4", lambda: STRATEGY.reduce("SUM", PerReplica([True, False]), None)),
        ("REPLICA-4", lambda: STRATEGY.reduce("SUM", PerReplica([[1, 2], [3]]), None)),
        ("REPLICA-5", lambda: STRATEGY.reduce("SUM", PerReplica([1, 2]), 0)),
        ("REPLICA-5", lambda: STRATEGY.reduce("SUM", packed(BLOCKS), (1, -1))),
        ("REPLICA-9", lambda: STRATEGY.reduce("SUM", BLOCKS, None)),
        ("REPLICA-10", lambda: STRATEGY.run(lambda: STRATEGY.reduce("MEAN", 1.0, None))),
        ("USE-1", lambda: STRATEGY.reduce("MAX", packed(BLOCKS), None)),
        (
            "USE-2",
            lambda: STRATEGY.experimental_distribute_values_from_function(lambda c: [0] * c[0]),
        ),
    ],
)
def test_refusals(rule, call):
    with pytest.raises(rs.ShardingError) as refusal:
        call()
    assert refusal.value.rule == rule


CLASSIC = """
import json, sys
import tensorflow as tf

cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
results = []
for op, values, axis in json.load(sys.stdin):
    value = strategy.experimental_distribute_values_from_function(
        lambda context: tf.constant(values[context.replica_id_in_sync_group])
    )
    axis = tuple(axis) if isinstance(axis, list) else axis
    results.append(strategy.reduce(op, value, axis).numpy().tolist())
print(json.dumps(results))
"""


@pytest.mark.environments
def test_reduce_agrees_with_the_classic_strategy(interpreter):
    requests = [(BLOCKS.tolist(), axis) for axis in (None, 0, 1, -1, -2, [0, 1])]
    requests += [([1.0, 2.0], None), ([[0, 1], [1, 2]], 0), ([[0.0, 1, 2, 3], [4.0, 5]], 0)]
    cases = [(op, *request) for op in ("SUM", "MEAN") for request in requests]
    command = [interpreter("tensorflow"), "-c", CLASSIC]
    run = subprocess.run(
        command, input=json.dumps(cases), capture_output=True, text=True, check=True
    )
    expected = [
        STRATEGY.reduce(op, PerReplica(values), axis).tolist() for op, values, axis in cases
    ]
    assert json.loads(run.stdout.splitlines()[-1]) == expected
