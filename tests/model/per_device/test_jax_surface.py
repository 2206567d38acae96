"""The corners of the sources' own surface: nested sums, jaxlib's classes, and foreign meshes."""

import jax
import numpy as np
import pytest

import refshard as rs
from refshard import P, replica

MESH = rs.make_mesh((2, 4), ("x", "y"))
VALUE = np.arange(32).reshape(4, 8)


def partial_sums(block):
    terms = P(unreduced={"y"})
    return rs.shard_map(abs, in_specs=P(None, "y"), out_specs=terms, axis_names={"y"})(block)


def over_x(body, out_specs):
    return rs.shard_map(body, mesh=MESH, in_specs=P("x"), out_specs=out_specs, axis_names={"x"})


@pytest.mark.parametrize("out_specs", [P("x"), P("x", unreduced={"y"}), P(unreduced={"x"})])
def test_a_nested_map_leaves_its_sum_pending_through_the_outer_one(out_specs):
    result = over_x(partial_sums, out_specs)(VALUE)
    assert result.sharding.spec == out_specs.update(unreduced=out_specs.unreduced | {"y"})
    tiles = rs.device_put(VALUE, rs.NamedSharding(MESH, P("x", "y")))
    for term, tile in zip(result.global_shards, tiles.global_shards, strict=True):
        assert np.array_equal(term.data, tile.data)
    total = VALUE.reshape(2, 2, 4, 2).sum((0, 2) if "x" in out_specs.unreduced else 2)
    assert np.array_equal(rs.reshard(result, rs.NamedSharding(MESH, P())), total.reshape(-1, 2))


def test_the_outer_body_can_carry_out_a_nested_sum():
    with rs.set_mesh(MESH):
        result = over_x(lambda block: rs.reshard(partial_sums(block), P()), P("x"))(VALUE)
    assert np.array_equal(result, VALUE.reshape(4, 4, 2).sum(1))


def test_a_sharded_device_array_is_made_as_in_jaxlib():
    spec = rs.ShardingSpec([rs.Unstacked(2), rs.NoSharding()], [rs.ShardedAxis(0)])
    aval, rows = rs.ShapeDtypeStruct((2, 3), np.float32), np.ones((2, 3), np.float32)
    indices = rs.spec_to_indices(aval.shape, spec)
    array = rs.ShardedDeviceArray.make(aval, spec, list(rows), indices, True)
    assert isinstance(array, rs.ShardedDeviceArrayBase) and array.weak_type
    assert repr(array.aval) == "ShapedArray(float32[2,3], weak_type=True)"
    with pytest.raises(rs.ShardingError, match="ARRAY-2"):
        rs.ShardedDeviceArray(aval, spec, list(rows), indices[::-1])


def test_pmap_counts_the_signatures_that_it_was_called_with():
    scaled = rs.pmap(lambda x, factor: x * factor, static_broadcasted_argnums=1)
    sizes = []
    for x, factor in [(VALUE, 1), (VALUE + 1, 1), (VALUE, 2), (VALUE[:2], 2), (VALUE * 1.0, 2)]:
        scaled(x, factor)
        sizes.append(scaled._cache_size())
    assert sizes == [1, 1, 2, 3, 4]


def test_replica_contexts_nest():
    strategy = replica.MirroredStrategy(rs.make_mesh((2,), ("batch",)))
    outer, inner = replica.DTensorReplicaContext(strategy), replica.DTensorReplicaContext(strategy)
    with outer:
        with inner:
            assert replica.get_replica_context() is inner
        assert replica.get_replica_context() is outer
    assert replica.get_replica_context() is None


def test_the_helpers_of_meshes_and_specs():
    assert rs.AUTO(MESH).to_sdy(2) == "#sdy.sharding<@mesh, [{?}, {?}]>"
    assert rs.flatten_spec(P(("x", "y"), None, "z")) == ["x", "y", None, "z"]
    assert rs.get_abstract_mesh() == rs.empty_abstract_mesh and rs.get_concrete_mesh().empty
    with rs.set_mesh(MESH):
        assert rs.get_concrete_mesh() is MESH


def test_meshes_and_specs_of_jax_are_taken():
    mesh = jax.make_mesh((2, 4), ("x", "y"))
    assert rs.NamedSharding(mesh, jax.P("x")) == rs.NamedSharding(MESH, P("x"))
    rows = rs.shard_map(abs, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))(VALUE)
    assert rows.sharding == rs.NamedSharding(MESH, P("x"))
    with rs.set_mesh(mesh):
        assert rs.get_mesh() == MESH
