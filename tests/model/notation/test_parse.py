"""What each notation means, with literal answers, and what is refused."""

import numpy as np
import pytest

import refshard as rs
from refshard._notation.values import parse_hlo_shape


def holders(text, mesh=None, shape=None):
    """For each block in order of term and position, its devices."""
    layout = rs.parse(text, mesh).layout(shape)
    blocks = {}
    columns = layout.term_ids, layout.starts, layout.stops, layout.device_ids
    for *block, device in sorted(zip(*(column.tolist() for column in columns), strict=True)):
        blocks.setdefault(str(block), []).append(str(device))
    return " ".join(map(",".join, blocks.values()))


REVERSED = "Mesh(device_ids=array([[3, 2],\n [1, 0]]), axis_names=('p', 'q'))"
TF_DEVICES = ",".join(f"/job:w/task:{n // 2}/device:GPU:{n % 2}" for n in range(4))


@pytest.mark.rule("PARSE-5", "PARSE-6", "PARSE-7", "PARSE-8", "PARSE-9", "PARSE-10")
@pytest.mark.parametrize(
    ("text", "mesh", "shape", "expected"),
    [
        # PARSE-5
        ("{devices=[3,2]<=[2,3]T(1,0)}", None, (3, 2), "0 3 1 4 2 5"),
        ("{devices=[2,3]<=[2,3]T(1,0)}", "x=2,y=3", (2, 3), "0 3 1 4 2 5"),
        ("{devices=[2,2]3,0,2,1 last_tile_dim_replicate}", None, (2,), "0,3 1,2"),
        ("{devices=[2]7,4}", None, (2,), "7 4"),
        ("{devices=[4]<=[4]}", rs.Mesh([[9, 5], [6, 7]], ("a", "b")), (4,), "9 5 6 7"),
        ("{devices=[2,2]<=[4] last_tile_dims={unreduced}}", None, (2,), "0 2 1 3"),
        ("{devices=[2]<=[2] shard_as 3 metadata={op_name=\"}\"}}", None, (2,), "0 1"),
        ("{replicated}", "3", (5, 5), "0,1,2"),
        ("{maximal device=1}", rs.Mesh([4, 8], "x"), (5,), "8"),
        ("{maximal_mesh[device_id=6]}", None, (), "6"),
        ("{mesh['p'=2,'q'=2], device_ids=(2,0,3,1), [{'q'}]}", None, (2,), "2,3 0,1"),
        ("{mesh['p'=4], [], unreduced=min{'p':(2)2}}", None, (3, 3), "0,2 1,3"),
        ("devices=[2,1]1,0", None, (2, 1), "1 0"),
        # PARSE-6
        ('[{}, {"p"}]', "p=2", (1, 2), "0 1"),
        ('<@g, [{"p":(2)2, "q"}p2, {?}]>', "p=4,q=2", (4, 1), "0,4 1,5 2,6 3,7"),
        ('#sdy.sharding<mesh<["p"=2], device_ids=[1, 0]>, [{"p"}]>', None, (2,), "1 0"),
        ('sdy.mesh @o = <[], device_ids=[3]> {s = #sdy.sharding<@o, []>}', None, (2, 2), "3"),
        ('<@g, [{"caf\\C3\\A9"}]>', {"café": 2}, (2,), "0 1"),
        # PARSE-7
        ("jax.P(('q', 'p'))", "p:2 q:2", (4, 1), "0 2 1 3"),
        ("P(q, None)", "p=2,q=2", (2, 1), "0,2 1,3"),
        ("P(P.UNCONSTRAINED, 'p', reduced={'q'})", "p=2,q=2", (1, 2), "0,1 2,3"),
        ("i32[2@q]{U_max:p}", "p=2,q=2", None, "0 1 2 3"),
        ("f32[3,3]", "p=2", None, "0,1"),
        (f"P('q') on {REVERSED}", None, (2,), "1,3 0,2"),
        ("NamedSharding(mesh={'p': 2}, spec=P('p'), logical_device_ids=(1, 0))", None, (2,), "1 0"),
        ("NamedSharding(mesh, P('p'))", "OrderedDict([('p', 2)])", (2,), "0 1"),
        ("SingleDeviceSharding(device=cuda(id=2), memory_kind=device)", None, (2,), "2"),
        ("PositionalSharding([[{GPU 2} {GPU 0}]\n [{GPU 1} {GPU 3}]])", None, (2, 2), "2 0 1 3"),
        ("Mesh(np.array(jax.devices()).reshape(2, 2), ('p', 'q')) P('q')", None, (2,), "0,2 1,3"),
        ("Mesh(mesh_utils.create_device_mesh((1, 2)), ['p', 'q']) P('q')", None, (2,), "0 1"),
        ("Mesh(, axis_types=()) Mesh('p': 2, axis_types=Manual) Mesh('p': 2) P()", None, (), "0,1"),
        # PARSE-8
        ("ShardingSpec((Unstacked(2),), (Replicated(2), ShardedAxis(0)))", None, (2,), "0,2 1,3"),
        # PARSE-9
        ("sharding_specs:q,any, mesh:m|p=2,q=2|*GPU", None, (2, 1), "0,2 1,3"),
        (f"sharding_specs:p, mesh:|p=4|0,1,2,3|0,1,2,3|{TF_DEVICES}", None, (4,), "0 1 2 3"),
        ("maximal:true, mesh:/job:localhost/device:CPU:3", None, (2,), "3"),
        # PARSE-10
        ("S(0)[1]S(0)[0]", "2x2", (4,), "0 2 1 3"),
        ("[_StridedShard(0, split_factor=2), Shard(0)]", "2x4", (8,), "0 1 4 5 2 3 6 7"),
        ("RS(1)", "DeviceMesh('cuda', [[4, 5], [6, 7]])", (1, 2), "4,6 5,7"),
        ("RR", "2x2", (1,), "0,1,2,3"),
        ("RS(0)", (2, 2), (2,), "0,2 1,3"),
        ("DeviceMesh('cuda', torch.arange(4).reshape((2, 2))) RS(0)", None, (2,), "0,2 1,3"),
        ("init_device_mesh('cuda', [2, 2]) RS(0)", None, (2,), "0,2 1,3"),
        ("Spec(S(0) on (4, 2))", "DeviceMesh((dp=2), 'cuda', stride=(8,))", None, "0 8"),
    ],
)  # fmt: skip
def test_blocks(text, mesh, shape, expected):
    assert holders(text, mesh, shape) == expected


def test_each_notation_cuts_uneven_dimensions_its_own_way():
    def sizes(text):
        layout = rs.parse(text, "x=2,y=4").layout((10,))
        return (layout.stops - layout.starts).ravel().tolist()

    assert sizes("{devices=[8]<=[8]}") == sizes('<@m, [{"x", "y"}]>') == [2, 2, 2, 2, 2, 0, 0, 0]
    assert sizes("S(0)S(0)") == [2, 2, 1, 0, 2, 2, 1, 0]
    for text in ("P(('x', 'y'))", "_S(0, 4)S(0)"):
        with pytest.raises(rs.IndivisibleError):
            sizes(text)


def test_the_empty_mesh_has_no_devices():
    assert rs.parse("NamedSharding(mesh=AbstractMesh((), axis_types=()), spec=P())").mesh is None


def test_p_of_a_reduction_is_torch():
    assert rs.parse("P(max)", "max=4").layout((4,)).reduction == "max"
    assert rs.parse("P('max')", "max=4").layout((4,)).tiles == (4,)


def test_a_negative_dimension_counts_from_the_end_of_the_shape():
    assert rs.parse("Shard(-1)", "2", shape="4x6").layout().tiles == (1, 2)
    parsed = rs.parse("[Shard(-1), Shard(1)]", "2x3")
    assert [parsed.layout((6,) * rank).tiles for rank in (2, 3)] == [(1, 6), (1, 3, 2)]
    assert rs.explain(parsed, shape="6x6x6").shard_shape == (6, 2, 3)
    assert rs.convert(parsed, "hlo", shape="6x6").text == "{devices=[1,6]<=[6]}"
    assert rs.explain_reshard("f32[2@x,2]", "Shard(-1)", "x=2").plan.collective.kind == "all_to_all"
    for needs_rank in (lambda: rs.explain(parsed), lambda: rs.convert(parsed, "jax")):
        with pytest.raises(rs.ShardingError, match="give a shape"):
            needs_rank()


def test_a_memory_space_is_no_placement():
    line = "%c = s8[6,4]{1,0:T(8,128)S(1)} copy(f32[9] %b), sharding={devices=[2,1]<=[2]}"
    parsed = rs.parse(line)
    assert (parsed.name, parsed.shape, parsed.dtype) == ("%c", (6, 4), "int8")
    assert "one shard" in parsed.assumptions[0]


@pytest.mark.rule("PARSE-11")
def test_the_leaves_of_a_tuple_get_their_shapes():
    line = (
        "%t = (f32[], (bf16[4,2], /*index=2*/pred[8])) tuple(%a, %b), "
        "sharding={{replicated}, {devices=[2,1]<=[2]}, /*index=2*/{maximal device=1}}"
    )
    leaves = rs.parse(line, "2")
    assert [(leaf.name, leaf.layout().shard_shape) for leaf in leaves] == [
        ("%t[0]", ()),
        ("%t[1]", (2, 2)),
        ("%t[2]", (8,)),
    ]
    with pytest.raises(rs.ShardingError, match="holds 3 shardings"):
        leaves.layout((4,))


@pytest.mark.parametrize(
    ("text", "mesh", "rule", "says"),
    [
        ("", None, "PARSE-1", "no text"),
        ("hello", None, "PARSE-1", "no sharding in 'hello'"),
        ("{devices=[2,2]<=[4]", None, "PARSE-1", "cut short"),
        ("x\n{devices=[2;2]<=[4]}", None, "PARSE-1", "line 2, column 12"),
        ("{devices=[2,2]<=[4] last_tile_dim_replicat}", None, "PARSE-1", "column 21"),
        ("{replicatd}", None, "PARSE-1", "not 'replicatd'"),
        ("{devices=[0]<=[0]}", None, "PARSE-1", "from 1"),
        ("(Shard(0), Shred(1))", "2x2", "PARSE-1", "a placement"),
        ("f32[n,8@x]", "x=2", "PARSE-1", "found 'n'"),
        ("f32[8@x]{", "x=2", "PARSE-1", "cut short"),
        ("HloModule m\na = f32[8] parameter(0), sharding={devise=1}", None, "PARSE-1", "devise"),
        ('{mhlo.sharding = "\\08\\03"}', None, "PARSE-5", "proto"),
        ("[Shard(device=CpuDevice(id=0), index=(), data=1.0)]", None, "PARSE-1", ".sharding"),
        ("Mesh(devices, ('x',)) P('x')", None, "PARSE-3", "no code is run"),
        ("Mesh(np.array(jax.devices()).reshape(2, 2).T, ('x', 'y')) P()", None, "PARSE-1", "'.'"),
        ("parted:x, mesh:|x=2|*CPU", None, "PARSE-9", "parted"),
        ("P('x')", None, "PARSE-3", "axis 'x'"),
        ("{replicated}", None, "PARSE-3", "how many devices"),
        ('sdy.mesh @a = <["x"=2]> <@b, [{"x"}]>', None, "PARSE-3", "@b"),
        ('sdy.mesh @a = <["x"=2]> sdy.mesh @a = <["x"=4]> <@a, [{"x"}]>', None, "PARSE-3", "ways"),
        ("Mesh('x': 2) Mesh('x': 4) P('x')", None, "PARSE-3", "2 meshes"),
        ("{devices=[4]<=[4]}", "x=8", "PARSE-3", "4 devices"),
        ("{mesh['x'=2], [{'x'}]}", "y=2", "PARSE-3", "mesh x=2"),
        ("{devices=[2,2]<=[4]}", None, "PARSE-4", "rank 2"),
        ("Shard(-2)", "2", "PARSE-4", "rank of 2 or more"),
        ("{devices=[2,2]0,1,2}", None, "PARSE-5", "need 4 devices"),
        ("{devices=[2]1,1}", None, "PARSE-5", "more than once"),
        ("{devices=[4]<=[2,2]T(0,0)}", None, "PARSE-5", "once"),
        ("{unknown}", "2", "PARSE-5", "no layout"),
        ('<@m, [{"x":(2)4}]>', "x=4", "PARSE-6", "multiple of 8"),
        ('<@m, [{"x", "x":(1)2}]>', "x=4", "SPEC-2", "overlap"),
        ("P('x', 'x')", "x=1", "SPEC-2", "more than once"),
        ("P('z')", "x=4", "SPEC-3", "'z'"),
        ("PositionalSharding([{CPU 0, 1} {CPU 2}])", None, "PARSE-7", "same number"),
        ("ShardingSpec((Unstacked(2),), (ShardedAxis(0),))", None, "PARSE-8", "unstacked"),
        ("sharding_specs:match, mesh:|x=2|*CPU", None, "PARSE-9", "another tensor"),
        ("(_StridedShard(dim=0, sf=2), Replicate())", "2x2", "PARSE-10", "not one box"),
        ("P(sum)P(max)", "2x2", "PARSE-10", "both"),
        ("RR", "DeviceMesh((4, 1), 'cpu', stride=((8, 1), ()))", "PARSE-10", "flattened"),
        ("(Shard(0),)", "2x2", "PARSE-10", "one for each"),
        ("Mesh('x': 2, 'y': 3)", None, "PARSE-11", "x=2,y=3"),
        ("{" * 70 + "{manual}" + "}" * 70, None, "PARSE-12", "nest"),
        ("{devices=[" + "1," * 70 + "2]<=[2]}", None, "PARSE-12", "64"),
        ("{devices=[4096,4097]<=[16781312]}", None, "LIMIT-1", "limit"),
    ],
)  # fmt: skip
def test_refusals(text, mesh, rule, says):
    with pytest.raises(rs.ShardingError) as refusal:
        rs.parse(text, mesh).layout((8,))
    assert refusal.value.rule == rule
    assert says in refusal.value.message


def test_text_past_the_limit():
    with pytest.raises(rs.ShardingError, match="256 MiB"):
        rs.parse(bytes(256 * 2**20 + 1))


@pytest.mark.parametrize(
    "text",
    [
        "8x16",
        "8,16",
        "8 16",
        "(8, 16)",
        "'8x16'",
        "[8,16]",
        "8 X 16",
        "8\u00d716",
        "torch.Size([8, 16])",
    ],
)
def test_shapes(text):
    assert rs.parse_shape(text) == (8, 16)


@pytest.mark.parametrize(
    "text", ["8x", "8x-1", "1,024", "8.5", "(8", "f32", "8,,2", "4*512,8", "9" * 30]
)
def test_bad_shapes(text):
    with pytest.raises(rs.ShardingError, match="8x16"):
        rs.parse_shape(text)


def test_dtypes():
    for spelling in (
        "bf16",
        "BF16",
        "bfloat16",
        "torch.bfloat16",
        "jnp.bfloat16",
        "dtype(bfloat16)",
    ):
        assert rs.parse_dtype(spelling) == "bfloat16"
    given = ["s8", "i32", "ui16", "pred", "fp32", "c64", "f8E5M2", np.float16]
    names = ["int8", "int32", "uint16", "bool", "float32", "complex64", "float8_e5m2", "float16"]
    assert list(map(rs.parse_dtype, given)) == names
    for ambiguous in ("float", "int", "f8", "f33", "float8_e4"):
        with pytest.raises(rs.ShardingError, match="not a dtype"):
            rs.parse_dtype(ambiguous)


@pytest.mark.parametrize(
    "text",
    [
        "y=2,x=4",
        "y:2 x:4",
        "y=2 x=4",
        "'y=2,x=4'",
        "[('y', 2), ('x', 4)]",
        "{'y': 2, 'x': 4}",
        "Mesh(axis_sizes=(2, 4), axis_names=('y', 'x'), axis_types=(Auto, Auto))",
        'sdy.mesh @m = <["y"=2, "x"=4]>',
        '<["y"=2, "x"=4]>',
        "mesh['y'=2,'x'=4]",
        "DeviceMesh((y=2, x=4), 'cuda', stride=(4, 1))",
        "|y=2,x=4|*TPU",
    ],
)
def test_meshes(text):
    assert rs.parse_mesh(text).shape_tuple == (("y", 2), ("x", 4))


@pytest.mark.parametrize(
    "text",
    [
        "{{0,3},{1,4},{2,5}}",
        "%r = f32[2] all-reduce(%a), replica_groups=[3,2]<=[2,3]T(1,0), to_apply=%add",
        "replica_groups=mesh['a'=2,'b'=3] {'a'}",
        "replica_groups=mesh['a'=6], device_ids=([2,3]T(1,0)) {'a':(3)2}",
        "replica_groups = dense<[[0, 3], [1, 4], [2, 5]]> : tensor<3x2xi64>",
    ],
)
def test_replica_groups(text):
    assert rs.parse_replica_groups(text) == [[0, 3], [1, 4], [2, 5]]


def test_hlo_shapes():
    leaves = parse_hlo_shape("(u8[<=4,2]{1,0}, token[], c64[?]) tuple(...)")
    assert leaves == [((4, 2), "uint8"), (None, None), (None, "complex64")]
