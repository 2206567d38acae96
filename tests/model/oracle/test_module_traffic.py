"""The traffic of whole modules. The texts are written by hand, in the forms that XLA prints."""

import gzip
import json
import sys
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import refshard as rs
from refshard import Bounds
from refshard_cli.main import main

ALL = "channel_id=1, replica_groups={{0,1,2,3}}, use_global_device_ids=true"
GATHER = f"g = f32[8]{{0}} all-gather(%p), {ALL}, dimensions={{0}}"  # brings 24 bytes
REDUCE = f"r = f32[8]{{0}} all-reduce(%p), {ALL}, to_apply=%add"  # brings 48 bytes
PAIRS = "{{0,1},{1,2}}"


def computation(name, *lines):
    """The last line is the root, and %p the first parameter."""
    *others, root = "p = f32[2]{0} parameter(0)", *lines
    body = "".join(f"  %{line}\n" for line in others) + f"  ROOT %{root}\n"
    return f"%{name} (p: f32[2]) -> f32[2] {{\n{body}}}\n\n"


def module(*lines, before="", header=", num_partitions=4"):
    return f"HloModule m, is_scheduled=true{header}\n\n{before}ENTRY {computation('main', *lines)}"


def loop(body, trips=None, condition="test"):
    known = f', backend_config={{"known_trip_count":{{"n":"{trips}"}}}}'
    line = f"w = (f32[2]) while(%p), condition=%{condition}, body=%{body}"
    return line if trips is None else line + known


TEST = computation("test", "go = pred[] custom-call(%p)")
ENDLESS = module(REDUCE, loop("body"), before=TEST + computation("body", GATHER))


def patterns(text):
    return [waste.pattern for each in rs.module_traffic(text).collectives for waste in each.waste]


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    def run(*arguments, status=0, **files):
        monkeypatch.chdir(tmp_path)
        for name, text in files.items():
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(sys, "argv", ["refshard", *arguments])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capsys.readouterr()
        assert ended.value.code == status, printed
        return printed.out + printed.err

    return run


def test_a_scanned_flax_transformer_moves_what_a_count_by_hand_gives():
    import scanned_transformer as model

    traffic = rs.module_traffic(model.compiled_step(), "data=2,model=4")
    # Attention and the MLP each sum an f32[2,8,32] over the 4 devices of `model`, forwards and
    # backwards. A ring brings each device 2 * 3/4 of it.
    over_model = 3 * 4 * (2 * 8 * 32 * 4) * 2 * 3 // 4
    # A device has a quarter of a layer's four matrices. Their gradients, and the loss, are summed
    # over the 2 devices of `data`, which brings 2 * 1/2 of them.
    over_data = 3 * (32 * 96 + 32 * 32 + 32 * 128 + 128 * 32) // 4 * 4 + 4
    assert traffic.total_bytes == over_model + over_data == 73_732
    assert {axes: amount.exact for axes, amount in traffic.by_axes.items()} == {
        "model": over_model,
        "data": over_data,
    }
    assert {each.file for each in traffic.collectives} == {model.__file__}  # and not Flax's own
    assert not any(each.waste for each in traffic.collectives)


def test_real_nested_scans_and_waste():
    mesh = Mesh(np.array(jax.devices())[::-1].reshape(2, 4), ("a", "b"))

    def on_device(x):
        def inner(x, _):
            whole = jax.lax.psum(jnp.tile(x, 4) ** 2, "b")
            return jax.lax.dynamic_slice_in_dim(whole, 8 * jax.lax.axis_index("b"), 8), None

        return jax.lax.scan(lambda x, _: jax.lax.scan(inner, x, length=5), x, length=3)[0]

    step = jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=P("b"), out_specs=P("b")))
    lowered = step.lower(
        jax.ShapeDtypeStruct((32,), "float32", sharding=NamedSharding(mesh, P("b")))
    )
    text = lowered.compile().as_text()
    for dump in (lowered.compile(), text.replace("known_trip_count", "unread")):
        traffic = rs.module_traffic(dump, repr(mesh))
        (found,) = traffic.collectives
        assert (found.runs.exact, found.axes, traffic.total_bytes) == (15, ("b",), 15 * 192)
        assert [waste.pattern for waste in found.waste] == ["reduce-then-slice"]
    for early in (lowered, lowered.as_text("hlo")):
        with pytest.raises(rs.ShardingError, match=r"before partitioning.*compile\(\)"):
            rs.module_traffic(early)


WRAPPED = computation("wrapped", GATHER)
SPREAD = "".join(
    computation(name, GATHER, f'c = f32[8] custom-call(%g), custom_call_target="{target}"')
    for name, target in [
        ("fused_computation.1", "AsyncCollectiveStart"),
        ("async_collective_fusion.2", "Other"),
        ("fused_computation.3", "AsyncCollectiveDone"),
    ]
)


@pytest.mark.rule("TRAFFIC-2")
@pytest.mark.parametrize(
    ("lines", "before", "kind", "limits"),
    [
        (
            [
                f"s = ((f32[2], s8[1]), (f32[8], s8[4])) all-gather-start(%p, %q), {ALL}",
                "d = (f32[8], s8[4]) all-gather-done(%s)",
            ],
            "",
            "all-gather",
            (27, 27),
        ),
        ([f"s = (f32[8], f32[8]) all-reduce-start(%p, %q), {ALL}"], "", "all-reduce", (96, 96)),
        (
            [f"s = ((f32[8]), f32[2]) reduce-scatter-start(%p), {ALL}"],
            "",
            "reduce-scatter",
            (24, 24),
        ),
        (
            [
                "s = ((f32[2]), f32[8]) async-start(%p), calls=%wrapped",
                "u = ((f32[2]), f32[8]) async-update(%s), calls=%wrapped",
                "d = f32[8] async-done(%u), calls=%wrapped",
            ],
            WRAPPED,
            "all-gather",
            (24, 24),
        ),
        (
            [
                "s = f32[8] fusion(%p), kind=kCustom, calls=%fused_computation.1",
                "m = f32[8] fusion(%s), kind=kOutput, calls=%async_collective_fusion.2",
                "d = f32[8] fusion(%m), kind=kCustom, calls=%fused_computation.3",
            ],
            SPREAD,
            "all-gather",
            (24, 24),
        ),
        (
            [
                "f = f32[2]{0:T(128)S(1)} fusion(f32[8]{0:T(8,128)(2,1)} %p), kind=kCustom, "
                "calls=%all-reduce-scatter.1"
            ],
            computation("all-reduce-scatter.1", REDUCE, "s = f32[2] dynamic-slice(%r, %i)"),
            "reduce-scatter",
            (24, 24),
        ),
        (
            [
                f"{name} = (f32[8], u32[], token[]) {name}(%p), channel_id=1, "
                f'frontend_attributes={{_xla_send_recv_source_target_pairs="{PAIRS}"}}'
                for name in ("send", "recv")
            ]
            + ["h = (f32[8], u32[], token[]) recv(%p), channel_id=2, is_host_transfer=true"],
            "",
            "recv",
            (16, 16),
        ),
        (["r = (f32[8], u32[], token[]) recv(%p), channel_id=1"], "", "recv", (0, 32)),
        ([f"b = f32[8] collective-broadcast(%p), {ALL}"], "", "collective-broadcast", (24, 24)),
        ([f"r = f32[8] ragged-all-to-all(%p, %q), {ALL}"], "", "ragged-all-to-all", (0, 32)),
        ([f"r = f32[<=8] all-reduce(%p), {ALL}"], "", "all-reduce", (0, 48)),
        ([f"r = f32[8] collective-novelty(%p), {ALL}"], "", "collective-novelty", (0, None)),
        (
            ['k = f32[8] custom-call(%p), backend_config={"has_communication":true}'],
            "",
            "custom-call",
            (0, None),
        ),
    ],
)
def test_each_form_counts_once(lines, before, kind, limits):
    traffic = rs.module_traffic(module(*lines, before=before))
    assert [each.kind for each in traffic.collectives] == [kind]
    assert traffic.total == Bounds(*limits)


@pytest.mark.parametrize(
    ("attributes", "groups"),
    [
        ("all-reduce(%p), replica_groups={{0,1}}", ((0, 2), (1, 3))),
        ("all-reduce(%p), channel_id=1, replica_groups={{0},{1}}", ((0, 1), (2, 3))),
        ("all-to-all(%p), channel_id=1, replica_groups={{1,0}}", ((1, 0), (3, 2))),
        (f"all-reduce(%p), {ALL}", ((0, 1, 2, 3),)),
    ],
)
def test_groups_of_replicas_and_partitions(attributes, groups):
    text = module(f"c = f32[8] {attributes}", header=", replica_count=2, num_partitions=2")
    assert rs.module_traffic(text).collectives[0].groups == groups


@pytest.mark.parametrize(
    ("groups", "mesh", "over"),
    [
        ("{{0,2},{1,3}}", "x=2,y=2", "x"),
        ("[2,2]<=[4]", "x=2,one=1,y=2", "y"),
        ("{}", "x=2,y=2", "x,y"),
        ("[2,2]<=[4]", "x=4", "part of x"),
        ("mesh['axis_0'=2,'axis_1'=2], device_ids=([2,2]T(1,0)) {'axis_1'}", "x=2,y=2", "x"),
        ("[2,2]<=[4]", "mesh['x'=2,'y'=2], device_ids=(0,2,1,3)", "x"),
        ("[2,2]<=[4]", rs.Mesh(np.array([[0, 2], [1, 3]]), ("x", "y")), "y"),
        ("mesh['dp'=2,'tp'=2] {'tp'}", None, "tp"),
        ("mesh['axis_0'=2,'axis_1'=2] {'axis_0'}", None, "{0,2},..."),
    ],
)
def test_axes_are_named(groups, mesh, over):
    line = f"r = f32[8] all-reduce(%p), replica_groups={groups}, use_global_device_ids=true"
    assert list(rs.module_traffic(module(line), mesh).by_axes) == [over]


def test_a_mesh_in_the_wrong_order_is_remarked_on():
    line = "r = f32[8] all-reduce(%p), replica_groups=[2,3]<=[6], use_global_device_ids=true"
    text = module(line, header=", num_partitions=6")
    assert rs.module_traffic(text, "data=2,model=3").notes == ()
    assert "program's order" in rs.module_traffic(text, "model=3,data=2").notes[0]


def test_an_older_dump_without_a_count_of_devices():
    assert rs.module_traffic(module(GATHER, header="")).total_bytes == 24
    everyone = module("r = f32[8] all-reduce(%p), replica_groups={}", header="")
    assert rs.module_traffic(everyone, "x=2").total_bytes == 32
    with pytest.raises(rs.ShardingError, match="give a mesh"):
        rs.module_traffic(everyone)


@pytest.mark.rule("TRAFFIC-3")
def test_loops_calls_and_conditions_multiply():
    before = (
        TEST
        + computation("unused", REDUCE)
        + computation("leaf", GATHER)
        + computation("asks", REDUCE)
        + computation("inner", *(f"{name} = f32[8] call(%p), to_apply=%leaf" for name in "ab"))
        + computation("outer", loop("inner", 5, "asks"))
    )
    traffic = rs.module_traffic(module(loop("outer", 3), before=before))
    assert {each.kind: each.runs.exact for each in traffic.collectives} == {
        "all-gather": 3 * 5 * 2,
        "all-reduce": 3 * 6,
    }
    assert traffic.total_bytes == 30 * 24 + 18 * 48


@pytest.mark.parametrize(
    ("first", "direction", "limit", "step", "turns"),
    [
        (0, "LT", 7, 1, 7),
        (1, "LT", 8, 3, 3),
        (1, "LE", 7, 3, 3),
        (9, "GT", 0, -2, 5),
        (8, "GE", 0, -2, 5),
        (0, "NE", 6, 2, 3),
        (5, "LT", 5, 1, 0),
        (0, "NE", 7, 2, None),
        (0, "LT", 7, -1, None),
    ],
)
def test_a_counted_condition(first, direction, limit, step, turns):
    counter = "i = s32[] get-tuple-element(%p), index=0"
    compare = f"go = pred[] compare(%i, %n), direction={direction}"
    stepped = f"by = s32[] constant({step})", "j = s32[] add(%i, %by)", "t = (s32[]) tuple(%j)"
    before = computation("test", counter, f"n = s32[] constant({limit})", compare)
    before += computation("body", counter, GATHER, *stepped)
    start = f"first = s32[] constant({first})", "t = (s32[]) tuple(%first)"
    text = module(*start, loop("body").replace("%p", "%t"), before=before)
    assert rs.module_traffic(text).collectives[0].runs.exact == turns


def test_an_unknown_count_is_never_taken_for_one():
    traffic = rs.module_traffic(ENDLESS)
    assert (traffic.total_bytes, traffic.total) == (None, Bounds(48, None))
    assert traffic.by_kind == {"all-gather": Bounds(0, None), "all-reduce": Bounds(48, 48)}
    assert "48 B or more" in traffic.text()
    document = traffic.to_json()
    assert (document["total_bytes"], document["collectives"][0]["runs"]) == (None, None)
    assumed = rs.module_traffic(ENDLESS, trips=10)
    assert assumed.total_bytes == 48 + 240
    assert "10 are assumed" in assumed.notes[0]


@pytest.mark.parametrize(
    "names", ["branch_computations={%a, %b}", "true_computation=%a, false_computation=%b"]
)
def test_exactly_one_branch_runs(names):
    before = computation("a", GATHER) + computation("b", REDUCE)
    traffic = rs.module_traffic(
        module(f"c = f32[8] conditional(%i, %p, %p), {names}", before=before)
    )
    assert (traffic.total, traffic.by_kind["all-gather"]) == (Bounds(24, 48), Bounds(0, 24))
    assert [rs.check_budget(traffic, size).verdict for size in (48, 47)] == ["within", "over"]


@pytest.mark.parametrize("offset", [0, 1])
def test_the_source_is_the_innermost_frame_of_the_users_own(offset):
    tables = textwrap.dedent(f"""\
        FileNames
        1 "/src/train.py"
        2 "/env/site-packages/flax/linear.py"

        FileLocations
        1 {{file_name_id=1 function_name_id=1 line=5 end_line=6}}
        2 {{file_name_id=1 function_name_id=1 line=40 end_line=41}}
        3 {{file_name_id=2 function_name_id=1 line=900 end_line=900}}

        StackFrames
        1 {{file_location_id=1 parent_frame_id={offset}}}
        2 {{file_location_id=2 parent_frame_id={1 + offset}}}
        3 {{file_location_id=3 parent_frame_id={2 + offset}}}

        """)
    newer = f'{GATHER}, metadata={{op_name="jit(f)/mlp/dot" stack_frame_id=3}}'
    older = f'{REDUCE}, metadata={{op_name="body=%x" source_file="C:\\\\a.py" source_line=7}}'
    traffic = rs.module_traffic(module(newer, older, before=tables))
    assert list(traffic.by_source) == ["a.py:7 body=%x", "train.py:40 mlp/dot"]


SLICING = computation("slicing", "b = f32[8] bitcast(%p)", "s = f32[2] dynamic-slice(%b, %i)")


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([GATHER, "s = f32[2] dynamic-slice(%g, %i)"], ["gather-then-slice"]),
        ([GATHER, "f = f32[2] fusion(%g), calls=%slicing"], ["gather-then-slice"]),
        (
            [
                "s = ((f32[2]), f32[8]) async-start(%p), calls=%wrapped",
                "d = f32[8] async-done(%s)",
                "f = f32[2] fusion(%d), calls=%slicing",
            ],
            ["gather-then-slice"],
        ),
        (
            [
                f"r = (f32[8], f32[8]) all-reduce(%p, %p), {ALL}",
                "a = f32[8] get-tuple-element(%r), index=0",
                "b = f32[8] get-tuple-element(%r), index=1",
                "s = f32[2] dynamic-slice(%b, %i)",
                "t = (f32[8], f32[2]) tuple(%a, %s)",
            ],
            ["reduce-then-slice"],
        ),
        ([GATHER, "s = f32[7] slice(%g), slice={[0:7]}"], []),
        ([GATHER, "a = f32[4] slice(%g)", "b = f32[4] slice(%g)", "c = f32[4] add(%a, %b)"], []),
        ([REDUCE, "s = f32[2] dynamic-slice(%r, %i)", "d = f32[2] dot(%s, %r)"], []),
        ([REDUCE], []),
    ],
)
def test_what_is_only_sliced_is_wasteful(lines, expected):
    assert patterns(module(*lines, before=SLICING + WRAPPED)) == expected


@pytest.mark.parametrize(
    ("gathered", "trips", "expected"),
    [("weights", 4, ["gather-in-loop"]), ("weights", 1, []), ("x", 4, []), ("layer", 4, [])],
)
def test_the_same_gather_in_every_turn_is_wasteful(gathered, trips, expected):
    body = computation(
        "body",
        "weights = f32[2] get-tuple-element(%p), index=0",
        "x = f32[2] get-tuple-element(%p), index=1",
        "layer = f32[2] dynamic-slice(%weights, %x)",
        f"s = ((f32[2]), f32[8]) async-start(%{gathered}), calls=%wrapped",
        "d = f32[8] async-done(%s)",
        "y = f32[2] dot(%d, %x)",
        "t = (f32[2], f32[2]) tuple(%weights, %y)",
    )
    assert patterns(module(loop("body", trips), before=TEST + WRAPPED + body)) == expected


NAMED = f'{GATHER}, metadata={{op_name="f/mlp" source_file="a.py" source_line=7}}'
SAMPLE = module(REDUCE, loop("body", 3), before=TEST + computation("body", NAMED))


def cut(text, width):
    lines = text.splitlines()
    return "\n".join(line[at : at + width] for line in lines for at in range(0, len(line), width))


@pytest.mark.parametrize(
    "text",
    [
        gzip.compress(SAMPLE.encode()),
        SAMPLE.replace("\n", "\r\n").encode("utf-16"),
        f"Here it is:\n```\n{SAMPLE}```\nAny idea?",
        textwrap.indent(SAMPLE, "[rank0]: "),
        textwrap.indent(SAMPLE, "> ", lambda _: True),
        SAMPLE.replace("%", ""),
        SAMPLE.replace("all-", "\x1b[38:5:196mall\x1b(B\x1b[m-"),
        json.dumps(SAMPLE),
        repr(SAMPLE),
        "\n".join(textwrap.fill(line, 60, break_on_hyphens=False) for line in SAMPLE.split("\n")),
        *(cut(SAMPLE, width) for width in range(40, 90, 7)),
    ],
    ids=lambda text: str(len(text)),
)
def test_a_pasted_dump_reads_the_same(text):
    assert rs.module_traffic(text).to_json() == rs.module_traffic(SAMPLE).to_json()


def test_a_dump_that_is_cut_anywhere_is_refused():
    for end in range(len(SAMPLE.rstrip())):
        with pytest.raises(rs.ShardingError, match="TRAFFIC-1"):
            rs.module_traffic(SAMPLE[:end])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (SAMPLE + SAMPLE, "2 modules"),
        (module(loop("body", 3)), "which the text lacks"),
        (module("c = f32[2] call(%p), to_apply=%main"), "calls itself"),
        (gzip.compress(SAMPLE.encode())[:-20], "gzip"),
        (module(GATHER, header=", num_partitions=2"), "more devices"),
        (module(GATHER, header=", num_partitions=999999999"), "past the limit"),
    ],
    ids=range(6),
)
def test_what_cannot_be_counted_is_refused(text, words):
    with pytest.raises(rs.ShardingError, match=words):
        rs.module_traffic(text)


@pytest.mark.rule("TRAFFIC-4")
@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("new --budget 120", 0, "within"),
        ("new --budget 0.1KiB", 1, "18 B too much"),
        ("new --budget 1MB --budget all-gather=0", 1, "72 B by all-gather"),
        ("old --budget all-gather=0", 0, "within"),
        ("old new --budget +150%", 0, "+72 B"),
        ("old new --budget +71", 1, "f/mlp"),
        ("endless --budget 1GB", 2, "undecided"),
        ("endless --budget 47", 1, "over"),
        ("endless --budget all-reduce=48", 0, "within"),
        ("endless --budget 1kB --trips 8", 0, "assumed"),
        ("endless new --budget +0", 2, "undecided"),
        ("new --budget +5%", 2, "two modules"),
        ("new --budget 1,5GB", 2, "no budget"),
        ("new --budget allgather=0", 2, "no collective"),
        ("new --mesh x=8", 2, "new: the mesh has 8 devices"),
        ("P() P() --budget 0", 2, "dump of a module"),
    ],
)
def test_budgets_set_the_status(command, arguments, status, words):
    files = {"old": module(REDUCE), "new": SAMPLE, "endless": ENDLESS}
    assert words in command("traffic", *arguments.split(), status=status, **files)


def test_json_averages_over_the_devices(command):
    text = module("c = s8[5] collective-permute(%p), source_target_pairs={{0,1},{2,2}}")
    document = json.loads(command("traffic", "dump", "--json", "--mesh", "x=2,y=2", dump=text))
    assert (document["schema"], document["total_bytes"]) == (1, 1.25)
    (found,) = document["collectives"]
    assert (found["axes"], document["groupings"][found["grouping"]]) == (["y"], [[0, 1], [2, 2]])


def test_names_in_a_dump_cannot_steer_the_terminal(command):
    text = module(NAMED.replace("f/mlp", "\x1b]0;title\x07"), "s = f32[2] slice(%g)")
    assert "\x1b" not in command("traffic", "dump", dump=text)
