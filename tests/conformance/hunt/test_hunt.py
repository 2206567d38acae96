"""Whole hunts: on backends with planted defects, and on a real one in JAX."""

import dataclasses
import json
import re
import signal
import subprocess
import sys
import time

import pytest
from pydantic import TypeAdapter

from command import COMMAND, TESTS, refshard
from refshard_conformance import KnownFailure, Launch, Outcome, SetupError, Verdict, hunt
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import expect
from refshard_conformance._hunt.generator import Generator

ROLL = "hunt/x=2/f32[2]@P(x)/neg(v0);roll(v1,axis=0,shift=0)/jit"


@pytest.fixture(autouse=True)
def beside_the_backends(monkeypatch):
    monkeypatch.chdir(TESTS)


@pytest.fixture
def hunt_from(monkeypatch):
    """A hunt whose sequence is these cases."""

    def run(launch, *ids, **options):
        monkeypatch.setattr(Generator, "case", lambda self, n: expect(parse_id(ids[n])))
        return hunt(launch, cases=len(ids), jobs=1, **options)

    return run


def test_each_defect_is_one_small_finding(tmp_path):
    entry = KnownFailure("flawed-gather", "flawed", "", "", ("error",), ("op:gather",), "no plan")
    report = hunt(Launch("flawed:Flawed"), cases=200, jobs=1, out=tmp_path, known=[entry])

    found = {each.ops: each for each in report.findings}
    assert len(report.findings) == 2
    wrong, error = found["rev",], found["gather",]
    assert (wrong.result.verdict, wrong.result.known_as) == (Verdict.WRONG, None)
    assert (error.result.verdict, error.result.known_as) == (Verdict.ERROR, "flawed-gather")
    assert wrong.result.repeated
    assert wrong.hits > 1 and error.hits > 1
    assert report.summary["inconclusive"] > 0  # `pad`
    assert report.exit_status == 1

    case = parse_id(wrong.result.id)
    assert case.meshes[0].devices == (0, 1)
    assert [each.shape for each in case.inputs] in ([(1,)], [(2,)], [(1, 1)])

    saved = {each["id"]: each for each in json.loads((tmp_path / "findings.json").read_text())}
    assert saved.keys() == {wrong.result.id, error.result.id}
    assert saved[error.result.id]["known"]
    first = saved[wrong.result.id]
    assert (first["schema"], first["known"], first["ops"]) == (1, False, ["rev"])
    assert first["backend"]["name"] == "flawed"
    assert TypeAdapter(Outcome).validate_python(first) == wrong.result.outcome


@pytest.mark.slow
def test_a_crash_is_shrunk_and_counted_once(hunt_from):
    report = hunt_from(Launch("flawed:Aborts"), ROLL, ROLL.replace("neg", "abs"))
    (finding,) = report.findings
    assert (finding.result.verdict, finding.ops, finding.hits) == (Verdict.CRASH, ("roll",), 2)


@pytest.mark.slow
def test_a_hang_is_shrunk(hunt_from):
    case = "hunt/x=2/f32[1]@P(_)/neg(v0);roll(v1,axis=0,shift=0)/jit"
    (finding,) = hunt_from(Launch("flawed:Hangs", timeout=0.5), case).findings
    assert (finding.result.verdict, finding.ops) == (Verdict.TIMEOUT, ("roll",))


@pytest.mark.slow
def test_jax_loses_an_update_and_the_script_shows_it(hunt_from, tmp_path):
    case = (
        "hunt/x=2,y=2@3,1,0,2/s64[8]@P((y,x));s64[1]@P(_);s32[]:(40)@P()/neg(v0);"
        "dynamic_update_slice(v3,v1,v2,start_indices=(none));abs(v4)/jit,out=P((y,x))"
    )
    (finding,) = hunt_from(Launch("jax"), case, out=tmp_path).findings
    assert finding.ops == ("dynamic_update_slice",)
    assert finding.result.known_as
    assert parse_id(finding.result.id).meshes[0].devices == (0, 1)
    assert [path.name for path in tmp_path.glob("*.py")] == [finding.reproducer]
    assert re.findall(r"lax\.(\w+)", finding.script) == ["dynamic_update_slice"]
    ran = subprocess.run([sys.executable, tmp_path / finding.reproducer], capture_output=True)
    assert ran.returncode == 1
    assert all(word in ran.stdout for word in (b"WRONG", b"expected", b"actual"))


def test_an_interrupted_hunt_keeps_its_findings_and_an_earlier_hunts(tmp_path):
    findings = tmp_path / "findings.json"
    findings.write_text("[]  ")
    flags = ["--backend", "flawed:Flawed", "--jobs", "2", "--minutes", "3", "--out", tmp_path]
    with subprocess.Popen([*COMMAND, "hunt", *flags], stdout=subprocess.PIPE, text=True) as child:
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and not (
            findings.exists() and json.loads(findings.read_text())
        ):
            time.sleep(0.05)
        child.send_signal(signal.SIGTERM)  # a background job would ignore SIGINT
        shown = child.communicate(timeout=60)[0]
    assert child.returncode == 130
    saved = json.loads(findings.read_text())
    assert saved and all(each["id"] in shown for each in saved)
    assert (tmp_path / "findings.1.json").read_text() == "[]  "


def test_a_clean_hunt_ends_on_time(tmp_path):
    flags = ["--backend", "reference", "--minutes", 0.05, "--jobs", 1, "--out", tmp_path]
    ran = refshard("hunt", *flags)
    assert (ran.returncode, (tmp_path / "findings.json").read_text()) == (0, "[]\n")
    totals = json.loads((tmp_path / "hunt.json").read_text())
    assert totals["summary"]["pass"] == totals["cases"] > 0


def test_a_hunt_that_ran_nothing_shows_nothing():
    report = hunt(Launch("reference"), cases=1, jobs=1)
    assert report.exit_status == 0
    assert dataclasses.replace(report, summary={"unsupported": 1}).exit_status == 2


@pytest.mark.parametrize("minutes", [0, -1, float("nan"), float("inf")])
def test_a_bad_budget_is_refused(minutes):
    with pytest.raises(SetupError, match="positive number of minutes"):
        hunt(minutes=minutes)


def test_a_file_is_no_directory(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SetupError, match="cannot make the directory"):
        hunt(out=tmp_path / "file")


def test_a_finding_that_time_does_not_allow_to_shrink_is_still_reported(hunt_from, monkeypatch):
    monkeypatch.setattr("refshard_conformance._hunt.hunter._SETTLING", 3600)
    case = "hunt/x=2/f32[4]@P(x)/neg(v0);rev(v1,dimensions=(0))/jit"
    (finding,) = hunt_from(Launch("flawed:Flawed"), case).findings
    assert (finding.result.id, finding.shrunk, finding.result.repeated) == (case, False, True)
    assert case in finding.issue


def test_nothing_runs_once_the_time_is_up(monkeypatch):
    def endless(session, *arguments):
        while True:
            session.run(expect(parse_id(ROLL)))

    case = expect(parse_id("hunt/x=2/f32[2]@P(x)/rev(v0,dimensions=(0))/jit"))
    monkeypatch.setattr(Generator, "case", lambda self, number: case)
    monkeypatch.setattr("refshard_conformance._hunt.hunter.examined", endless)
    (finding,) = hunt(Launch("flawed:Flawed"), minutes=0.02, cases=1, jobs=1).findings
    assert (finding.ops, finding.issue) == (("rev",), None)
