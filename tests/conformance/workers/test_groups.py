"""Groups of workers: verdicts when one process fails, and workers started by a launcher."""

import os
import runpy
import shlex
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from refshard_backends import Buffer, Description, Device, Options, Shard
from refshard_backends._protocol.wire import answer_from_json, to_json
from refshard_conformance import Launch, SetupError
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import expect
from refshard_conformance._workers import group as _group
from refshard_conformance._workers.session import Session

HERE = Path(__file__).parent
FAULTS = SimpleNamespace(**runpy.run_path(HERE / "rank_backends.py"))


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    monkeypatch.chdir(HERE)
    monkeypatch.setenv("RANKS_LOG", str(tmp_path))
    monkeypatch.setattr(_group, "_GRACE", 0.2)
    return tmp_path


def case(first, spec=""):
    return expect(parse_id(f"t/x=3/s32[1]:({first})@P({spec})"))


def survivors(log, patience=10):
    def alive(pid):
        state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True)
        return state.stdout.strip()[:1] not in ("", "Z")

    deadline, pids = time.monotonic() + patience, [path.stem for path in log.glob("*.pid")]
    while (pids := list(filter(alive, pids))) and time.monotonic() < deadline:
        time.sleep(0.05)
    return pids


def check(session, fault, verdict, words, spec="", timeout=None):
    outcome = session.run(case(fault, spec), timeout)
    assert (outcome.verdict, words in outcome.diagnosis) == (verdict, True), outcome


@pytest.mark.parametrize("backend", ["Ranks", "Forked"])
def test_a_group_that_loses_a_process_gives_a_verdict_and_starts_again(backend, log):
    with Session(Launch(f"rank_backends:{backend}")) as session:
        check(session, FAULTS.DIES, "crash", "SIGSEGV")
        assert not survivors(log)
        check(session, FAULTS.HANGS, "timeout", "process 1 gave no answer", timeout=1)
        assert not survivors(log)
        check(session, 0, "pass", "")
    assert len(list(log.glob("*.pid"))) == 9
    assert not survivors(log)


def test_every_device_is_reported_once_by_its_own_process():
    with Session(Launch("rank_backends:Forked")) as session:
        check(session, FAULTS.CORRUPTS, "wrong", "1 of 3 devices wrong")
        check(session, FAULTS.SILENT, "wrong", "exactly once")
        check(session, FAULTS.TWICE, "wrong", "exactly once")
        check(session, FAULTS.BORROWS, "wrong", "process 1 reports device 0 of process 0")


def test_a_joined_answer_says_to_which_output_each_shard_belongs():
    backend = Description("two", "", "cpu", (Device(0, 0), Device(1, 1)), frozenset())
    shards = [[Shard(at, Buffer.of([at]), output=n) for n in (0, 1)] for at in (0, 1)]
    replies = {at: {"type": "answer", "memory": 0, "shards": to_json(shards[at])} for at in (0, 1)}
    assert answer_from_json(_group.join(replies, 2, backend)).shards == (*shards[0], *shards[1])


def test_processes_that_part_ways_never_pass(log):
    invalid = "absent"  # an axis that the mesh lacks, which must be refused
    with Session(Launch("rank_backends:Forked", timeout=300)) as session:
        check(session, FAULTS.ALL_REFUSE, "pass", "", invalid)
        check(session, FAULTS.ALL_REFUSE, "error", "refused a valid request")
        assert len(list(log.glob("*.pid"))) == 3
        check(session, FAULTS.REFUSES, "inconclusive", "0, 2: answer; process 1: rejected", invalid)
        check(session, FAULTS.REFUSES, "error", "process 1: rejected")
        # These two do not wait for the deadline, since nothing can change the verdict.
        check(session, FAULTS.RAISES, "error", "rank trouble (processes 0, 2: no reply")
        check(session, FAULTS.BLOCKS, "error", "refused a valid request")
        check(session, FAULTS.BLOCKS, "timeout", "after process 1 refused", invalid, timeout=1)
    assert not survivors(log)


def test_forked_processes_are_gone_when_the_session_ends(log):
    with Session(Launch("rank_backends:Forked")) as session:
        check(session, 0, "pass", "")
    for path in log.glob("*.pid"):
        with pytest.raises(ProcessLookupError):  # not even as zombies
            os.kill(int(path.stem), 0)


def test_replies_larger_than_a_pipe_do_not_mix():
    with Session(Launch("rank_backends:Forked")) as session:
        assert session.run(expect(parse_id("t/x=3/s32[200000]@P()"))).verdict == "pass"


def test_a_process_that_cannot_start_says_why_at_once():
    with pytest.raises(SetupError, match="OSError: no such device"):
        Session(Launch("rank_backends:OneFailsToStart")).start()


# Like ssh, it relays the streams to a worker that the runner's signals cannot reach.
RELAY = """
import os, subprocess, sys
host, *command = sys.argv[1:]
open(os.path.join(os.environ["RANKS_LOG"], host), "w").close()
inner = "import subprocess, sys; subprocess.run(sys.argv[1:])"
subprocess.run([sys.executable, "-S", "-c", inner, *command], start_new_session=True)
"""


def test_launchers_start_the_workers_and_none_outlives_the_group(log):
    (log / "relay.py").write_text(RELAY)
    relay = shlex.join([sys.executable, "-S", str(log / "relay.py")])
    launchers = [
        f"{relay} a{{process}} {{worker}}",
        f"{relay} b{{process}} sh -c 'exec {{worker}}'",
    ]
    options = Options(processes=4, coordinator="127.0.0.1:23456")
    launch = Launch("rank_backends:Forked", options=options, launchers=launchers)
    with Session(launch) as session:
        hang = parse_id(f"t/x=4/s32[1]:({FAULTS.HANGS})@P()")
        assert session.run(expect(parse_id("t/x=4/s32[1]@P()"))).verdict == "pass"
        assert session.run(expect(hang), 0.5).verdict == "timeout"
    assert sorted(path.name for path in log.glob("[ab]?")) == ["a0", "a1", "b2", "b3"]
    assert [path.read_text() for path in log.glob("*.pid")] == ["127.0.0.1:23456"] * 4
    assert not survivors(log)
    assert launch.flags[-4:] == ["--launcher", launchers[0], "--launcher", launchers[1]]


def test_groups_that_run_at_once_get_different_ports(log):
    launch = Launch("rank_backends:Forked", options=Options(coordinator="localhost:23456"))
    with Session(launch) as first, Session(launch) as second:
        first.start(), second.start()
    assert {path.read_text() for path in log.glob("*.pid")} == {
        "localhost:23456",
        "localhost:23457",
    }


def test_an_abort_keeps_its_source_line_above_a_long_stack():
    text = "noise\\n" * 900 + "F0000 spmd.cc:123] Check failed: x\\n" + "@ frame\\n" * 1000
    group = _group.Group()
    group.add([sys.executable, "-S", "-c", f"import sys; sys.exit('{text}')"])
    with pytest.raises(_group.WorkerLost) as lost:
        group.exchange([{"serial": 1}], 60, ())
    group.close()
    assert lost.value.incident.log.startswith("F0000 spmd.cc:123] Check failed: x\n")
    assert lost.value.incident.log.count("@ frame") == 1000


SHELL_WORKER = r"""
reply() { printf '{"serial": %s, %s}\n' "$(echo "$line" | sed 's/.*"serial":\([0-9]*\).*/\1/')" "$1"; }
read -r line
reply '"type": "ready", "protocol": 1, "description": {"name": "sh", "version": "1",
  "platform": "cpu", "devices": [{"id": 0}], "features": ["dtype:int8"]}' | tr -d '\n'; echo
while read -r line; do
  reply '"type": "answer", "shards": [{"device": 0, "data": {"dtype": "int8", "shape": [2], "data": "AQI="}}]'
done
"""  # noqa: E501


def test_a_launcher_can_start_a_worker_in_another_language(log):
    (log / "worker.sh").write_text(SHELL_WORKER)
    with Session(Launch("sh", launchers=shlex.join(["sh", str(log / "worker.sh")]))) as session:
        assert session.run(expect(parse_id("t/x=1/s8[2]@P(x)"))).verdict == "pass"
        assert session.run(expect(parse_id("t/x=1/s8[2]:(1,3)@P(x)"))).verdict == "wrong"


@pytest.mark.parametrize(
    ("launch", "words"),
    [
        (Launch(launchers=["ssh 'node"]), "cannot read the launcher"),
        (Launch(launchers=[" "]), "a launcher is empty"),
        (Launch(launchers=["no-such-launcher {worker}"]), "cannot run no-such-launcher"),
        (Launch(launchers=["sh -c 'echo no route >&2; exit 255'"]), "status 255.*no route"),
        (Launch(options=Options(coordinator="tcp://localhost:1")), "not a coordinator's address"),
        (Launch(options=Options(coordinator="localhost:70000")), "not a coordinator's address"),
        (Launch("rank_backends:Forked", options=Options(mode="fast")), "no mode 'fast'"),
        (Launch("rank_backends:Ranks", options=Options(processes=5000)), "the limit is 1024"),
        (
            Launch(
                "rank_backends:Ranks",
                options=Options(processes=2),
                launchers=["env RANKS_VERSION=1.{process} {worker}"],
            ),
            "processes 0 and 1 differ in their version: 1.0 and 1.1",
        ),
    ],
)
def test_a_launch_that_cannot_work_says_why(launch, words, log):
    with pytest.raises(SetupError, match=words):
        Session(launch).start()
    assert not survivors(log)


@pytest.mark.parametrize(
    "flags",
    [
        ["--backend", "rank_backends:Ranks"],
        ["--backend", "rank_backends:Forked"],
        ["--backend", "rank_backends:Ranks", "--launcher", "sh -c '{worker}; true'"],
        ["--backend", "rank_backends:Forked", "--python", "wrapper"],
    ],
    ids=["apart", "forked", "behind a launcher", "forked behind a wrapper"],
)
def test_no_process_in_a_native_call_outlives_a_runner_that_is_killed(flags, log, monkeypatch):
    (log / "wrapper").write_text(f'#!/bin/sh\n{shlex.quote(sys.executable)} "$@"; true\n')
    (log / "wrapper").chmod(0o755)
    monkeypatch.setenv("PATH", str(log), prepend=os.pathsep)
    case_id = f"t/x=3/s32[1]:({FAULTS.HOLDS_THE_LOCK})@P()"
    command = [sys.executable, "-m", "refshard_cli", "replay", case_id, *flags]
    with subprocess.Popen(command) as runner:
        while len(list(log.glob("*.busy"))) < 3 and runner.poll() is None:
            time.sleep(0.05)
        runner.kill()
    assert len(list(log.glob("*.pid"))) == 3
    assert not survivors(log)


@pytest.mark.parametrize(
    ("launchers", "places"),
    [
        ([], ["0 of 3", "1 of 3", "2 of 3"]),
        (["env CUDA_VISIBLE_DEVICES={process} {worker}"], ["0 of 1"] * 3),
        (["env {worker}", "env CUDA_VISIBLE_DEVICES=7 {worker}"], ["0 of 2", "1 of 2", "0 of 1"]),
    ],
)
def test_each_process_learns_with_how_many_it_shares_accelerators(launchers, places, log):
    with Session(Launch("rank_backends:Placed", launchers=launchers)) as session:
        session.start()
    assert [path.read_text() for path in sorted(log.glob("*.place"))] == places


@pytest.mark.parametrize("coordinator", [None, "localhost"])
def test_several_machines_cannot_meet_on_loopback(coordinator):
    launcher = "env RANKS_MACHINE=node{process} {worker}"
    options = Options(coordinator=coordinator)
    with pytest.raises(SetupError, match=r"loopback address on node.; give .* reach node0"):
        Session(Launch("rank_backends:Elsewhere", options=options, launchers=launcher)).start()
