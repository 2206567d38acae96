"""The line of the user's program that an equation comes from."""

from __future__ import annotations

import os
from typing import Any

import jax

from refshard_backends._jax.check.rewriting import Site
from refshard_backends._record.target import is_users

Place = tuple[str | None, int | None]  # a file and a line

_JAX = os.path.join(os.path.dirname(jax.__file__), "")
_OURS = ("refshard_backends", "refshard_conformance")


def _frames(eqn: Any) -> list[Any]:
    """The stack when the equation was traced, the innermost frame first."""
    traceback = eqn.source_info.traceback
    return list(traceback.frames) if traceback else []


def _own_frames(eqn: Any) -> list[Any]:
    """The frames inside the function being traced. JAX reuses traces, so the rest may be stale."""
    frames = _frames(eqn)
    edges = (at for at, each in enumerate(frames) if "trace_to_jaxpr" in each.function_name)
    return frames[: next(edges, len(frames))]


def line_of(site: Site) -> Place:
    """The innermost line of the user's own; failing that, of a library that is not JAX."""
    eqns = [site.eqn, *reversed(site.callers)]
    own = [frame for eqn in eqns for frame in _own_frames(eqn)]
    users = (frame for frame in own if is_users(frame.file_name))
    libraries = (
        frame
        for frame in own
        if not frame.file_name.startswith(_JAX)
        and "-packages" in frame.file_name
        and not any(name in frame.file_name for name in _OURS)
    )
    callers = (frame for frame in _frames(eqns[-1]) if is_users(frame.file_name))
    found = next(users, None) or next(libraries, None) or next(callers, None)
    return (found.file_name, found.line_num) if found else (None, None)


def is_in_gradient(site: Site) -> bool:
    return any("transpose(" in str(eqn.source_info.name_stack) for eqn in (site.eqn, *site.callers))
