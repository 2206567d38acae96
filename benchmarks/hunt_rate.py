"""How many programs a hunt judges for each second of processor time, its workers' included.

    python benchmarks/hunt_rate.py MINUTES SEED DIRECTORY [PYTHON]

It uses only what every release has, so it can measure an earlier one beside this.
"""

import contextlib
import ctypes
import os
import sys

from refshard_conformance import Launch, hunt

PR_SET_CHILD_SUBREAPER = 36  # Linux: so that the time of a killed worker's children counts too

ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
minutes, seed, out, *python = sys.argv[1:]
launch = Launch("jax", python=python[0] if python else None)
report = hunt(launch, minutes=float(minutes), seed=int(seed), out=out, jobs=1)
with contextlib.suppress(ChildProcessError):
    while True:
        os.wait()
times = os.times()
own, workers = times.user + times.system, times.children_user + times.children_system
print(f"JAX {report.backend.version}: {dict(report.summary)}, {len(report.findings)} findings")
print(f"{own:.0f} s here and {workers:.0f} s in workers; {report.shrink_runs} runs to shrink")
print(f"{report.cases} programs, {report.cases / (own + workers):.1f} a second")
