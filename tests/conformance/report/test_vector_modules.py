"""Vectors with modules, read back as a partitioner's author would: JSON, base64 and jaxlib."""

import base64
import json
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest

from command import refshard
from refshard_conformance._expect.steps import step_parameters
from refshard_conformance._report.vectors_schema import vectors_schema

FAMILIES = (
    "op-add",
    "op-dot_general",
    "op-reduce_sum",
    "op-concatenate",
    "op-rev",
    "op-pad",
    "op-slice",
    "op-transpose",
    "all_gather",
    "psum",
    "all_to_all",
)
RUNNER = Path(__file__).with_name("run_vectors_with_jaxlib.py")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    out = tmp_path_factory.mktemp("vectors")
    selected = [word for family in FAMILIES for word in ("--select", family)]
    done = refshard("vectors", "--out", out, "--profile", "smoke", "--stablehlo", *selected)
    assert done.returncode == 0, done.stderr
    return out


def run_with_jaxlib(*files):
    done = subprocess.run([sys.executable, RUNNER, *files], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_jaxlib_alone_gives_every_device_its_expected_output(directory, tmp_path):
    counts = json.loads((directory / "index.json").read_text())["stablehlo"]
    assert counts["modules"] == counts["compiled"] >= 10

    # One more file, in which one bit of the last device's expected output is flipped.
    document = json.loads((directory / "cases" / "op-add.json").read_text())
    case = next(
        each
        for each in document["cases"]
        if "module" in each and each["module"]["outputs"][0]["shards"][-1]["data"]["data"]
    )
    array = case["module"]["outputs"][0]["shards"][-1]["data"]
    data = base64.b64decode(array["data"])
    array["data"] = base64.b64encode(data[:-1] + bytes([data[-1] ^ 1])).decode()
    (tmp_path / "spoilt.json").write_text(json.dumps({"cases": [{**case, "id": "spoilt"}]}))

    verdicts = run_with_jaxlib(*directory.glob("cases/*.json"), tmp_path / "spoilt.json")
    assert len(verdicts) == counts["modules"] + 1
    assert [name for name, right in verdicts.items() if not right] == ["spoilt"]


def test_they_meet_the_schema_and_name_no_path(directory):
    validator = jsonschema.Draft202012Validator(json.loads((directory / "schema.json").read_text()))
    for path in directory.glob("cases/*.json"):
        validator.validate(json.loads(path.read_text()))
        assert ".py" not in path.read_text()


def test_the_schema_types_the_parameters_of_every_step():
    schema = vectors_schema()
    jsonschema.Draft202012Validator.check_schema(schema)
    assert all(f"params-of-{op}" in schema["$defs"] for op in step_parameters())
    steps = jsonschema.Draft202012Validator({"$defs": schema["$defs"], "$ref": "#/$defs/steps"})

    def is_valid(op, **params):
        return steps.is_valid([{"op": op, "args": [0], "params": params}])

    assert is_valid("pad", padding_value={"float": "nan"}, padding_config=[[0, 1, 0]])
    assert not is_valid("pad", padding_value=0, padding_config=[[0, 1]])
    assert not is_valid("pad", padding_value="0", padding_config=[[0, 1, 0]])
    assert not is_valid("pad", padding_value=0)
    assert not is_valid("neg", axis=0)
    assert not is_valid("no_such_op")
    inner = [{"op": "psum", "args": [0], "params": {"axes": "x"}}]
    assert not is_valid("fori_loop", count=1, body={"body": inner})
