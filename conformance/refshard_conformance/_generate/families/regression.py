"""Cases on which some released backend has been wrong. Every backend runs all of them."""

from __future__ import annotations

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from refshard_conformance._case.case import Case
from refshard_conformance._case.ids import parse_id
from refshard_conformance._generate.family import Family, Target


def regressions() -> list[dict[str, Any]]:
    """The ``[[case]]`` tables of ``regressions/*.toml``.

    Each has an ``id``, a ``note``, and what is ``right``, worked out without the model: the
    whole result as nested lists, a query's facts, or the rule by which it is refused.
    """
    files = sorted((Path(__file__).parents[2] / "regressions").glob("*.toml"))
    return [case for path in files for case in tomllib.loads(path.read_text("utf-8"))["case"]]


def _listed(target: Target) -> Iterator[Case]:
    if target.profile != "smoke":  # some end the worker, and a new one costs seconds
        yield from (parse_id(case["id"]) for case in regressions())


FAMILIES = [Family("regression", listed=_listed, covers=frozenset())]
