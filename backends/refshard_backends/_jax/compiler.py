"""XLA, as the compiler that the suite questions about a failure."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from jax._src.interpreters import mlir
from jaxlib.mlir import ir

from refshard_backends._jax.interpreter import Interpreter
from refshard_backends._jax.modules import (
    compile_module,
    dump_folder,
    module_of,
    parsed,
    read_dump,
    run_module,
)
from refshard_backends._jax.program import Program, compiler_options
from refshard_backends._protocol.backend import Options, Shard
from refshard_backends._protocol.compiler import Compiler, Module, ShortScript, Snapshot
from refshard_backends._protocol.question import Buffer, Mesh, Question
from refshard_backends._record.program import packed
from refshard_backends._record.stage import Recorder, Stage

_NAMED_TO_RETURN = re.compile(r"^( +)(\w+) = (.*)\n\1return \2$", re.MULTILINE)


class _Owner(Protocol):
    """What the compiler needs of its backend."""

    options: Options

    def configure(self, stage: Stage, question: Question) -> None: ...

    def partitioned(self, module: Any, dump: Path | None = None) -> Any: ...

    def preamble(self) -> str: ...


def _on_one_device(name: str, mesh: Mesh) -> str:
    """Source for a mesh like the one of this name, on its first device alone."""
    first = ", ".join([":1"] * len(mesh.sizes)) or "..."
    types = f", axis_types={name}.axis_types" if set(mesh.types) - {"auto"} else ""
    return f"Mesh({name}.devices[{first}], {name}.axis_names{types})"


class JaxCompiler(Compiler):
    def __init__(self, backend: _Owner, devices: Sequence[Any]) -> None:
        self._backend, self._devices = backend, devices

    def lower(self, question: Question) -> Module:
        self._backend.configure(Stage(), question)
        program = Program(Stage(), question, self._devices)
        inputs, function = program.inputs(), program.jitted()
        with program.jit_context():
            return module_of(function, inputs, self._devices, compiler_options(question))

    def execute(self, module: Module, dump: str = "", run: bool = True) -> Sequence[Shard]:
        devices, options = [self._devices[at] for at in module.devices], dict(module.options)
        folder = dump_folder(dump) if dump else None
        if folder:
            folder.mkdir(mode=0o700)
            # To XLA ".*" means only the passes that change something, which hides one that aborts.
            options |= {"xla_dump_to": str(folder), "xla_dump_hlo_pass_re": ".+"}
        with mlir.make_ir_context(), ir.Location.unknown():
            code = self._backend.partitioned(parsed(module.text), folder)
            executable = compile_module(code, devices, options)
            return run_module(executable, code, module, devices) if run else ()

    def snapshots(self, dump: str) -> Sequence[Snapshot]:
        return read_dump(dump)

    def interpret(self, module: Module, text: str, partitioned: bool) -> Sequence[Shard]:
        count = len(module.devices)
        arguments = [
            [x.numpy() for x in (each.blocks if partitioned else [each.whole] * count)]
            for each in module.arguments
        ]
        with mlir.make_ir_context(), ir.Location.unknown():
            code = parsed(text)
            outputs = Interpreter(code, count).call("main", arguments)
        if isinstance(outputs[0][0], tuple):
            outputs = list(map(list, zip(*outputs[0], strict=True)))
        return [
            Shard(device, Buffer.of(block), output=number)
            for number, held in enumerate(outputs)
            for device, block in zip(module.devices, held, strict=True)
        ]

    def short_script(self, question: Question) -> ShortScript | None:
        recorder, platform = Recorder(), self._backend.options.platform
        jax = recorder.module("jax")
        if platform == "cpu":
            count = 1 + max(device for mesh in question.meshes for device in mesh.devices)
            recorder.do(jax.config.update("jax_num_cpu_devices", count))
        else:
            recorder.do(jax.config.update("jax_default_matmul_precision", "highest"))
        recorder.do(jax.config.update("jax_enable_x64", True))
        if "partitioner" in question.config:
            self._backend.configure(recorder, question)
        program = Program(recorder, question, jax.devices(platform))
        meshes = ", ".join(map(recorder.source_of, program.meshes))
        recorder.line("")
        recorder.open_block(f"def run({meshes}):")
        recorder.line(f"return {recorder.source_of(packed(program.outputs()))}")
        small = map(_on_one_device, meshes.split(", "), question.meshes)
        if program.is_query:
            return None
        source = self._backend.preamble() + _NAMED_TO_RETURN.sub(r"\1return \3", recorder.source())
        return ShortScript(source, f"run({meshes})", f"run({', '.join(small)})")
