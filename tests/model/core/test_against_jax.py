"""The model beside real JAX, in this process."""

import itertools
import random
from dataclasses import dataclass

import jax
import numpy as np
import pytest
from jax._src import named_sharding
from jax._src.interpreters import mlir

import refshard as rs
from random_shardings import counting, every_spec, random_mesh, random_spec
from refshard import AxisType, P


def to_jax(value):
    if isinstance(value, rs.NamedSharding):
        return jax.NamedSharding(
            to_jax(value.mesh),
            to_jax(value.spec),
            memory_kind=value.memory_kind,
            _logical_device_ids=value.logical_device_ids,
        )
    if isinstance(value, P):
        entries = [jax.P.UNCONSTRAINED if e is P.UNCONSTRAINED else e for e in value]
        return jax.P(*entries, unreduced=value.unreduced, reduced=value.reduced)
    types = tuple(jax.sharding.AxisType[kind.name] for kind in value.axis_types)
    if isinstance(value, rs.AbstractMesh):
        return jax.sharding.AbstractMesh(value.axis_sizes, value.axis_names, types)
    return jax.sharding.Mesh(np.array(jax.devices())[value.device_ids], value.axis_names, types)


def fancy_sharding(rng, rank, mesh):
    """With any axis types, open dimensions, unreduced and reduced axes, and logical ids."""
    types = {name: rng.choice(list(AxisType)) for name in mesh.axis_names}
    mesh = mesh.update_axis_types(types)
    spec = random_spec(rng, [name for name in types if name not in mesh.manual_axes], rank)
    roles = [set(), set(), set()]
    for name in mesh.explicit_axes:
        if name not in rs.get_array_mapping(spec):
            rng.choice(roles).add(name)
    opened = [None, P.UNCONSTRAINED] if mesh.auto_axes else [None]
    spec = P(*(e or rng.choice(opened) for e in spec), unreduced=roles[0], reduced=roles[1])
    order = rng.choice([None, None, rng.sample(range(mesh.size), mesh.size)])
    return rs.NamedSharding(mesh, spec, logical_device_ids=order)


def describe(array):
    return [
        (shard.device.id, shard.index, shard.replica_id, np.asarray(shard.data).tolist())
        for shard in array.addressable_shards
    ]


@pytest.mark.rule("ARRAY-1", "LAYOUT-1", "LAYOUT-2", "LAYOUT-3", "LAYOUT-4", "MESH-7")
@pytest.mark.parametrize("grid", [(2, 2, 2), (2, 1, 3)])
def test_placement(grid):
    mesh = rs.make_mesh(grid, ("x", "y", "z"), devices=[6, 1, 4, 3, 0, 7, 2, 5])
    for spec, shape in itertools.product(every_spec(mesh.axis_names, 2), [(24, 24), (0, 24)]):
        ours, value = rs.NamedSharding(mesh, P(*spec)), counting(shape)
        theirs = to_jax(ours)
        assert describe(rs.device_put(value, ours)) == describe(jax.device_put(value, theirs))
        assert ours.shard_shape(shape) == theirs.shard_shape(shape)
        assert repr(ours) == repr(theirs)


@pytest.mark.rule("LAYOUT-8")
def test_indices_with_logical_ids():
    rng = random.Random(0)
    for _ in range(100):
        mesh = random_mesh(rng, pool=8)
        order = rng.sample(range(mesh.size), mesh.size)
        ours = rs.NamedSharding(
            mesh, random_spec(rng, mesh.axis_names, 2), _logical_device_ids=order
        )
        maps = (each.devices_indices_map((24, 48)) for each in (ours, to_jax(ours)))
        mine, theirs = ([(device.id, index) for device, index in each.items()] for each in maps)
        assert mine == theirs


@pytest.mark.rule("TEXT-1", "TEXT-2", "TEXT-3")
def test_compiler_forms():
    rng = random.Random(1)
    with mlir.make_ir_context():
        for _ in range(1500):
            grid = [rng.choice([1, 2, 2, 3]) for _ in range(rng.randint(1, 4))]
            mesh = rs.AbstractMesh(grid, ["x", 'quote"d', "é", "back\\slash"][: len(grid)])
            rank = rng.randrange(4)
            ours = fancy_sharding(rng, rng.randint(0, rank), mesh)
            theirs = to_jax(ours)
            assert ours.to_hlo(rank) == str(theirs._to_xla_hlo_sharding(rank)), ours
            assert ours.replicated_axes == theirs.replicated_axes
            assert ours.is_fully_replicated == theirs.is_fully_replicated
            mapping = rs.get_array_mapping(ours.spec)
            assert mapping == named_sharding.get_array_mapping(theirs.spec)
            inverse = rs.array_mapping_to_axis_resources(mapping)
            assert to_jax(inverse) == named_sharding.array_mapping_to_axis_resources(mapping)
            for adjust in (False, True):
                inline = ours.to_sdy_array(rank, adjust).mesh_text.replace(
                    "sdy.mesh @mesh = ", "mesh"
                )
                text = ours.to_sdy(rank, adjust).replace("@mesh", inline)
                assert text == str(theirs._to_sdy_sharding(rank, adjust).build({}))


@pytest.mark.rule("SPEC-10")
def test_equality_and_equivalence():
    rng, equivalent = random.Random(2), 0
    for _ in range(12):
        meshes = [random_mesh(rng, [(2, 2), (4,), (4, 1), (2, 1, 2)], pool=4) for _ in range(3)]
        shardings = [fancy_sharding(rng, rng.randrange(3), mesh) for mesh in meshes * 5]
        shardings.append(shardings[0].with_memory_kind("pinned_host"))
        pairs = [(ours, to_jax(ours)) for ours in shardings]
        for (a, jax_a), (b, jax_b) in itertools.product(pairs, repeat=2):
            assert (a == b, a.spec == b.spec, a.mesh == b.mesh) == (
                jax_a == jax_b,
                jax_a.spec == jax_b.spec,
                jax_a.mesh == jax_b.mesh,
            )
            assert a.is_equivalent_to(b, 2) == jax_a.is_equivalent_to(jax_b, 2), (a, b)
            equivalent += a != b and a.is_equivalent_to(b, 2)
    assert equivalent > 20


@pytest.mark.rule("SPEC-2", "SPEC-3", "SPEC-5", "SPEC-6", "SPEC-7")
def test_the_same_specs_are_refused():

    def outcome(module, types, entries, unreduced, reduced):
        kinds = tuple(module.sharding.AxisType[name] for name in types)
        entries = [module.P.UNCONSTRAINED if entry == "?" else entry for entry in entries]
        try:
            spec = module.P(*entries, unreduced=unreduced, reduced=reduced)
            return repr(
                module.NamedSharding(
                    module.sharding.AbstractMesh((2, 2), ("x", "y"), kinds), spec
                ).spec
            )
        except (rs.DuplicateSpecError, named_sharding.DuplicateSpecError):
            return "duplicate"
        except ValueError:
            return "refused"

    entries = [None, "?", "x", "z", ("y", "x"), ["y"], (), ("y", "y")]
    sets = [set(), {"y"}, {"z"}]
    for request in itertools.product(
        itertools.product(["Auto", "Explicit"], repeat=2),
        itertools.product(entries, repeat=2),
        sets,
        sets,
    ):
        assert outcome(rs, *request) == outcome(jax, *request), request


@dataclass(frozen=True)
class StandIn:
    id: int
    process_index: int


@pytest.mark.rule("PROC-1")
def test_local_mesh():
    for owners in itertools.product([0, 1], repeat=6):
        devices = np.array([StandIn(10 * k, owner) for k, owner in enumerate(owners)])
        for grid in [(6, 1), (2, 3), (3, 2)]:
            ours, theirs = (m.Mesh(devices.reshape(grid), ("x", "y")) for m in (rs, jax.sharding))
            with rs.as_process(1):
                try:
                    expected = theirs._local_mesh(1).device_ids.tolist()
                except ValueError:
                    with pytest.raises(rs.ShardingError, match="PROC-1"):
                        _ = ours.local_mesh
                else:
                    assert ours.local_mesh.device_ids.tolist() == expected


def user_code(jax):
    """Written against JAX, and run on both."""
    mesh = jax.make_mesh((2, 4), ("x", "y"))
    value = counting((8, 8), np.float32)
    sharding = jax.sharding.NamedSharding(mesh, jax.P("x", "y"))
    seen = [str(mesh), dict(mesh.shape), mesh.is_scalar, mesh.explicit_axes, mesh.local_mesh.size]
    with jax.set_mesh(mesh):
        tree = jax.device_put({"w": value, "b": (value[0], None)}, {"w": sharding, "b": jax.P("y")})
        moved = jax.sharding.reshard(tree["w"], jax.P(None, ("y", "x")))
        seen += [describe(tree["b"][0]), describe(moved), jax.sharding.get_abstract_mesh().shape]
    pieces = sharding.addressable_devices_indices_map(value.shape).items()
    blocks = [jax.device_put(value[index], device) for device, index in pieces]
    built = jax.make_array_from_single_device_arrays(value.shape, sharding, blocks)
    called = jax.make_array_from_callback(value.shape, sharding, value.__getitem__)
    spec = jax.P("x", unreduced={"y"})
    return [
        *seen,
        *map(describe, (built, called)),
        (built.nbytes, built.ndim, len(built), built.is_fully_addressable, built.tolist()),
        [repr(each) for each in (spec.to_ct_spec(), jax.P("x") + jax.P(None), ("y",) + jax.P(()))],  # noqa: RUF005
        repr(sharding.update(spec=("y",)).with_memory_kind("pinned_host")),
        jax.sharding.get_mesh().empty,
    ]


def test_the_same_code_runs_on_both():
    assert user_code(rs) == user_code(jax)
