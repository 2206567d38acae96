"""Known failures: defects that are recorded, so that a run fails on new ones only."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from refshard_backends import Description
from refshard_conformance._case.errors import InvalidCase, SetupError
from refshard_conformance._case.files import read_text
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import Expectation, expect
from refshard_conformance._judge.controls import CONTROLS
from refshard_conformance._judge.verdict import Outcome, Verdict

SCHEMA = 1

_SHIPPED = Path(__file__).parents[1] / "known_failures"
_LISTS = ("versions", "verdicts", "features", "without")


@dataclass(frozen=True)
class KnownFailure:
    """One defect. docs/guide/known-failures.md explains the fields."""

    name: str
    backend: str
    reason: str
    witness: str
    verdicts: tuple[str, ...]
    features: tuple[str, ...]
    signature: str
    without: tuple[str, ...] = ()
    versions: tuple[str, ...] = ()
    platform: str = ""
    mode: str = ""
    config: Mapping[str, str] = field(default_factory=dict)
    upstream: str = ""
    control: str = ""

    def holds_for(self, backend: Description) -> bool:
        return (
            self.backend.casefold() == backend.name.casefold()
            and self.platform.casefold() in ("", backend.platform.casefold())
            and self.mode in ("", backend.mode)
            and all(value in backend.settings.get(name, ()) for name, value in self.config.items())
            and self._covers(backend.version)
        )

    def _covers(self, version: str) -> bool:
        try:
            release = Version(version).base_version
        except InvalidVersion:
            return not self.versions
        return not self.versions or any(release in SpecifierSet(each) for each in self.versions)

    def matches(self, expectation: Expectation, outcome: Outcome, backend: Description) -> bool:
        config = {name: values[0] for name, values in backend.settings.items()}
        config |= expectation.case.config
        return (
            outcome.verdict in self.verdicts
            and all(expectation.features.intersection(each.split("|")) for each in self.features)
            and expectation.features.isdisjoint(self.without)
            and self.config.items() <= config.items()
            and re.search(self.signature, f"{outcome.signature}\n{outcome.diagnosis}") is not None
            and self.holds_for(backend)
        )


def _field(name: str, value: Any) -> Any:
    if name in _LISTS:
        items = [value] if isinstance(value, str) else value
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            return tuple(item.strip() for item in items)
        raise ValueError(f"{name} must be a string or a list of strings")
    if name == "config":
        if isinstance(value, dict) and all(isinstance(each, str) for each in value.values()):
            return value
        raise ValueError("config must be a table of strings")
    if not isinstance(value, str):
        raise ValueError(f"{name} must be a string")
    return value if name == "signature" else value.strip()


def known_failure_from(table: Any) -> KnownFailure:
    """An entry from its TOML or JSON form. Raises `ValueError` for one that is malformed."""
    if not isinstance(table, dict):
        raise ValueError("it must be a table, under [[failure]]")
    known = {each.name: each for each in fields(KnownFailure)}
    if unknown := sorted(table.keys() - known.keys()):
        raise ValueError(f"there is no field {unknown[0]!r}; the fields are {', '.join(known)}")
    required = [
        n for n, f in known.items() if f.default is MISSING and f.default_factory is MISSING
    ]
    if missing := [name for name in required if not table.get(name)]:
        raise ValueError(f"it needs {', '.join(missing)}")
    entry = KnownFailure(**{name: _field(name, value) for name, value in table.items()})
    failing = [verdict.value for verdict in Verdict if verdict.is_failure]
    if not set(entry.verdicts) <= set(failing):
        raise ValueError(f"verdicts must be among {', '.join(failing)}")
    if entry.control not in ("", *CONTROLS):
        raise ValueError(f"control must be one of {', '.join(CONTROLS)}")
    try:
        re.compile(entry.signature)
        list(map(SpecifierSet, entry.versions))
    except re.error as error:
        raise ValueError(f"signature is not a regular expression: {error}") from None
    except InvalidSpecifier as error:
        raise ValueError(f"{error}; write versions like '>=0.6,<0.11' or '==0.10.2'") from None
    parse_id(entry.witness)
    return entry


def read_known_failures(path: Path) -> list[KnownFailure]:
    try:
        document = tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f"{path} is not valid TOML: {error}") from None
    if document.get("schema") != SCHEMA:
        found = f"has schema {document['schema']!r}" if "schema" in document else "has no schema"
        raise SetupError(f"{path} {found}; this release reads files that begin `schema = {SCHEMA}`")
    tables = document.get("failure", [])
    if document.keys() - {"schema", "failure"} or not isinstance(tables, list):
        raise SetupError(f"{path} may hold only `schema` and [[failure]] tables")
    entries = []
    for number, table in enumerate(tables, 1):
        try:
            entries.append(known_failure_from(table))
        except (ValueError, SetupError) as error:
            raise SetupError(f"{path}, failure {number}: {error}") from None
    return entries


def load_known_failures(files: Iterable[Path] = (), *, shipped: bool = True) -> list[KnownFailure]:
    """The shipped entries and those of ``files``. A later entry replaces one of the same name."""
    ours = sorted(_SHIPPED.glob("*.toml")) if shipped else []
    entries = (entry for path in (*ours, *files) for entry in read_known_failures(Path(path)))
    return list({entry.name: entry for entry in entries}.values())


def witness_of(entry: KnownFailure, processes: tuple[int, ...] = ()) -> Expectation:
    try:
        return expect(parse_id(entry.witness), processes)
    except InvalidCase as error:
        raise SetupError(f"the witness of known failure {entry.name}: {error}") from None
