"""`assert_sharded_equal` on real arrays."""

import subprocess
import sysconfig

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import refshard as rs
from refshard_conformance import assert_sharded_equal

VALUE = np.arange(1, 9, dtype=np.float32).reshape(4, 2)
ORDER = np.array([[3, 1], [0, 2]])


def on_jax(spec, kind=AxisType.Auto):
    return NamedSharding(Mesh(np.array(jax.devices())[ORDER], ("x", "y"), (kind,) * 2), spec)


def on_model(spec, order=ORDER):
    return rs.NamedSharding(rs.Mesh(order, ("x", "y"), (rs.AxisType.Explicit,) * 2), spec)


@pytest.mark.parametrize("entries", [(), ("x",), ("y", "x"), (("y", "x"),)])
def test_a_right_array_passes(entries):
    array = jax.device_put(VALUE, on_jax(P(*entries)))
    assert_sharded_equal(array, VALUE, bits=True)
    assert_sharded_equal(array, rs.device_put(VALUE, on_model(rs.P(*entries))))


def test_scalars_empty_arrays_and_single_devices_pass():
    for value in (np.float32("nan"), np.zeros((0, 2), np.int32), VALUE.astype("bfloat16")):
        assert_sharded_equal(jax.device_put(value, on_jax(P())), value)
        assert_sharded_equal(jax.numpy.asarray(value), value)


def test_a_wrong_replica_is_caught_though_the_host_reads_the_right_value():
    sharding = on_jax(P())
    buffers = [jax.device_put(VALUE * (d.id != 2), d) for d in sharding.mesh.devices.flat]
    array = jax.make_array_from_single_device_arrays(VALUE.shape, sharding, buffers)
    np.testing.assert_array_equal(array, VALUE)
    with pytest.raises(AssertionError, match=r"device 2 holds zeros.*replica on device . is right"):
        assert_sharded_equal(array, VALUE)


@pytest.mark.parametrize(
    ("expected", "words"),
    [
        (VALUE**2 * 1e12, "4 of 4 elements differ"),
        (VALUE / 2, "every value is 2 times the right one"),
        (VALUE * 3, "every value is 0.3333 times the right one"),
        (-VALUE, "every value has the wrong sign"),
        (VALUE * np.float32(104 / 101), "4 of 4 elements differ"),
        (VALUE.astype(np.float64), "float32, not float64"),
        (VALUE[:2], r"shape \(4, 2\), not \(2, 2\)"),
        (rs.device_put(VALUE, on_model(rs.P("y"))), "device 1 holds device 3's block"),
        (rs.device_put(VALUE, on_model(rs.P("x"), ORDER + 4)), "lies on devices"),
        (rs.device_put(VALUE, on_model(rs.P("x", unreduced={"y"}))), "no reduction pending"),
    ],
)
def test_a_difference_is_explained(expected, words):
    with pytest.raises(AssertionError, match=words):
        assert_sharded_equal(jax.device_put(VALUE, on_jax(P("x"))), expected)


def test_values_are_compared_as_numbers_as_bits_or_within_a_tolerance():
    zeros = np.zeros(2, np.float32)
    negative = jax.device_put(-zeros, on_jax(P("x")))
    assert_sharded_equal(negative, zeros)
    with pytest.raises(AssertionError, match="sign of a zero"):
        assert_sharded_equal(negative, zeros, bits=True)
    assert_sharded_equal(negative, zeros + np.float32(1e-5), atol=1e-4)
    with pytest.raises(AssertionError, match=r"zeros in place of data.*rtol=0\.5"):
        assert_sharded_equal(negative, zeros + np.float32(1e-5), rtol=0.5)


def test_terms_are_summed():
    pending = on_jax(P("x", unreduced={"y"}), AxisType.Explicit)
    array = jax.device_put(VALUE, pending)
    model = on_model(rs.P("x", unreduced={"y"}))
    assert_sharded_equal(array, rs.device_put(VALUE, model))
    with pytest.raises(AssertionError, match=r"0\.5 times"):
        assert_sharded_equal(array, rs.device_put(2 * VALUE, model))
    with pytest.raises(ValueError, match="pending reduction"):
        assert_sharded_equal(array, VALUE)


def test_misuse_is_no_assertion_error():
    array = jax.numpy.asarray(VALUE)
    with pytest.raises(TypeError, match="cannot read shards from a ndarray"):
        assert_sharded_equal(VALUE, array)
    with pytest.raises(TypeError, match="traced"):
        jax.eval_shape(lambda x: assert_sharded_equal(x, VALUE), array)
    with pytest.raises((TypeError, ValueError), match="dtype"):
        assert_sharded_equal(array, None)
    for options in ({"rtol": -1}, {"atol": np.nan}, {"bits": True, "atol": 1}):
        with pytest.raises(ValueError, match="rtol"):
            assert_sharded_equal(array, VALUE, **options)


# The frameworks' environments hold nothing of ours, so these programs borrow it.
PRELUDE = f"""
import site, sys
site.addsitedir({sysconfig.get_path("purelib")!r})
import numpy as np, pytest, refshard as rs
from refshard_conformance import assert_sharded_equal
value = np.arange(1, 6 + 1, dtype=np.float32)
def model(order, value=value):
    return rs.device_put(value, rs.NamedSharding(rs.Mesh(order, "x"), rs.P("x")), uneven="nested")
"""
TENSORFLOW = """
sys.modules["jax"] = None  # TensorFlow would import the one that it borrowed
import tensorflow as tf
from tensorflow.experimental import dtensor
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
mesh = dtensor.create_mesh([("x", 2)], devices=["CPU:1", "CPU:0"])
x = dtensor.relayout(tf.constant(value), dtensor.Layout(["x"], mesh))
assert_sharded_equal(x, value)
assert_sharded_equal(x, model([1, 0]))
with pytest.raises(AssertionError, match="device 0 holds device 1's block"):
    assert_sharded_equal(x, model([0, 1]))
replicas = [tf.constant(value), tf.constant(-value)]
differing = dtensor.pack(replicas, dtensor.Layout.replicated(mesh, 1))
with pytest.raises(AssertionError, match="wrong sign.*replica on device 1 is right"):
    assert_sharded_equal(differing, value)
with pytest.raises(TypeError, match="not a DTensor"):
    assert_sharded_equal(tf.constant(value), value)
"""
TORCH = """
import torch
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
torch.distributed.init_process_group("fake", rank=2, world_size=4)  # one rank's view
mesh = DeviceMesh("cpu", [0, 1, 2, 3])
place = lambda how: distribute_tensor(torch.from_numpy(value), mesh, [how], src_data_rank=None)
x = place(Shard(0))
assert_sharded_equal(x, value)
assert_sharded_equal(x, model([0, 1, 2, 3]))
assert_sharded_equal(x.bfloat16(), value.astype("bfloat16"))
for wrong in (value[::-1], model([2, 1, 0, 3])):
    with pytest.raises(AssertionError, match="device: +2"):
        assert_sharded_equal(x, wrong)
with pytest.raises(ValueError, match="pending"):
    assert_sharded_equal(DTensor.from_local(torch.from_numpy(value), mesh, [Partial()]), value)
with pytest.raises(ValueError, match="not one box"):
    assert_sharded_equal(place(_StridedShard(0, split_factor=2)), value)
"""


@pytest.mark.environments
@pytest.mark.parametrize(
    ("name", "program"), [("tensorflow", TENSORFLOW), ("torch", TORCH)], ids=["tensorflow", "torch"]
)
def test_dtensors(interpreter, name, program):
    run = subprocess.run(
        [interpreter(name), "-c", PRELUDE + program], capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-3000:]


def test_a_tree_names_the_paths_that_differ():
    array, key = jax.device_put(VALUE, on_jax(P("x"))), jax.random.key(0)
    keys = jax.device_put(jax.random.split(key, 4), on_jax(P("y")))
    state = {"layers": [array, array], "keys": keys, "step": 3, "nothing": None}
    right = {"layers": (VALUE, VALUE), "keys": jax.random.split(key, 4), "step": 3, "nothing": None}
    assert_sharded_equal(state, right)
    wrong = right | {"layers": [VALUE, 2 * VALUE], "keys": keys[::-1], "step": 4}
    with pytest.raises(
        AssertionError, match=r"(?s)^layers\.1: every value is 0\.5.*also: +keys, step"
    ):
        assert_sharded_equal(state, wrong, rtol=0.3)
    with pytest.raises(AssertionError, match=r"layers has the entries \['0', '1'\], not .*\['0'\]"):
        assert_sharded_equal(state, right | {"layers": [VALUE]})


def test_bfloat16_has_a_float32_reference_only_under_a_tolerance():
    array = jax.device_put((VALUE / 3).astype(jax.numpy.bfloat16), on_jax(P("x")))
    assert_sharded_equal(array, VALUE / 3, rtol=2**-8)
    with pytest.raises(AssertionError, match="elements differ"):
        assert_sharded_equal(array, VALUE / 3, rtol=2**-12)
    with pytest.raises(AssertionError, match="bfloat16, not float32"):
        assert_sharded_equal(array, VALUE / 3)
