"""What the adapters decide for accelerators. There is none here, so the decisions are pure."""

import socket

import pytest

from refshard_backends import Options, Unavailable
from refshard_backends._jax import platforms as jax_platforms
from refshard_backends._jax.processes import join_processes
from refshard_backends._protocol.wire import to_json
from refshard_backends._record.stage import Expression, Recorder
from refshard_backends._record.steps import Steps
from refshard_backends._serve.hosts import placed
from refshard_backends._torch import platforms as torch_platforms
from refshard_conformance._case.ids import parse_id

NO_EMULATION = (
    "UNIMPLEMENTED: While rewriting computation to not contain X64 element types, XLA "
    "encountered an HLO for which this rewriting is not implemented: %all-reduce.0"
)


def collective(op, dtype, devices=4):
    body = f"body={{{op}(v0,axes=(x))}},in_specs=(P(x)),out_spec=P(x)"
    return f"t/x={devices}/{dtype}[{devices**2}]@P(x)/shard_map(v0,{body})/jit"


@pytest.mark.parametrize(
    ("case_id", "failure", "limit"),
    [
        (collective("pmax", "s64"), "INTERNAL", "64-bit"),
        (collective("psum_scatter", "u64"), "INTERNAL", "64-bit"),
        ("t/x=4/s64[4]@P(x)/neg(v0)/jit", NO_EMULATION, "64-bit"),
        (collective("pmax", "s32"), "INTERNAL", None),
        (collective("psum", "s64"), "INTERNAL", None),
        *((collective("psum", "f32", n), "INTERNAL", "partial-slice") for n in (3, 5, 6, 7)),
        *((collective("psum", "f32", n), "INTERNAL", None) for n in (1, 2, 8)),
    ],
)
def test_a_failure_is_put_down_to_the_tpu_only_where_it_has_a_limit(case_id, failure, limit):
    question = parse_id(case_id).question
    assert jax_platforms.limit_behind(failure, question, "tpu", 8) == limit
    assert limit is None or limit in jax_platforms.limits("tpu")
    for platform in ("cpu", "gpu"):
        assert jax_platforms.limit_behind(failure, question, platform, 8) is None


def test_dtypes_are_declared_for_the_platform():
    def lost(lacking, usual):
        features = Steps({}).features
        return {each.removeprefix("dtype:") for each in features(usual) - features(lacking)}

    on_jax, on_torch = jax_platforms.lacking_dtypes, torch_platforms.lacking_dtypes
    assert lost(on_jax("tpu"), on_jax("cpu")) == {"float64", "complex128"}
    assert lost(on_jax("gpu"), ()) == set()
    assert lost(on_torch("nccl"), on_torch("gloo")) == {"int16", "uint16", "uint32", "uint64"}


@pytest.mark.parametrize(
    ("failure", "limit"),
    [
        ("Invalid scalar type", "dtype"),
        ("Input tensor data type is not supported for NCCL process group: ComplexFloat", "dtype"),
        ("Unsupported Float8 type for NCCL reduction", "dtype"),
        ("NCCL error: unhandled cuda error", None),
    ],
)
def test_gloo_and_nccl_decline_in_their_own_words(failure, limit):
    assert torch_platforms.limit_behind(failure) == limit


def group(machines, **options):
    """Each process's options, for a letter that names the machine of each."""
    hosts = [{"machine": each} for each in machines]
    shared = Options("gpu", processes=len(hosts), **options)
    return [placed(shared, process, hosts) for process in range(len(hosts))]


def test_the_options_on_the_wire_leave_out_what_a_worker_works_out():
    sent = {"platform", "devices", "processes", "mode", "coordinator", "process"}
    assert to_json(Options()).keys() == sent


def test_each_rank_has_its_own_gpu_or_is_refused():
    assert [torch_platforms.own_gpu(each, 2) for each in group("abab")] == [0, 0, 1, 1]
    for each in group("a" * 8):
        with pytest.raises(Unavailable, match="8 ranks cannot share 4 GPU"):
            torch_platforms.own_gpu(each, 4)


@pytest.mark.parametrize(
    ("machines", "devices", "gpus"),
    [
        ("aa", None, [[0], [1]]),
        ("aa", 4, [[0, 1], [2, 3]]),
        ("aabb", 8, [[0, 1], [2, 3], [0, 1], [2, 3]]),
    ],
)
def test_jax_processes_on_one_machine_get_different_gpus(machines, devices, gpus):
    processes = group(machines, devices=devices)
    assert [jax_platforms.gpu_shares(each)[each.local_process] for each in processes] == gpus


@pytest.mark.parametrize("platform", ["gpu", "cpu"])
def test_jax_is_told_of_a_share_of_gpus_as_it_joins(platform, monkeypatch):
    monkeypatch.setenv("no_grpc_proxy", "")
    recorder, options = Recorder(), Options(platform, 4, 2, local_processes=2)
    process = Expression(recorder, "process")
    join_processes(recorder, options, process, process, "127.0.0.1", 1)
    for words in ("gpus = [[0, 1], [2, 3]]", "local_device_ids=gpus[process]"):
        assert (words in recorder.source()) == (platform == "gpu"), recorder.source()


def test_a_jax_process_that_shares_no_gpu_is_left_alone():
    assert [jax_platforms.gpu_shares(each) for each in group("ab")] == [None, None]
    assert jax_platforms.gpu_shares(Options("cpu", processes=2, local_processes=2)) is None


def test_a_coordinator_must_be_reachable_from_other_machines(monkeypatch):
    def resolve(name, port, **_):
        known = {"node0": "127.0.1.1", "192.0.2.1": "192.0.2.1"}
        if name not in known:
            raise socket.gaierror
        return [(socket.AF_INET, socket.SOCK_STREAM, 0, "", (known[name], port))]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    with pytest.raises(Unavailable, match=r"node0 \(127.0.1.1\) is a loopback .* the IP address"):
        group("ab", coordinator="node0:1")
    with pytest.raises(Unavailable, match="a cannot resolve node9"):
        group("ab", coordinator="node9:1")
    assert len(group("aa", coordinator="node0:1")) == 2
    assert len(group("ab", coordinator="192.0.2.1:1")) == 2
