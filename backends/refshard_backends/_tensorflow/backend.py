"""TensorFlow's DTensor as a backend."""

from __future__ import annotations

import contextlib
import inspect
import re

import tensorflow as tf
from tensorflow.dtensor.python import api

from refshard_backends._backend import (
    Answer,
    Backend,
    Description,
    Device,
    Options,
    Rejected,
    Script,
    Shard,
    Unavailable,
    Unsupported,
)
from refshard_backends._question import Buffer, Question
from refshard_backends._stage import Recorder, Stage
from refshard_backends._tensorflow import ops, placement  # noqa: F401  (they fill STEPS)
from refshard_backends._tensorflow.program import STEPS, Program, RecordedProgram
from refshard_backends._tensorflow.shards import shards_of

_DTYPES = (
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
)

_LIMITS = {
    "mesh-without-axes": "a DTensor mesh has at least one axis",
    "surplus-entries": "DTensor does not check the rank of a layout that splits nothing",
    "across-meshes": "between meshes DTensor copies only replicated tensors, or shard for shard",
    "pack": "pack runs eagerly, and takes no global shape to check its buffers against",
    "dtype": "TensorFlow has no kernel or collective for this op in this dtype",
    "layout": "DTensor says that it has not implemented this op for these layouts",
    "padding": "TensorFlow has no negative or interior padding",
    "bitwise-reduction": "TensorFlow reduces with `and` and `or` over booleans only",
    "windows": "gather_nd and the scatters take whole slices at a list of indices, unbatched",
    "stray-indices": "TensorFlow neither drops nor fills at an index that is out of range",
    "convolution": "convolutions are plain: one or two dimensions, no groups, no dilation",
}

# DTensor reports nearly everything as an UnknownError, so only the words tell them apart.
_REFUSAL = re.compile("DTensorLayout' op requires")
_DECLINED = {
    "dtype": re.compile(
        "op (operand|result) #\\d+ must be|No OpKernel was registered|Could not find device for node"
        "|not in (the )?list of allowed values"
    ),
    "layout": re.compile("(?!)"),
}


class TensorFlowBackend(Backend):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        tf.get_logger().setLevel("ERROR")
        self._device_type = options.platform.upper()
        self._set_up(Stage())
        self._count = len(tf.config.list_logical_devices(self._device_type)[: options.devices])
        if not self._count:
            raise Unavailable(f"TensorFlow has no devices of platform {options.platform!r}")

    def _set_up(self, stage: Stage) -> None:
        config = stage.module("tensorflow", "tf").config
        if self.options.platform == "cpu":
            logical = [config.LogicalDeviceConfiguration()]
            cpu = stage.let("cpu", config.list_physical_devices("CPU")[0])
            logical = stage.let("logical", logical) * (self.options.devices or 8)
            stage.do(config.set_logical_device_configuration(cpu, logical))
        else:  # accelerators otherwise multiply float32 in fewer bits
            stage.do(config.experimental.enable_tensor_float_32_execution(False))

    def describe(self) -> Description:
        features = {
            *(f"op:{op}" for op in STEPS),
            *(f"dtype:{name}" for name in _DTYPES),
            *("meshes:several", "uneven:reject"),
        }
        return Description(
            name="tensorflow",
            version=tf.__version__,
            platform=self.options.platform,
            devices=tuple(map(Device, range(self._count))),
            features=frozenset(features),
            limits=_LIMITS,
        )

    def run(self, question: Question) -> Answer:
        try:
            shards = shards_of(Program(Stage(), question, self._device_type).result())
        except (tf.errors.OpError, ValueError, TypeError) as error:
            # DTensor runs asynchronously, and would hand what is left of this failure to the next case.
            with contextlib.suppress(tf.errors.OpError):
                api._dtensor_device().async_wait()
            raise _classified(error) from None
        return Answer(
            [
                Shard(device, Buffer.of(data), tuple((part.start, part.stop) for part in index))
                for device, index, data in shards
            ]
        )

    def script(self, question: Question) -> Script:
        recorder = Recorder()
        self._set_up(recorder)
        recorder.line("")
        recorder.line(re.sub(r" *# type:.*", "", inspect.getsource(shards_of)))
        recorder.open_block("def run():")
        result = RecordedProgram(recorder, question, self._device_type).result()
        recorder.line(f"return shards_of({recorder.source_of(result)})")
        return Script(recorder.source(), "(ValueError, TypeError)")


def _classified(error: Exception) -> Exception:
    """A declared limit, a refusal, or an internal error, in words free of paths and counters."""
    message = str(error)
    for limit, words in _DECLINED.items():
        if words.search(message):
            return Unsupported(limit)
    if _REFUSAL.search(message) or not isinstance(error, tf.errors.OpError):
        return Rejected(f"{type(error).__name__}: {message}")
    return error
