"""The slips of someone who writes a first backend or worker, and what they are told."""

import json
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from command import refshard
from planted import REFERENCE
from refshard_backends import Buffer, Shard
from refshard_backends._protocol.wire import description_from_json, to_json
from refshard_backends._serve.worker import reply_to
from refshard_conformance import (
    Launch,
    SetupError,
    bench,
    conform,
    known_failures_text,
    load_known_failures,
    replay,
    scoreboard,
    traffic,
)
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import expect
from refshard_conformance._judge.judge import judge

TOY = Path(__file__).parents[2] / "examples" / "toy_backend" / "refshard_toy.py"
CASE = "case/x=2/f32[4]@P(x)"

MINE = """
import os
from refshard_backends import Answer, Buffer, Shard
from refshard_toy import ToyBackend

def answering(make):
    return type("Mine", (ToyBackend,), {"run": lambda self, question: make()})

BLOCK = Buffer.of([1])
Bare = answering(lambda: Answer([Shard(0, BLOCK.numpy())]))
Sliced = answering(lambda: Answer([Shard(0, BLOCK, (slice(0, 1),))]))
Listed = answering(lambda: [Shard(0, BLOCK)])
Unsendable = answering(lambda: Answer(facts={"a": object()}))
Talks = answering(lambda: print("about to fail") or Answer())
Dies = answering(lambda: print("about to fail") or os._exit(1))
Raises = answering(lambda: {}["about to fail"])

class Stumbles(ToyBackend):
    def describe(self):
        return {}["name"]
"""

# It serves `start` alone.
BARE_WORKER = """
import json, sys
devices = [{"id": 0}, {"id": 1}]
about = dict(name="bare", version="1", platform="cpu", devices=devices, limits=None,
             features=["dtype:float32"])
for request in map(json.loads, sys.stdin):
    reply = {"type": "unavailable", "message": "no such request"}
    if request["type"] == "start":
        reply = {"type": "ready", "protocol": 1, "description": about}
    print(json.dumps({"serial": request["serial"], **reply}), flush=True)
"""


@pytest.fixture(scope="module")
def mine(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mine")
    shutil.copy(TOY, folder)
    (folder / "mine.py").write_text(MINE)
    return folder / "mine.py"


@pytest.mark.parametrize(
    ("name", "says"),
    [
        ("Bare", "must be Buffer.of(array), not ndarray"),
        ("Sliced", "(start, stop) a dimension, not a slice"),
        ("Listed", "run must return an Answer, not list"),
        ("Unsendable", "cannot be sent"),
    ],
)
def test_a_malformed_answer_is_an_error_that_says_so(mine, name, says):
    (result,) = replay(CASE, Launch(f"{mine}:{name}")).results
    assert result.verdict == "error"
    assert says in result.outcome.diagnosis


@pytest.mark.parametrize("name", ["Talks", "Dies", "Raises"])
def test_a_failure_keeps_what_the_backend_printed(mine, name):
    report = replay(CASE, Launch(f"{mine}:{name}"))
    assert "about to fail" in dict(report.explanation(*report.results, log=True))["log"]


def test_replay_shows_the_traceback(mine):
    done = refshard("replay", CASE, "--backend", "mine:Raises", "--timeout", 90, cwd=mine.parent)
    assert 'mine.py", line 16' in done.stdout
    assert done.stdout.endswith("--backend mine:Raises --timeout 90\n")


@pytest.mark.parametrize(
    ("backend", "says"),
    [
        ("{}:Stumbles", r"KeyError: 'name' \(at .*mine.py:20\)"),
        ("{}:Other", "has no class Other"),
        ("absent.py:Mine", "there is no file absent.py"),
        (":Mine", "there is no backend ':Mine'"),
    ],
)
def test_a_backend_that_cannot_start_says_where(mine, backend, says):
    with pytest.raises(SetupError, match=says):
        replay(CASE, Launch(backend.format(mine)))


def test_a_big_endian_array_keeps_its_values():
    assert Buffer.of(np.array([1, 2], ">i2")) == Buffer("int16", (2,), b"\1\0\2\0")


def test_an_environments_folder_stands_for_its_python():
    assert replay(CASE, Launch("reference", Path(sys.prefix))).exit_status == 0


def test_no_backend_at_all_is_a_failure():
    assert refshard("backends", "--python", "absent").returncode == 2


def test_failures_with_nothing_in_common_make_a_file_that_loads(mine, tmp_path):
    launch, path = Launch(f"{mine}:Raises"), tmp_path / "known.toml"
    select = [CASE, "case/x=2/s32[4]@P(z)", "case/x=2,x=2/f64[4]@P()"]
    before = conform(launch, select=select)
    path.write_text(known_failures_text(before))
    after = conform(launch, select=select, known=load_known_failures([path]))
    assert (len(before.new_failures), after.exit_status) == (3, 0)
    assert "toy 1.0, run 2" in scoreboard([before, after])


def test_a_file_that_cannot_be_written_costs_nothing_else(tmp_path):
    (tmp_path / "lost.json").symlink_to(tmp_path / "absent" / "lost.json")
    files = ("--json", "lost.json", "--junit", "kept.xml")
    done = refshard("conform", "--backend", "reference", "--select", CASE, *files, cwd=tmp_path)
    assert (done.returncode, (tmp_path / "kept.xml").exists()) == (2, True)
    assert "1 pass" in done.stdout
    assert "cannot write lost.json" in done.stderr


def test_a_report_never_replaces_known_failures(tmp_path):
    (path := tmp_path / "known.toml").write_text("schema = 1")
    done = refshard("conform", "--backend", "reference", "--known-failures", path, "--json", path)
    assert (done.returncode, path.read_text()) == (2, "schema = 1")


def test_a_worker_with_no_benchmarks_is_not_blamed():
    launch = Launch("bare", launchers=shlex.join([sys.executable, "-c", BARE_WORKER]))
    report = bench(launch, select=["place"], sizes=["1K"])
    assert (report.exit_status, report.failures) == (2, [])
    assert "cannot be timed" in report.stopped
    with pytest.raises(SetupError, match="shows no compiled HLO"):
        traffic("x=2", (2,), launch=launch)
    assert reply_to(REFERENCE, {"type": "later"})["type"] == "unavailable"


def judged(case, change):
    """The verdict on the model's answer, after a change to its last shard."""
    expectation = expect(parse_id(case))
    reply = {"type": "answer", **to_json(REFERENCE.run(expectation.case.question)), "facts": None}
    change(reply["shards"][-1])
    return judge(expectation, json.loads(json.dumps(reply)), REFERENCE.describe())


@pytest.mark.parametrize(
    ("change", "says"),
    [
        (lambda shard: shard.pop("data"), "a shard lacks `data`"),
        (lambda shard: shard.update(device="1"), "`device` of a shard must be an integer"),
        (lambda shard: shard.update(index=[2, 4]), r"\[start, stop\] must be a list"),
        (lambda shard: shard["data"].update(data=""), r"float32\[2\] has 8 bytes, not 0"),
        (lambda shard: shard["data"].update(data="!"), "not base64"),
        (lambda shard: shard["data"].update(dtype="f32"), "not a numeric dtype's name"),
    ],
)
def test_a_malformed_reply_names_its_field(change, says):
    with pytest.raises(ValueError, match=says):
        judged(CASE, change)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"version": None}, "the description lacks `version`"),
        ({"devices": [0, 1]}, "a device must be an object"),
        ({"features": "dtype:bool"}, "`features` of the description must be a list"),
    ],
)
def test_a_malformed_description_names_its_field(change, says):
    with pytest.raises(ValueError, match=says):
        description_from_json(to_json(REFERENCE.describe()) | change)


@pytest.mark.parametrize(
    ("change", "verdict"),
    [
        ({}, "pass"),
        ({"index": [[-4, 4]]}, "wrong"),
        ({"index": [[0, 9]]}, "wrong"),
        ({"device": 2048}, "wrong"),
    ],
)
def test_a_result_that_may_lie_anywhere_still_lies_somewhere(change, verdict):
    negated = "case/x=2/f32[4]@P(x)/neg(v0)/jit"
    whole = to_json(Shard(1, Buffer.of(-np.arange(1, 5, dtype=np.float32)), ((0, 4),)))
    reply = {"type": "answer", "shards": [whole | change]}
    assert judge(expect(parse_id(negated)), reply, REFERENCE.describe()).verdict == verdict
