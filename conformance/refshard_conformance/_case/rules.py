"""The rules, read from the specification's own pages so that they stand only once."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_RULE = re.compile(r"^### ([A-Z]+-\d+) (.+)\n+\*(Required|Implementation-defined)\.\*", re.M)


@dataclass(frozen=True)
class Rule:
    id: str
    title: str
    required: bool


def spec_directory() -> Path:
    """A wheel carries the pages inside the package; a checkout has them in ``docs/spec``."""
    here = Path(__file__).resolve().parents[1]
    return here / "spec" if (here / "spec").is_dir() else here.parents[1] / "docs" / "spec"


@cache
def rules() -> dict[str, Rule]:
    pages = (page.read_text(encoding="utf-8") for page in sorted(spec_directory().glob("*.md")))
    found = (match.groups() for page in pages for match in _RULE.finditer(page))
    return {name: Rule(name, title, level == "Required") for name, title, level in found}
