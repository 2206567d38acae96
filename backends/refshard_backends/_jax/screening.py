"""Cheap code generation, for the questions by which a hunt screens programs."""

from __future__ import annotations

# None of these changes how a program is partitioned. A release is given those that it knows.
CHEAP_CODE: dict[str, bool | int] = {
    "xla_backend_optimization_level": 0,
    "xla_llvm_disable_expensive_passes": True,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_cpu_use_fusion_emitters": False,
}
