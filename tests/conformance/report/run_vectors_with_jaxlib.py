"""Runs the modules in files of vectors, and prints for each case whether every device was right.

It calls only jaxlib and NumPy: this is all that a reader in another language must do.
"""

import base64
import json
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
from jaxlib import _jax, xla_client


def array(given):
    dtype = np.dtype(getattr(ml_dtypes, given["dtype"], given["dtype"]))
    return np.frombuffer(base64.b64decode(given["data"]), dtype).reshape(given["shape"])


class Type:
    """All that jaxlib reads of an array's abstract value."""

    def __init__(self, block):
        self.shape, self.dtype, self.weak_type = block.shape, block.dtype, False


def compiled(client, module, devices):
    options = xla_client.CompileOptions()
    options.num_replicas, options.num_partitions = 1, len(devices)
    options.device_assignment = xla_client.DeviceAssignment.create(np.array([module["devices"]]))
    options.executable_build_options.use_spmd_partitioning = True
    options.executable_build_options.use_shardy_partitioner = True
    return client.compile_and_load(module["stablehlo"], xla_client.DeviceList(devices), options)


def placed(shards, devices):
    """Each partition's block on its device. The sharding is a formality, which nothing checks."""
    blocks = [array(each["data"]) for each in shards]
    kind = Type(blocks[0])

    def anywhere(*on):
        return _jax.GSPMDSharding(on, xla_client.HloSharding.replicate())

    buffers = [
        _jax.batched_device_put(kind, anywhere(device), [block], [device], enable_x64=True)
        for block, device in zip(blocks, devices, strict=True)
    ]
    return _jax.ArrayImpl(kind, anywhere(*devices), buffers, committed=True, _skip_checks=True)


def agrees(output, shard, got):
    want = array(shard["data"])
    if (want.shape, want.dtype) != (got.shape, got.dtype):
        return False
    box = tuple(slice(*bounds) for bounds in shard["index"])
    error = array(output["error"])[box] if "error" in output else 0
    a, b = want.astype(complex), got.astype(complex)
    with np.errstate(invalid="ignore"):
        close = (want == got) | (np.isnan(a) & np.isnan(b)) | ((abs(a - b) <= error) & (error > 0))
    return bool(close.all())


def is_right(client, module):
    devices = tuple(client.devices()[at] for at in module["devices"])
    arguments = [placed(each["shards"], devices) for each in module["inputs"]]
    results = compiled(client, module, devices).execute_sharded(arguments)
    return all(
        agrees(output, shard, np.asarray(buffers[module["devices"].index(shard["device"])]))
        for output, buffers in zip(
            module["outputs"], results.disassemble_into_single_device_arrays(), strict=True
        )
        for shard in output["shards"]
    )


if __name__ == "__main__":
    cpu = xla_client.make_cpu_client(num_devices=8)
    cases = [case for path in sys.argv[1:] for case in json.loads(Path(path).read_text())["cases"]]
    print(json.dumps({c["id"]: is_right(cpu, c["module"]) for c in cases if "module" in c}))
