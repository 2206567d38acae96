"""The oracle: how quickly it starts, and that its time is linear in the text."""

import contextlib
import json
import os
import subprocess
import sys

import pytest

import refshard as rs

TILES = "{devices=[4,1,2]<=[2,4]T(1,0) last_tile_dim_replicate}"


def test_explain_starts(compare, tmp_path):
    # Bytecode is cached, as it is for an installed package; the first runs fill the cache.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(tmp_path)}

    def python(*arguments):
        command = [sys.executable, *arguments]
        subprocess.run(command, env=environment, check=True, capture_output=True)
        return lambda: subprocess.run(command, env=environment, check=True, capture_output=True)

    explain = python("-m", "refshard_cli", "explain", TILES, "--shape", "8x16")
    compare(explain, compare.peer("import numpy", python("-c", "import numpy"), within=3))


def dump(count):
    line = '  %v{0} = f32[8,{0}]{{1,0}} add(%a, %b), sharding={1}, metadata={{op_name="f/add"}}\n'
    return "HloModule m\n" + "".join(line.format(number, TILES) for number in range(count))


TEXTS = {
    "dump": dump,
    "device list": lambda n: f"{{devices=[{n * 20}]{','.join(map(str, range(n * 20)))}}}",
    "tuple": lambda n: "{" + ", ".join([TILES] * n) + "}",
    "faults": lambda n: "{devices=[ " * n,
    "quotes": lambda n: "DTensor(a='" + "\\'a\\b" * n * 10,
    "brackets": lambda n: "{ [(" * n * 10,
}


@pytest.mark.parametrize("kind", TEXTS)
def test_parse_is_linear(compare, kind):
    def parse(text):
        with contextlib.suppress(rs.ShardingError):
            return rs.parse(text)

    short, long = TEXTS[kind](200), TEXTS[kind](2000)
    tenths = compare.peer("ten tenths", lambda: [parse(short) for _ in range(10)], within=1.2)
    compare(lambda: parse(long), tenths, rounds=5)


def test_explain_50_000_devices(compare):
    spec, mesh, shape = "P(('a', 'b'), 'c')", "a=50,b=10,c=25,d=4", (5000, 1000)
    parsed = rs.parse(spec, mesh)
    layout = compare.peer("its layout", lambda: parsed.layout(shape))
    compare(lambda: rs.explain(spec, mesh, shape).text(), layout)


def test_memory_of_1000_tensors_on_8192_devices(compare, tmp_path):
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(tmp_path)}

    def command(count, mesh):
        # Every tensor has a shape of its own, so that none shares the work of another.
        header, size = {}, 0
        for number in range(count):
            shape, start = [64 * (number + 1), 128], size
            size += shape[0] * shape[1]
            header[f"layers.{number}.w"] = {
                "dtype": "I8",
                "shape": shape,
                "data_offsets": [start, size],
            }
        text, path = json.dumps(header).encode(), tmp_path / f"{count}.safetensors"
        with path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.truncate(8 + len(text) + size)  # sparse: it takes no room
        words = [sys.executable, "-m", "refshard_cli", "memory", path, "--mesh", mesh]
        words += ["--rules", tmp_path / "rules.json"]
        subprocess.run(words, env=environment, check=True, capture_output=True)
        return lambda: subprocess.run(words, env=environment, check=True, capture_output=True)

    (tmp_path / "rules.json").write_text('[["w", ["fsdp", "tp"]]]')
    start_up = compare.peer("one tensor on one device", command(1, "fsdp=1,tp=1"), within=3)
    compare(command(1000, "fsdp=64,tp=128"), start_up, rounds=5)
