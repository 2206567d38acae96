"""The cases of a run: every family's, under a profile, narrowed by patterns."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache

from refshard_conformance._case.case import Case
from refshard_conformance._case.discovery import import_all
from refshard_conformance._case.errors import InvalidCase, ModelError, SetupError
from refshard_conformance._case.features import SETTINGS
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import Expectation, expect
from refshard_conformance._generate import families as _families
from refshard_conformance._generate.cache import remembered
from refshard_conformance._generate.family import Family, Target


@cache
def families() -> dict[str, Family]:
    """Every module of `_families` lists its own in ``FAMILIES``."""
    found = (getattr(module, "FAMILIES", ()) for module in import_all(_families))
    return {family.name: family for listed in found for family in listed}


def _glob(pattern: str) -> str:
    return ".*".join(map(re.escape, pattern.split("*")))


def selects(pattern: str, case_id: str) -> bool:
    """A family's name selects it, ``*`` stands for any text, and other text is sought in the id."""
    if pattern in families():
        return case_id.startswith(f"{pattern}/")
    return bool(re.fullmatch(_glob(pattern), case_id)) if "*" in pattern else pattern in case_id


def _may_select(pattern: str, family: str) -> bool:
    """False only if no case of the family can match, which saves generating them."""
    if pattern in families():
        return pattern == family
    head = pattern.partition("*")[0] if "*" in pattern else ""
    return f"{family}/".startswith(head) or head.startswith(f"{family}/")


def _check_options(case: Case, target: Target) -> None:
    """Refuses a setting that neither this backend nor a built-in one has: it would be ignored."""
    for name, value in case.config.items():
        if name not in (*target.settings, *SETTINGS):
            options = ", ".join(sorted({"jit", "out", *target.settings, *SETTINGS}))
            raise SetupError(f"a case has no option {name!r}; the options are {options}")
        values = {*target.settings.get(name, ()), *SETTINGS.get(name, ())}
        if value not in values:
            raise SetupError(f"{name} is one of {', '.join(sorted(values))}, not {value!r}")


def _check_placed(case: Case) -> None:
    """Refuses an output that no backend would see: an input that stays on the host."""
    for each in () if case.jit else case.outline.wanted:
        is_input = 0 <= each.value < len(case.inputs)
        if is_input and each.sharding is None and case.inputs[each.value].sharding is None:
            raise SetupError(f"v{each.value} never reaches a device; give it a sharding, as @P()")


def expect_id(case_id: str, target: Target) -> Expectation:
    """The expectation for an id that a user gave."""
    case = parse_id(case_id)
    _check_options(case, target)
    _check_placed(case)
    try:
        return expect(case, target.processes)
    except InvalidCase as error:
        raise SetupError(f"the model has no answer for {case_id}: {error}") from None


def _nothing_matches(pattern: str, target: Target) -> str:
    message = f"no case of profile {target.profile} matches {pattern!r}"
    if pattern in families():
        return f"{message} on {target.devices} device(s)"
    if pattern.count("/") > 1 and "*" not in pattern:
        try:
            expect_id(pattern, target)
        except SetupError as error:
            return f"{message}, and {error}"
    return f"{message}; the families are {', '.join(families())}"


def cases_of(family: Family, target: Target, seed: int) -> list[Expectation]:
    """``family.cases``, from the cache if an earlier run chose them."""
    if family.sample is None:  # it chooses nothing
        return family.listed_cases(target)
    features = None if target.features is None else sorted(target.features)
    settings = {name: list(values) for name, values in target.settings.items()}
    key = repr((family.name, target.devices, target.profile, target.processes, settings, features))
    listed = remembered(key, target.processes, lambda: family.listed_cases(target))
    sampled = remembered(
        f"{key}/{seed}", target.processes, lambda: family.sampled_cases(target, seed, listed)
    )
    return listed + sampled


def every_case(target: Target, seed: int) -> Iterator[Expectation]:
    for family in families().values():
        yield from cases_of(family, target, seed)


def fixed_cases(target: Target) -> Iterator[Expectation]:
    """Every case that `smoke` or `quick` may run on this target, whatever the seed, each once.

    Left out are the sampled cases of the families that are not pooled, which compile no program.
    """
    smoke, quick = (replace(target, profile=profile) for profile in ("smoke", "quick"))
    for family in families().values():
        yield from distinct([*family.listed_cases(smoke), *family.fixed_cases(quick)])


def distinct(cases: Iterable[Expectation]) -> Iterator[Expectation]:
    seen = set()
    for each in cases:
        if each.case.id not in seen:
            seen.add(each.case.id)
            yield each


def plan(target: Target, seed: int = 0, select: Sequence[str] = ()) -> list[Expectation]:
    """The cases to run, each once. A whole id selects its case, whatever the profile and seed.

    A pattern that selects nothing is refused, since a run would pass without what it names.
    """
    if not select:
        return list(distinct(every_case(target, seed)))
    cases, patterns = [], []
    for pattern in select:
        try:
            cases.append(expect_id(pattern, target))
        except ModelError:
            raise
        except SetupError:
            patterns.append(pattern.strip())
    for family in families().values():
        if any(_may_select(pattern, family.name) for pattern in patterns):
            every = cases_of(family, target, seed)
            cases += [each for each in every if any(selects(p, each.case.id) for p in patterns)]
    for pattern in patterns:
        if not any(selects(pattern, each.case.id) for each in cases):
            raise SetupError(_nothing_matches(pattern, target))
    return list(distinct(cases))
