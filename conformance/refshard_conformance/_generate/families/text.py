"""The HLO and Shardy text that a sharding is lowered to."""

from __future__ import annotations

from dataclasses import replace
from random import Random

from refshard_backends import Mesh, Sharding, Step
from refshard_conformance._case.case import Case
from refshard_conformance._case.features import CORNERS, EMPTY, ONE_ELEMENT
from refshard_conformance._generate.family import Family, Target
from refshard_conformance._generate.sampling import random_mesh, random_rank, random_sharding


def _random_query(rng: Random, target: Target) -> tuple[Mesh, dict[str, object]]:
    mesh, rank = random_mesh(rng, target.devices), random_rank(rng)
    special = rng.choice(("", "", "", "manual", "unreduced", "open"))
    names = list(mesh.shape)
    set_apart = (
        rng.sample(names, rng.randint(1, len(names))) if special in ("manual", "unreduced") else []
    )
    sharding: Sharding = random_sharding(rng, mesh, rank, skip=set_apart)
    if special == "manual":
        mesh = replace(mesh, types=tuple("manual" if n in set_apart else "auto" for n in names))
    elif special == "unreduced":
        mesh = replace(mesh, types=("explicit",) * len(names))
        sharding = replace(sharding, unreduced=tuple(set_apart))
    elif special == "open":
        sharding = replace(sharding, spec=tuple(axes or None for axes in sharding.spec))
    return mesh, {"sharding": sharding, "rank": rank}


def _hlo(rng: Random, target: Target) -> Case:
    mesh, params = _random_query(rng, target)
    return Case((mesh,), steps=(Step("to_hlo", (), params),), config=target.config(rng))


def _sdy(rng: Random, target: Target) -> Case:
    mesh, params = _random_query(rng, target)
    return Case((mesh,), steps=(Step("to_sdy", (), params),), config={"partitioner": "shardy"})


# A sharding's text does not depend on a shape, so there are no shards to be small or empty.
_COVERS = CORNERS - {EMPTY, ONE_ELEMENT} | {"axis:manual", "spec:unreduced", "spec:open"}

FAMILIES = [Family("hlo", _hlo, 70, covers=_COVERS), Family("sdy", _sdy, 70, covers=_COVERS)]
