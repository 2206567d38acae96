"""Run by `test_frameworks.py` in a framework's own interpreter; it never imports refshard.

For each case on standard input it answers with the framework's own texts, with the blocks that the
framework gives its devices, and with the blocks that it makes of the texts that refshard wrote.
"""

import inspect
import json
import os
import runpy
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np


def evaluated(cases, notation, names):
    """Runs the code that refshard wrote for each case, as a user who pasted it would."""
    lines = ["results = []"]
    for case in cases:
        code = case["written"].get(notation, "None")
        pair = notation == "torch" and code != "None"
        lines += (
            [code, "results.append((mesh, placements))"] if pair else [f"results.append({code})"]
        )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "written.py")
        path.write_text("\n".join(lines))
        return runpy.run_path(str(path), names)["results"]


def slice_boxes(indices, shape):
    return {
        device.id: [list(s.indices(n)[:2]) for s, n in zip(index, shape, strict=True)]
        for device, index in indices.items()
    }


def value_box(block, shape):
    """The box of a block of ``arange``; None if it is empty."""
    if not block.size:
        return None
    start = np.unravel_index(int(block.flat[0]), shape)
    box = [[int(low), int(low) + n] for low, n in zip(start, block.shape, strict=True)]
    whole = np.arange(np.prod(shape)).reshape(shape)
    return box if np.array_equal(whole[tuple(slice(*b) for b in box)], block) else "not a box"


def ask_jax(cases):
    os.environ.update(JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="24")
    import jax
    from jax._src import core
    from jax._src.interpreters import mlir
    from jax._src.lib import xla_client
    from jax._src.sharding_impls import GSPMDSharding
    from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
    from jaxlib.mlir import ir

    hlo = xla_client.HloSharding
    names = {"jax": jax, "np": np, "Mesh": Mesh, "NamedSharding": NamedSharding}
    names |= {"P": PartitionSpec, "AxisType": AxisType}
    pmaps = [None] * len(cases)
    if has_pmap := jax.__version_info__ < (0, 10):
        from jax._src.lib import pmap_lib
        from jax._src.sharding_specs import spec_to_indices

        spec_names = vars(pmap_lib) | {"PmapSharding": jax.sharding.PmapSharding}
        pmaps = evaluated(cases, "pmap", names | spec_names)

    with mlir.make_ir_context():
        for case, ours, pmap in zip(cases, evaluated(cases, "jax", names), pmaps, strict=True):
            shape, written, rank = tuple(case["shape"]), case["written"], len(case["shape"])
            devices = np.take(jax.devices(), case["ids"])
            mesh = Mesh(
                devices, tuple(case["names"]), axis_types=(AxisType.Explicit,) * devices.ndim
            )
            sharding = NamedSharding(mesh, PartitionSpec(*map(tuple, case["spec"])))
            abstract = NamedSharding(mesh.abstract_mesh, sharding.spec)
            aval = core.ShapedArray(shape, np.dtype("float32"), sharding=abstract)
            tiles = sharding._to_xla_hlo_sharding(rank)
            sdy = sharding._to_sdy_sharding(rank)
            texts = [sharding, abstract, sharding.spec, aval, aval.str_short(True), tiles, sdy]
            cache = [{}] * (len(inspect.signature(sdy.build).parameters) > 0)
            texts += [sdy.build(*cache), GSPMDSharding(list(devices.flat), tiles)]

            ascending = jax.devices()[: devices.size]
            read = {"jax": ours, "hlo": GSPMDSharding(ascending, hlo.from_string(written["hlo"]))}
            alone = []
            if hasattr(hlo, "v3_to_v2_sharding"):
                on_mesh = hlo.from_string(written["hlo-mesh"])
                read["hlo-mesh"] = GSPMDSharding(ascending, hlo.v3_to_v2_sharding(on_mesh))
                alone.append(on_mesh)
            if devices.size == 1:
                read = {"jax": ours}  # a maximal sharding has no map of indices
            maps = {to: each.devices_indices_map(shape) for to, each in read.items()}
            if has_pmap:
                if not isinstance(pmap, jax.sharding.PmapSharding):
                    pmap = jax.sharding.PmapSharding(np.array(ascending), pmap)
                indices = spec_to_indices(shape, pmap.sharding_spec)
                maps["pmap"] = dict(zip(pmap.devices.flat, indices, strict=True))
                alone += [pmap, repr(pmap)]
            # Shardy's parser and verifier take what was written, and its printer gives it back.
            declaration, attribute = written["sdy"].split("\n")
            tensor = f"tensor<{''.join(f'{n}x' for n in shape)}f32>"
            function = f"func.func @f(%a: {tensor} {{sdy.sharding = {attribute}}}) {{ return }}"
            alone.append(ir.Module.parse(f"{declaration}\n{function}"))
            yield {
                "boxes": slice_boxes(sharding.devices_indices_map(shape), shape),
                "on_mesh": list(map(str, texts)),
                "alone": list(map(str, alone)),
                "read": {to: slice_boxes(indices, shape) for to, indices in maps.items()},
            }


def ask_tensorflow(cases):
    import tensorflow as tf
    from tensorflow.experimental import dtensor

    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 24)

    def boxes(layout, shape):
        whole = tf.constant(np.arange(np.prod(shape), dtype=np.int32).reshape(shape))
        blocks = dtensor.unpack(dtensor.relayout(whole, layout))
        return {int(b.device.rpartition(":")[2]): value_box(b.numpy(), shape) for b in blocks}

    for number, case in enumerate(cases):
        ids, shape = np.array(case["ids"]), case["shape"]
        axes = list(zip(case["names"], ids.shape, strict=True))
        mesh = dtensor.create_mesh(axes, devices=[f"CPU:{device}" for device in ids.flat])
        layout = dtensor.Layout([(entry or ["unsharded"])[0] for entry in case["spec"]], mesh)
        ours = dtensor.Layout.from_string(case["written"]["tensorflow"])
        placed = number < 25  # placing is slow; the other cases are printed and parsed
        yield {
            "boxes": boxes(layout, shape) if placed else None,
            "on_mesh": [],
            "alone": [layout.to_string(), repr(layout), ours.to_string()],
            "read": {"tensorflow": boxes(ours, shape)} if placed else {},
        }


def ask_torch(cases):
    import torch
    import torch.distributed as dist
    import torch.testing._internal.distributed.fake_pg
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import Replicate, Shard
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
    from torch.distributed.tensor.placement_types import _StridedShard

    dist.init_process_group("fake", rank=0, world_size=24)
    os.environ["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"  # a mesh then prints its ranks

    def mesh_of(kind, ranks, mesh_dim_names=None):
        return DeviceMesh(kind, ranks, mesh_dim_names=mesh_dim_names, _init_backend=False)

    def counting_mesh(kind, sizes, mesh_dim_names=None):
        return mesh_of(kind, torch.arange(int(np.prod(sizes))).reshape(sizes), mesh_dim_names)

    def boxes(mesh, placements, shape):
        """Splits as `distribute_tensor` does, one placement after another, but for every rank."""
        pieces = [torch.arange(int(np.prod(shape))).reshape(shape)]
        for size, placement in zip(mesh.shape, placements, strict=True):
            if placement.is_replicate():
                pieces = [piece for piece in pieces for _ in range(size)]
            else:
                split = placement._split_tensor
                pieces = [
                    part for piece in pieces for part in split(piece, size, with_padding=False)[0]
                ]
        ranks = mesh.mesh.flatten().tolist()
        return {rank: value_box(p.numpy(), shape) for rank, p in zip(ranks, pieces, strict=True)}

    names = {"DeviceMesh": mesh_of, "init_device_mesh": counting_mesh, "Shard": Shard}
    names |= {"Replicate": Replicate, "_StridedShard": _StridedShard}
    for case, (mesh, placements) in zip(cases, evaluated(cases, "torch", names), strict=True):
        shape = case["shape"]
        meta = TensorMeta(torch.Size(shape), torch.empty(shape).stride(), torch.bfloat16)
        spec = DTensorSpec(mesh, tuple(placements), meta)
        yield {
            "boxes": boxes(mesh, placements, shape),
            "on_mesh": [],
            "alone": [repr(spec), f"{spec} on {mesh}", f"{tuple(placements)} {mesh}"],
            "read": {},
        }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    ask = {"jax": ask_jax, "tensorflow": ask_tensorflow, "torch": ask_torch}[sys.argv[1]]
    print(json.dumps(list(ask(json.load(sys.stdin)))))
