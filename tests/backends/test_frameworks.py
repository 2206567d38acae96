"""PyTorch DTensor and multi-process JAX, on real processes."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from refshard_backends import Options
from refshard_conformance import Launch, SetupError
from refshard_conformance._generate.family import Target
from refshard_conformance._generate.profiles import expect_id, families
from refshard_conformance._run.script import complete_script
from refshard_conformance._workers.session import Session

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

GATHER = "t/x=4/f32[8]:edge@P(x)/reshard(v0,to=P(_))"
ACROSS_PROCESSES = [
    "t/x=2,y=2@0,2,3,1/f32[4,4]:edge@P(x,y)//jit,out=P((y,x),_)",
    "t/x=4/s32[4]@P(x)/shard_map(v0,body={psum(v0,axes=(x))},in_specs=(P(x)),out_spec=P(_))/jit",
    "t/x=4/s32[2,4]/pmap(v0,body={all_gather(v0,axes=(x))},in_axes=(1),out_axis=1)",
    "t/x=2@3,0/s32[2,1]/from_buffers(v0,shape=(2),to=P(x))",
    "t/x=2@2,3/s32[2]@P(x)//jit,out=P(_)",
]


def expected(session, case_id):
    return expect_id(case_id, Target.of(session.description))


def verdict(session, case_id, timeout=None):
    return session.run(expected(session, case_id), timeout).verdict.value


def members(session):
    """The live processes of the session's workers, by id."""
    groups, found = {worker._child.pid for worker in session._group._workers}, []
    for entry in filter(str.isdigit, os.listdir("/proc")):
        try:
            if os.getpgid(int(entry)) in groups:
                found.append(int(entry))
        except ProcessLookupError:
            continue
    return sorted(found)


def listening_addresses(session):
    links = {
        os.path.realpath(fd) for pid in members(session) for fd in Path(f"/proc/{pid}/fd").iterdir()
    }
    sockets = {link.rpartition("socket:")[2] for link in links}
    tables = (path.read_text().splitlines()[1:] for path in Path("/proc/net").glob("tcp*"))
    rows = (line.split() for table in tables for line in table)
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"[{row[9]}]" in sockets}


def check_loopback(session):
    addresses = listening_addresses(session)
    assert addresses
    assert addresses <= {"0100007F", "0000000000000000FFFF00000100007F", "0" * 24 + "01000000"}


def run_script(session, case_id, tmp_path):
    expectation, path = expected(session, case_id), tmp_path / "script.py"
    path.write_text(complete_script(expectation, session.script(expectation.case.question)))
    python = session.launch.python or sys.executable
    return subprocess.run([python, path], capture_output=True, text=True, timeout=180)


def check_jax(python):
    session = Session(Launch("jax", python, Options(devices=4, processes=2)))
    with session:
        devices = session.description.devices
        assert [device.process for device in devices] == [0, 0, 1, 1]
        assert devices[2].id > devices[1].id + 1
        cases = families()["processes"].cases(Target.of(session.description, "smoke"), 0)
        cases += [expected(session, each) for each in ACROSS_PROCESSES]
        outcomes = {each.case.id: session.run(each) for each in cases}
        assert {name: each for name, each in outcomes.items() if each.verdict != "pass"} == {}
        check_loopback(session)
        os.kill(members(session)[-1], signal.SIGKILL)
        assert verdict(session, GATHER) == "crash"


def test_jax_in_two_processes():
    check_jax(None)


@pytest.mark.environments
@pytest.mark.parametrize("name", ["jax-0.6.2", "jax-0.12.1"])
def test_other_releases_of_jax_in_two_processes(name, interpreter):
    check_jax(interpreter(name))


@pytest.mark.environments
def test_scripts_for_jax_in_two_processes(tmp_path):
    query = "t/x=2,y=2/s32[4]@P((y,x))/addressable_shards(v0)"
    launch = Launch("jax", options=Options(devices=4, processes=2), launchers="env {worker}")
    with Session(launch) as session:
        for case_id in (query, ACROSS_PROCESSES[2]):
            done = run_script(session, case_id, tmp_path)
            assert (done.returncode, "expected" in done.stdout) == (0, True), done.stderr


@pytest.mark.environments
@pytest.mark.parametrize("name", ["torch", "torch-2.16"])
def test_torch_on_real_ranks(name, interpreter, tmp_path):
    with Session(Launch("torch", interpreter(name), Options(devices=4))) as session:
        assert session.description.mode == "gloo"
        assert verdict(session, GATHER) == "pass"
        assert verdict(session, "t/x=2,y=2/bf16[4,3]@P((y,x))//out=P(_,x,uneven=nested)") == "pass"
        check_loopback(session)

        shuffle = "body={pshuffle(v0,axes=(x,y),perm=(1,2,3,0))},in_specs=(P((y,x)))"
        right = f"t/x=2,y=2/f32[4,2]@P(x,y)/shard_map(v0,{shuffle},out_spec=P((x,y)))"
        wrong = "t/x=2@1,0/s32[2]@P(x)/reshard(v0,to=P(_))"
        assert (verdict(session, right), verdict(session, wrong)) == ("pass", "wrong")
        assert run_script(session, right, tmp_path).returncode == 0
        assert "WRONG" in run_script(session, wrong, tmp_path).stdout

        ranks = members(session)
        assert len(ranks) == 5  # and the process that they were forked from
        os.kill(ranks[-1], signal.SIGSTOP)
        assert verdict(session, GATHER, timeout=1) == "timeout"
        assert verdict(session, GATHER) == "pass"
        assert not set(ranks) & set(members(session))


@pytest.mark.environments
def test_torch_ranks_from_a_launcher(interpreter):
    options = Options(devices=2, coordinator="localhost")
    with Session(Launch("torch", interpreter("torch"), options, 60, "env {worker}")) as session:
        assert verdict(session, "t/x=2/f32[4]@P(x)//out=P(_)") == "pass"
        assert len(members(session)) == 2
        check_loopback(session)


@pytest.mark.environments
@pytest.mark.parametrize("name", ["torch", "torch-2.16"])
def test_torch_with_simulated_ranks(name, interpreter, tmp_path):
    with Session(Launch("torch", interpreter(name), Options(mode="local"))) as session:
        assert session.description.mode == "local"
        assert len(members(session)) == 1
        sparse = "t/x=3@1,4,6/f32[4,3]@P(_,x)//out=P(x,uneven=nested)"
        assert (verdict(session, GATHER), verdict(session, sparse)) == ("pass", "pass")
        assert verdict(session, "t/x=2@1,0/s32[2]@P(x)") == "unsupported"
        refused = "t/x=2:e/f32[]@P()/reshard(v0,to=P(unreduced=(x)))/jit"  # in each release's words
        assert verdict(session, refused) == "pass"
        assert run_script(session, sparse, tmp_path).returncode == 0


def test_processes_must_share_the_devices_equally():
    with pytest.raises(SetupError, match="3 processes cannot share 8 devices equally"):
        Session(Launch("reference", options=Options(processes=3))).start()
