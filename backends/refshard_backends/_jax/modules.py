"""A program as a StableHLO module, which jaxlib then compiles and runs with no more of JAX."""

from __future__ import annotations

import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax._src.sharding_impls import GSPMDSharding
from jaxlib.mlir import ir

from refshard_backends._jax.shards import is_unreduced
from refshard_backends._jax.shardy_partitioner import main_of
from refshard_backends._protocol.backend import Shard
from refshard_backends._protocol.compiler import Argument, Module, Snapshot
from refshard_backends._protocol.question import Buffer

_MOST_TEMPORARY_BYTES = 2**28
_DUMPED = re.compile(r"\.\d{4}\.(?P<pipeline>.*)\.after_(?P<after>.*)\.before_(?P<before>.*)\.txt")
# What HLO says of the source that it came from.
_PROVENANCE = re.compile(
    r',? metadata=\{(?:[^{}"]|"(?:[^"\\]|\\.)*")*\}|'
    r"^(FileNames|FunctionNames|FileLocations|StackFrames)\n(\d+ .*\n)*\n*",
    re.MULTILINE,
)


def module_of(
    function: Any,
    arguments: Sequence[Any],
    devices: Sequence[Any] = (),
    options: Mapping[str, int | str] | None = None,
) -> Module:
    """What a jitted function is lowered to for these arrays. ``devices`` are the backend's."""
    lowered = function.lower(*arguments)
    lowering, known = lowered._lowering, list(devices or jax.devices())
    assigned = list(
        getattr(lowering, "_device_list", None) or lowering.compile_args["device_assignment"]
    )

    def argument(number: int) -> Argument:
        array = arguments[number]
        held = {shard.device: shard.data for shard in getattr(array, "addressable_shards", ())}
        blocks = [np.asarray(held.get(device, array)) for device in assigned]
        whole = array if not held or not is_unreduced(array) else blocks[0]
        return Argument(number, Buffer.of(whole), tuple(map(Buffer.of, blocks)))

    kept = sorted(lowering.compile_args["kept_var_idx"])  # JAX drops the unused ones
    positions = tuple(map(known.index, assigned))
    return Module(lowered.as_text(), positions, tuple(map(argument, kept)), options or {})


def parsed(text: str) -> Any:
    """StableHLO or HLO text as a module of the current context."""
    if text.startswith("HloModule"):
        reader = getattr(xla_client, "hlo", xla_client._xla)
        proto = reader.hlo_module_from_text(text).as_serialized_hlo_module_proto()
        if hasattr(xla_client._xla.mlir, "hlo_to_stablehlo"):
            return ir.Module.parse(xla_client._xla.mlir.hlo_to_stablehlo(proto))
        text = xla_client._xla.mlir.xla_computation_to_mlir_module(xla_client.XlaComputation(proto))
    return ir.Module.parse(text)


def compile_module(code: Any, devices: Sequence[Any], options: Mapping[str, int | str]) -> Any:
    """Compiles as `jax.jit` does: XLA chooses the sharding of a result that has none."""
    main = main_of(code)

    def are_free(name: str, count: int) -> list[bool]:
        marks = map(str, main.attributes[name]) if name in main.attributes else [""] * count
        return [".sharding" not in each or "?" in each for each in marks] or [False]

    settings = xla_client.CompileOptions()
    settings.num_replicas, settings.num_partitions = 1, len(devices)
    settings.device_assignment = xla_client.DeviceAssignment.create(
        np.array([[device.id for device in devices]])
    )
    settings.env_option_overrides = list(options.items())
    build = settings.executable_build_options
    build.use_spmd_partitioning = True
    build.use_shardy_partitioner = "sdy." in str(code)
    build.allow_spmd_sharding_propagation_to_output = are_free("res_attrs", len(main.type.results))
    assignment = xla_client.DeviceList(tuple(devices))
    return devices[0].client.compile_and_load(mlir.module_to_bytecode(code), assignment, settings)


def run_module(executable: Any, code: Any, module: Module, devices: Sequence[Any]) -> list[Shard]:
    """Each partition's outputs, with the boxes that the executable claims for them."""
    if executable.get_compiled_memory_stats().temp_size_in_bytes > _MOST_TEMPORARY_BYTES:
        raise MemoryError("the module would take too much memory")  # as without fusion
    anywhere = GSPMDSharding.get_replicated(tuple(devices))  # the blocks are taken as they are

    def placed(blocks: Sequence[Buffer]) -> Any:
        buffers = [jax.device_put(x.numpy(), at) for x, at in zip(blocks, devices, strict=True)]
        return jax.make_array_from_single_device_arrays(blocks[0].shape, anywhere, buffers)

    arguments = [placed(each.blocks) for each in module.arguments]
    shapes = [tuple(each.shape) for each in main_of(code).type.results]
    return output_shards(executable, arguments, shapes, devices, module.devices)


def output_shards(
    executable: Any,
    arguments: Sequence[Any],
    shapes: Sequence[tuple[int, ...]],
    devices: Sequence[Any],
    positions: Sequence[int],
) -> list[Shard]:
    """Runs it, and gives each output's shards in turn. ``positions`` number the ``devices``."""
    outputs = executable.execute_sharded(arguments).disassemble_into_single_device_arrays()
    anywhere = GSPMDSharding.get_replicated(tuple(devices))
    claimed = executable.get_output_shardings()
    shards = []
    for number, (buffers, shape) in enumerate(zip(outputs, shapes, strict=True)):
        sharding = GSPMDSharding(tuple(devices), claimed[number]) if claimed else anywhere
        try:
            boxes = sharding.devices_indices_map(shape)
        except (ValueError, AssertionError, NotImplementedError):  # a pending reduction
            boxes = {}
        for position, device, buffer in zip(positions, devices, buffers, strict=True):
            box = None
            if device in boxes:
                box = tuple(s.indices(n)[:2] for s, n in zip(boxes[device], shape, strict=True))
            shards.append(Shard(position, Buffer.of(buffer), box, output=number))
    return shards


def dump_folder(name: str) -> Path:
    if not name.isalnum():
        raise ValueError(f"the name of a dump has letters and digits only, unlike {name!r:.40}")
    return Path(tempfile.gettempdir(), f"refshard-dump-{name}")


def read_dump(name: str) -> list[Snapshot]:
    """In the order in which the passes ran, and with no word of any source file."""
    folder, snapshots, last = dump_folder(name), [], ""
    for path in sorted(folder.glob("*.txt")):
        if found := _DUMPED.search(path.name):
            text = _PROVENANCE.sub("", path.read_text(errors="replace")).strip() + "\n"
            snapshots.append(Snapshot(**found.groupdict(), text=text if text != last else ""))
            last = text
    shutil.rmtree(folder, ignore_errors=True)
    return snapshots
