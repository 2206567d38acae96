"""JAX with Shardy's own partitioner. XLA only compiles and runs the code of each device."""

from __future__ import annotations

import inspect
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from jax._src.interpreters import mlir
from jaxlib.mlir.passmanager import PassManager
from jaxlib.version import __version__ as jaxlib_version

from refshard_backends._jax import shardy_partitioner
from refshard_backends._jax.backend import JaxBackend
from refshard_backends._protocol.backend import (
    Answer,
    Description,
    Options,
    Rejected,
    Unavailable,
    Unsupported,
)
from refshard_backends._protocol.question import Question

_SEVERAL_MESHES = "the arguments and results lie on several meshes"
_LIMITS = {"one-mesh": "the arguments and results of a compiled function must lie on one mesh"}


def _has_partitioner() -> bool:
    pipeline = "sdy-convert-global-to-local,sdy-drop-sharding-and-mesh"
    version = tuple(map(int, re.findall(r"\d+", jaxlib_version)[:3]))
    if version < (0, 12, 1):
        return False
    with mlir.make_ir_context():
        try:
            PassManager.parse(f"builtin.module({pipeline})")
        except ValueError:
            return False
    return True


def _passes(pipeline: str) -> list[str]:
    """The passes of a pipeline, each with its options."""
    text = str(PassManager.parse(f"builtin.module({pipeline})")).strip()
    passes, depth = [""], 0
    for letter in text.removeprefix("builtin.module(").removesuffix(")"):
        depth += (letter in "({") - (letter in ")}")
        if letter == "," and not depth:
            passes.append("")
        else:
            passes[-1] += letter
    return [each for each in passes if each != "sdy-save-module"]  # which cannot be run by name


def _name(text: str) -> str:
    return re.split(r"[{)]", text.removeprefix("func.func("))[0]


class _PassByPass:
    """Runs pipelines, and leaves the module between passes in files named as XLA names its own."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._count = folder, 0

    def __call__(self, module: Any, pipeline: str) -> None:
        passes = _passes(pipeline) if "export" in pipeline else [pipeline]
        names = ["pipeline-start", *map(_name, passes), "pipeline-end"]
        for after, before, step in zip(names, names[1:], [*passes, None], strict=False):
            self._count += 1
            file = f"a.{self._count:04}.{_name(pipeline)}.after_{after}.before_{before}.txt"
            (self._folder / file).write_text(str(module))
            if step:
                shardy_partitioner.run_passes(module, step)


class ShardyBackend(JaxBackend):
    def __init__(self, options: Options) -> None:
        if not _has_partitioner():
            raise Unavailable(
                f"Shardy's own partitioner needs jaxlib 0.12.1 or later, not {jaxlib_version}; "
                "name an environment that has it with --python"
            )
        super().__init__(options)
        shardy_partitioner.partition_with_shardy()

    def describe(self) -> Description:
        own = super().describe()
        limits, settings = {**own.limits, **_LIMITS}, {"partitioner": ("shardy",)}
        return replace(own, name="shardy", limits=limits, settings=settings)

    def partitioned(self, module: Any, dump: Path | None = None) -> Any:
        run = _PassByPass(dump) if dump else shardy_partitioner.run_passes
        return shardy_partitioner.partitioned(module, run)

    def run(self, question: Question) -> Answer:
        try:
            return super().run(question)
        except Rejected as error:
            if _SEVERAL_MESHES in str(error):
                raise Unsupported("one-mesh") from None
            raise

    def preamble(self) -> str:
        source = inspect.getsource(shardy_partitioner).partition('"""\n')[2].strip()
        return f"{source}\n\n\npartition_with_shardy()\n\n"
