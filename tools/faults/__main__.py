"""Prints the share of planted faults that `quick` catches, as it runs on the installed JAX."""

from __future__ import annotations

import argparse
import sys

from refshard._internals import KERNELS, OPS
from refshard_conformance._generate.family import Target
from refshard_conformance._generate.profiles import families
from refshard_conformance._judge.known import load_known_failures
from refshard_conformance._judge.records import shipped_records
from refshard_conformance._workers.session import Launch, Session
from tools.faults.measure import missed_by
from tools.faults.steps import faults_of

_LEAST_SHARE = 0.95


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.faults", description=__doc__)
    parser.add_argument("--seed", type=int, nargs="+", default=[0], help="the seeds of `quick`")
    every = [*OPS, *KERNELS, "reshard"]
    parser.add_argument("--steps", nargs="+", choices=every, default=every, metavar="STEP")
    arguments = parser.parse_args()
    with Session(Launch()) as session:
        backend = session.description
    target, known, records = Target.of(backend), load_known_failures(), shipped_records()
    steps = [step for step in arguments.steps if f"op:{step}" in backend.features]
    planted = 0
    missed: dict[int, list[str]] = {seed: [] for seed in arguments.seed}
    for step in steps:
        # Only the step's own family is run, so the share is a lower bound.
        faults, family = list(faults_of(step)), families()[f"op-{step}" if step in OPS else step]
        planted += len(faults)
        # The listed cases are the same at every seed.
        listed = family.listed_cases(target)
        left = missed_by(listed, faults, backend, known, records)
        for seed, names in missed.items():
            drawn = family.sampled_cases(target, seed, listed) if left else []
            names += [fault.name for fault in missed_by(drawn, left, backend, known, records)]
        print(f"{step}: {len(faults)} faults, {len(left)} left to sampled cases", file=sys.stderr)
    if not planted:
        parser.error(f"no pattern is a fault of these steps on {backend.name}")
    for seed, names in missed.items():
        caught = planted - len(names)
        print(f"seed {seed}: quick catches {caught} of {planted} faults ({caught / planted:.1%})")
        print(*(f"  missed {name}\n" for name in names), sep="", end="")
    return int(any(1 - len(names) / planted < _LEAST_SHARE for names in missed.values()))


if __name__ == "__main__":
    sys.exit(main())
