"""Known failures: defects that are recorded, so that a run fails on new ones only."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import regex
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version
from pydantic import AfterValidator, BeforeValidator, ConfigDict

from refshard_backends import Description
from refshard_conformance._case.errors import InvalidCase, SetupError
from refshard_conformance._case.ids import parse_id
from refshard_conformance._case.saved import load_saved
from refshard_conformance._expect.expectation import Expectation, expect
from refshard_conformance._judge.controls import CONTROLS
from refshard_conformance._judge.records import nearest_records, shipped_records
from refshard_conformance._judge.verdict import Outcome, Verdict
from refshard_conformance._judge.vocabulary import unknown_features

SCHEMA = 2

# What a defect does to a user, the gravest first.
KINDS = {
    "silent": "a silent wrong value",
    "fails": "a valid program that fails",
    "bad-request": "a bad request that fails badly",
}
# Why a maintainer might not accept a defect.
DOUBTS = {"private-api": "it rests on private API", "no-promise": "nothing promises otherwise"}
# A witness that begins so is no case id. It names a finding of `hunt --library` or of `check`.
_OTHER_WITNESSES = ("library:", "check:")

_SEARCH_SECONDS = 5  # `re` has no such limit, and a search of its own cannot be interrupted
_SHIPPED = Path(__file__).parents[1] / "known_failures"


def _not_empty(value: Any) -> Any:
    if value in ("", []):
        raise ValueError("it must not be empty")
    return value


def _failing_verdict(name: str) -> str:
    failing = [verdict.value for verdict in Verdict if verdict.is_failure]
    if name not in failing:
        raise ValueError(f"it must be one of {', '.join(failing)}")
    return name


def _one_of(names: Collection[str]) -> AfterValidator:
    def check(name: str) -> str:
        if name and name not in names:
            raise ValueError(f"it must be one of {', '.join(names)}")
        return name

    return AfterValidator(check)


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"it is not a regular expression: {error}") from None
    return text


def _version_range(text: str) -> str:
    try:
        SpecifierSet(text)
    except InvalidSpecifier as error:
        raise ValueError(f"{error}; write versions like '>=0.6,<0.11' or '==0.10.2'") from None
    return text


def _witness(text: str) -> str:
    try:
        if not text.startswith(_OTHER_WITNESSES):
            parse_id(text)
    except SetupError as error:
        raise ValueError(str(error)) from None
    return text


# What `load_saved` checks in a field. To all other code these are the plain types.
_NOT_EMPTY = BeforeValidator(_not_empty)
_ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
_Text = Annotated[str, AfterValidator(lambda text: text.strip())]
_Verdict = Annotated[_Text, AfterValidator(_failing_verdict)]
_VersionRange = Annotated[_Text, AfterValidator(_version_range)]


@dataclass(frozen=True)
class KnownFailure:
    """One defect. docs/guide/known-failures.md explains the fields."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    name: Annotated[_Text, _NOT_EMPTY]
    backend: Annotated[_Text, _NOT_EMPTY]
    reason: Annotated[_Text, _NOT_EMPTY]
    witness: Annotated[_Text, AfterValidator(_witness)]
    verdicts: Annotated[tuple[_Verdict, ...], _ONE_OR_MANY, _NOT_EMPTY]
    features: Annotated[tuple[_Text, ...], _ONE_OR_MANY, _NOT_EMPTY]
    signature: Annotated[str, AfterValidator(_pattern), _NOT_EMPTY]
    without: Annotated[tuple[_Text, ...], _ONE_OR_MANY] = ()
    versions: Annotated[tuple[_VersionRange, ...], _ONE_OR_MANY] = ()
    platform: _Text = ""
    mode: _Text = ""
    config: Mapping[str, str] = field(default_factory=dict)
    upstream: _Text = ""
    control: Annotated[_Text, _one_of(CONTROLS)] = ""
    kind: Annotated[_Text, _one_of(KINDS)] = ""
    title: _Text = ""
    doubt: Annotated[_Text, _one_of(DOUBTS)] = ""
    same_as: _Text = ""
    stage: _Text = ""
    cause: _Text = ""
    spares: Annotated[tuple[Annotated[_Text, AfterValidator(_witness)], ...], _ONE_OR_MANY] = ()
    also_on: Annotated[tuple[_Text, ...], _ONE_OR_MANY] = ()
    former_names: Annotated[tuple[_Text, ...], _ONE_OR_MANY] = ()
    schema: Literal[1, 2] = 1  # that of its file, which decides how it excuses a failure

    @property
    def has_case(self) -> bool:
        """Whether its witness is a case id."""
        return not self.witness.startswith(_OTHER_WITNESSES)

    def holds_for(self, backend: Description) -> bool:
        return (
            backend.name.casefold() in map(str.casefold, (self.backend, *self.also_on))
            and self.platform.casefold() in ("", backend.platform.casefold())
            and self.mode in ("", backend.mode)
            and all(value in backend.settings.get(name, ()) for name, value in self.config.items())
            and self.covers(backend.version)
        )

    def covers(self, version: str) -> bool:
        try:
            release = Version(version).base_version
        except InvalidVersion:
            return not self.versions
        return not self.versions or any(release in SpecifierSet(each) for each in self.versions)

    def was_seen_on(self, backend: Description) -> bool:
        """Whether it is on record for this very release and platform. Schema 1 claims its range."""
        pinned = f"=={backend.version}" in self.versions and bool(self.platform)
        return (
            self.schema == 1
            or pinned
            or any(
                record.version == backend.version and self.name in record.failures
                for record in nearest_records(backend, shipped_records())
            )
        )

    def matches(self, expectation: Expectation, outcome: Outcome, backend: Description) -> bool:
        """Whether the failure fits the entry's pattern, with the whole case's features as one."""
        return self.describes(expectation.features, outcome, backend, expectation.case.config)

    def fits(self, features: Collection[str]) -> bool:
        """Whether these have all of the entry's ``features``, and none of its ``without``."""
        had = frozenset(features)
        wanted = all(had.intersection(each.split("|")) for each in self.features)
        return wanted and had.isdisjoint(self.without)

    def describes(
        self,
        features: Collection[str],
        outcome: Outcome,
        backend: Description,
        config: Mapping[str, str] | None = None,
    ) -> bool:
        """`matches`, for a failure that has features and need not be a case's."""
        defaults = {name: values[0] for name, values in backend.settings.items()}
        return (
            outcome.verdict in self.verdicts
            and self.fits(features)
            and self.config.items() <= {**defaults, **(config or {})}.items()
            and self.holds_for(backend)
            and self._is_in(f"{outcome.signature}\n{outcome.diagnosis}")
        )

    def _is_in(self, text: str) -> bool:
        try:
            return regex.search(self.signature, text, timeout=_SEARCH_SECONDS) is not None
        except (TimeoutError, regex.error):
            raise SetupError(
                f"the signature of known failure {self.name} could not be matched in "
                f"{_SEARCH_SECONDS} s; look for a repeat inside a repeat, as in (a+)*"
            ) from None


@dataclass(frozen=True)
class _KnownFailuresFile:
    __pydantic_config__ = ConfigDict(extra="forbid")

    schema: Literal[1, 2]
    failure: tuple[KnownFailure, ...] = ()

    def __post_init__(self) -> None:
        for entry in self.failure:
            if self.schema > 1 and not (entry.kind and entry.title):
                raise ValueError(f"{entry.name} needs a kind ({', '.join(KINDS)}) and a title")
        for name, count in Counter(entry.name for entry in self.failure).items():
            if count > 1:
                raise ValueError(f"{count} entries are named {name!r}; give each its own name")


def _check_features(file: _KnownFailuresFile, path: Path) -> None:
    """A misspelt feature in ``without`` widens an entry unseen. Schema 1 opens all the same."""
    for entry in (each for each in file.failure if each.has_case):
        wanted = (one for each in entry.features for one in each.split("|"))
        for feature, close in unknown_features([*wanted, *entry.without]):
            hint = f"; did you mean {close}?" if close else ""
            message = f"{path}: {entry.name!r} has the unknown feature {feature!r:.80}{hint}"
            if file.schema > 1 and close and feature in entry.without:
                raise SetupError(message)
            logging.getLogger("refshard").warning("refshard: warning: %s", message)


def read_known_failures(path: Path) -> list[KnownFailure]:
    what = "a file of known failures"
    file = load_saved(path, _KnownFailuresFile, what, syntax="TOML", version=(1, SCHEMA))
    if path.parent != _SHIPPED:
        _check_features(file, path)
    return [replace(entry, schema=file.schema) for entry in file.failure]


def load_known_failures(files: Iterable[Path] = (), *, shipped: bool = True) -> list[KnownFailure]:
    """The shipped entries and those of ``files``. A later file's entry replaces its namesake."""
    ours = sorted(_SHIPPED.glob("*.toml")) if shipped else []
    entries = (entry for path in (*ours, *files) for entry in read_known_failures(Path(path)))
    by_name: dict[str, KnownFailure] = {}
    for entry in entries:
        renamed = (name for name, old in by_name.items() if entry.name in old.former_names)
        by_name[next(renamed, entry.name)] = entry
    return list(by_name.values())


def witness_of(entry: KnownFailure, processes: tuple[int, ...] = ()) -> Expectation:
    try:
        return expect(parse_id(entry.witness), processes)
    except InvalidCase as error:
        raise SetupError(f"the witness of known failure {entry.name}: {error}") from None
