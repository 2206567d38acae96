"""A run that has not looked is not green, and a fault is laid at the right door."""

import dataclasses
import signal
import subprocess
import time

import pytest

from command import COMMAND, TESTS, refshard
from refshard_conformance import (
    Launch,
    SetupError,
    Verdict,
    compare_reports,
    conform,
    hunt,
    load_report,
)
from refshard_conformance._hunt.findings import Directory
from unruly import case

PLACED = [f"placement/x=2/f32[{2 * n}]@P(x)" for n in range(1, 9)]
CUMSUM = "op-cumsum/x=2/f32[4]@P(x)/cumsum(v0,axis=0,reverse=false)/jit"
MAY_REFUSE = "c/x=2/f32[3]@P(_)/with_sharding_constraint(v0,to=P(x))/jit"


def in_body(dtype, body):
    specs = "in_specs=(P(x)),out_spec=P(x)"
    return f"c/x=4/{dtype}[8]@P(x)/shard_map(v0,body={{{body}}},check_vma=false,{specs})/jit"


def run(backend, *cases, **options):
    return conform(Launch(backend), select=cases, known=[], **options)


@pytest.fixture(autouse=True)
def _beside_the_backends(monkeypatch):
    monkeypatch.chdir(TESTS)


@pytest.fixture(scope="module")
def clean():
    return run("reference", *PLACED, CUMSUM, MAY_REFUSE)


def test_a_family_that_decides_nothing_is_named_and_its_passes_are_lost(clean):
    report = run("disguised:OpsRaise", *PLACED, CUMSUM)
    (reason,) = report.undecided
    assert report.exit_status == 2
    assert "family op-cumsum decided none" in reason
    assert "no kernel" in reason
    assert "<error" in report.to_junit()
    assert [now.id for _, now in compare_reports(clean, report).lost] == [CUMSUM]


def test_one_pass_among_declined_cases_is_not_green():
    report = run("disguised:Declines", *PLACED)
    assert (report.summary["pass"], report.exit_status) == (1, 2)
    assert "7 of 8 cases unsupported" in report.undecided[0]


def test_compare_and_report_tell_of_a_run_that_stopped(clean, tmp_path):
    stopped = dataclasses.replace(clean, results=clean.results[:2], stopped="interrupted")
    for name, report in (("old", clean), ("new", stopped)):
        (tmp_path / name).write_text(report.to_json())
    compared = refshard("compare", tmp_path / "old", tmp_path / "new")
    assert compared.returncode == 1
    assert "Lost passes: 8" in compared.stdout
    for shown in (compared, refshard("report", tmp_path / "new")):
        assert "stopped early, after 2 of 10" in shown.stdout


def test_a_result_that_became_a_refusal_is_listed(clean, tmp_path):
    (tmp_path / "new").write_text(run("disguised:Refuses", MAY_REFUSE).to_json())
    refusing = load_report(tmp_path / "new")
    assert (refusing.results[0].is_refusal, refusing.exit_status) == (True, 0)
    assert [now.id for _, now in compare_reports(clean, refusing).refused] == [MAY_REFUSE]
    assert not compare_reports(refusing, refusing).refused


def test_a_limit_of_the_hardware_is_not_blamed_on_a_collective_or_a_reshard():
    cases = {
        in_body("s64", "pmax(v0,axes=(x),groups=((0,1),(2,3)))"): "inconclusive",
        in_body("s64", "block_reshape(v0,shape=(2,1));psum(v1,axes=(x))"): "inconclusive",
        "c/x=2/s64[4]@P(x)/reshard(v0,to=P(_))": "inconclusive",
        in_body("s32", "neg(v0);ppermute(v1,axes=(x),perm=((0,1),(1,0)))"): "wrong",
    }
    assert {r.id: r.verdict for r in run("disguised:NarrowHardware", *cases).results} == cases


def test_an_error_on_one_device_does_not_hide_a_wrong_value():
    assert run("disguised:RaisesAlone", CUMSUM).results[0].verdict == "wrong"


def test_a_mistake_of_our_adapter_is_ours():
    reversal = "c/x=2/f32[4]@P(x)/rev(v0,dimensions=(0))/jit"
    report = run("disguised_jax:ApiChanged", reversal, PLACED[0])
    assert (report.new_failures, report.exit_status) == ([], 2)
    assert "refshard's own adapter failed" in report.undecided[0]
    assert "refshard_backends/_" in report.undecided[0]


def test_a_hunt_on_a_backend_that_always_raises_is_not_green():
    report = hunt(Launch("disguised:RaisesAlways"), cases=12, jobs=1, known=[])
    assert report.exit_status != 0
    assert "inconclusive" in report.stopped


def test_two_hunts_cannot_share_a_directory(tmp_path):
    with Directory(tmp_path).sole_use(), pytest.raises(SetupError, match="another hunt"):
        hunt(Launch("reference"), cases=1, out=tmp_path)


def test_a_reader_that_leaves_does_not_change_the_status():
    command = [*COMMAND, "conform", "--backend", "reference", "--select", PLACED[0]]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0


@pytest.mark.slow
def test_a_killed_run_is_resumed(tmp_path):
    file, launch = tmp_path / "report.json", Launch("unruly:Unruly")
    flags = ["--backend", launch.backend, "--select", case("behave"), "--json", str(file)]
    with subprocess.Popen([*COMMAND, "conform", *flags, "--select", case("hang")]) as process:
        while not file.exists() and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(signal.SIGKILL)
    saved = load_report(file)
    assert (len(saved.results), saved.exit_status) == (1, 2)
    assert refshard("conform", *flags, "--select", case("swell"), "--resume").returncode == 0
    resumed = load_report(file)
    assert (resumed.results[0], len(resumed.results)) == (saved.results[0], 2)
    with pytest.raises(SetupError, match="the saved run has seed 0, not 1"):
        conform(launch, select=[case("behave")], seed=1, resume=saved)


def test_a_hunt_keeps_a_finding_that_would_shrink_into_an_unsharded_fault():
    report = hunt(Launch("disguised:WrongWhenTiny"), cases=3, jobs=1, known=[])
    assert {(each.result.verdict, each.shrunk) for each in report.findings} == {("wrong", True)}


@pytest.mark.parametrize(
    ("limits", "is_doubted"),
    [
        (["explicit-types"] * 5, False),
        (["planning"] * 5, True),
        (["explicit-types"] * 6 + ["planning"] * 5, False),
        (["explicit-types"] * 4 + ["planning"] * 5, True),
    ],
)
def test_a_family_may_be_declined_only_as_no_subject_of_the_framework(clean, limits, is_doubted):
    first = clean.results[0]
    declined = [
        dataclasses.replace(
            first,
            id=f"explicit/x=2/f32[{2 * n}]",
            outcome=dataclasses.replace(
                first.outcome, verdict=Verdict.UNSUPPORTED, signature=limit
            ),
        )
        for n, limit in enumerate(limits, 1)
    ]
    doubts = dataclasses.replace(clean, results=(*clean.results, *declined)).undecided
    assert any("family explicit" in each for each in doubts) == is_doubted
