"""What JAX's accelerators lack, and how processes share them. This module imports no JAX.

No accelerator has run the suite. The TPU's limits come from compiling for a v5e, and from
https://github.com/openxla/xla/issues/26995.
"""

from __future__ import annotations

from refshard_backends._protocol.backend import Options
from refshard_backends._protocol.question import Question

GPU_PLATFORMS = ("gpu", "cuda", "rocm")

_TPU_LIMITS = {
    "64-bit": "a TPU emulates 64-bit types, and some ops and collectives have no emulation",
    "partial-slice": "a TPU cannot compile some programs whose mesh does not divide its devices",
}
_NO_EMULATION = "While rewriting computation to not contain X"
_WIDE_INTEGERS = ("int64", "uint64")
_NARROW_COLLECTIVES = ("pmax", "pmin", "psum_scatter")


def lacking_dtypes(platform: str) -> tuple[str, ...]:
    """A TPU holds a float64 as a pair of float32, so some values would come back changed."""
    return ("float64", "complex128") if platform == "tpu" else ()


def limits(platform: str) -> dict[str, str]:
    return dict(_TPU_LIMITS) if platform == "tpu" else {}


def limit_behind(failure: str, question: Question, platform: str, devices: int) -> str | None:
    """The platform's limit that explains this failure of XLA, if any.

    A question is tried before it is declined, so whatever the platform does compile is checked.
    """
    if platform != "tpu":
        return None
    steps = question.all_steps()
    dtypes: list[object] = [each.value.dtype for each in question.inputs]
    dtypes += [param for step in steps for param in step.params.values()]  # those of casts
    is_wide = any(dtype in _WIDE_INTEGERS for dtype in dtypes)
    if _NO_EMULATION in failure or (is_wide and any(s.op in _NARROW_COLLECTIVES for s in steps)):
        return "64-bit"
    if any(mesh.devices and devices % len(mesh.devices) for mesh in question.meshes):
        return "partial-slice"
    return None


def gpu_shares(options: Options) -> list[list[int]] | None:
    """The GPUs of each process that shares them, or None if a process may take all that it sees.

    They cannot be counted without being claimed, so each gets one unless ``devices`` says more.
    """
    if options.platform not in GPU_PLATFORMS or options.local_processes == 1:
        return None
    each = options.devices // (options.processes or 1) if options.devices else 1
    return [list(range(at * each, (at + 1) * each)) for at in range(options.local_processes)]
