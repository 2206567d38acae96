"""TensorFlow's DTensor as a backend."""

from __future__ import annotations

import inspect
import re

import tensorflow as tf
from tensorflow.dtensor.python import api
from tensorflow.python.eager import context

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
from refshard_backends._protocol.question import Question
from refshard_backends._record.script import record_return
from refshard_backends._record.stage import Expression, Recorder, Stage
from refshard_backends._tensorflow import ops, placement  # noqa: F401  (they fill STEPS)
from refshard_backends._tensorflow.program import STEPS, Program, RecordedProgram, computes
from refshard_backends._tensorflow.shards import shards_of
from refshard_backends._tensorflow.timing import trial

_LACKING_DTYPES = ("int4", "uint4", "float8_e4m3fn", "float8_e5m2")
_COLLECTIVE_DTYPES = ("int32", "int64", "bfloat16", "float16", "float32", "float64")

# How an axis moves to another dimension. DTensor reads the choice once, from the environment.
_MODES = {"all-to-all": "true", "gather": "false"}

# DTensor reports nearly everything as an UnknownError, so only the words tell them apart.
_REFUSAL = "DTensorLayout' op requires"
_IS_REFUSAL = f"isinstance(error, (ValueError, TypeError)) or {_REFUSAL!r} in str(error)"
_DECLINED = {
    "dtype": (
        r"op (operand|result) #\d+ must be|No OpKernel was registered"
        "|Could not find device for node|not in (the )?list of allowed values"
    ),
    "layout": (
        "is not (yet )?supported|only supports batch parallel|does not implement layout propagation"
        "|only supported on TPU|with spatial partitions|should be UNSHARDED|must be replicated"
        "|incompatible mesh dimensions in equation"
    ),
}
# After a failure at run time, no collective of that runtime works again.
_ABORTED = "Collective ops is aborted|was cancelled"


class TensorFlowBackend(Backend):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        tf.get_logger().setLevel("ERROR")
        self._device_type = options.platform.upper()
        self._mode = options.mode or next(iter(_MODES))
        if self._mode not in _MODES:
            raise Unavailable(f"it has no mode {options.mode!r}; choose {' or '.join(_MODES)}")
        self._start()
        self._count = len(tf.config.list_logical_devices(self._device_type)[: options.devices])
        if not self._count:
            raise Unavailable(f"TensorFlow has no devices of platform {options.platform!r}")

    def _start(self) -> None:
        """A fresh runtime. It is synchronous, so that an error reaches the case that caused it."""
        context._reset_context()
        self._set_up(Stage())
        api.reset_dtensor_device(is_async=False)

    def _set_up(self, stage: Stage) -> None:
        if self.options.mode:
            choice = {"DTENSOR_USE_ALL_TO_ALL_RELAYOUT": _MODES[self._mode]}
            stage.do(stage.module("os").environ.update(choice))
        config = stage.module("tensorflow", "tf").config
        if self.options.platform == "cpu":
            logical = [config.LogicalDeviceConfiguration()]
            cpu = stage.let("cpu", config.list_physical_devices("CPU")[0])
            logical = stage.let("logical", logical) * (self.options.devices or 8)
            stage.do(config.set_logical_device_configuration(cpu, logical))
        else:  # accelerators otherwise multiply float32 in fewer bits
            stage.do(config.experimental.enable_tensor_float_32_execution(False))

    def describe(self) -> Description:
        features = STEPS.features(_LACKING_DTYPES) | {"meshes:several", "uneven:reject"}
        return Description(
            name="tensorflow",
            version=tf.__version__,
            platform=self.options.platform,
            devices=tuple(map(Device, range(self._count))),
            features=frozenset(features),
            limits=STEPS.limits,
            mode=self._mode,
        )

    def run(self, question: Question) -> Answer:
        try:
            program = Program(Stage(), question, self._device_type)
            return program.answer(program.outputs())
        except (tf.errors.OpError, ValueError, TypeError) as error:
            if re.search(_ABORTED, str(error)):
                self._start()
            raise _classified(error, question) from error

    def prepare(self, question: Question, phase: Phase) -> Trial:
        return trial(Program(Stage(), question, self._device_type), phase)

    def script(self, question: Question) -> Script:
        recorder = Recorder()
        self._set_up(recorder)
        recorder.line("")
        recorder.line(inspect.getsource(shards_of))
        recorder.open_block("def run():")
        outputs = RecordedProgram(recorder, question, self._device_type).outputs()
        read = Expression(recorder, shards_of.__name__)
        record_return(recorder, question, [read(each) for each in outputs])
        return Script(recorder.source(), "Exception", _IS_REFUSAL)


def _classified(error: Exception, question: Question) -> Exception:
    """A declared limit, a refusal, or an internal error, in words free of paths and counters."""
    message = str(error)
    # A mere move has no excuse but its dtype, and none in the dtypes that every collective takes.
    unusual = any(each.value.dtype not in _COLLECTIVE_DTYPES for each in question.inputs)
    for limit, words in _DECLINED.items():
        if (computes(question) or (unusual and limit == "dtype")) and re.search(words, message):
            return Unsupported(limit)
    cause = re.sub(r"\{\{(function_)?node [^}]*\}\} ?", "", message.strip())
    cause = re.sub(r"^.*?: error: (loc\(.*?\): )?", "", cause, count=1).partition("\n")[0]
    refused = _REFUSAL in message or not isinstance(error, tf.errors.OpError)
    return Rejected(cause) if refused else RuntimeError(cause)
