"""`explain`, `convert` and `plan`: the functions, the pictures and the commands."""

import io
import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import refshard as rs
from command import refshard
from refshard_cli.main import main

DUMP = Path(__file__).parents[1] / "notation" / "sample.mlir"
WARNING = (
    "W0102 spmd_partitioner.cc:1] [SPMD] Involuntary full rematerialization. The compiler cannot "
    "go from sharding {devices=[4,1]<=[4]} to {devices=[1,4]<=[4]} efficiently for HLO operation "
    "%copy.7 = bf16[3,8]{1,0} copy(%p), sharding={devices=[4,1]<=[4]}. As the last resort, ..."
)


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments, stdin=b"", status=0):
        monkeypatch.setattr(sys, "argv", ["refshard", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        assert stop.value.code == status, printed.err
        return printed.err if status else printed.out

    for variable in ("NO_COLOR", "FORCE_COLOR", "COLUMNS"):
        monkeypatch.delenv(variable, raising=False)
    return run


def svg_texts(svg):
    return [node.text for node in ElementTree.fromstring(svg).iter() if node.tag.endswith("text")]


def test_sizes_and_padding(command):
    text = "{devices=[4,1,2]<=[8] last_tile_dim_replicate}"
    flags = "--mesh", "x:4 y:2", "--shape", "(10, 6)", "--dtype", "bf16", "--device", 7
    answer = json.loads(command("explain", text, *flags, "--json"))
    assert answer["schema"] == 1
    assert (answer["shard_shape"], answer["bytes_per_device"]) == ([3, 6], 36)
    assert answer["padding"] == [2, 0]
    assert answer["replicated"] == {"size": 2, "axes": ["y"]}
    box = {"start": [9, 0], "stop": [10, 6]}
    assert answer["device"] == {"id": 7, **box, "term": 0, "bytes": 12, "replicas": [6]}
    words = command("explain", text, *flags)
    assert "split 4 ways over x: 10 into 3, 3, 3, 1" in words
    assert "9:10 │ *6,7  │" in words


def test_manual_devices_are_not_called_replicas():
    answer = rs.explain("f32[2,2]{V:x}", "x=2,y=3", device=4)
    assert answer.to_json()["device"]["replicas"] == [3, 5]
    assert "2 separate arrays over x" in str(answer)
    with pytest.raises(rs.ShardingError, match="manual axes would be lost"):
        rs.convert(answer.sharding, "torch")
    with pytest.raises(rs.ShardingError, match="separate arrays"):
        rs.explain_reshard(answer.sharding, "P()")


@pytest.mark.parametrize("width", [32, 60, 120])
def test_many_devices_fit_any_terminal(width):
    spec, mesh = "P('a', 'b', 'c')", "a=10,b=50,c=25,d=4"
    answer = rs.explain(spec, mesh, "10x50x25", "f32", device=31234)
    lines = answer.text(width).splitlines()
    assert len(lines) < 110
    assert max(map(len, lines)) <= width
    assert any("*31232" in line for line in lines)
    assert len(answer.svg()) < 50_000


def test_the_picture_has_every_block_of_a_high_rank():
    svg = rs.explain("{devices=[2,1,2,1,2]<=[2,2,2]T(2,1,0)}", shape="2x3x4x5x6").svg()
    assert [text for text in svg_texts(svg) if text.isdigit()] == list("04261537")


def test_notebooks_get_pictures():
    sharding = rs.NamedSharding(rs.make_mesh((2, 2), ("x", "y")), rs.P("y", unreduced={"x"}))
    parsed = rs.parse(repr(sharding))
    for thing in (sharding, sharding.layout((4,)), parsed, rs.explain(sharding)):
        assert {"0 + 2", "1 + 3"} <= set(svg_texts(thing._repr_svg_()))
    assert rs.parse("{replicated}")._repr_svg_() is None


def test_the_picture_can_go_to_a_pipe(command):
    assert {"0", "1"} <= set(svg_texts(command("explain", "{devices=[2]<=[2]}", "--svg", "-")))


def test_a_move_that_torch_prints_is_planned():
    moves = [rs.explain_reshard(text, None, "4", "8") for text in ("S(0) -> R", "R->S(0)")]
    assert [move.plan.total_bytes for move in moves] == [96, 0]


def test_names_stay_text(command, tmp_path):
    text = "NamedSharding(mesh=Mesh('<b>&\x07\x1b]0;': 2), spec=P('<b>&\x07\x1b]0;'))"
    printed = command("explain", text, "--svg", tmp_path / "a.svg")
    printed += command("convert", text, "--to", "torch")
    assert "\x1b" not in printed
    assert "\x07" not in printed
    assert any("<b>&" in line for line in svg_texts((tmp_path / "a.svg").read_text()))


def test_colour_is_for_terminals_that_want_it(command, monkeypatch):
    arguments = "explain", "{devices=[2]<=[2]}"
    assert "\x1b[" not in command(*arguments)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b[" in command(*arguments)
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b[" not in command(*arguments)


def test_an_array_is_explained_with_its_own_cut():
    sharding = rs.NamedSharding(rs.make_mesh((2, 4), ("x", "y")), rs.P(("x", "y")))
    for uneven in ("pad", "nested"):
        array = rs.device_put(np.zeros(10, np.int16), sharding, uneven=uneven)
        answer = rs.explain(array)
        assert (answer.layout, answer.bytes_per_device) == (array.layout, 4)


def test_a_listing_takes_the_uneven_policy_that_is_given(command):
    values = json.loads(command("explain", DUMP, "--uneven", "nested", "--json"))["values"]
    assert {value["uneven"] for value in values} == {"nested"}


def test_a_dump_lists_its_values(command):
    values = json.loads(command("explain", DUMP, "--json"))["values"]
    assert [(v["name"], v["line"], v["shard_shape"], v["manual"]["size"]) for v in values] == [
        ("@main %arg0", 3, [8, 32], 1),
        ("@main %arg2", 3, [32, 16], 1),
        ("@main result", 3, [8, 16], 1),
        ("%0", 4, [8, 64], 1),
        ("%1 operand", 5, [8, 64], 1),
        ("%1 result", 5, [8, 16], 1),
        ("%2", 6, [8, 16], 2),
        ("%3", 9, [8, 32], 1),
    ]
    one = command("explain", "-", "--value", "%arg2", stdin=DUMP.read_text().encode("utf-16"))
    assert "bfloat16[32,16], 1 KiB on each device" in one
    assert rs.explain(DUMP.read_text(), shape="4x8", value="%arg2").shard_shape == (4, 2)


def test_a_fault_in_a_dump_hides_no_other_value():
    listing = rs.explain(DUMP.read_text().replace('{"data", ?}', '{"data"; ?}'))
    assert len(listing.shardings) == 7
    assert "line 4" in listing.problems[0]
    assert "not read" in str(listing)


@pytest.mark.rule("PARSE-4")
def test_the_warning_shows_one_shard(command):
    plan = json.loads(command("plan", WARNING, "--json"))
    assert (plan["shape"], plan["dtype"]) == ([12, 8], "bfloat16")
    assert plan["bytes_received"] == [36] * 4
    assert plan["collective"]["kind"] == "all_to_all"
    assert sum(transfer["nbytes"] for transfer in plan["transfers"]) == plan["total_bytes"]
    assert "moves 576 B, 4.0 times as much" in command("plan", WARNING)
    assert rs.explain_reshard(WARNING, shape="10x8").plan.source.shape == (10, 8)
    assert "give a shape" in command("plan", WARNING.partition(" efficiently")[0], status=2)
    assert rs.parse(WARNING.partition("efficiently")[2]).shape == (12, 8)
    gather = WARNING.replace("{devices=[1,4]<=[4]}", "{replicated}")
    assert rs.explain_reshard(gather).plan.total_bytes == 576


def test_a_log_of_several_warnings():
    log = "\n".join([WARNING, "step 1 done", WARNING.replace("[3,8]", "[5,4]")])
    found = [(each.name, each.line, each.shape) for each in rs.parse(log)]
    assert found == [
        ("from", 1, (12, 8)),
        ("to", 1, (12, 8)),
        ("from", 3, (20, 4)),
        ("to", 3, (20, 4)),
    ]


def test_plans_across_notations_and_meshes(command):
    arguments = "f32[8@x]", "(Shard(0),)", "--mesh", "x=2", "--to-mesh", "4", "--device", 1
    plan = json.loads(command("plan", *arguments, "--json"))
    assert plan["bytes_received"] == [0, 8, 8, 8]
    assert [(t["sender"], t["receiver"]) for t in plan["transfers"]] == [(0, 1), (1, 2), (1, 3)]
    borrowed = rs.explain_reshard("{mesh['x'=4], [{'x'}]}", "P()", shape="4", dtype="i8")
    assert borrowed.plan.bytes_received.tolist() == [3] * 4


def test_conversions(command):
    flags = "--mesh", "x=2,y=4"
    assert command("convert", "P(('y','x'))", "--to", "hlo", *flags) == (
        "{devices=[8]<=[2,4]T(1,0)}\n"
    )
    answer = json.loads(command("convert", "{devices=[4,2]<=[8]}", "--to", "sdy", *flags, "--json"))
    assert answer["text"].endswith('<@mesh, [{"x", "y":(1)2}, {"y":(2)2}]>')
    notes = rs.convert('<@m, [{"x", ?}p1]>', "torch", "x=2", "4").notes
    assert ["open" in notes[0], "priorities" in notes[1]] == [True, True]
    leaves = "{{mesh['x'=2], [{'x'}]}, {mesh['y'=3], [{}, {'y'}]}}"
    for to in ("hlo", "sdy", "jax"):
        assert [leaf.mesh.size for leaf in rs.parse(rs.convert(leaves, to).text)] == [2, 3]


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["explain", "missing/dump.txt"], "no file"),
        (["explain", "my dump.txt"], "no file"),
        (["explain", "."], "directory"),
        (["plan", "{maximal device=1}", "{replicated}", "--shape", "4"], "how many devices"),
        (["convert", "P('x')", "--mesh", "x=4", "--shape", "10", "--to", "hlo"], "of 4 [LAYOUT-5]"),
        (["explain", "-"], "no text"),
        (["explain"], "Missing"),
        (["explain", "NamedSharding(mesh=Mesh('x': two), spec=P())"], "column 30"),
        (["explain", "{manual}", "--devise", "1"], "--devise"),
        (["explain", "{manual}", "--device", "one"], "--device"),
        (["explain", "{devices=[2]<=[2]}", "--device", "5"], "devices are 0,1"),
        (["explain", "{devices=[2]<=[2]}", "--uneven", "x"], "'pad'"),
        (["explain", "{{devices=[2]<=[2]}, {replicated}}", "--uneven", "x"], "'pad'"),
        (["explain", "P('x')", "--mesh", "x=two"], "x=2,y=4"),
        (["explain", DUMP, "--svg", "unwritten.svg"], "--value"),
        (["explain", DUMP, "--value", "0", "--svg", DUMP], "overwrite"),
        (["explain", DUMP, "--value", "%9"], "from 0 to 7"),
        (["convert", "{manual}", "--to", "onnx"], "one of jax"),
        (["convert", "P(avg)", "--to", "jax", "--mesh", "2"], "pending mean would be lost"),
        (["convert", "S(0)S(0)", "--to", "hlo", "--mesh", "2x4", "--shape", "10"], "uneven cut"),
        (["plan", "{devices=[2]<=[2]}"], "two shardings"),
        (["plan", "f32[4@x]", "f32[8]", "--mesh", "x=2"], "shapes differ"),
    ],
)
def test_bad_input_gives_one_message(command, arguments, says):
    assert says in command(*arguments, status=2)


def test_explain_loads_little_and_writes_to_any_encoding():
    arguments = ["-X", "importtime", "-m", "refshard_cli", "explain", "{devices=[2]<=[2]}"]
    run = subprocess.run(
        [sys.executable, *arguments],
        capture_output=True,
        text=True,
        env={"PYTHONIOENCODING": "ascii", "PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert "|   0    |   1    |" in run.stdout
    loaded = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "numpy" in loaded
    assert not loaded & {
        "rich",
        "jinja2",
        "ml_dtypes",
        "refshard_conformance",
    }


def test_an_ascii_locale_reads_and_prints_any_text():
    plain = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = refshard("explain", "P(“é”)", "--mesh", "é=2", "--shape", "8\u00d74", **plain)
    assert (done.returncode, done.stderr) == (0, "")
    assert "split 2 ways over \\xe9: 8 into tiles of 4" in done.stdout


def test_closed_streams_give_no_traceback(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["refshard", "explain", "-"])
    monkeypatch.setattr(sys, "stdin", None)
    monkeypatch.setattr(sys, "stdout", None)
    with pytest.raises(SystemExit) as stop:
        main()
    sys.stdin.close()
    sys.stdout.close()
    assert stop.value.code == 2 and "there is no text" in capsys.readouterr().err


def test_plan_lists_every_transfer_of_a_late_device(command):
    move = "P('x')", "P(None, 'x')", "--mesh", "x=512", "--shape", "512x512"
    plan = json.loads(command("plan", *move, "--device", 511, "--transfers", 10**30, "--json"))
    assert plan["transfers_complete"] and len(plan["transfers"]) == 2 * 511


def test_close_byte_counts_are_shown_apart():
    answer = rs.explain_reshard("P('x')", "P()", "x=2", (1_000_001,), "int8", uneven="pad")
    assert "from 500,000 B to 500,001 B" in answer.text()


def test_a_mesh_printed_beside_a_sharding_gives_its_devices():
    mesh = "Mesh(device_ids=array([[3, 1], [0, 2]]), axis_names=('x', 'y'))"
    sharding = "NamedSharding(mesh=Mesh('x': 2, 'y': 2), spec=P('x'))"
    layout = rs.parse(f"{mesh}\n{sharding}").layout((2,))
    assert (layout.device_ids.tolist(), layout.starts.ravel().tolist()) == (
        [3, 1, 0, 2],
        [0, 0, 1, 1],
    )
    other = rs.parse(f"{mesh}\n{sharding.replace('y', 'z')}")
    assert other.layout((2,)).device_ids.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "text", ["Mesh('x': 4, 'y': 2) P('y')", "DeviceMesh((x=4, y=2), 'cpu', stride=(2, 1)) RS(0)"]
)
def test_a_mesh_beside_a_sharding_is_not_overruled_in_silence(text):
    assert rs.parse(text, "x=4,y=2").layout((8,)).shard_shape == (4,)
    with pytest.raises(rs.ShardingError, match="the text is for mesh x=4,y=2"):
        rs.parse(text, "x=2,y=4")


@pytest.mark.parametrize("label", ["mesh.", "Local ", "per-device ", "shards[0].data."])
def test_the_shape_of_something_else_is_not_the_arrays(label):
    assert rs.parse(f"{label}shape: (2, 4) P('x')", "x=2").shape is None
    assert rs.parse(f"{label}shape: (2, 4) P('x') full shape: (4, 4)", "x=2").shape == (4, 4)


def test_a_long_name_keeps_the_columns_of_a_listing_aligned():
    tree = {
        name: rs.P("x") for name in ("bias", "decoder.layers.0.attention.query_projection.kernel")
    }
    rows = rs.explain(tree, "x=2").text(160).splitlines()[1:3]
    assert rows[0].index("dim 0") == rows[1].index("dim 0")
