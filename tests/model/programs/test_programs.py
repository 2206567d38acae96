"""What the model does where JAX is no guide: its choices, its refusals, several processes."""

import collections
import dataclasses
import pickle

import numpy as np
import pytest

import refshard as rs
from refshard import P, lax
from refshard._internals import children_of
from refshard.experimental import mesh_utils, multihost_utils
from refshard.experimental.shard_map import shard_map

MESH = rs.make_mesh((2, 4), ("x", "y"))
AUTO = rs.Mesh(MESH.devices, ("x", "y"))
VALUE = np.arange(64.0).reshape(8, 8)


def put(*entries, mesh=MESH):
    return rs.device_put(VALUE, rs.NamedSharding(mesh, P(*entries)))


@pytest.fixture
def two_processes():
    rs.config.update("num_processes", 2)
    rs.config.update("jax_num_cpu_devices", 2)
    yield rs.make_mesh((2, 2), ("host", "local"))
    rs.config.update("num_processes", None)
    rs.config.update("jax_num_cpu_devices", None)


def test_a_result_outside_jit_is_still_a_numpy_array():
    x = put("x")
    y = x + 1
    assert isinstance(y, np.ndarray) and repr(y) == repr(VALUE + 1) and str(y) == str(VALUE + 1)
    assert type(x.sum()) is np.float64 and type(rs.device_get(y)) is np.ndarray
    assert type(pickle.loads(pickle.dumps(y))) is np.ndarray
    alias = y
    y[0] = 0
    y *= 2
    assert y is alias and y.sharding.spec == P("x", None)
    assert y.addressable_data(0)[:2, 0].tolist() == [0, 18] and np.array_equal(x, VALUE)
    assert y.diagonal().sharding.is_fully_replicated


def test_numpy_cannot_write_to_a_sharded_array():
    x = put("x")
    for write in (lambda: np.add.at(x, 0, 1), lambda: np.add(x, 1, out=x), lambda: np.copyto(x, 0)):
        with pytest.raises((TypeError, ValueError)):
            write()
    assert np.array_equal(x, VALUE)


def test_where_no_rule_answers_the_model_chooses():
    rows = put("x")
    assert (rows + rows.T).sharding.spec == P("x", None)
    assert rows.reshape(4, 16).sharding.is_fully_replicated
    assert rs.jit(lambda x: lax.cumsum(x, 0))(rows).sharding.spec == P("x", None)
    with rs.set_mesh(MESH):
        assert rows.reshape(4, 16, out_sharding=P("y")).sharding.spec == P("y")
        assert rows.at[np.array([1, 5])].get(out_sharding=P("x")).tolist() == VALUE[[1, 5]].tolist()
        assert rs.reshard(VALUE, rs.typeof(rows).sharding).sharding.spec == P("x", None)


def test_a_constraint_keeps_open_dimensions_and_pads_inside_jit():
    with rs.set_mesh(AUTO):
        kept = lax.with_sharding_constraint(put("x", mesh=AUTO), P(P.UNCONSTRAINED, "y"))
        assert kept.sharding.spec == P("x", "y")
        odd = rs.jit(lambda x: lax.with_sharding_constraint(x, P("y")) * 2)(np.arange(5))
        assert odd.tolist() == [0, 2, 4, 6, 8]
        with pytest.raises(rs.IndivisibleError):
            lax.with_sharding_constraint(np.arange(5), P("y"))


def test_a_body_that_updates_in_place_changes_no_argument():
    def bump(x):
        x += 1
        return x

    start = np.zeros(2)
    results = [
        rs.jit(bump)(start),
        lax.fori_loop(0, 1, lambda _, x: bump(x), start),
        lax.cond(True, bump, abs, start),
    ]
    assert [each.tolist() for each in results] == [[1, 1]] * 3 and not start.any()


def test_a_donated_argument_may_be_the_result():
    x = put("x")
    assert np.array_equal(rs.jit(lambda a: a, donate_argnames="a")(x), VALUE) and x.is_deleted()
    with pytest.raises(rs.ShardingError, match="ARRAY-5"):
        rs.block_until_ready([x])


def test_a_scan_of_nothing_knows_its_shapes():
    carry, ys = lax.scan(lambda c, x: (c + 1, x[:2]), 5, np.zeros((0, 3)))
    assert (carry, ys.shape) == (5, (0, 2))


def test_the_stand_in_for_jax_numpy_keeps_64_bits_that_were_given_or_enabled():
    jnp = rs.numpy
    wide = jnp.sin(np.ones(2)), jnp.stack([np.ones(2)]), jnp.ones(2, "float64")
    wide += (jnp.ones(2).astype("f8") * 2,)
    assert {each.dtype.name for each in (*wide, jnp.ones(2, dtype=jnp.float64))} == {"float64"}
    rs.config.update("jax_enable_x64", True)
    try:
        assert jnp.arange(3).dtype == np.int64
    finally:
        rs.config.update("jax_enable_x64", False)
    assert jnp.arange(3).dtype == np.int32
    with pytest.raises(rs.ShardingError, match="over 32 bits"):
        jnp.array([2**40])


def test_a_scalar_of_the_stand_in_for_jax_numpy_is_placed_and_serves_as_a_number():
    total = rs.numpy.sum(rs.device_put(np.arange(8), rs.NamedSharding(MESH, P("x"))))
    assert total.block_until_ready().sharding == rs.NamedSharding(MESH, P())
    assert (round(total / 3), len(range(total)), f"{total:03}") == (9, 28, "028")


def test_a_block_that_acts_as_jax_s_is_passed_on_and_never_written():
    def body(block):
        with pytest.raises(ValueError, match="read-only"):
            block[0] = 0
        assert rs.typeof(block).sharding.mesh.manual_axes == ("x", "y")
        return lax.ppermute(block, "x", [(0, 1), (1, 0)])

    x = rs.device_put(rs.numpy.asarray(VALUE), put("x").sharding)
    swapped = rs.shard_map(body, mesh=MESH, out_specs=P("x"))(x)
    assert np.array_equal(swapped, np.roll(VALUE, 4, 0))
    assert np.shares_memory(swapped.addressable_data(0), x.addressable_data(4))


def test_the_older_shard_map():
    total = shard_map(lambda x: lax.psum(x, "x"), MESH, P("x"), P(), auto=frozenset("y"))(VALUE)
    assert np.array_equal(total, VALUE[:4] + VALUE[4:])


def test_debug_draws_tiles_and_prints_values(capsys):
    rs.debug.visualize_array_sharding(put(None, "x"))
    rs.debug.print("{} {end}", put("x")[0, :2], end="!")
    rs.debug.inspect_array_sharding([put("y")], callback=lambda each: print(each.spec))
    assert capsys.readouterr().out.splitlines() == [
        "┌───────────────┬───────────────┐",
        "│  CPU 0,1,2,3  │  CPU 4,5,6,7  │",
        "└───────────────┴───────────────┘",
        "[0. 1.] !",
        "P('y',)",
    ]


def test_the_environment_sets_the_device_count_as_for_jax(monkeypatch):
    monkeypatch.delenv("JAX_NUM_CPU_DEVICES")
    monkeypatch.setenv("XLA_FLAGS", "--other --xla_force_host_platform_device_count=3")
    assert rs.devices() == [rs.Device(0), rs.Device(1), rs.Device(2)]


def test_processes_give_their_own_rows_or_all(two_processes):
    assert (rs.device_count(), rs.process_indices()) == (4, [0, 1])
    with rs.as_process(1):
        assert rs.local_devices() == [rs.Device(2, 1), rs.Device(3, 1)]
    sharding = rs.NamedSharding(two_processes, P(("local", "host")))
    parts = rs.HostLocal([[0, 2], [1, 3]])
    array = rs.make_array_from_process_local_data(sharding, parts)
    assert multihost_utils.process_allgather(array, tiled=True).tolist() == [0, 1, 2, 3]
    assert multihost_utils.process_allgather(parts).tolist() == [[0, 2], [1, 3]]
    full = {"a": rs.HostLocal([[0, 9, 2, 9], [9, 1, 9, 3]])}
    built = rs.make_array_from_process_local_data(sharding, full, {"a": (4,)})
    assert built["a"].tolist() == [0, 1, 2, 3]
    with pytest.raises(rs.ShardingError, match="PROC-3"):
        rs.make_array_from_process_local_data(sharding, parts, (12,))


@dataclasses.dataclass
class Unregistered:
    weights: object


@pytest.mark.parametrize(
    "container",
    [Unregistered(VALUE), collections.UserDict(w=VALUE), collections.deque([VALUE]), {1, 2}],
)
@pytest.mark.parametrize(
    "use",
    [
        rs.device_put,
        rs.jit(abs),
        rs.pmap(abs),
        rs.shard_map(abs, mesh=MESH, in_specs=P("x"), out_specs=P()),
    ],
)
def test_a_container_that_is_not_registered_is_refused(container, use):
    with pytest.raises(TypeError, match="register_pytree_node"):
        use(container)


def test_a_registered_container_goes_through_per_device_code():
    @rs.tree_util.register_pytree_node_class
    class Scaled:
        def __init__(self, scale, value):
            self.scale, self.value = scale, value

        def tree_flatten(self):
            return [self.value], self.scale

        @classmethod
        def tree_unflatten(cls, scale, children):
            return cls(scale, *children)

    total = rs.pmap(lambda x: lax.psum(x, "i"), "i")(Scaled("half", np.arange(3)))
    assert (total.scale, total.value.tolist()) == ("half", [3, 3, 3])
    assert children_of(total) == [(0, total.value)]  # as the oracle and the suite read trees


@pytest.mark.parametrize(
    ("rule", "call"),
    [
        ("JIT-1", lambda: rs.jit(abs, in_shardings=put("y").sharding)(put("x"))),
        ("JIT-1", lambda: rs.jit(lambda x: x, in_shardings=put().sharding)(x=VALUE)),
        ("JIT-1", lambda: rs.jit(lambda x: x, static_argnums=0, donate_argnames="x")),
        ("JIT-2", lambda: lax.add(put("x"), put(mesh=rs.Mesh([1, 0], "x")))),
        ("JIT-4", lambda: lax.fori_loop(0, 2, lambda _, x: x[1:], VALUE)),
        ("JIT-4", lambda: lax.scan(lambda c, x: (c, x), 0, VALUE, length=3)),
        ("JIT-4", lambda: lax.cond(VALUE > 0, abs, abs, 1)),
        ("OP-2", lambda: lax.add(VALUE, VALUE.astype(np.int32))),
        ("OP-2", lambda: lax.add(np.arange(2), 0.5)),
        ("OP-2", lambda: lax.reduce(VALUE, 0.0, lambda a, b: a - b, (0,))),
        ("OP-2", lambda: lax.fft(VALUE, "rfft", (4,))),
        ("MESH-1", lambda: mesh_utils.create_device_mesh((3,))),
        ("PROC-1", lambda: rs.local_devices(1)),
        ("USE-1", lambda: rs.jit(len)("text")),
        ("USE-1", lambda: rs.config.update("jax_num_devices", 2)),
        ("USE-1", lambda: rs.config.update("jax_num_cpu_devices", 0)),
        ("USE-1", lambda: rs.tree_util.register_dataclass(Unregistered, [], ["bias"])),
        ("USE-2", lambda: rs.tree.map(max, [1, 2], (1, 2))),
    ],
)
def test_refusals(rule, call):
    with pytest.raises(rs.ShardingError, match=rule):
        call()
