"""The words of which features are made, by which a misspelt one is noticed."""

from __future__ import annotations

import difflib
import re
import textwrap
from collections.abc import Iterable, Iterator
from functools import cache

from refshard_conformance._case.features import CORNERS, DECLARED
from refshard_conformance._case.rules import rules
from refshard_conformance._case.values import DTYPES
from refshard_conformance._expect.steps import load_steps
from refshard_conformance._judge.records import RECORDS

VOCABULARY = RECORDS / "words.txt"


def _form(word: str) -> str:
    """Words that differ in a last number are one, as ``size-2`` and ``size-7`` are."""
    return re.sub(r"(?<=[a-z])--?\d+$", "-0", word)


def vocabulary_text(features: Iterable[str]) -> str:
    words = sorted({_form(word) for feature in features for word in feature.split(":")})
    return textwrap.fill(" ".join(words), 100, break_on_hyphens=False) + "\n"


@cache
def _words() -> frozenset[str]:
    listed = (word for feature in (*DECLARED, *CORNERS) for word in feature.split(":"))
    named = (*load_steps(), *DTYPES.values(), *rules(), *listed)
    return frozenset(VOCABULARY.read_text("utf-8").split()).union(named)


def unknown_features(features: Iterable[str]) -> Iterator[tuple[str, str | None]]:
    """Each feature with a word that no case has, and what may have been meant."""
    for feature in features:
        words = feature.split(":")
        if all(_form(word) in _words() for word in words):
            continue
        close = [
            word
            if _form(word) in _words()
            else next(iter(difflib.get_close_matches(word, _words())), "")
            for word in words
        ]
        yield feature, ":".join(close) if all(close) else None
