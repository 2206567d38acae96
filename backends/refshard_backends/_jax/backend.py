"""JAX/XLA as a backend, from 0.6.2 on."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from refshard_backends._jax import (  # noqa: F401  (they fill STEPS)
    ops,
    placement,
    special_ops,
    transforms,
)
from refshard_backends._jax.compiler import JaxCompiler
from refshard_backends._jax.large import decline_if_held
from refshard_backends._jax.per_device import declared
from refshard_backends._jax.platforms import gpu_shares, lacking_dtypes, limit_behind, limits
from refshard_backends._jax.processes import join_processes, taking_part
from refshard_backends._jax.program import (
    ENZYME_OPTION,
    ENZYME_SETTING,
    STEPS,
    VERSION,
    Program,
    knows_option,
)
from refshard_backends._jax.screening import without_source_lines
from refshard_backends._jax.timing import compiled, trial
from refshard_backends._protocol.backend import (
    Answer,
    Backend,
    Description,
    Device,
    Options,
    Phase,
    Rejected,
    Script,
    Trial,
    Unavailable,
    Unsupported,
)
from refshard_backends._protocol.compiler import FEATURE
from refshard_backends._protocol.question import Question
from refshard_backends._record.address import host_and_port
from refshard_backends._record.script import in_processes, record_return
from refshard_backends._record.stage import Expression, Recorder, Stage

# Some of JAX's refusals have private classes that derive from Exception alone.
_REFUSALS = (ValueError, TypeError, NotImplementedError, NameError)
_PRIVATE_REFUSALS = ("DuplicateSpecError", "ShardingTypeError")
# Others are a RuntimeError, and known by their first words.
_OPENINGS = ("UNIMPLEMENTED", "Make sure that the axis_name passed to jax.lax.ppermute")
# JAX reports these failures of its own as a ValueError or a TypeError.
_INTERNAL = ("verifier errors", "INTERNAL:", "RET_CHECK", "Please report this", "a bug report")
# `_is_refusal`, for scripts.
_IS_REFUSAL = (
    f"not any(sign in str(error) for sign in {_INTERNAL}) and ("
    f"isinstance(error, ({', '.join(each.__name__ for each in _REFUSALS)})) "
    f"or type(error).__name__ in {_PRIVATE_REFUSALS} or str(error).startswith({_OPENINGS}))"
)


def _is_refusal(error: Exception) -> bool:
    if any(sign in str(error) for sign in _INTERNAL):
        return False
    if isinstance(error, jax.errors.JaxRuntimeError) or type(error) is RuntimeError:
        return str(error).startswith(_OPENINGS)
    return isinstance(error, _REFUSALS) or type(error).__name__ in _PRIVATE_REFUSALS


def _recorded_shards(recorder: Recorder, question: Question, array: Any) -> Expression:
    """`local_shards`, for scripts, less what this question cannot need."""
    shardings, name, claim = question.all_shardings(), recorder.source_of(array), "s.{}"
    if any(each.unreduced or each.reduced for each in shardings):  # a gradient swaps the two
        unreduced = Expression(recorder, f"getattr({name}.sharding, 'spec', P()).unreduced")
        claim = f"None if {recorder.source_of(recorder.let('pending', unreduced))} else {claim}"
    fields = [
        "devices.index(s.device)",
        claim.format("index"),
        "np.asarray(s.data)",
        claim.format("replica_id"),
    ]
    if any(each.memory for each in shardings):
        fields.append("s.data.sharding.memory_kind")
    return Expression(recorder, f"[({', '.join(fields)}) for s in {name}.addressable_shards]")


class JaxBackend(Backend):
    forkable = True
    _late_imports = (
        "scipy.linalg",
        "jax.experimental.multihost_utils",
        "jaxlib.mlir.dialects.mhlo",
    )

    @classmethod
    def group_size(cls, options: Options) -> int:
        processes, devices = options.processes or 1, options.devices or 8
        if (options.platform == "cpu" or options.devices) and devices % processes:
            raise Unavailable(f"{processes} processes cannot share {devices} devices equally")
        return processes

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        if VERSION < (0, 6, 2):
            raise Unavailable(f"JAX {jax.__version__} is too old; 0.6.2 or later is needed")
        warnings.simplefilter("ignore")
        # Or else the first worker would take most of each GPU's memory, and leave others none.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        self._set_up(Stage())
        if options.coordinator and self.group_size(options) > 1:
            address = host_and_port(options.coordinator)
            join_processes(Stage(), options, options.process, options.local_process, *address)
        try:
            self._devices = jax.devices(options.platform)[: options.devices]
        except RuntimeError as error:
            lacking = f"platform {options.platform!r}"
            if shares := gpu_shares(options):
                lacking = f"GPUs {shares[options.local_process]} for process {options.process}"
            raise Unavailable(f"JAX has no {lacking}: {error}") from None
        owners = tuple(device.process_index for device in self._devices)
        self._owners = owners if self.group_size(options) > 1 else ()
        self._partitioners = self._find_partitioners()
        self.compiler = None if self._owners else JaxCompiler(self, self._devices)

    def _set_up(self, stage: Stage) -> None:
        update = stage.module("jax").config.update
        if self.options.platform == "cpu":
            stage.do(update("jax_platforms", "cpu"))
            count = (self.options.devices or 8) // (self.options.processes or 1)
            stage.do(update("jax_num_cpu_devices", count))
        else:  # accelerators otherwise multiply float32 in fewer bits
            stage.do(update("jax_default_matmul_precision", "highest"))
        stage.do(update("jax_enable_x64", True))

    def _find_partitioners(self) -> tuple[str, ...]:
        """The default one first. The newest releases keep the flag but ignore it."""
        if not jax.config.jax_use_shardy_partitioner:
            return ("gspmd", "shardy")
        mesh = jax.sharding.Mesh(np.array(self._devices), "x")
        sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("x"))
        value = jax.ShapeDtypeStruct((mesh.size,), "float32", sharding=sharding)
        jax.config.update("jax_use_shardy_partitioner", False)
        obeyed = "sdy." not in jax.jit(jax.numpy.negative).lower(value).as_text()
        return ("shardy", "gspmd") if obeyed else ("shardy",)

    def _enzyme_setting(self) -> dict[str, tuple[str, str]]:
        """Where the release has it. It is off by default, unless XLA_FLAGS turns it on."""
        if not knows_option(ENZYME_OPTION):
            return {}
        is_on = re.search(rf"--{ENZYME_OPTION}(=true|=1)?(\s|$)", os.environ.get("XLA_FLAGS", ""))
        return {ENZYME_SETTING: ("on", "off") if is_on else ("off", "on")}

    def describe(self) -> Description:
        own = jax.local_devices(backend=self.options.platform)[0]
        features = {
            *STEPS.features(lacking_dtypes(self.options.platform)),
            *(f"memory:{memory.kind}" for memory in own.addressable_memories()),
            *("axis:explicit", "axis:manual", "meshes:several", "uneven:reject"),
            *("spec:tuple", "spec:open", "spec:logical-ids", "spec:memory"),
            "program:donation",
        }
        if self.options.platform == "cpu":
            features.add("screening")
        if self.compiler:
            features.add(FEATURE)
        if VERSION >= (0, 8):  # earlier releases have the type, but no sum can be left pending
            features |= {"spec:unreduced", "spec:reduced"}
        return Description(
            name="jax",
            version=jax.__version__,
            platform=self.options.platform,
            devices=tuple(Device(device.id, device.process_index) for device in self._devices),
            features=frozenset(declared(features, self.options.platform)),
            limits={**STEPS.limits, **limits(self.options.platform)},
            settings={"partitioner": self._partitioners, **self._enzyme_setting()},
            mode="multi-process" if self._owners else "",
        )

    def configure(self, stage: Stage, question: Question) -> None:
        shardy = question.config.get("partitioner", self._partitioners[0]) == "shardy"
        stage.do(stage.module("jax").config.update("jax_use_shardy_partitioner", shardy))

    def partitioned(self, module: Any, dump: Path | None = None) -> Any:
        """The MLIR module to hand to XLA. A backend with a partitioner of its own runs it here."""
        return module

    def preamble(self) -> str:
        """What a script must do first, to compile as this backend does."""
        return ""

    def _stands_by(self, question: Question) -> bool:
        owners = self._owners
        return bool(owners) and self.options.process not in taking_part(question, owners)

    def run(self, question: Question) -> Answer:
        self.configure(Stage(), question)
        if self._stands_by(question):
            return Answer()
        # Whose mistake an exception is shows in its last frame, which JAX would remove.
        jax.config.update("jax_traceback_filtering", "off")
        try:
            program = Program(Stage(), question, self._devices, self._owners)
            decline_if_held(program)
            screens = "screening" in question.config
            with without_source_lines() if screens else contextlib.nullcontext():
                outputs = jax.block_until_ready(program.outputs())
        except Exception as error:
            if isinstance(error, jax.errors.JaxRuntimeError):
                platform = self.options.platform
                if limit := limit_behind(str(error), question, platform, jax.device_count()):
                    raise Unsupported(limit) from None
            if _is_refusal(error):
                raise Rejected(f"{type(error).__name__}: {error}") from None
            raise
        return program.answer(outputs)

    def prepare(self, question: Question, phase: Phase) -> Trial:
        if self._stands_by(question) or (phase == "steps" and not question.jit):
            return super().prepare(question, phase)
        self.configure(Stage(), question)
        return trial(Program(Stage(), question, self._devices, self._owners), phase)

    def hlo(self, question: Question) -> str:
        self.configure(Stage(), question)
        return str(compiled(Program(Stage(), question, self._devices)).as_text())

    def script(self, question: Question) -> Script:
        recorder = Recorder()
        if self._owners:
            recorder.open_block("def run_process(process, port):")
        self._set_up(recorder)
        if self._owners:
            process, port = (Expression(recorder, name) for name in ("process", "port"))
            together = dataclasses.replace(self.options, local_processes=len(set(self._owners)))
            join_processes(recorder, together, process, process, "127.0.0.1", port)
        if "partitioner" in question.config:
            self.configure(recorder, question)
        platform = () if self.options.platform == "cpu" else (self.options.platform,)
        devices = recorder.let("devices", recorder.module("jax").devices(*platform))
        if not self._owners:
            recorder.line("")
            recorder.open_block("def run():")
        elif (present := taking_part(question, self._owners)) != set(self._owners):
            recorder.line(f"if process not in {present}:")
            recorder.line("    return {}")
        program = Program(recorder, question, devices, self._owners)
        outputs = program.outputs()
        if not program.is_query:
            outputs = [_recorded_shards(recorder, question, each) for each in outputs]
        record_return(recorder, question, outputs)
        source = recorder.source()
        if self._owners:
            count = self.group_size(self.options)
            source = in_processes(source, count, question, facts=program.is_query)
        return Script(self.preamble() + source, "Exception", _IS_REFUSAL)
