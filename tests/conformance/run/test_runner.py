"""A worker that misbehaves costs one case, and the command says what happened."""

import contextlib
import itertools
import json
import os
import shlex
import signal
import subprocess
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

from command import COMMAND, TESTS, refshard
from refshard_conformance import Launch, conform, load_report
from refshard_conformance._generate.family import Target
from refshard_conformance._generate.profiles import expect_id, plan
from refshard_conformance._judge.judge import signature_of
from refshard_conformance._judge.verdict import Outcome, Verdict
from refshard_conformance._run import runner as _runner
from refshard_conformance._run.opinions import same_symptom
from refshard_conformance._workers import session as _session
from unruly import case

UNRULY = ("--backend", "unruly:Unruly", "--jobs", "1")


def selecting(*acts):
    return [word for act in acts for word in ("--select", case(act))]


@pytest.fixture(scope="module")
def session():
    with contextlib.chdir(TESTS), _session.Session(Launch("unruly:Unruly")) as started:
        yield started


def run(session, act, timeout=None):
    return session.run(expect_id(case(act), Target()), timeout)


@pytest.mark.parametrize(
    ("act", "verdict", "says"),
    [
        ("abort", "crash", "(SIGABRT): Check failed: size == 4"),
        ("exit", "crash", "exit status 3"),
        ("hang", "timeout", "within 0.5 s"),
        ("flood", "pass", ""),
        ("flood_forever", "timeout", "within 0.5 s"),
        ("raise", "error", "failed internally: KeyError"),
        ("refuse", "error", "refused a valid request"),
        ("garble", "error", "broke the protocol"),
        ("short_buffer", "error", "broke the protocol"),
        ("huge", "inconclusive", "256 MiB"),
        ("undeclared", "error", "not a declared limit"),
        ("declared", "unsupported", "it is declared"),
    ],
)
@pytest.mark.slow
def test_misbehaviour_costs_one_case(session, act, verdict, says):
    outcome = run(session, act, timeout=0.5 if verdict == "timeout" else None)
    assert outcome.verdict == verdict
    assert says in outcome.diagnosis
    assert run(session, "behave").verdict == "pass"


def test_errors_that_differ_in_shapes_alone_have_one_signature():
    texts = ["shape <4,1> is not f32[2,1]{1,0} (2, 1)", "shape <4> is not s32[] (7,)"]
    assert set(map(signature_of, texts)) == {"shape _ is not _ _"}


def test_errors_that_differ_in_the_mesh_alone_are_one_symptom_and_keep_their_signatures():
    texts = ["mesh {'x': 4}", "mesh {'x': 4, 'y': 1}", "grid {'x': 4}"]
    one, two, other = (Outcome(Verdict.ERROR, signature_of(text)) for text in texts)
    assert (one.signature, two.signature) == ("mesh {_: _}", "mesh {_: _, _: _}")
    assert same_symptom(one, two)
    assert not same_symptom(one, other)


def test_a_worker_that_grows_is_replaced(session, monkeypatch):
    monkeypatch.setattr(session, "_memory_growth", 2**25)
    session.retire()
    run(session, "behave")
    assert len(session.history) == 1
    assert run(session, "swell").verdict == "pass"
    assert session.history == []


@pytest.mark.slow
def test_a_failure_that_needs_history_names_the_earlier_case(monkeypatch):
    monkeypatch.chdir(TESTS)
    acts = ("behave", "poison", "declared", "after_poison")
    report = conform(Launch("unruly:Unruly"), select=[case(act) for act in acts], jobs=1)
    (failure,) = report.new_failures
    assert (failure.repeated, failure.history) == (False, (case("poison"),))
    replayed = refshard(*shlex.split(report.replay_command(failure))[1:])
    assert replayed.returncode == 1
    assert "holds device 0's block" in replayed.stdout


def test_a_failure_is_reported_in_every_form(tmp_path):
    files = ("--json", tmp_path / "new" / "r.json", "--junit", tmp_path / "r.xml")
    done = refshard("conform", *UNRULY, *selecting("behave", "wrong", "markup", "declared"), *files)
    assert done.returncode == 1
    for text in ("ARRAY-1", "device 1 holds device 0's block", "refshard replay 'case/x=2/"):
        assert text in done.stdout
    assert "\x1b" not in done.stdout
    assert "[bold]<b>" in done.stdout

    document = json.loads((tmp_path / "new" / "r.json").read_text())
    assert document["schema"] == 1
    assert {verdict: n for verdict, n in document["summary"].items() if n} == {
        "pass": 1,
        "wrong": 1,
        "error": 1,
        "unsupported": 1,
    }
    wrong = document["cases"][1]
    assert (wrong["id"], wrong["known"], wrong["repeated"]) == (case("wrong"), False, True)
    assert json.loads(load_report(tmp_path / "new" / "r.json").to_json()) == document

    suite = ElementTree.parse(tmp_path / "r.xml").find("testsuite")
    assert [suite.get(name) for name in ("tests", "failures", "skipped")] == ["4", "2", "1"]


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize(
    ("backend", "ending", "reported"),
    [
        ("Unruly", signal.SIGINT, [case("behave")]),
        ("Unruly", signal.SIGTERM, [case("behave")]),
        ("Unruly", signal.SIGKILL, None),
        ("NeverReady", signal.SIGINT, []),
    ],
)
@pytest.mark.slow
def test_no_process_outlives_the_command(tmp_path, backend, ending, reported):
    pids, report = tmp_path / "pids", tmp_path / "r.json"
    files = ["--json", report, "--junit", tmp_path / "r.xml", "--html", tmp_path / "r.html"]
    flags = ["--backend", f"unruly:{backend}", *selecting("behave", "hang"), *files]
    command = subprocess.Popen(
        [*COMMAND, "conform", *flags],
        cwd=TESTS,
        env={**os.environ, "UNRULY_PIDS": str(pids)},
        stdout=subprocess.DEVNULL,
    )
    wait_until(pids.exists)
    command.send_signal(ending)
    status = command.wait(60)
    wait_until(lambda: not any(map(is_running, pids.read_text().split())))
    if reported is not None:
        assert status == 130
        saved = load_report(report)
        assert saved.interrupted
        assert [result.id for result in saved.results] == reported
        assert ElementTree.parse(tmp_path / "r.xml").find("testsuite").get("errors") == "1"
        assert "interrupted" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["conform", "--backend", "nothing"], "there is no backend 'nothing'"),
        (["conform", "--backend", "absent:Class"], "absent is not installed"),
        (["conform", "--backend", "os:path"], "not a subclass"),
        (["conform", "--python", "/no/such/python"], "cannot run /no/such/python"),
        (["conform", "--python", "false"], "exit status 1"),
        (["conform", "--profile", "slow"], "'slow' is not one of"),
        (["conform", "--devices", "0"], "--devices"),
        (["conform", "--timeout", "nan"], "--timeout"),
        (["conform", "--json", Path(__file__) / "r.json"], "cannot write"),
        (["conform", "--known-failures", "absent.toml"], "cannot read absent.toml"),
        (["conform", "--backend", "unruly:OneDevice"], "give --devices 1"),
        (["conform", "--backend", "unruly:OneDevice", "--devices", "2"], "not 2"),
        (["conform", *UNRULY, "--select", "absent/*"], "no case of profile quick matches"),
        (["conform", *UNRULY, *selecting("behave"), "--select", "absent/*"], "matches 'absent/*'"),
        (["conform", *UNRULY, "--select", "case/x=2/f33[2]", "--profile", "smoke"], "character 10"),
        (["conform", "--backend", "unruly:AnyPlatform", "--platform", "gpu"], "cpu, not on gpu"),
        (["conform", "--backend", "unruly:Stillborn"], "LinkError: no such library"),
        (["conform", *UNRULY, *selecting("declared")], "no case passed or failed"),
        (["replay", "placement/x=2/f33[2]"], "at character 15"),
        (["replay", *UNRULY[:2], "case/x=2/f32[2]/absent(v0)"], "there is no op 'absent'"),
        (["replay", *UNRULY[:2], "case/x=2/f32[2]/reshard(v7)"], "there is no value v7"),
        (["replay", *UNRULY[:2], "case/x=2/f32[2]"], "v0 never reaches a device"),
        (["compare", __file__, __file__], "is not a report"),
    ],
)
@pytest.mark.slow
def test_bad_usage_gives_one_line_and_status_2(arguments, says):
    done = refshard(*arguments)
    assert done.returncode == 2
    assert says in done.stderr
    assert len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize("devices", [1, 3])
@pytest.mark.slow
def test_cases_adapt_to_the_devices(devices):
    done = refshard("conform", "--backend", "reference", "--profile", "smoke", "--devices", devices)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"on {devices} cpu device" in done.stdout
    assert "No new failures" in done.stdout


def test_a_report_has_the_plans_order_however_many_workers_ran():
    report = conform(Launch("reference"), profile="smoke", jobs=3)
    target = Target.of(report.backend, "smoke")
    assert [result.id for result in report.results] == [each.case.id for each in plan(target)]
    assert report.planned == len(report.results)


def endless_plan(*_):
    for number in itertools.count():
        yield expect_id(f"case/x=2/s32[2]:(0,{number})@P(x)", Target())


def test_cases_run_and_ctrl_c_works_while_others_are_being_planned(monkeypatch):
    def interrupt(result, planned):
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(1)

    monkeypatch.setattr(_runner, "every_case", endless_plan)
    report = conform(Launch("reference"), jobs=2, progress=interrupt)
    assert report.interrupted
    assert report.results[0].verdict == "pass"


def test_ctrl_c_again_while_the_workers_are_stopped_loses_nothing(monkeypatch):
    stop = _session.Session.stop

    def interrupt(*_):
        os.kill(os.getpid(), signal.SIGINT)

    def stop_impatiently(session):
        interrupt()
        stop(session)

    monkeypatch.setattr(_runner, "every_case", endless_plan)
    monkeypatch.setattr(_session.Session, "stop", stop_impatiently)
    report = conform(Launch("reference"), jobs=2, progress=interrupt)
    assert report.interrupted
    assert report.results[0].verdict == "pass"
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_fault_in_planning_leaves_no_worker_waiting(monkeypatch):
    monkeypatch.setattr(_runner, "every_case", lambda *_: (1 / 0 for _ in "x"))
    with pytest.raises(ZeroDivisionError):
        conform(Launch("reference"), jobs=3)
