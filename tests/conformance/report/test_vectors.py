"""Vectors are read here as another implementation would read them: JSON and base64 alone."""

import base64
import json
import math
import struct

import jsonschema
import pytest

from command import refshard
from refshard_conformance import write_vectors


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    out = tmp_path_factory.mktemp("vectors")
    done = refshard("vectors", "--out", out, "--profile", "smoke", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == read(out / "index.json")
    return out


def read(path):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(path.read_text(), parse_constant=refuse)


@pytest.mark.slow
def test_every_file_meets_the_schema(directory):
    validator = jsonschema.Draft202012Validator(read(directory / "schema.json"))
    for name, count in read(directory / "index.json")["files"].items():
        document = read(directory / name)
        validator.validate(document)
        assert len(document["cases"]) == count
    del document["cases"][0]["expected"]["outcome"]
    assert not validator.is_valid(document)


def test_the_layout_rules_alone_give_the_placement_vectors(directory):
    checked = 0
    for case in read(directory / "cases" / "placement.json")["cases"]:
        (mesh,), (given,) = case["question"]["meshes"], case["question"]["inputs"]
        spec, shape = given["sharding"]["spec"], given["value"]["shape"]
        if given["value"]["dtype"] != "float32" or len(spec) != 1 or len(shape) != 1:
            continue
        data, sizes = base64.b64decode(given["value"]["data"]), mesh["sizes"]
        for position, shard in enumerate(case["expected"]["shards"]):
            tile, ways = 0, 1
            for axis in map(mesh["names"].index, spec[0]):
                tile = tile * sizes[axis] + position // math.prod(sizes[axis + 1 :]) % sizes[axis]
                ways *= sizes[axis]
            start, stop = tile * shape[0] // ways, (tile + 1) * shape[0] // ways
            assert (shard["device"], shard["index"]) == (mesh["devices"][position], [[start, stop]])
            assert base64.b64decode(shard["data"]["data"]) == data[4 * start : 4 * stop]
            checked += 1
    assert checked > 50


def test_free_terms_and_refusals_are_spelled_out(tmp_path):
    ids = ("case/x=2:e/s32[2]@P(_,unreduced=(x))", "case/x=2/s32[3]@P(x)")
    assert refshard("vectors", "--out", tmp_path, *(f"--select={i}" for i in ids)).returncode == 0
    pending, uneven = read(tmp_path / "cases" / "case.json")["cases"]
    expected = pending["expected"]
    assert (expected["outcome"], expected["groups"]) == ("result-or-refusal", [[0, 1]])
    assert struct.unpack("<2i", base64.b64decode(expected["value"]["data"])) == (1, 2)
    assert all("data" not in shard for shard in expected["shards"])
    assert (uneven["rule"], uneven["expected"]) == ("LAYOUT-5", {"outcome": "refusal"})


def test_other_files_are_never_overwritten(tmp_path):
    for name in ("index.json", "schema.json"):
        (tmp_path / name).write_text("{}")
    done = refshard("vectors", "--out", tmp_path)
    assert done.returncode == 2
    assert (tmp_path / "index.json").read_text() == "{}"


def test_earlier_vectors_leave_no_stale_file(tmp_path):
    write_vectors(tmp_path, select=["old/x=2/s32[2]@P(x)"])
    (tmp_path / "cases" / "mine.json").touch()
    write_vectors(tmp_path, select=["new/x=2/s32[2]@P(x)"])
    assert sorted(path.stem for path in (tmp_path / "cases").iterdir()) == ["mine", "new"]
