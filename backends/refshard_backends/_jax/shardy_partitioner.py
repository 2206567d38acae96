"""Shardy's own partitioner, in place of XLA's. Scripts carry a copy of this file's source."""

import re
from typing import Any

from jax._src import compiler
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo
from jaxlib.mlir.passmanager import PassManager


def main_of(module: Any) -> Any:
    return ir.SymbolTable(module.operation)["main"]


def pipelines(module: Any) -> list[str]:
    """From a module with shardings to the code of one device. Empty if there is only one."""
    count = ir.IntegerAttr(module.operation.attributes["mhlo.num_partitions"]).value
    export = f"partitioner-stage=convert-global-to-local partition-count={count}"
    return ["sdy-propagation-pipeline", f"sdy-export-pipeline{{{export}}}"] if count > 1 else []


def boundary(module: Any, local: Any) -> tuple[str, list[str], list[str]]:
    """The mesh, and the shardings that Shardy has settled for the arguments and the results."""
    attributes, signature = local.operation.attributes, main_of(module).type
    meshes, sides = set(), []
    for name, types in (("parameters", signature.inputs), ("output", signature.results)):
        key = f"sdy.{name}_shardings"
        text = str(attributes[key]) if key in attributes else ""
        found = re.findall(r"<mesh(<.*?>), (.*?)>", text)
        meshes |= {mesh for mesh, _ in found} - {"<[]>"}
        replicated = [f"[{', '.join(['{}'] * each.rank)}]" for each in types]
        sides.append([f"<@all, {spec}>" for spec in [spec for _, spec in found] or replicated])
        if key in attributes:
            del attributes[key]
    if len(meshes) > 1:
        raise NotImplementedError("the arguments and results lie on several meshes")
    count = attributes["mhlo.num_partitions"].value
    return meshes.pop() if meshes else f'<["all"={count}]>', sides[0], sides[1]


def wrapped(module: Any, local: Any) -> Any:
    """The code of one device in a manual computation, which leaves XLA nothing to partition."""
    old, new = main_of(module), main_of(local)
    mesh, ins, outs = boundary(module, local)
    axes = ", ".join(re.findall(r'(".*?")=', mesh))

    def listed(template: str, items: Any, only: Any = None) -> str:
        chosen = range(len(items)) if only is None else only
        return ", ".join(template.format(items[n], n=n) for n in chosen)

    # XLA fails on a manual computation of empty arrays alone, so those are made inside it.
    full = [n for n, each in enumerate(old.type.inputs) if 0 not in each.shape]
    empties = "\n".join(
        f"%b{n} = stablehlo.constant dense<> : {each}"
        for n, each in enumerate(new.type.inputs)
        if n not in full
    )
    blocks, results = listed("{}", new.type.results), listed("{}", old.type.results)
    outer = ir.Module.parse(f"""
      sdy.mesh @all = {mesh}
      func.func private @per_device({listed("{}", new.type.inputs)}) -> ({blocks})
      func.func @main({listed("%a{n}: {}", old.type.inputs)}) -> ({results}) {{
        %r:{len(outs)} = sdy.manual_computation({listed("%a{n}", ins, full)})
            in_shardings=[{listed("{}", ins, full)}] out_shardings=[{listed("{}", outs)}]
            manual_axes={{{axes}}} ({listed("%b{n}: {}", new.type.inputs, full)}) {{
          {empties}
          %c:{len(outs)} = func.call @per_device({listed("%b{n}", ins)}) : {new.type}
          sdy.return {listed("%c#{n}", outs)} : {blocks}
        }} : ({listed("{}", old.type.inputs, full)}) -> ({results})
        return {listed("%r#{n}", outs)} : {results}
      }}""")
    mesh_op, _, main = outer.body.operations
    for name, shardings in (("arg_attrs", ins), ("res_attrs", outs)):
        # Memory kinds and donations move to the new main.
        own = new.attributes[name] if name in new.attributes else [()] * len(shardings)
        tables = [{each.name: each.attr for each in table} for table in own]
        for table, sharding in zip(tables, shardings, strict=True):
            table["sdy.sharding"] = ir.Attribute.parse(f"#sdy.sharding{sharding}")
        main.attributes[name] = ir.ArrayAttr.get(list(map(ir.DictAttr.get, tables)))
        new.attributes[name] = ir.ArrayAttr.get([ir.DictAttr.get()] * len(shardings))
    new.attributes["sym_name"] = ir.StringAttr.get("per_device")
    new.attributes["sym_visibility"] = ir.StringAttr.get("private")
    local.body.append(mesh_op)
    local.body.append(main)
    return local


def run_passes(module: Any, pipeline: str) -> None:
    PassManager.parse(f"builtin.module({pipeline})").run(module.operation)


def partitioned(module: Any, run: Any = run_passes) -> Any:
    """A copy of the module, which Shardy has partitioned."""
    with module.context, ir.Location.unknown():
        if not pipelines(module):
            return module
        local = ir.Module.parse(text := str(module))
        if re.search(r"chlo\.(?!top_k)", text):  # such as square and erf, which XLA expands first
            stablehlo.register_stablehlo_passes()
            run_passes(local, "func.func(chlo-legalize-to-stablehlo)")
        for pipeline in pipelines(module):
            run(local, pipeline)
        return wrapped(module, local)


def partition_with_shardy() -> None:
    """From now on, for everything that JAX compiles."""
    compile_with_xla = compiler.compile_or_get_cached

    def compile_with_shardy(client: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        return compile_with_xla(client, partitioned(module), *args, **kwargs)

    compiler.compile_or_get_cached = compile_with_shardy
