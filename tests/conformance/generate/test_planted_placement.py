"""Faults in placing and moving arrays, each of which `quick` must catch and explain."""

from dataclasses import replace

import numpy as np
import pytest

import refshard as rs
from planted import first_catch
from refshard_backends import Answer, Buffer, Sharding
from refshard_conformance._case.ids import parse_id
from refshard_conformance._expect.expectation import expect
from refshard_conformance._judge.judge import judge_answer


def each_sharding(change):
    """Changes the sharding of every input."""

    def fault(question):
        inputs = (replace(i, sharding=i.sharding and change(i.sharding)) for i in question.inputs)
        return replace(question, inputs=tuple(inputs))

    return {"question": fault, **UNCLAIMED}


def each_mesh(change):
    return {"question": lambda q: replace(q, meshes=tuple(map(change, q.meshes))), **UNCLAIMED}


def each_shard(change):
    return {"answer": lambda answer, q: replace(answer, shards=[change(s) for s in answer.shards])}


# So that a fault in the question must show in the data.
UNCLAIMED = each_shard(lambda shard: replace(shard, replica_id=None, index=None))


def each_buffer(change, dtype=None, when=lambda shard: True):
    def fault(shard):
        if dtype not in (None, shard.data.dtype) or not when(shard):
            return shard
        return replace(shard, data=Buffer.of(change(shard.data.numpy())))

    return each_shard(fault)


def each_fact(old, new):
    def fault(answer, question):
        return Answer(facts={name: text.replace(old, new) for name, text in answer.facts.items()})

    return {"answer": fault}


def reshard_by(change):
    def wrong(right, run, x, to):
        return change(right, run, x, to)

    return {"steps": {"reshard": wrong}}


def with_terms(change):
    def wrong(right, run, x, to):
        if isinstance(x, rs.ShardedArray) and x.layout.num_terms > 1:
            rows = zip(x.global_shards, x.layout.term_ids, strict=True)
            terms = [change(shard.data, term) for shard, term in rows]
            x = rs.make_array_from_single_device_arrays(x.shape, x.sharding, terms)
        return right(run, x, to=to)

    return {"steps": {"reshard": wrong}}


def inverted(mesh):
    return replace(mesh, devices=tuple(sorted(mesh.devices)[k] for k in np.argsort(mesh.devices)))


def in_mesh_order(sharding):
    return replace(sharding, spec=tuple(tuple(sorted(axes)) for axes in sharding.spec))


FAULTS = {
    "swapped axes": ("placement", each_sharding(in_mesh_order), "holds device"),
    "sorted devices": (
        "placement",
        each_mesh(lambda m: replace(m, devices=tuple(sorted(m.devices)))),
        "holds device",
    ),
    "inverted device order": ("placement", each_mesh(inverted), "holds device"),
    "ignored logical ids": (
        "placement",
        each_sharding(lambda s: replace(s, logical_ids=None)),
        "device",
    ),
    "one wrong replica": (
        "placement",
        each_buffer(np.zeros_like, when=lambda s: s.replica_id == 3),
        "its replica on device 0 is right",
    ),
    "lost -0.0": ("placement", each_buffer(lambda a: a + 0, "float32"), "sign of a zero"),
    "flushed subnormals": (
        "placement",
        each_buffer(lambda a: np.where(abs(a) < 1e-300, np.copysign(0, a), a), "float64"),
        "flushed to zero",
    ),
    "lost NaN": (
        "placement",
        each_buffer(lambda a: np.where(a != a, a.dtype.type(1), a), "bfloat16"),
        "NaN was lost",
    ),
    "wrong dtype": ("placement", each_buffer(lambda a: a.astype("int8"), "int4"), "not int4"),
    "64 bits through 32": (
        "placement",
        each_buffer(lambda a: a.astype("int32").astype("int64"), "int64"),
        "elements differ",
    ),
    "conjugated": ("placement", each_buffer(np.conj, "complex128"), "elements differ"),
    "scalar as vector": ("placement", each_buffer(np.atleast_1d), "shape (1,), not ()"),
    "reversed block": ("placement", each_buffer(np.flip), "wrong order"),
    "missing device": (
        "placement",
        {"answer": lambda a, q: Answer(a.shards[:7])},
        "exactly once",
    ),
    "device twice": (
        "placement",
        {"answer": lambda a, q: Answer([*a.shards, a.shards[0]])},
        "exactly once",
    ),
    "no replica ids": ("placement", each_shard(lambda s: replace(s, replica_id=0)), "replica id"),
    "inclusive stops": (
        "placement",
        each_shard(lambda s: replace(s, index=tuple((a, b - 1) for a, b in s.index))),
        "wrong index",
    ),
    "pad for nested": ("uneven", each_sharding(lambda s: replace(s, uneven="pad")), "holds"),
    "ignored memory kind": (
        "memory",
        each_shard(lambda s: replace(s, memory="device")),
        "memory kind",
    ),
    "reshard does nothing": ("reshard", reshard_by(lambda right, run, x, to: x), "shape"),
    "reshard in mesh order": (
        "reshard",
        reshard_by(lambda right, run, x, to: right(run, x, to=in_mesh_order(to))),
        "holds device",
    ),
    "compiled output replicated": (
        "reshard-jit",
        {"question": lambda q: replace(q, out=Sharding())},
        "shape",
    ),
    "target mesh sorted": (
        "reshard-across",
        {
            "question": lambda q: replace(
                q,
                meshes=(
                    q.meshes[0],
                    replace(q.meshes[1], devices=tuple(sorted(q.meshes[1].devices))),
                ),
            )
        },
        "device",
    ),
    "dropped term": ("unreduced", with_terms(lambda a, term: a * bool(term != 1)), "as numbers"),
    "terms counted twice": ("unreduced", with_terms(lambda a, term: a + a), "as numbers"),
    "value in every term": (
        "unreduced",
        each_sharding(lambda s: replace(s, unreduced=())),
        "devices wrong",
    ),
    "uneven accepted": (
        "rejection",
        each_sharding(lambda s: replace(s, uneven="pad")),
        "must refuse",
    ),
    "unknown memory accepted": (
        "rejection",
        each_sharding(lambda s: replace(s, memory=None)),
        "MEM-2",
    ),
    "manual as replicated": ("hlo", each_fact("manual", "replicated"), "hlo differs"),
    "closed dimensions": ("sdy", each_fact("?", ""), "sdy differs"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_caught_and_explained(name):
    family, fault, says = FAULTS[name]
    outcome = first_catch([family], **fault)
    assert outcome is not None
    assert says in outcome.diagnosis


def test_without_a_fault_nothing_is_caught():
    assert first_catch({family for family, _, _ in FAULTS.values()}) is None


@pytest.mark.parametrize(
    ("mesh", "text", "verdict"),
    [
        ("x=2,y=2", "{devices=[2,2]0,2,1,3 last_tile_dim_replicate}", "pass"),
        ("x=2,y=2", "{devices=[2,2]2,0,3,1 last_tile_dim_replicate}", "pass"),
        ("x=2,y=2", "{devices=[2,2]0,1,2,3 last_tile_dim_replicate}", "wrong"),
        ("x=2,y=2", "{devices=[2,2]0,2,1,3 last_tile_dims={manual}}", "wrong"),
        ("x=2,y=2:ma", "{devices=[2,2]0,2,1,3 last_tile_dims={manual}}", "pass"),
        ("x=2,y=2:ma", "{devices=[2,2]0,2,1,3 last_tile_dims={unreduced}}", "wrong"),
        ("x=1,y=1", "{devices=[1]<=[1]}", "pass"),
        ("x=2,y=2", "nonsense", "wrong"),
    ],
)
def test_hlo_may_be_spelled_otherwise_but_must_mean_the_same(mesh, text, verdict):
    expectation = expect(parse_id(f"case/{mesh}//to_hlo(rank=1,sharding=P(y))"))
    assert judge_answer(expectation, Answer(facts={"hlo": text})).verdict == verdict
