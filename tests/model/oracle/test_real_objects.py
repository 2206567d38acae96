"""The oracle takes the frameworks' own objects, and keeps their order of devices."""

import json
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import refshard as rs

MESH = Mesh(np.array(jax.devices())[[3, 1, 0, 2, 7, 5, 6, 4]].reshape(4, 2), ("x", "y"))
ROWS, COLUMNS = NamedSharding(MESH, P(("y", "x"))), NamedSharding(MESH, P(None, "x"))
ARRAY = jax.device_put(np.arange(32, dtype=np.float32).reshape(8, 4), ROWS)


def starts(layout):
    return dict(zip(layout.device_ids.tolist(), layout.starts[:, 0].tolist(), strict=True))


@pytest.mark.parametrize(
    ("given", "options"),
    [
        (ARRAY, {}),
        (ROWS, {"shape": (8, 4)}),
        (ROWS.spec, {"shape": (8, 4), "mesh": MESH}),
        (jax.ShapeDtypeStruct((8, 4), np.float32, sharding=ROWS), {}),
        ({"a": {"w": ARRAY}, "step": 3}, {}),
    ],
)
def test_explain_agrees_with_the_array(given, options):
    right = {shard.device.id: shard.index[0].start for shard in ARRAY.addressable_shards}
    assert starts(rs.explain(given, **options).layout) == right


def test_a_tree_is_listed_by_its_paths():
    tree = {"a": [ARRAY, COLUMNS], "key": jax.random.key(0)}
    assert [each.name for each in rs.explain(tree).shardings] == ["a.0", "a.1", "key"]
    assert rs.convert({"w": P("x")}, "torch", MESH).text == rs.convert(P("x"), "torch", MESH).text


def test_a_plan_between_real_shardings_gives_each_device_its_real_block():
    plan = rs.plan_reshard(ARRAY.shape, ARRAY, COLUMNS, ARRAY.dtype)
    moved = plan.execute({shard.device.id: shard.data for shard in ARRAY.addressable_shards})
    for shard in jax.device_put(ARRAY, COLUMNS).addressable_shards:
        assert np.array_equal(moved[shard.device.id], shard.data)
    assert rs.explain_reshard(ARRAY, COLUMNS).plan.total_bytes == plan.total_bytes
    assert rs.device_put(np.asarray(ARRAY), ROWS).layout == plan.source


def test_where_only_the_models_own_will_do_the_message_says_whose_it_got():
    with pytest.raises(rs.ShardingError, match="jax's NamedSharding"):
        rs.explicit_sharding("neg", [(8,)], [ROWS])


TORCH = """
import json, torch, torch.distributed as dist, refshard as rs
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.testing._internal.distributed.fake_pg import FakeStore
dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
mesh = DeviceMesh("cpu", [[0, 2], [1, 3]], mesh_dim_names=("dp", "tp"))
x = DTensor.from_local(torch.zeros(2, 3), mesh, [Shard(0), Shard(0)], shape=(6, 3), stride=(3, 1))
model = torch.nn.Linear(3, 6)
model.weight = torch.nn.Parameter(x)
layouts = [rs.explain(x).layout, rs.explain(x.placements, mesh, (6, 3)).layout]
plan = rs.plan_reshard(x.shape, x, (mesh, [Replicate(), Replicate()]), x.dtype)
print(json.dumps([
    [[each.device_ids.tolist(), each.starts[:, 0].tolist()] for each in layouts],
    plan.total_bytes,
    list(rs.explain_memory(model).bytes_by_device.values()),
]))
"""


@pytest.mark.environments
@pytest.mark.parametrize("name", ["torch", "torch-2.16"])
def test_torchs_own_objects(name, interpreter):
    root = Path(rs.__file__).parents[1]
    done = subprocess.run(
        [interpreter(name), "-c", TORCH], cwd=root, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    layouts, moved, held = json.loads(done.stdout)
    assert layouts == [[[0, 2, 1, 3], [0, 2, 3, 5]]] * 2
    assert moved == 3 * 6 * 3 * 4
    assert held == [24 + 24, 24 + 24, 12 + 24, 12 + 24]
