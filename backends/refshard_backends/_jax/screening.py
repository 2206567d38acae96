"""Cheap compilation, for the questions by which a hunt screens programs."""

from __future__ import annotations

import contextlib
import resource
from collections.abc import Iterator
from typing import Any

import jax

# None of these changes how a program is partitioned. A release is given those that it knows.
CHEAP_CODE: dict[str, bool | int] = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_cpu_use_fusion_emitters": False,
}


@contextlib.contextmanager
def without_source_lines() -> Iterator[None]:
    """To note where each op was traced takes a tenth of a cheap compile."""
    limit = jax.config.values["jax_traceback_in_locations_limit"]
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        yield
    finally:
        jax.config.update("jax_traceback_in_locations_limit", limit)


def compiled_without_symbols(lowered: Any) -> Any:
    """Compiles with no file left to open.

    When XLA aborts, it reads its own library to name the frames of its stack. That takes as long
    as ten programs do, and only a run under the default settings needs the names.
    """
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        return lowered.compile()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
