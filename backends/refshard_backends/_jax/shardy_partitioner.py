"""Shardy's own partitioner, in place of XLA's. Scripts carry a copy of this file's source."""

import re
from typing import Any

from jax._src import compiler
from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager


def main_of(module: Any) -> Any:
    return ir.SymbolTable(module.operation)["main"]


def pipelines(module: Any) -> list[str]:
    """From a module with shardings to the code of one device. Empty if there is only one."""
    count = ir.IntegerAttr(module.operation.attributes["mhlo.num_partitions"]).value
    export = f"partitioner-stage=convert-global-to-local partition-count={count}"
    return ["sdy-propagation-pipeline", f"sdy-export-pipeline{{{export}}}"] if count > 1 else []


def wrapped(module: Any, local: Any) -> Any:
    """The code of one device in a manual computation, which leaves XLA nothing to partition."""
    old, new = main_of(module), main_of(local)
    recorded = local.operation.attributes
    kinds = ("sdy.parameters_shardings", "sdy.output_shardings")
    texts = [str(recorded[kind]) if kind in recorded else "" for kind in kinds]
    given = [re.findall(r"<(mesh<.*?>), (.*?)>", text) for text in texts]
    meshes = {mesh for side in given for mesh, _ in side} - {"mesh<[]>"}
    if len(meshes) > 1:
        raise NotImplementedError("the arguments and results lie on several meshes")
    count = ir.IntegerAttr(recorded["mhlo.num_partitions"]).value
    mesh = meshes.pop() if meshes else f'mesh<["all"={count}]>'
    ins, outs = (
        [f"<@all, {spec}>" for _, spec in side]
        or [f"<@all, [{', '.join(['{}'] * each.rank)}]>" for each in types]
        for side, types in zip(given, (old.type.inputs, old.type.results), strict=True)
    )

    def listed(template: str, *columns: Any) -> str:
        rows = enumerate(zip(*columns, strict=True))
        return ", ".join(template.format(*row, n=number) for number, row in rows)

    marked = "{} {{sdy.sharding = #sdy.sharding{}}}"
    axes = ", ".join(re.findall(r'(".*?")=', mesh))
    blocks, results = (listed("{}", types) for types in (new.type.results, old.type.results))
    main = f"""
      sdy.mesh @all = {mesh.removeprefix("mesh")}
      func.func private @per_device({listed("{}", new.type.inputs)}) -> ({blocks})
      func.func @main({listed("%a{n}: " + marked, old.type.inputs, ins)})
          -> ({listed(marked, old.type.results, outs)}) {{
        %r:{len(outs)} = sdy.manual_computation({listed("%a{n}", ins)})
            in_shardings=[{", ".join(ins)}] out_shardings=[{", ".join(outs)}]
            manual_axes={{{axes}}} ({listed("%b{n}: {}", new.type.inputs)}) {{
          %c:{len(outs)} = func.call @per_device({listed("%b{n}", ins)}) : {new.type}
          sdy.return {listed("%c#{n}", outs)} : {blocks}
        }} : {old.type}
        return {listed("%r#{n}", outs)} : {results}
      }}"""
    outer = ir.Module.parse(main)
    new.attributes["sym_name"] = ir.StringAttr.get("per_device")
    new.attributes["sym_visibility"] = ir.StringAttr.get("private")
    for name in {"arg_attrs", "res_attrs"}.intersection(new.attributes):
        del new.attributes[name]
    for kind in set(kinds).intersection(recorded):
        del recorded[kind]
    mesh_op, _, entry = outer.body.operations
    local.body.append(mesh_op)
    local.body.append(entry)
    return local


def run_passes(module: Any, pipeline: str) -> None:
    PassManager.parse(f"builtin.module({pipeline})").run(module.operation)


def partitioned(module: Any, run: Any = run_passes) -> Any:
    """A copy of the module, which Shardy has partitioned."""
    with module.context, ir.Location.unknown():
        if not pipelines(module):
            return module
        local = ir.Module.parse(str(module))
        for pipeline in pipelines(module):
            run(local, pipeline)
        return wrapped(module, local)


def partition_with_shardy() -> None:
    """From now on, for everything that JAX compiles."""
    compile_with_xla = compiler.compile_or_get_cached

    def compile_with_shardy(client: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        return compile_with_xla(client, partitioned(module), *args, **kwargs)

    compiler.compile_or_get_cached = compile_with_shardy
