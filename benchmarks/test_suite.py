"""What the suite itself costs: its share of a run, and its growth with the number of cases."""

import resource

import pytest

from refshard_conformance import Launch, conform, hunt, report_html


def _seconds(who):
    usage = resource.getrusage(who)
    return usage.ru_utime + usage.ru_stime


def _hunt():
    report = hunt(Launch("jax"), minutes=1, jobs=1)
    return f"{report.cases} cases, and {report.shrink_runs} runs to shrink"


def _quick():
    return f"{len(conform(Launch('jax')).results)} cases"


@pytest.mark.parametrize("run", [_hunt, _quick], ids=["hunt", "a first quick"])
def test_share_of_a_run_on_jax(benchmark, compare, run, monkeypatch, tmp_path):
    """This process holds the runner, the generator and the model; its children hold JAX."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # so `quick` has to choose its cases
    parties = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    before = list(map(_seconds, parties))
    note = benchmark.pedantic(run, rounds=1)
    ours, theirs = (_seconds(who) - start for who, start in zip(parties, before, strict=True))
    compare.figure("% of processor time", 100 * ours / (ours + theirs), at_most=15, note=note)


def test_growth_at_ten_times_the_cases(compare):
    """Runs reshards of one size on the reference backend, and writes each kind of report."""

    def job(count):
        ids = [f"case/x=2,y=4/s32[2]:(0,{n})@P(x)/reshard(v0,to=P(_))" for n in range(count)]

        def run():
            report = conform(Launch("reference"), select=ids, jobs=1)
            assert report.summary["pass"] == count
            return report.to_json(), report.to_junit(), report_html(report)

        return run

    tenth, whole = job(200), job(2000)
    compare(whole, compare.peer("a tenth", tenth, within=12), rounds=1)
    compare.figure("peak memory / a tenth", compare.peak(whole) / compare.peak(tenth), at_most=10.5)
