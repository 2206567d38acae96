import copy
import json
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import refshard as rs
from refshard import AxisType, P

MESH = rs.Mesh([[3, 1], [0, 70]], ("x", "y"))
OTHER = rs.make_mesh((4,), ("z",))
MIXED = rs.AbstractMesh((2, 2, 2), ("auto", "explicit", "manual"), tuple(AxisType))


def test_importing_loads_numpy_and_the_standard_library_alone():
    script = (
        "import sys, numpy; before = set(sys.modules); import refshard, refshard.replica;"
        "print(*{name.split('.')[0] for name in set(sys.modules) - before})"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(loaded) - {"numpy"} - sys.stdlib_module_names == {"refshard"}


@pytest.mark.parametrize(
    "value",
    [
        rs.Device(3, 1),
        MESH,
        MIXED,
        rs.make_mesh((), ()),
        rs.get_mesh(),
        P("x", P.UNCONSTRAINED, unreduced={"y"}),
        rs.NamedSharding(MESH, P("y"), memory_kind="pinned_host", logical_device_ids=[1, 0, 3, 2]),
        rs.NamedSharding(MESH, P("y")).layout((4,)),
        rs.SdyArray(mesh_shape=(("x", 2),), dim_shardings=[rs.SdyDim(["x"], True)]),
        rs.AUTO(MESH),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_are_immutable_hashable_and_picklable(value):
    assert len({value, copy.deepcopy(value), pickle.loads(pickle.dumps(value))}) == 1
    name = "id" if isinstance(value, rs.Device) else next(iter(vars(value)))
    with pytest.raises(AttributeError):
        setattr(value, name, None)
    with pytest.raises(AttributeError):
        delattr(value, name)


def test_nothing_a_mesh_gives_or_takes_can_change_it():
    ids = np.array([4, 2])
    mesh = rs.Mesh(ids, "x")
    ids[0] = mesh.shape["x"] = 9
    assert (mesh.device_ids.tolist(), json.dumps(mesh.shape)) == ([4, 2], '{"x": 2}')
    layout = rs.NamedSharding(OTHER, P("z")).layout((4,))
    arrays = [layout.device_ids, layout.starts, layout.stops, layout.term_ids, layout.replica_ids]
    for each in (mesh, OTHER):
        arrays += [each.devices, each.device_ids, each.process_indices]
    for array in arrays:
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.setflags(write=True)


def test_equal_meshes_are_one_object():
    assert rs.Mesh([[rs.Device(3), 1], [0, 70]], ["x", "y"]) is MESH
    assert rs.Mesh(np.empty((), object), ()) is rs.get_mesh()
    # These two differ only where the hash does not look.
    first, second = np.arange(1000), np.r_[0, 2, 1, 3:1000]
    assert rs.Mesh(first, "x") != rs.Mesh(second, "x")


@pytest.mark.rule("MESH-6")
def test_axis_types():
    assert (MESH.are_all_axes_auto, OTHER.are_all_axes_explicit) == (True, True)
    changed = MESH.update_axis_types({"y": AxisType.Manual})
    assert (changed.auto_axes, changed.manual_axes) == (("x",), ("y",))
    assert changed.abstract_mesh == rs.AbstractMesh((2, 2), ("x", "y"), changed.axis_types)
    assert rs.NamedSharding(changed, P("y")).layout([2]) == rs.NamedSharding(MESH, P("y")).layout(
        [2]
    )


def test_markers_pass_through_the_mapping():
    for marker in (rs.AUTO(MESH), rs.UNSPECIFIED):
        assert rs.get_array_mapping(marker) is marker
    assert pickle.loads(pickle.dumps(rs.UNSPECIFIED)) is rs.UNSPECIFIED


def current():
    return rs.thread_resources.env.physical_mesh, rs.get_mesh(), rs.get_abstract_mesh()


@pytest.mark.rule("MESH-9")
def test_contexts_nest_and_unwind():
    outside = current()
    with pytest.raises(ZeroDivisionError), MESH:
        assert rs.thread_resources.env.local_shape == {"x": 2, "y": 2}
        assert rs.device_put(np.ones(4), P("x")).sharding.mesh is MESH
        with rs.set_mesh(OTHER):
            assert rs.device_put(np.ones(4), P()).sharding.mesh is OTHER
            with OTHER, rs.use_abstract_mesh(MIXED):
                assert current() == (OTHER, OTHER, MIXED)
            assert current() == (MESH, OTHER, OTHER.abstract_mesh)
            raise ZeroDivisionError
    assert current() == outside
    assert MESH(current)()[0] is MESH


def test_each_thread_has_its_own_mesh():
    barrier = threading.Barrier(2, timeout=30)

    def work(mesh):
        before = rs.get_mesh().empty
        with mesh, rs.set_mesh(mesh):
            barrier.wait()
            inside = current()
            barrier.wait()
        return before, inside

    with rs.set_mesh(MESH), ThreadPoolExecutor(2) as pool:
        results = list(pool.map(work, [MESH, OTHER]))
    assert results == [(True, (mesh, mesh, mesh.abstract_mesh)) for mesh in (MESH, OTHER)]


def on(mesh, *entries, **roles):
    return rs.NamedSharding(mesh, P(*entries, **roles))


REFUSALS = {
    "MESH-1": [
        lambda: rs.Mesh([0, 1], ("x", "y")),
        lambda: rs.Mesh([[0, 1], [2]], ("x", "y")),
        lambda: rs.make_mesh((4,), "x", devices=[0, 1]),
    ],
    "MESH-2": [lambda: rs.Mesh([0], [None]), lambda: rs.Mesh([0], [["x"]])],
    "MESH-3": [lambda: rs.make_mesh((1, 1), ("x", "x"))],
    "MESH-4": [lambda: rs.Mesh([1, 0, 1], "x"), lambda: rs.Mesh([-1], "x")],
    "MESH-5": [lambda: rs.AbstractMesh((0,), "x"), lambda: on(rs.get_mesh()).layout(())],
    "MESH-6": [
        lambda: rs.make_mesh((1, 1), ("x", "y"), AxisType.Auto),
        lambda: MESH.update_axis_types({"z": AxisType.Auto}),
    ],
    "MESH-8": [
        MIXED.__enter__,
        lambda: MIXED.devices,
        lambda: MIXED.device_ids,
        lambda: MIXED.local_mesh,
        lambda: on(MIXED).device_set,
        lambda: on(MIXED).devices_indices_map(()),
        lambda: on(MIXED).is_fully_addressable,
        lambda: rs.device_put(1, on(MIXED)),
    ],
    "MESH-9": [lambda: rs.device_put(1, P()), lambda: rs.use_abstract_mesh(MESH).__enter__()],
    "SPEC-1": [
        lambda: P(("x", ("y",))),
        lambda: P(("x", None)),
        lambda: P(P("x")),
        lambda: P({"x"}),
        lambda: P(unreduced={None}),
    ],
    "SPEC-2": [lambda: on(MESH, "x", ("y", "x")), lambda: on(MESH, "z", "z")],
    "SPEC-3": [lambda: on(MESH, "z"), lambda: on(OTHER, reduced={"x"})],
    "SPEC-4": [lambda: on(MIXED, ("manual", "auto"))],
    "SPEC-5": [lambda: on(OTHER, P.UNCONSTRAINED)],
    "SPEC-6": [lambda: P("x", unreduced={"x"}), lambda: P(unreduced={"x"}, reduced={"x"})],
    "SPEC-7": [lambda: on(MIXED, unreduced={"auto"})],
    "SPEC-8": [lambda: on(MESH, None).layout(()), lambda: on(MESH, None, "x").to_hlo(1)],
    "SPEC-9": [lambda: rs.NamedSharding(MESH, P(), logical_device_ids=[3, 1, 0, 70])],
    "MEM-2": [lambda: on(MESH).with_memory_kind("disk")],
    "LAYOUT-5": [lambda: on(MESH, "x").shard_shape((3,))],
    "LIMIT-1": [
        lambda: rs.make_mesh((2**40, 2**40), ("x", "y")),
        lambda: rs.Mesh(range(10**30), "x"),
        lambda: rs.AbstractMesh([1] * 65, range(65)),
    ],
    "LIMIT-2": [
        lambda: on(MESH).layout((2**63,)),
        lambda: on(MESH).layout((-1,)),
        lambda: on(MESH).to_hlo(10**12),
        lambda: on(MESH).to_sdy(-1),
    ],
    "USE-1": [
        lambda: rs.Mesh([0.0], "x"),
        lambda: rs.Mesh([[0]], {"x", "y"}),
        lambda: rs.Mesh([0], "x", "Auto"),
        lambda: rs.make_mesh(8, "x"),
        lambda: MESH.update_axis_types(None),
        lambda: rs.set_mesh(MIXED),
        lambda: rs.NamedSharding(MESH, ("x",)),
        lambda: P(unreduced="x"),
        lambda: P().update(partitions="data"),
        lambda: on(MESH).layout(4),
        lambda: on(MESH).layout((4,), uneven="drop"),
        lambda: on(MESH).to_hlo((4, 4)),
        lambda: rs.array_mapping_to_axis_resources(rs.UNSPECIFIED),
    ],
}


@pytest.mark.parametrize("rule", REFUSALS)
def test_refusals(rule):
    for call in REFUSALS[rule]:
        with pytest.raises(rs.ShardingError) as refusal:
            call()
        restored = pickle.loads(pickle.dumps(refusal.value))
        assert (restored.rule, str(restored)) == (rule, str(refusal.value))
