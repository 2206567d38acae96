import json

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import refshard as rs
from command import refshard
from refshard_conformance import Launch, SetupError, hlo_collectives, traffic

SOURCE, TARGET = rs.P("y", None, "x"), rs.P(None, ("x", "y"))


def module(*lines, header="num_partitions=4", before=""):
    body = "".join(f"  {line}\n" for line in lines)
    return f"HloModule m, {header}\n\n{before}ENTRY %main (p: f32[2]) -> f32[2] {{\n{body}}}\n"


def received(*lines, **options):
    return [each.bytes_received for each in hlo_collectives(module(*lines, **options))]


@pytest.mark.parametrize(
    "groups",
    ["{{0,2},{1,3}}", "[2,2]<=[2,2]T(1,0)", "mesh['a'=2,'b'=2] {'a'}", "mesh['a'=4] {'a':(1)2}"],
)
def test_every_spelling_of_groups(groups):
    line = f"%g = f32[4,3]{{1,0}} all-gather(%p), replica_groups={groups}, dimensions={{0}}"
    (found,) = hlo_collectives(module(f"{line}, use_global_device_ids=true"))
    assert (found.result, found.groups) == ("f32[4,3]", ((0, 2), (1, 3)))
    assert found.bytes_received == (24,) * 4


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("f32[8] all-reduce(%p), replica_groups={}", [48] * 4),
        ("f32[8] all-reduce-start(%p), channel_id=1, replica_groups={{0}}", [48] * 4),
        ("bf16[2] reduce-scatter(%p), replica_groups={}", [12] * 4),
        ("(s8[5], /*index=1*/s8[5]) all-to-all(%a, %b), replica_groups={{0,1},{2,3}}", [5] * 4),
        ("f32[2] collective-permute(%p), source_target_pairs={{0,0},{1,2}}", [0, 0, 8, 0]),
        ("f32[2] collective-broadcast(%p), replica_groups={{2,0,1}}", [8, 8, 0, 0]),
        ("(f32[2,1], f32[8,1]) all-gather-start(f32[2,1]{1,0:T(8,128)} %p)", [24] * 4),
        (
            "(f32[2], f32[2], u32[], u32[]) collective-permute-start(%p), "
            "source_target_pairs={{3,1}}",
            [0, 8, 0, 0],
        ),
    ],
)
def test_bytes_of_each_collective(line, expected):
    assert received(f"ROOT %c = {line}") == [tuple(expected)]


def test_what_only_looks_like_a_collective_is_not_counted():
    assert not received(
        "%d = f32[8] all-gather-done(%all-gather-start)",
        '%all-gather.1 = f32[8] copy(%p), metadata={op_name="%x = f32[8] all-gather(%p)"}',
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("module @jit_f {}", "no HLO module"),
        (module("%r = f32[8] ragged-all-to-all(%a, %b)"), "cannot be told"),
        (module("%r = f32[<=8] all-reduce(%a)"), "cannot tell the size"),
        (module("%r = f32[8] all-to-all(%a), replica_groups={{0,9}}"), "more devices"),
        (
            module(
                "%w = f32[2] while(%p), condition=%c, body=%b",
                before="%b (p: f32[2]) -> f32[2] {\n  ROOT %r = f32[2] all-reduce(%p)\n}\n",
            ),
            "how often it runs",
        ),
    ],
)
def test_what_cannot_be_counted_is_refused(text, words):
    with pytest.raises(SetupError, match=words):
        hlo_collectives(text)


def test_devices_are_numbered_by_their_place_in_the_mesh():
    mesh = Mesh(np.array(jax.devices())[[2, 0, 3, 1]], "x")
    spec = PartitionSpec("x")
    send = jax.shard_map(
        lambda x: jax.lax.ppermute(x, "x", [(0, 1)]), mesh=mesh, in_specs=spec, out_specs=spec
    )
    value = jax.ShapeDtypeStruct((40,), "float32", sharding=NamedSharding(mesh, spec))
    (found,) = hlo_collectives(jax.jit(send).lower(value).compile().as_text())
    assert found.bytes_received == (0, 40, 0, 0)


def test_no_compiled_reshard_beats_the_plan_and_the_worst_come_first():
    report = traffic("x=2,y=2", (4, 4, 4), rs.P("x", "y"))
    assert len(report.reshards) == 18
    for each in report.reshards:
        assert np.all(np.array(each.moved) >= each.needed), each
    ratios = [each.ratio for each in report.reshards]
    assert ratios == sorted(ratios, reverse=True)
    assert (ratios[0], ratios[-1]) == (4, 1)
    assert "of 18 reshards move more than needed" in report.to_markdown(3)


def test_a_full_rematerialisation_at_a_size_that_no_machine_holds():
    ends = ("P('y', None, 'x')", "{devices=[1,8,1]<=[8]}")
    done = refshard("traffic", *ends, "--shape", "80000x80000x800", "--json")
    (reshard,) = json.loads(done.stdout)["reshards"]
    assert (reshard["needed"], reshard["moved"]) == ([224 * 10**10] * 8, [1792 * 10**10] * 8)


@pytest.mark.environments
@pytest.mark.parametrize("environment", ["jax-0.6.2", "jax-0.12.1"])
def test_the_same_case_on_other_releases(interpreter, environment):
    launch = Launch(python=interpreter(environment))
    (reshard,) = traffic("x=4,y=2", "8x8x8", SOURCE, TARGET, launch=launch).reshards
    assert (reshard.needed, reshard.moved) == ((224,) * 8, (1792,) * 8)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("x=4", "8x8", "P('z')"), "z"),
        (("x=4", "6", "P('x')", "P()"), "6"),
        (("x=4", "8", "P(unreduced={'x'})"), "nothing unreduced"),
        (("x=4", "8x8", "{devices=[2,2]<=[4]}"), "whole axes"),
        (("x=4", "3x3"), "nothing can move"),
        (("x=1", "8"), "give from 2"),
        (("a=2,b=2,c=2,d=2", "16x16x16"), "past the limit"),
        (("x=2", "8"), "shows no compiled HLO"),
    ],
)
def test_bad_input(arguments, words):
    with pytest.raises((SetupError, rs.ShardingError), match=words):
        traffic(*arguments, launch=Launch("reference"))


def test_a_dtype_that_only_looks_like_one():
    with pytest.raises(SetupError, match="there is no dtype float8_e9m9"):
        traffic("x=2", "8", dtype="f8e9m9")
