"""The rarer things that XLA, Shardy and our own case ids print."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import refshard as rs

MESH = 'sdy.mesh @m = <["a"=8, "b"=2]>\n'


def starts(text, shape, mesh=None):
    layout = rs.parse(text, mesh).layout(shape)
    return layout.starts[np.argsort(layout.device_ids), 0].tolist()


def manual_axes(sharding):
    return [sharding.mesh.axis_names[part.axis] for part in sharding._roles.manual]


@pytest.fixture(scope="module")
def lowered():
    """A map over x whose body calls a jitted helper, and the same constraint outside the map."""
    mesh = Mesh(np.array(jax.devices()[:4]).reshape(2, 2), ("x", "y"))
    helper = jax.jit(lambda block: jax.lax.with_sharding_constraint(block, P("y")))
    mapped = jax.shard_map(helper, mesh=mesh, in_specs=P("x"), out_specs=P("x"), axis_names={"x"})

    def step(p, scale):
        return jax.lax.with_sharding_constraint(
            mapped(p["emb"]) * scale, NamedSharding(mesh, P("y"))
        )

    given = {"emb": jax.device_put(np.ones(8, np.float32), NamedSharding(mesh, P("x")))}
    return jax.jit(step).lower(given, np.float32(2))


@pytest.mark.parametrize("generic", [False, True])
def test_manual_axes_hold_across_a_call_and_arguments_have_their_names(lowered, generic):
    module = lowered.compiler_ir().operation
    text = module.get_asm(print_generic_op_form=generic, enable_debug_info=True)
    found = rs.parse(text)
    over_y = {each.shape: manual_axes(each) for each in found if '{"y"}' in each.text}
    assert over_y == {(4,): ["x"], (8,): []}
    assert found[0].name.endswith(" p['emb']")
    assert (found[0].shape, found[0].dtype) == ((8,), "float32")
    assert rs.explain(text, value="p['emb']").layout.shard_shape == (4,)


def test_a_function_that_declares_its_manual_axes():
    def function(name, axes, attributes=""):
        constraint = f"%0 = sdy.sharding_constraint %arg0 <@m, [{{{axes}}}]> : tensor<8xf32>"
        head = f"func.func private @{name}(%arg0: tensor<8xf32>) -> tensor<8xf32> {attributes}{{"
        return f"{head}\n  {constraint}\n  return %0 : tensor<8xf32>\n}}\n"

    declared = 'attributes {sdy.func_manual_axes = #sdy<manual_axes{"b"}>} '
    found = rs.parse(MESH + function("inner", '"a"', declared) + function("later", '"a"'))
    assert list(map(manual_axes, found)) == [["b"], []]


@pytest.mark.parametrize(
    "kind", ["!mine.thing", "memref<8x4xf32>", "vector<8x4xf32>", "tensor<*xf32>", "tuple<>", "i32"]
)
@pytest.mark.parametrize("generic", [False, True])
def test_a_type_that_is_not_known_has_no_shape(kind, generic):
    flat, two = (f"{{sdy.sharding = #sdy.sharding<@m, [{d}]>}}" for d in ("{}", '{"a"}, {}'))
    head = f"func.func @f(%arg0: tensor<2xf32> {flat}, %arg1: {kind} {two}) -> tensor<3xf32> {{"
    if generic:
        signature = f"function_type = (tensor<2xf32>, {kind}) -> tensor<3xf32>"
        head = f'"func.func"() <{{arg_attrs = [{flat}, {two}], {signature}, sym_name = "f"}}> ({{'
    assert [each.shape for each in rs.parse(f"{MESH}{head}\n}}")] == [(2,), None]


@pytest.mark.parametrize(
    ("text", "reduction"),
    [
        ("{devices=[2,2]<=[4] last_tile_dims={unreduced} metadata={" + marks + "}}", kind)
        for marks, kind in [
            ('op_type="sdy::reduction_op" op_name="MAX"', "max"),
            ('op_name="MIN" op_type="sdy::reduction_op"', "min"),
            ('op_type="sdy::reduction_op" op_name="SUM"', "sum"),
            ('op_type="reduce" op_name="MAX"', "sum"),
        ]
    ]
    + [("{mesh['p'=2,'q'=3], unreduced=min}", "min"), ("{mesh['p'=2] unreduced=max{'p'}}", "max")],
)
def test_the_kind_of_a_pending_reduction(text, reduction):
    assert rs.parse(text).layout((2,)).reduction == reduction
    assert rs.parse(rs.convert(text, "hlo").text).layout((2,)).reduction == reduction


@pytest.mark.parametrize(
    ("text", "mesh", "right"),
    [
        ("{mesh['p'=2,'q'=2] [{'q'}]}", None, [0, 2, 0, 2]),
        ('@g = <["p"=2]>\nsharding<@g, [{"p"}]> : tensor<4xf32>', None, [0, 2]),
        ('@g = {<["p"=2]>, device_ids=[1, 0]}\nsharding<@g, [{"p"}]>', None, [2, 0]),
        ("P((y,x))", "x=2,y=2@3,1,0,2", [1, 2, 3, 0]),
        ("P(_)", "x=2:e", [0, 0]),
        ("P(x,uneven=pad,memory=pinned_host)", "x=3", [0, 2, 4]),
    ],
)
def test_other_spellings(text, mesh, right):
    assert starts(text, (4,), mesh) == right


def test_a_reserved_device_is_read_and_has_no_layout():
    text = "{maximal device=-1}"
    assert "reserves" in rs.explain(text).text()
    assert rs.convert(text, "hlo").text == text
    for refused in (lambda: rs.convert(text, "jax"), lambda: rs.parse(text, "x=2").layout((2,))):
        with pytest.raises(rs.ShardingError):
            refused()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("[{}p1]", "empty, closed"),
        ('[{"a"}p01]', "leading zero"),
        ('[{"a":(1)8}]', "whole axis"),
        ('[{"a":(1)2, "a":(2)2}]', "written as one"),
        ('[{}], replicated={"b", "a"}', "mesh's order"),
        ('[{?}p1, {"a":(2)2, "a":(1)2}p10], replicated={"b"}', None),
    ],
)
def test_what_shardy_refuses_is_noted(body, words):
    notes = rs.parse(f"{MESH}#sdy.sharding<@m, {body}>").assumptions
    assert [words in note for note in notes] == ([True] if words else [])


def test_comments_hold_no_values():
    check = '// CHECK: #sdy.sharding<@m, [{"b"}]>\n// and <@m, [{"b"}]> too\n'
    line = '%0 = sdy.sharding_constraint %x <@m, [{"a"}]> : tensor<8xf32> // CHECK-SAME: <@m, [{}]>'
    assert rs.parse(f"{check}{MESH}{line}").text == '<@m, [{"a"}]>'
    assert rs.parse("// CHECK: sharding={devices=[2]<=[2]}").layout((2,)).shard_shape == (1,)


def test_nested_keys_are_paths():
    text = str({"a": {"w": P("x"), "deep": {"w": P()}}, "b": {"w": P(None, "x")}, "w": P()})
    assert [each.name for each in rs.parse(text, "x=2")] == ["a/w", "a/deep/w", "b/w", "w"]
