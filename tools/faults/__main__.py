"""Prints the share of planted faults that `quick` catches, as it runs on the installed JAX."""

from __future__ import annotations

import argparse
import sys

from refshard._internals import KERNELS, OPS
from refshard_conformance._generate.family import Target
from refshard_conformance._generate.profiles import families
from refshard_conformance._judge.known import load_known_failures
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
    target, known = Target.of(backend), load_known_failures()
    steps = [step for step in arguments.steps if f"op:{step}" in backend.features]
    faults = [fault for step in steps for fault in faults_of(step)]
    if not faults:
        parser.error(f"no pattern is a fault of these steps on {backend.name}")
    print(f"{len(faults)} faults in {len({fault.step for fault in faults})} steps", flush=True)

    # The listed cases are the same at every seed.
    listed = [each for family in families().values() for each in family.listed_cases(target)]
    left = missed_by(listed, faults, backend, known)
    print(f"the listed cases catch {len(faults) - len(left)}", flush=True)
    shares = []
    for seed in arguments.seed:
        drawn = [each for f in families().values() for each in f.sampled_cases(target, seed)]
        missed = [fault.name for fault in missed_by(drawn, left, backend, known)]
        caught = len(faults) - len(missed)
        shares.append(caught / len(faults))
        print(f"seed {seed}: quick catches {caught} of {len(faults)} ({shares[-1]:.1%})")
        print(*(f"  missed {name}\n" for name in missed), sep="", end="", flush=True)
    return int(min(shares) < _LEAST_SHARE)


if __name__ == "__main__":
    sys.exit(main())
