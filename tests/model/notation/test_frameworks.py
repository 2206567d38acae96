"""The readers against the frameworks' printers, and the writers against their parsers."""

import json
import math
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import refshard as rs


def random_case(rng, most_axes_a_dim, uneven):
    sizes = [rng.choice([1, 2, 2, 3, 4]) for _ in range(rng.randint(1, 4))]
    while math.prod(sizes) > 24:
        sizes.pop()
    names = rng.sample(["x", "y", "data", "model", "fsdp_2"], len(sizes))
    ids = list(range(math.prod(sizes)))
    if rng.random() < 0.5:
        rng.shuffle(ids)
    spec = [[] for _ in range(rng.randint(1, 3))]
    for name in names if uneven else rng.sample(names, len(names)):
        if rng.random() < 0.7 and len(entry := rng.choice(spec)) < most_axes_a_dim:
            entry.append(name)
    tiles = [math.prod(sizes[names.index(name)] for name in entry) for entry in spec]
    shape = [rng.randint(1, 11) if uneven else count * rng.randint(1, 2) for count in tiles]
    return {"ids": np.reshape(ids, sizes).tolist(), "names": names, "spec": spec, "shape": shape}


def boxes_of(layout):
    boxes = np.stack([layout.starts, layout.stops], axis=-1).tolist()
    return {
        str(device): box if all(low < high for low, high in box) else None
        for device, box in zip(layout.device_ids.tolist(), boxes, strict=True)
    }


def check(python, framework, count, notations, most_axes_a_dim=4):
    rng, cases, meshes, expected = random.Random(7), [], [], []
    for number in range(count):
        uneven = framework == "torch" and number % 2
        case = random_case(rng, most_axes_a_dim, uneven)
        meshes.append(rs.Mesh(case["ids"], case["names"]))
        source = rs.NamedSharding(meshes[-1], rs.P(*case["spec"]))
        expected.append(boxes_of(source.layout(case["shape"], "nested")))
        if uneven:
            source = rs.device_put(np.zeros(case["shape"]), source, uneven="nested")
        written = {to: rs.convert(source, to, shape=case["shape"]).text for to in notations}
        cases.append(case | {"written": written})

    script = Path(__file__).with_name("framework_side.py")
    run = subprocess.run(
        [python, script, framework], input=json.dumps(cases), capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr[-3000:]
    answers = json.loads(run.stdout.splitlines()[-1])
    for case, mesh, boxes, answer in zip(cases, meshes, expected, answers, strict=True):
        assert answer["boxes"] in (boxes, None), case
        for notation, read in answer["read"].items():
            assert read == boxes, case["written"][notation]
        texts = [(text, mesh) for text in answer["on_mesh"]]
        for text, on in texts + [(text, None) for text in answer["alone"]]:
            assert boxes_of(rs.parse(text, on).layout(case["shape"])) == boxes, text
    assert any(answer["boxes"] for answer in answers)


JAX_NOTATIONS = ("jax", "hlo", "hlo-mesh", "sdy")


def test_jax():
    check(sys.executable, "jax", 500, JAX_NOTATIONS)


@pytest.mark.environments
@pytest.mark.parametrize("version", ["0.6.2", "0.12.1"])
def test_other_jax_releases(interpreter, version):
    check(interpreter(f"jax-{version}"), "jax", 300, (*JAX_NOTATIONS, "pmap"))


@pytest.mark.environments
def test_tensorflow(interpreter):
    check(interpreter("tensorflow"), "tensorflow", 500, ["tensorflow"], most_axes_a_dim=1)


@pytest.mark.environments
def test_torch(interpreter):
    check(interpreter("torch"), "torch", 500, ["torch"])


def factorised(rng, count):
    sizes = []
    while count > 1:
        sizes.append(rng.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= sizes[-1]
    return sizes


@pytest.mark.rule("PARSE-5")
def test_any_iota_is_read_as_xla_lists_it():
    """PARSE-5, also where the tiles follow no mesh."""
    from jax._src.lib import xla_client

    rng = random.Random(3)
    for _ in range(1000):
        count = rng.choice([6, 8, 12, 16, 36, 60])
        tiles, sizes = factorised(rng, count), factorised(rng, count)
        order = rng.sample(range(len(sizes)), len(sizes))
        theirs = xla_client.HloSharding.iota_tile(tiles, sizes, order)
        devices = np.array(theirs.tile_assignment_devices())
        mesh = rng.choice([None, "x".join(map(str, factorised(rng, count)))])
        listed = f"{{devices={tiles}{','.join(map(str, devices))}}}"
        for text in (str(theirs), listed):
            layout = rs.parse(text, mesh).layout(tiles)
            assert layout.starts[devices].tolist() == list(map(list, np.ndindex(*tiles))), text
        back = xla_client.HloSharding.from_string(rs.convert(listed, "hlo", mesh).text)
        assert back.tile_assignment_devices() == devices.tolist()


@pytest.mark.parametrize("form", ["stablehlo", "hlo", "compiled"])
def test_real_dumps(form):
    import jax
    from jax.sharding import AxisType, NamedSharding
    from jax.sharding import PartitionSpec as P

    mesh = jax.make_mesh((4, 2), ("x", "y"), axis_types=(AxisType.Auto,) * 2)
    function = jax.jit(lambda a: a * 2, in_shardings=NamedSharding(mesh, P("y", None, "x")))
    lowered = function.lower(np.ones((6, 3, 8), np.float32))
    text = lowered.compile().as_text() if form == "compiled" else lowered.as_text(form)
    first = rs.explain(text).shardings[0]
    ours = rs.NamedSharding(rs.make_mesh((4, 2), ("x", "y")), rs.P("y", None, "x"))
    assert first.layout() == ours.layout((6, 3, 8))
    assert first.dtype == "float32"
