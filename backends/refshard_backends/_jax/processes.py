"""JAX in several processes: joining them, and the steps in which each has its own view."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

from refshard_backends._jax.platforms import gpu_shares
from refshard_backends._jax.program import Program, query, step
from refshard_backends._protocol.backend import Options
from refshard_backends._protocol.question import Question, Sharding
from refshard_backends._record.address import is_loopback
from refshard_backends._record.stage import Stage
from refshard_backends._record.steps import within


def join_processes(
    stage: Stage, options: Options, process: Any, local_process: Any, host: str, port: Any
) -> None:
    jax = stage.module("jax")
    host = f"[{host}]" if ":" in host else host
    address = stage.let("address", f"{host}:" + stage.member("builtins", "str")(port))
    if is_loopback(host.strip("[]")):
        os.environ["no_grpc_proxy"] = host.strip("[]")  # noqa: SIM112
        # Left to itself, gloo would listen on whichever address the machine's name has.
        library, name = stage.member("jaxlib", "_jax"), "make_gloo_tcp_collectives"
        bound = stage.member("functools", "partial")(getattr(library, name), hostname="127.0.0.1")
        stage.do(stage.member("builtins", "setattr")(library, name, bound))
    stage.do(jax.config.update("jax_cpu_collectives_implementation", "gloo"))
    shares = gpu_shares(options)
    own_gpus = {"local_device_ids": stage.let("gpus", shares)[local_process]} if shares else {}
    stage.do(
        jax.distributed.initialize(
            address,
            options.processes,
            process,
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
            **own_gpus,
        )
    )


def taking_part(question: Question, owners: Sequence[int]) -> set[int]:
    """The processes that run a question: those that have a device in it, or that it asks."""
    asked = {each.params["process"] for each in question.steps if each.op == "local_mesh"}
    on_meshes = [{owners[at] for at in mesh.devices} for mesh in question.meshes]
    everyone = set().union(*on_meshes)
    device_sets = {frozenset(mesh.devices) for mesh in question.meshes}
    within("across-hosts", len(everyone) <= 1 or len(device_sets) <= 1)
    return asked or everyone


def _builtin(p: Program, name: str) -> Any:
    return p.stage.member("builtins", name)


def _mapped(p: Program, function: Callable[[Any], Any], items: Any) -> Any:
    return _builtin(p, "list")(_builtin(p, "map")(function, items))


def _here(p: Program, fact: str) -> Any:
    return f"{fact} process " + _builtin(p, "str")(p.jax.process_index())


def _utilities(p: Program) -> Any:
    return p.stage.module("jax.experimental.multihost_utils", "multihost_utils")


def own_buffers(p: Program, stacked: Any, devices: Sequence[int]) -> Any:
    """Row k of ``stacked`` on the k-th of ``devices``, for those that this process owns."""
    owned = [[at for at in devices if p.owners[at] == each] for each in sorted(set(p.owners))]
    order = p.stage.let("order", list(devices))
    return _mapped(
        p,
        lambda at: p.jax.device_put(stacked[order.index(at)], p.devices[at]),
        p.stage.let("owned", owned)[p.jax.process_index()],
    )


def pmap_across(
    p: Program,
    mapped: Any,
    args: Sequence[Any],
    in_axes: Sequence[int | None],
    out_axis: int | None,
    results: int,
) -> list[Any]:
    """The results of a pmap. Each process passes the rows of its own devices, and gets theirs."""
    mesh = p.question.meshes[0]
    owners = [p.owners[at] for at in mesh.devices]
    rows = [[row for row, each in enumerate(owners) if each == k] for k in sorted(set(p.owners))]
    runs = all(own and own == [*range(own[0], own[0] + len(rows[0]))] for own in rows)
    given = zip(p.question.inputs, in_axes, strict=False)
    lengths = {each.value.shape[axis : axis + 1] for each, axis in given if axis is not None}
    within("pmap-across-hosts", runs and lengths == {mesh.sizes})
    own = p.stage.let("rows", p.np.array(rows)[p.jax.process_index()])
    pairs = zip(args, in_axes, strict=True)
    returned = mapped(*(x if at is None else x.take(own, at) for x, at in pairs))
    parts = p.stage.unpack(["local"] * results, returned)
    return parts if out_axis is None else [_as_global(p, local, out_axis) for local in parts]


def _as_global(p: Program, local: Any, out_axis: int) -> Any:
    """A process's result of a pmap. Its buffers stay put, and are read as blocks of the whole."""
    mesh = p.question.meshes[0]
    shape = p.stage.let("shape", _builtin(p, "list")(local.shape))
    p.stage.do(p.stage.module("operator").setitem(shape, out_axis, mesh.sizes[0]))
    sharding = p.sharding(Sharding((*[()] * out_axis, (str(mesh.names[0]),))))
    block = p.stage.let("block", shape[:out_axis] + [1] + shape[out_axis + 1 :])  # noqa: RUF005
    blocks = _mapped(p, lambda shard: shard.data.reshape(block), local.addressable_shards)
    return p.jax.make_array_from_single_device_arrays(_builtin(p, "tuple")(shape), sharding, blocks)


@query("local_mesh")
def local_mesh(p: Program, process: int) -> Any:
    def facts() -> Any:
        positions = p.np.vectorize(p.devices.index)(p.meshes[0].local_mesh.devices)
        return {"local mesh": positions.tolist()}

    return p.stage.let("views", [_builtin(p, "dict"), facts])[p.jax.process_index() == process]()


@query("addressable_shards")
def addressable_shards(p: Program, x: Any) -> Any:
    def row(shard: Any) -> Any:
        bounds = _builtin(p, "map")(_builtin(p, "slice").indices, shard.index, x.shape)
        box = _mapped(p, lambda each: [each[0], each[1]], bounds)
        return [p.devices.index(shard.device), box, shard.replica_id]

    own = _mapped(p, lambda shard: p.devices.index(shard.device), x.addressable_shards)
    return {
        _here(p, "addressable in"): _builtin(p, "sorted")(own),
        _here(p, "fully addressable in"): x.is_fully_addressable,
        _here(p, "shards in"): _builtin(p, "sorted")(_mapped(p, row, x.global_shards)),
    }


@step("from_host_local")
def from_host_local(p: Program, stacked: Any, to: Sharding, builder: str = "") -> Any:
    local = p.stage.let("local", stacked[p.jax.process_index()])
    if builder == "make_array_from_process_local_data":
        return p.jax.make_array_from_process_local_data(p.sharding(to), local)
    return _utilities(p).host_local_array_to_global_array(local, p.meshes[to.mesh], p.spec(to))


@query("to_host_local")
def to_host_local(p: Program, x: Any, to: Sharding) -> Any:
    local = _utilities(p).global_array_to_host_local_array(x, p.meshes[to.mesh], p.spec(to))
    return {_here(p, "array of"): p.np.asarray(local).tolist()}
