"""What was released keeps working: names, signatures, flags, case ids and protocol 1.

The JSON files here were written by the release itself. They may gain entries and never lose one.
"""

import hashlib
import json
import shlex
import sys
from pathlib import Path

import pytest

from refshard_conformance import Launch, Verdict, conform, write_vectors
from released import surface

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "surface.json").read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def broken_calls(old, new):
    """The ways in which a call that fitted the `old` parameters may not fit the `new` ones."""
    if old is None:
        return []
    by_name = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    faults = []
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            kept = kind in [each[1] for each in new]
        elif kind == "POSITIONAL_ONLY":
            kept = place < len(new) and new[place][1] in POSITIONAL
        else:
            new_place, new_kind, new_default = by_name.get(name, (None, None, None))
            callable_alike = new_kind in (kind, "POSITIONAL_OR_KEYWORD")
            in_place = kind == "KEYWORD_ONLY" or new_place == place
            kept = callable_alike and in_place and default in (None, new_default)
        if not kept:
            faults.append(f"{name} changed")
    old_names = [each[0] for each in old]
    for name, kind, default in new:
        if (
            name not in old_names
            and default is None
            and kind.endswith(("KEYWORD_ONLY", "OR_KEYWORD"))
        ):
            faults.append(f"{name} is newly required")
    return faults


def test_a_changed_signature_is_noticed():
    def old(a, b=1, *, c=2): ...
    def wider(a, b=1, d=0, *, c=2, e=0): ...
    def reordered(b=1, a=0, *, c=2): ...
    def stricter(a, b=1, *, c=3, e): ...

    before = surface.parameters(old)
    assert broken_calls(before, surface.parameters(wider)) == []
    assert broken_calls(before, surface.parameters(reordered)) == ["a changed", "b changed"]
    assert broken_calls(before, surface.parameters(stricter)) == [
        "c changed",
        "e is newly required",
    ]


def test_names_members_and_signatures_remain():
    now, faults = surface.names(), []
    assert RELEASED["names"].keys() - now.keys() == set()
    for name, old in RELEASED["names"].items():
        faults += [
            (name, each) for each in broken_calls(old["parameters"], now[name]["parameters"])
        ]
        for member, signature in old.get("members", {}).items():
            if member not in now[name]["members"]:
                faults.append((name, f"{member} is gone"))
            else:
                changes = broken_calls(signature, now[name]["members"][member])
                faults += [(f"{name}.{member}", each) for each in changes]
    assert faults == []


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_commands_keep_their_flags(command):
    assert set(RELEASED["commands"][command]) <= set(surface.flags(command))


def summary(vector):
    """What a case asks and what it must give, in short."""

    def digest(data):
        return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:12]

    expected = vector["expected"]
    right = [expected.get(name) for name in ("value", "shards", "facts")]
    return [expected["outcome"], digest(vector["question"]), digest(right)]


def test_case_ids_ask_the_same_and_expect_the_same(tmp_path):
    released = json.loads((HERE / "cases.json").read_text())
    index = write_vectors(tmp_path, select=list(released))
    files = (json.loads((tmp_path / name).read_text()) for name in index["files"])
    assert {each["id"]: summary(each) for file in files for each in file["cases"]} == released


def test_a_worker_of_protocol_1_gets_questions_that_it_can_read():
    command = shlex.join([sys.executable, str(HERE / "worker_1.py")])
    results = conform(Launch("protocol-1", launchers=[command]), profile="smoke").results
    unreadable = [each.id for each in results if "protocol 1 has no" in each.outcome.diagnosis]
    assert unreadable == []
    placements = [each.outcome.verdict for each in results if each.id.startswith("placement/")]
    assert Verdict.PASS in placements
    assert not any(verdict.is_failure for verdict in placements)
    assert any(each.outcome.signature == "placement-only" for each in results)
