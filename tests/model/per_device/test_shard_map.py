import collections
import gc
import logging
import signal
import subprocess
import sys
import threading
import weakref

import numpy as np
import pytest

import refshard as rs
from refshard import P, lax

MESH = rs.make_mesh((2, 2), ("x", "y"))
XY = P(("x", "y"))
X = np.arange(8)
Pair = collections.namedtuple("Pair", "first second")


def on_mesh(function, in_specs=XY, out_specs=XY, mesh=MESH, **options):
    return rs.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options)


def buffers(array):
    return [shard.data.tolist() for shard in array.global_shards]


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = set(threading.enumerate())
    yield
    assert set(threading.enumerate()) <= before


def test_blocks_are_cut_and_joined_by_the_specs():
    result = on_mesh(lambda v: v, P(("y", "x")), XY)(X)
    assert result.tolist() == [0, 1, 4, 5, 2, 3, 6, 7]
    assert result.sharding == rs.NamedSharding(MESH, XY)
    assert on_mesh(lambda v: v, P(), P("x"))(X[:2]).tolist() == [0, 1, 0, 1]


def test_specs_are_pytrees_or_prefixes():
    def body(tree, label, pair):
        return {"sum": Pair(tree["a"][0] + tree["b"], None), label: [pair.first, pair.second]}

    in_specs = ({"b": P(), "a": P("x")}, None, Pair(P("y"), P("y")))
    out_specs = {"sum": P("x"), "both": [P("y"), P("y")]}
    result = on_mesh(body, in_specs, out_specs)({"a": [X], "b": 10}, "both", Pair(X, -X))
    assert result["sum"].first.tolist() == list(range(10, 18))
    assert result["sum"].second is None
    assert [each.tolist() for each in result["both"]] == [X.tolist(), (-X).tolist()]


def test_the_decorator_takes_the_mesh_and_specs_when_it_is_called():
    @rs.shard_map(out_specs=P())
    def total(v):
        """Sums."""
        assert rs.get_abstract_mesh().manual_axes == ("x", "y")
        return lax.psum(v.sum(), "y")

    assert (total.__name__, total.__doc__) == ("total", "Sums.")
    with pytest.raises(rs.ShardingError, match="MESH-9"):
        total(X)
    with rs.set_mesh(MESH):
        assert int(total(rs.device_put(X, P("y")))) == 28
        assert rs.get_abstract_mesh().manual_axes == ()


def test_an_abstract_mesh_takes_the_devices_of_an_argument():
    mesh = rs.Mesh([3, 1], "x")
    mapped = on_mesh(lambda v: v, P("x"), P("x"), mesh.abstract_mesh)
    assert mapped(rs.device_put(X, rs.NamedSharding(mesh, P()))).sharding.mesh == mesh


def test_a_write_stays_on_its_device():
    def body(replicated, static):
        me = lax.axis_index(("x", "y"))
        shared = lax.psum(replicated, "x")
        for array in (replicated, static, shared):
            array += me
        lax.psum(0, "x")
        return replicated + static + shared

    given = np.zeros(1, int)
    assert on_mesh(body, (P(), None))(given, given).tolist() == [0, 3, 6, 9]
    assert given.tolist() == [0]


def test_devices_take_turns_in_mesh_order(capsys):
    def body(v):
        print("a", *v)
        lax.psum(v, "x")
        print("b", *v)
        return v

    on_mesh(body)(X[:4])
    assert capsys.readouterr().out.replace("\n", ",") == "a 0,a 1,a 2,a 3,b 0,b 1,b 2,b 3,"


def test_replicas_are_checked_by_value():
    with pytest.raises(rs.ShardingError, match=r"devices 0 and 1 .* 0 and 2.* along 'y'.*SMAP-4"):
        on_mesh(lambda v: v, XY, P("x"))(X)
    gathered = on_mesh(lambda v: lax.all_gather(v, "y", tiled=True), XY, P("x"))(X)  # SMAP-6
    assert gathered.tolist() == X.tolist()


@pytest.mark.rule("SMAP-5")
def test_unchecked_replicas_keep_their_own_values():
    result = on_mesh(lambda v: v, XY, P(), check_vma=False)(X[:4])
    assert (buffers(result), result.tolist()) == ([[0], [1], [2], [3]], [0])
    assert on_mesh(lambda v: v, P(), XY)(result).tolist() == [0, 1, 2, 3]


def test_unreduced_outputs_and_inputs_are_terms():
    pending = P("x", unreduced={"y"})
    result = on_mesh(lambda v: lax.pcast(v, "y", to="unreduced"), XY, pending)(X[:4])
    assert buffers(result) == [[0], [1], [2], [3]]
    assert rs.reshard(result, rs.NamedSharding(MESH, P())).tolist() == [1, 5]
    assert on_mesh(lambda v: v, pending, XY)(result).tolist() == [0, 1, 2, 3]


def test_partial_manual_runs_once_for_each_manual_coordinate():
    seen = []

    def body(v):
        seen.append(v.tolist())
        return lax.psum(v, "y")

    with rs.trace_collectives() as trace:
        result = on_mesh(body, P("y"), P(), axis_names={"y"})(X[:4])
    assert (seen, buffers(result)) == ([[0, 1], [2, 3]], [[2, 4]] * 4)
    assert trace[0].groups == ((0, 1), (2, 3))


@pytest.mark.rule("SMAP-8")
def test_a_nested_map_reaches_both_its_own_axes_and_the_outer_ones():
    @rs.shard_map(in_specs=P("x"), out_specs=P("x"), axis_names={"x"})
    def inner(v):
        return 100 * lax.axis_index(("x", "y")) + lax.all_gather(v, ("x", "y"), tiled=True)

    result = on_mesh(lambda v: inner(v)[None], P("y"), P("y"), axis_names={"y"})(X[:4])
    assert result.tolist() == [
        [0, 2, 1, 3, 200, 202, 201, 203],
        [100, 102, 101, 103, 300, 302, 301, 303],
    ]


@pytest.mark.parametrize(
    ("call", "rule"),
    [
        (lambda: on_mesh(lambda v: v)(X[:6]), "SMAP-3"),
        (lambda: on_mesh(lambda v: v)(1.0), "SMAP-3"),
        (lambda: on_mesh(lambda v: v.sum())(X), "SMAP-3"),
        (lambda: on_mesh(lambda v: v, axis_names={"x"})(X), "SMAP-7"),
        (lambda: on_mesh(lambda v: v, axis_names={"q"})(X), "SMAP-7"),
        (lambda: on_mesh(lambda v: lax.psum(v, "y"), P(), P(), axis_names={"x"})(X), "COLL-2"),
        (lambda: on_mesh(on_mesh(lambda v: v))(X), "SMAP-8"),
        (lambda: on_mesh(lambda v: v, (XY, XY))(X), "USE-2"),
        (lambda: on_mesh(lambda v: v, "x")(X), "USE-1"),
        (lambda: on_mesh(lambda v: v, XY, None)(X), "USE-1"),
        (lambda: on_mesh(lambda v: "text", XY, P())(X), "USE-1"),
        (lambda: on_mesh(lambda v: v, axis_names="x"), "USE-1"),
        (lambda: on_mesh(print, P(), P(), rs.make_mesh((4097,), "x"))(X), "LIMIT-3"),
    ],
)
def test_refusals(call, rule):
    with pytest.raises(rs.ShardingError) as caught:
        call()
    assert caught.value.rule == rule


def another_collective(v):
    if v[0] == 4:
        return lax.pmax(v, "x")
    return lax.psum(v, "x")


def early_return(v):
    v = lax.psum(v, "x")
    return v if lax.axis_index("y") else lax.psum(v, "x")


def line(function, offset):
    return f"{__file__}:{function.__code__.co_firstlineno + offset}"


@pytest.mark.parametrize(
    ("body", "lines"),
    [
        (
            another_collective,
            [
                f"devices 0, 1, 3: psum('x') of int64[2] at {line(another_collective, 3)}",
                f"device 2: pmax('x') of int64[2] at {line(another_collective, 2)}",
            ],
        ),
        (
            early_return,
            [
                f"devices 0, 2: psum('x') of int64[2] at {line(early_return, 2)}",
                f"devices 1, 3: returned int64[2] from early_return, {line(early_return, 0)}, "
                f"after psum at {line(early_return, 1)}",
            ],
        ),
        (lambda v: lax.psum(v[v > 0], "x"), ["device 0: psum('x') of int64[1]"]),
        (lambda v: lax.psum(v, "x" if v[0] else "y"), ["device 0: psum('y')"]),
        (lambda v: lax.ppermute(v, "x", [(0, int(v[0] > 0))]), ["0: ppermute('x', perm=[[0, 0]])"]),
        (lambda v: v if v[0] else v / 2, ["device 0: returned float64[2]"]),
        (lambda v: [v] if v[0] else {"a": v}, ["device 0: returned ['a']=int64[2]"]),
    ],
)
def test_disagreement_is_the_same_error_every_time(body, lines):
    messages = set()
    for _ in range(3):
        with pytest.raises(rs.DisagreementError, match="SMAP-9") as caught:
            on_mesh(body)(X)
        messages.add(str(caught.value))
    (message,) = messages
    assert all(each in message for each in lines), message


def test_an_exception_arrives_with_its_traceback_and_device():
    unwound = []

    def body(v):
        try:
            lax.psum(v, "x")
            v = 1 // int(v[0] - 4)
            return lax.psum(v, "x")
        finally:
            unwound.append(int(lax.axis_index(("x", "y"))))

    with pytest.raises(ZeroDivisionError) as caught:
        on_mesh(body, mesh=rs.Mesh([[9, 8], [7, 6]], ("x", "y")))(X)
    assert caught.value.__notes__ == ["raised on device 7 (x=1, y=0)"]
    assert caught.traceback[-1].name == "body"
    assert unwound == [2, 0, 1, 3]


def test_the_callers_context_reaches_every_device():
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        on_mesh(lambda v: 1.0 / (lax.psum(v, "x") - 10))(X)


def test_devices_can_log_and_be_traced(caplog):
    def body(v):
        logging.warning("on %s", threading.current_thread().name)
        return lax.psum(v, "x")

    called, previous = [], threading.gettrace()
    threading.settrace(lambda frame, *_: called.append(frame.f_code.co_name))
    try:
        on_mesh(body)(X)
    finally:
        threading.settrace(previous)
    assert len(caplog.records) == called.count("body") == 4


def test_a_map_keeps_no_result_for_the_collector_to_find():
    gc.disable()
    try:
        result = on_mesh(lambda v: lax.psum(v, "x"))(X)
        memory = weakref.ref(result.addressable_data(0).base)
        assert memory() is not None
        del result
        assert memory() is None
    finally:
        gc.enable()


def test_ctrl_c_reaches_the_caller_while_a_device_is_busy():
    busy, release = [], threading.Event()

    def body(v):
        lax.psum(v, "x")
        if v[0] == 4:
            busy.append(threading.current_thread())
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            release.wait(60)
        return lax.psum(v, "x")

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            on_mesh(body)(X)
        assert busy[0].is_alive()
    finally:
        signal.signal(signal.SIGINT, previous)
        release.set()
    busy[0].join(60)  # its next collective ends it
    assert not busy[0].is_alive()


def test_pdb_stops_on_one_device():
    script = """if True:
        import numpy as np, refshard as rs
        def body(v):
            if v == 2:
                breakpoint()
            return rs.lax.psum(v, "i")
        print(rs.pmap(body, "i")(np.arange(4)).tolist())
    """
    session = subprocess.run(
        [sys.executable, "-c", script], input="p int(v) * 111\nc\n", capture_output=True, text=True
    )
    assert "222" in session.stdout
    assert "[6, 6, 6, 6]" in session.stdout


def test_the_trace_has_groups_in_device_ids_and_bytes_per_device():
    def body(v):
        return lax.psum_scatter(lax.all_gather(v, ("y", "x"), tiled=True), "y", tiled=True)

    with rs.trace_collectives() as trace:
        on_mesh(body, mesh=rs.Mesh([[9, 8], [7, 6]], ("x", "y")))(X.astype(np.float32))
    assert trace == [
        rs.CollectiveRecord("all_gather", ("y", "x"), ((9, 7, 8, 6),), 8, 32, line(body, 1)),
        rs.CollectiveRecord("psum_scatter", ("y",), ((9, 8), (7, 6)), 32, 16, line(body, 1)),
    ]
    assert "psum_scatter over 'y': 32 bytes in and 16 out per device" in str(trace)


@pytest.mark.slow
def test_the_largest_mesh_runs():
    mesh = rs.make_mesh((64, 64), ("x", "y"))
    result = on_mesh(lambda v: lax.psum(v, "y"), XY, P("x"), mesh)(np.arange(4096))
    assert result.tolist() == np.arange(4096).reshape(64, 64).sum(axis=1).tolist()


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_a_python_number_keeps_the_dtype_of_what_it_meets(dtype):
    def step(x, rate):
        assert rate.shape == () and (x * rate.astype(np.float64)).dtype == np.float64
        rate *= 2
        return x * (1 - rate) + rate**2

    x = X.astype(dtype)
    for mapped in on_mesh(step, (XY, P())), rs.pmap(step, in_axes=(0, None)):
        np.testing.assert_array_equal(np.asarray(mapped(x, 0.25)), x / 2 + 0.25, strict=True)
    assert on_mesh(lambda x, rate: x * rate, (XY, P()))(x, np.float64(2)).dtype == np.float64
    assert on_mesh(lambda n: lax.psum(n, "x")[None], P())(3).tolist() == [6] * 4
