"""The definition of each step. A module here registers its own by being imported."""

from __future__ import annotations

import inspect
import sys
from functools import cache

from refshard_conformance._case.discovery import import_all
from refshard_conformance._expect.program import STEPS, Definition


@cache
def load_steps() -> dict[str, type[Definition]]:
    import_all(sys.modules[__name__])
    return STEPS


def step_parameters() -> dict[str, inspect.Signature]:
    """For each step: its operands, by position, and its wire parameters, by keyword."""
    return {op: definition.signature(op) for op, definition in load_steps().items()}


def step_summaries() -> dict[str, str]:
    """What each step does, in a paragraph."""
    return {op: " ".join((each.__doc__ or "").split()) for op, each in load_steps().items()}
