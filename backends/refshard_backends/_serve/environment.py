"""The environment variables that change what a framework compiles or computes."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import replace
from typing import TypeVar

from refshard_backends._protocol.backend import Backend, Description, Script
from refshard_backends._protocol.compiler import ShortScript

_Script = TypeVar("_Script", bound=Script | ShortScript | None)

_XLA = r"XLA_FLAGS|LIBTPU_INIT_ARGS|NVIDIA_TF32_OVERRIDE"
_BY_FRAMEWORK = {
    "jax": rf"{_XLA}|JAX_\w+",
    "tensorflow": rf"{_XLA}|TF_XLA_FLAGS|TF_ENABLE_\w+|TF_DETERMINISTIC_OPS|DTENSOR_\w+",
    "torch": r"NVIDIA_TF32_OVERRIDE|TORCH(INDUCTOR|DYNAMO|_COMPILE|_DTENSOR)_\w+",
}
# These say where things are, what is logged, or who is who; or they could hold a secret.
_BESIDE_THE_POINT = re.compile(
    r"_(DIR|PATH|DUMP|CACHE|LOG|LOGGING|TRACEBACK|COORDINATOR|JOBS?|CLIENTS?|TOKEN|KEY|SECRET|"
    r"PASSWORD|PLATFORMS?|NUM_CPU_DEVICES)(_|$)"
)
# As the worker got them, before any adapter has set its own.
_INHERITED = dict(os.environ)


def recorded_environment() -> dict[str, str]:
    """Those that are set, for the frameworks that the backend has imported."""
    patterns = [pattern for framework, pattern in _BY_FRAMEWORK.items() if framework in sys.modules]
    return {
        name: value
        for name, value in sorted(_INHERITED.items())
        if value.strip()
        and any(re.fullmatch(pattern, name) for pattern in patterns)
        and not _BESIDE_THE_POINT.search(name)
    }


def described(backend: Backend) -> Description:
    """What the backend says of itself, with the environment in which it runs."""
    own = backend.describe()
    environment = recorded_environment()
    return replace(own, environment={**environment, **own.environment}) if environment else own


def in_environment(script: _Script) -> _Script:
    """The script, made to set those variables before it imports the framework."""
    lines = [f"os.environ[{name!a}] = {value!a}" for name, value in recorded_environment().items()]
    if script is None or not lines:
        return script
    return replace(script, source="\n".join(["import os", *lines, "", script.source]))
