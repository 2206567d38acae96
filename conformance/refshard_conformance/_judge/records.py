"""Records: how a release failed on the cases that a profile always runs, to the last digit."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache, cached_property
from pathlib import Path

import ml_dtypes
import numpy as np
from packaging.version import InvalidVersion, Version

from refshard._internals import Array, kind_of, widened
from refshard_backends import Answer, Description
from refshard_conformance._case.case import Case
from refshard_conformance._case.saved import load_saved
from refshard_conformance._expect.expectation import Expectation

SCHEMA = 1
RECORDS = Path(__file__).parents[1] / "known_failures" / "records"

_KEY_BYTES = 4  # one case in a million shares its key with one of a few thousand others


def key_of(case: Case) -> str:
    """A short name for what the case asks: its id, less the family, and its inputs' values."""
    digest = hashlib.sha256(case.id.partition("/")[2].encode())
    for each in case.question.inputs:
        for value in (each.value, *each.later):
            digest.update(value.numpy().tobytes())
    return digest.digest()[:_KEY_BYTES].hex()


def _portable(array: Array, exact: bool) -> bytes:
    """The array, less what may differ between processors: a NaN's bits, and rounding."""
    if kind_of(array.dtype) not in "fc":
        return array.tobytes()
    wide = widened(array).astype(np.complex128)
    parts = np.stack([wide.real, wide.imag])
    with np.errstate(all="ignore"):
        parts = parts if exact else parts.astype(ml_dtypes.bfloat16).astype(np.float64)
    return np.where(np.isnan(parts), np.nan, parts).tobytes()


def digest_of(expectation: Expectation, answer: Answer) -> str:
    """A short name for all that a backend answered."""
    digest = hashlib.sha256(json.dumps(answer.facts, sort_keys=True).encode())
    for shard in sorted(answer.shards, key=lambda each: (each.output, each.device)):
        array = shard.data.numpy()
        place = shard.output, shard.device, shard.index, array.dtype.name, array.shape
        digest.update(json.dumps(place).encode() + _portable(array, expectation.is_exact))
    return digest.hexdigest()[:8]


def setting_of(backend: Description) -> str:
    """What a run must share with a record, beside a near release, to be held to it."""
    processes = len({device.process for device in backend.devices})
    where = f"{len(backend.devices)} {backend.platform} devices in {processes} process(es)"
    return " ".join(filter(None, [backend.name, backend.mode, "on", where]))


@dataclass(frozen=True)
class Record:
    """One release's run. docs/guide/known-failures.md explains its use.

    ``entries`` names the known failures that held for it. ``failures`` has, for each of those,
    ``KEY`` for a case that it made fail or ``KEY:DIGEST`` for one that it made wrong. ``passes``
    has the keys, joined and in base 64, of the cases that fit an entry's features and passed.
    """

    setting: str
    version: str
    entries: tuple[str, ...]
    failures: Mapping[str, str]
    passes: str

    @classmethod
    def of(
        cls,
        backend: Description,
        entries: Iterable[str],
        failures: Iterable[tuple[str, Case, str]],
        passes: Iterable[Case],
    ) -> Record:
        """A failure is an entry's name, a case, and the digest of its wrong answer, if any."""
        marks: dict[str, set[str]] = {}
        for name, case, digest in failures:
            marks.setdefault(name, set()).add(f"{key_of(case)}:{digest}".rstrip(":"))
        keys = bytes.fromhex("".join(sorted(set(map(key_of, passes)))))
        return cls(
            setting=setting_of(backend),
            version=backend.version,
            entries=tuple(sorted(entries)),
            failures={name: " ".join(sorted(marks[name])) for name in sorted(marks)},
            passes=base64.b64encode(keys).decode(),
        )

    @cached_property
    def seen(self) -> dict[str, tuple[str, str] | None]:
        """For each case that it covers, by key: the entry and the digest, or None for a pass."""
        keys = base64.b64decode(self.passes).hex(" ", _KEY_BYTES).split()
        seen: dict[str, tuple[str, str] | None] = dict.fromkeys(keys)
        for name, marks in self.failures.items():
            for key, _, digest in (mark.partition(":") for mark in marks.split()):
                seen[key] = name, digest
        return seen

    def to_json(self) -> str:
        return json.dumps({"schema": SCHEMA, **asdict(self)}, indent=1) + "\n"


@cache
def shipped_records() -> tuple[Record, ...]:
    files = sorted(RECORDS.glob("*.json"))
    return tuple(load_saved(path, Record, "a record", version=SCHEMA) for path in files)


def nearest_records(backend: Description, records: Sequence[Record]) -> list[Record]:
    """The record of this very release, or else the nearest older one and the nearest newer one."""
    try:
        version = Version(Version(backend.version).public)
    except InvalidVersion:
        return []
    setting = setting_of(backend)
    by_version = {Version(Version(r.version).public): r for r in records if r.setting == setting}
    older = max((each for each in by_version if each <= version), default=None)
    newer = min((each for each in by_version if each >= version), default=None)
    return [by_version[each] for each in dict.fromkeys([older, newer]) if each is not None]
