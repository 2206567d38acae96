"""Each sharding of a longer text gets its own value's name, shape and manual axes, or none."""

import json
import textwrap
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import refshard as rs

SAMPLE = Path(__file__).with_name("sample.mlir").read_text()
TILES = '{mhlo.sharding = "{devices=[2,1]<=[2]}"}'


def values(text, *fields):
    return [tuple(map(value.get, fields)) for value in rs.explain(text).to_json()["values"]]


@pytest.fixture(scope="module")
def program():
    """A constraint on the Auto axis, in a branch inside a map over the other axis."""
    mesh = Mesh(np.reshape(jax.devices(), (4, 2)), ("a", "b"))

    def constrained(x):
        return jax.lax.with_sharding_constraint(x, PartitionSpec(None, "b"))

    rows = PartitionSpec("a")
    mapped = jax.shard_map(
        lambda x: jax.lax.cond(x[0, 0] > 0, constrained, lambda x: x, x),
        mesh=mesh,
        in_specs=rows,
        out_specs=rows,
        axis_names={"a"},
    )
    given = jax.ShapeDtypeStruct((12, 10), np.int8, sharding=NamedSharding(mesh, rows))
    return jax.jit(mapped).trace(given)


@pytest.mark.rule("PARSE-6")
@pytest.mark.parametrize(
    "printed",
    [
        lambda program: program.lower().as_text(),
        lambda program: program.lower().as_text("hlo"),
        lambda program: program.lower().compiler_ir().operation.get_asm(print_generic_op_form=True),
    ],
    ids=["StableHLO", "HLO", "generic MLIR"],
)
def test_devices_inside_a_map_are_no_replicas(program, printed):
    found = values(printed(program), "shape", "shard_shape", "manual")
    assert ([3, 10], [3, 5], {"size": 4, "axes": ["a"]}) in found
    assert {manual["size"] for shape, _, manual in found if shape == [3, 10]} == {4}
    assert {manual["size"] for shape, _, manual in found if shape == [12, 10]} == {1}


@pytest.mark.rule("PARSE-3")
def test_a_jaxpr_has_one_mesh(program):
    listing = rs.explain(str(program.jaxpr))
    assert not listing.problems
    assert [mesh["axes"] for mesh in listing.to_json()["meshes"]] == [{"a": 4, "b": 2}]


def prefixed(prefix):
    return lambda text: textwrap.indent(text, prefix)


def cut_at(width):
    return lambda text: "\n".join(
        line[at : at + width] for line in text.splitlines() for at in range(0, len(line), width)
    )


@pytest.mark.rule("PARSE-2")
@pytest.mark.parametrize(
    "transport",
    [
        *map(prefixed, ["I0102 03:04:05.6 77 a.py:9] ", " 3: ", "+ ", "web-1  | ", "// CHECK: "]),
        *map(cut_at, [17, 23, 40, 61, 80]),
        lambda text: json.dumps({"level": "INFO", "message": text}, indent=1),
        lambda text: json.dumps(json.dumps(text)),
    ],
)
def test_a_dump_survives_transport(transport):
    fields = "name", "shape", "dtype", "dimensions", "manual"
    assert values(transport(SAMPLE), *fields) == values(SAMPLE, *fields)


def test_a_region_that_is_cut_short_stays_manual():
    head = "\n".join(SAMPLE.splitlines()[:6])
    found = values(head, "name", "shape", "manual")[-3:]
    assert [(name, shape, manual["size"]) for name, shape, manual in found] == [
        ("%1 operand", None, 1),
        ("%1 result", None, 1),
        ("%2", [8, 64], 2),
    ]


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        ("tensor<6x2x!quant.uniform<i8:f32, 0.5>>", (6, 2)),
        ("tensor<?x2xf32, #stablehlo.bounds<4, ?>>", None),
        ("!other.type", None),
    ],
)
def test_an_argument_never_takes_the_shape_of_its_neighbour(kind, shape):
    neighbour = 'tensor<8x4xf32> {jax.arg_info = "x"}'
    text = f"func.func @f(%arg0: {neighbour}, %arg1: {kind} {TILES}) -> tensor<4x4xf32> {{"
    assert rs.parse(text).shape == shape


@pytest.mark.parametrize(
    "text",
    [
        f"%0 = stablehlo.abs %a {TILES} : tensor<8x6",
        f"{TILES}, %arg1: tensor<4x4xf32>",
        f'%0 = "stablehlo.all_reduce"(%a) <{{groups = dense<0> : tensor<2x4xi64>}}> {TILES} ({{',
        "{devices=[2,1]<=[2]} efficiently for HLO operation %p = f32[4,8]{1,0} parameter(0)",
    ],
)
def test_a_fragment_takes_no_other_shape(text):
    assert rs.parse(text).shape is None


def test_meshes_of_the_generic_form_keep_their_symbols():
    text = "\n".join(
        f'"sdy.mesh"() <{{mesh = #sdy.mesh<["x"={size}]>, sym_name = "m{size}"}}> : () -> ()'
        for size in (2, 3)
    )
    assert rs.parse(text + '\n#sdy.sharding<@m3, [{"x"}]>').mesh.size == 3


def test_the_leaves_of_a_tree_have_names_and_shapes():
    sharding = NamedSharding(jax.make_mesh((2,), ("x",)), PartitionSpec("x"))
    tree = {
        "bias": sharding,
        "weight": jax.ShapeDtypeStruct((6, 4), np.float16, sharding=sharding),
    }
    assert values(repr(tree), "name", "shard_shape", "dtype") == [
        ("bias", None, None),
        ("weight", [3, 4], "float16"),
    ]
    operands = rs.parse("aten::mm(dt: f32[6, 4]| S(1), dt: bf16[4, 2]| R)", "2")
    assert [each.layout().shard_shape for each in operands] == [(6, 2), (4, 2)]
