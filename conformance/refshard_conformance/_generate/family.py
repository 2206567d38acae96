"""Families of cases, and how a profile chooses among their candidates."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from random import Random
from typing import Literal

from refshard_backends import Description
from refshard_conformance._case.case import Case
from refshard_conformance._case.errors import InvalidCase, MalformedCase, ModelError
from refshard_conformance._case.features import CORNERS, depends_on, needs_of
from refshard_conformance._expect.expectation import Expectation, expect

Profile = Literal["smoke", "quick", "full"]
Sampler = Callable[[Random, "Target"], Case | None]

HUNT_ONLY_SETTINGS = ("enzyme_comms_opt",)  # the profiles leave them at their defaults
POOL = 2  # candidates drawn for each case that `smoke` or `quick` keeps
_MISSES = 200  # draws in a row that give no case, after which a family has run out
_UNDECLARED = 1000  # draws in all that need what the backend lacks, after which a family stops
_DRAWS = 600  # further draws in search of a feature that the pool lacks


@dataclass(frozen=True)
class Target:
    """What cases adapt to. With no ``features``, they are drawn for a backend that has all."""

    devices: int = 8
    profile: Profile = "quick"
    settings: Mapping[str, Sequence[str]] = field(default_factory=dict)
    processes: tuple[int, ...] = ()  # the owner of each device; empty for a single process
    features: frozenset[str] | None = None

    @classmethod
    def of(cls, backend: Description, profile: Profile = "quick") -> Target:
        owners = tuple(device.process for device in backend.devices)
        processes = owners if any(owners) else ()
        return cls(len(owners), profile, backend.settings, processes, backend.features)

    def declares(self, *features: str) -> bool:
        return self.features is None or self.features.issuperset(features)

    def declared_ops(self, ops: Iterable[str]) -> list[str]:
        return [op for op in ops if self.declares(f"op:{op}")]

    def config(self, rng: Random) -> dict[str, str]:
        """For one case in three, values other than the default for the backend's settings."""
        draw = rng.random()  # one draw whatever the settings, so that later ones stay the same
        others = {
            name: values[1:]
            for name, values in self.settings.items()
            if len(values) > 1 and name not in HUNT_ONLY_SETTINGS
        }
        if draw >= 1 / 3:
            return {}
        return {name: values[int(3 * draw * len(values))] for name, values in others.items()}


@contextlib.contextmanager
def _as_our_fault(what: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise ModelError(f"refshard's own generator failed ({cause}) on {what}") from error


@contextlib.contextmanager
def generating(case: Case) -> Iterator[None]:
    """Ends the block quietly if the model has no answer. A case that is malformed is our fault."""
    try:
        yield
    except MalformedCase as error:
        raise ModelError(f"refshard's own generator made {case.id}, but {error}") from error
    except InvalidCase:
        pass


def expect_generated(case: Case, target: Target) -> Expectation | None:
    """The expectation for a case that a generator made; None if the model has no answer."""
    with generating(case):
        return expect(case, target.processes)
    return None


@dataclass(frozen=True)
class Family:
    """Cases on one subject: the ``listed`` ones, and ``count`` sampled ones in `quick`.

    ``sample`` may return None, or a case that has no answer or needs what the backend does not
    declare; it is then drawn again. If the backend can run none, it gets those of a backend that
    has everything, so that its report shows them as unsupported. Cases need all of ``needs``.
    `quick` takes more than ``count`` if that is needed to cover every feature in ``covers`` that
    no listed case has.

    Random programs find new compiler defects, which is `hunt`'s job and would make `quick` fail
    by chance. So in a ``pooled`` family the seed only chooses from one fixed pool, which `full`
    runs whole before it goes on to cases of the seed's own.

    A family that mixes ops has ``parts``, one for each ``op``: see `mixed_family`.
    """

    name: str
    sample: Sampler | None = None
    count: int = 0
    listed: Callable[[Target], Iterable[Case]] | None = None
    covers: frozenset[str] = CORNERS
    pooled: bool = False
    parts: tuple[Family, ...] = ()
    op: str | None = None
    needs: tuple[str, ...] = ()

    def _rng(self, stream: object) -> Random:
        return Random(f"{self.name}/{self.op}/{stream}" if self.op else f"{self.name}/{stream}")

    def _draws(self, target: Target, stream: str) -> Iterator[Expectation]:
        """Distinct valid cases. It ends when they run out, as they may on few devices."""
        declared = (
            self._declared_draws(target, stream) if target.declares(*self.needs) else iter(())
        )
        if (first := next(declared, None)) is not None:
            yield first
            yield from declared
        elif target.features is not None:
            yield from self._declared_draws(replace(target, features=None), stream)

    def _declared_draws(self, target: Target, stream: str) -> Iterator[Expectation]:
        seen, misses, undeclared = set(), 0, 0
        for number in itertools.count():
            if self.sample is None or misses > _MISSES or undeclared > _UNDECLARED:
                return
            rng = self._rng(f"{stream}/{number}")
            misses += 1
            case = self.sample(rng, target)
            if case is None or case.devices_needed > target.devices:
                continue
            config = case.config or (target.config(rng) if case.jit else {})
            case = case.replace(family=self.name, config=config)
            if case.id in seen:
                continue
            seen.add(case.id)
            may_run = target.declares(*needs_of(case.outline))  # cheaper than all its needs
            found = expect_generated(case, target) if may_run else None
            if found is not None and target.declares(*found.needs):
                misses = 0
                yield found
            elif found is not None or not may_run:
                undeclared += 1

    def _within_reach(self, target: Target) -> frozenset[str]:
        """``covers``, less the features that depend on one that the backend does not declare."""
        return frozenset(each for each in self.covers if target.declares(*depends_on(each)))

    def pool(self, target: Target, seed: int = 0) -> list[Expectation]:
        """The candidates of `quick`: between them they have every feature in ``covers``."""
        if self.parts:
            return [each for part in self.parts for each in part.pool(target, seed)]
        draws = self._draws(target, "pool" if self.pooled else str(seed))
        pool = list(itertools.islice(draws, POOL * self.count))
        missing = self._within_reach(target).difference(*(each.features for each in pool))
        for each in itertools.islice(draws, _DRAWS if missing and not self.op else 0):
            if missing & each.features:
                pool.append(each)
                if not (missing := missing - each.features):
                    break
        return pool

    def _sampled(self, target: Target, seed: int, covered: frozenset[str]) -> list[Expectation]:
        if self.parts:
            return [each for part in self.parts for each in part._sampled(target, seed, covered)]
        if target.profile == "full":
            pool = self.pool(target, seed)
            further = self._draws(target, f"full/{seed}")
            return pool + list(itertools.islice(further, max(0, 10 * self.count - len(pool))))
        if target.profile == "quick":
            count, candidates, wanted = self.count, self.pool(target, seed), self.covers - covered
        else:
            # A tenth of the cases. Parts are small, so theirs is rounded up or down by chance.
            count = int(self.count / 10 + (self._rng(seed).random() if self.op else 0.95))
            draws = self._draws(target, "pool" if self.pooled else str(seed))
            candidates, wanted = list(itertools.islice(draws, POOL * count)), frozenset()
        self._rng(seed).shuffle(candidates)
        return _choose(candidates, count, wanted)

    def listed_cases(self, target: Target) -> list[Expectation]:
        with _as_our_fault(f"family {self.name}"):
            return [
                expect(case.replace(family=self.name), target.processes)
                for case in (self.listed(target) if self.listed else ())
                if case.devices_needed <= target.devices
            ]

    def sampled_cases(
        self, target: Target, seed: int, listed: Iterable[Expectation]
    ) -> list[Expectation]:
        """Those that go with the ``listed`` ones."""
        covered = frozenset[str]().union(*(each.features for each in listed if not each.refusal))
        with _as_our_fault(f"family {self.name}"):
            return self._sampled(target, seed, covered)

    def cases(self, target: Target, seed: int) -> list[Expectation]:
        listed = self.listed_cases(target)
        return listed + self.sampled_cases(target, seed, listed)

    def fixed_cases(self, target: Target) -> list[Expectation]:
        """The listed cases and, if the family is pooled, all that a seed may choose from."""
        with _as_our_fault(f"family {self.name}"):
            return self.listed_cases(target) + (self.pool(target) if self.pooled else [])


def mixed_family(
    name: str,
    sample: Callable[[str, Random, Target], Case | None],
    counts: Mapping[str, int],
    covers: frozenset[str],
    listed: Callable[[Target], Iterable[Case]] | None = None,
) -> Family:
    """A pooled family with so many cases of each op. ``sample`` takes the op's name first.

    Each op has its own pool, and covers as much of ``covers`` as that pool has. So no op's cases
    depend on which other ops there are.
    """
    parts = tuple(
        Family(
            name, partial(sample, op), count, covers=covers, pooled=True, op=op, needs=(f"op:{op}",)
        )
        for op, count in counts.items()
    )

    def sample_any(rng: Random, target: Target) -> Case | None:
        return sample(rng.choice(list(counts)), rng, target)

    return Family(name, sample_any, sum(counts.values()), listed, covers, pooled=True, parts=parts)


def _choose(candidates: list[Expectation], count: int, wanted: frozenset[str]) -> list[Expectation]:
    """Covers ``wanted``; then, up to ``count``, new features, new pairs of them, and any."""
    chosen: dict[Expectation, None] = {}
    while candidates:
        best = max(candidates, key=lambda each: len(wanted & each.features))
        if not wanted & best.features:
            break
        chosen[best], wanted = None, wanted - best.features
    for size in (1, 2):
        seen: set[tuple[str, ...]] = set()
        for each in [*chosen, *candidates]:
            if len(chosen) >= count:
                break
            groups = set(itertools.combinations(sorted(each.features), size))
            if not groups <= seen:
                chosen[each] = None
                seen |= groups
    rest = (each for each in candidates if each not in chosen)
    return [*chosen, *itertools.islice(rest, max(0, count - len(chosen)))]
