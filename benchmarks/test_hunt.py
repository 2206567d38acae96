"""How much of a hunt's processor time is refshard's own, and not the backend's."""

import resource

from refshard_conformance import Launch, hunt


def _seconds(who):
    usage = resource.getrusage(who)
    return usage.ru_utime + usage.ru_stime


def test_hunt_on_jax(benchmark, compare):
    """This process holds the runner, the generator and the model; its children hold JAX."""
    parties = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    before = list(map(_seconds, parties))
    report = benchmark.pedantic(lambda: hunt(Launch("jax"), minutes=1, jobs=1), rounds=1)
    ours, theirs = (_seconds(who) - start for who, start in zip(parties, before, strict=True))
    note = f"{report.cases} cases, and {report.shrink_runs} runs to shrink"
    compare.figure("% of processor time", 100 * ours / (ours + theirs), at_most=15, note=note)
