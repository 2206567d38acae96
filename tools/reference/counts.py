"""How many defects a maintainer would accept, counted from the known failures."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from packaging.version import Version

from refshard_conformance import KnownFailure, load_known_failures

ROOT = Path(__file__).parents[2]
_IN_README = re.compile(
    r"(?<=<!-- defects: written by `make docs` -->).*?(?=<!-- end -->)", re.DOTALL
)


@cache
def newest_release(backend: str) -> str:
    """The newest one that ``constraints/`` pins. Shardy comes with JAX."""
    pins = "\n".join(path.read_text("utf-8") for path in (ROOT / "constraints").glob("*.txt"))
    package = "jax" if backend == "shardy" else backend
    return str(max(re.findall(rf"^{package}(?:_cpu)?==([\d.]+)", pins, re.MULTILINE), key=Version))


def standing(entry: KnownFailure) -> str:
    """The entry's kind, if it is a defect of its own, beyond doubt, and not yet fixed."""
    if entry.same_as:
        return "repeat"
    if entry.doubt:
        return "arguable"
    return entry.kind if entry.covers(newest_release(entry.backend)) else "fixed"


def tally(entries: Iterable[KnownFailure]) -> Counter[str]:
    return Counter(map(standing, entries))


def causes(entries: Iterable[KnownFailure]) -> int:
    """How many distinct causes they have. Entries are apart unless they say that they share one."""
    named = {entry.name: entry for entry in load_known_failures()}

    def cause_of(entry: KnownFailure) -> str:
        return cause_of(named[entry.same_as]) if entry.same_as else entry.cause or entry.name

    return len(set(map(cause_of, entries)))


def stages(entries: Iterable[KnownFailure]) -> Counter[str]:
    """The entries by guilty stage, less the name of the pass."""
    return Counter(entry.stage.partition(":")[0] or "unknown" for entry in entries)


def readme() -> dict[Path, str]:
    """The README, with its sentence on defects written again."""
    path, counts = ROOT / "README.md", tally(load_known_failures())
    live = counts["silent"] + counts["fails"] + counts["bad-request"]
    sentence = (
        f"[{live} defects](docs/results/defects.md) that are live in JAX {newest_release('jax')}, "
        f"TensorFlow {newest_release('tensorflow')} or torch {newest_release('torch')}:\n"
        f"  {counts['silent']} silent wrong values, {counts['fails']} valid programs that fail, "
        f"and {counts['bad-request']} bad requests that fail badly. "
        f"It also lists {counts['fixed']} that are fixed and\n"
        f"  {counts['arguable']} that are arguable."
    )
    text, found = _IN_README.subn(sentence, path.read_text("utf-8"))
    if found != 1:
        raise SystemExit(f"{path} has lost the marks around its count of defects")
    return {path: text}
