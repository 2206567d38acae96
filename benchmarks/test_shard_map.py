"""`shard_map` beside JAX's compile and run, and how its time grows."""

import jax
import numpy as np
import pytest

import refshard as rs


def program(framework, devices, body):
    spec = framework.P("x")
    mesh = framework.make_mesh((devices,), ("x",))
    value = np.arange(devices, dtype=np.float32)
    placed = framework.device_put(value, framework.NamedSharding(mesh, spec))
    return framework.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec), placed


def ours(devices, body):
    mapped, placed = program(rs, devices, body)
    return lambda: mapped(placed)


def test_one_collective_on_8_devices(compare):
    def compile_and_run():  # a new function each time, so that no cache serves it
        mapped, placed = program(jax, 8, lambda v: jax.lax.psum(v, "x"))
        return jax.jit(mapped)(placed).block_until_ready()

    result = compare(
        lambda: ours(8, lambda v: rs.lax.psum(v, "x"))(),
        compare.peer("JAX's compile and run", compile_and_run, faster=5),
    )
    assert result.tolist() == compile_and_run().tolist()


def body_of(name, devices):
    ring = [(k, (k + 1) % devices) for k in range(devices)]
    return {
        "psum": lambda v: rs.lax.psum(v, "x"),
        "all_gather": lambda v: rs.lax.all_gather(v, "x", tiled=True)[-1:],
        "ppermute": lambda v: rs.lax.ppermute(v, "x", ring),
    }[name]


def repeated(call, times):
    return lambda: [call() for _ in range(times)]


@pytest.mark.parametrize("devices", [512, 4096])
@pytest.mark.parametrize("name", ["psum", "all_gather", "ppermute"])
def test_time_is_linear_in_devices(compare, name, devices):
    small = repeated(ours(64, body_of(name, 64)), devices // 64)
    result = compare(
        ours(devices, body_of(name, devices)),
        compare.peer(f"{devices // 64} runs on 64 devices", small, within=2),
        rounds=3,
    )
    assert result[0] == (sum(range(devices)) if name == "psum" else devices - 1)


def test_time_is_linear_in_collectives(compare):
    def chain(length):
        def body(v):
            for _ in range(length):
                v = rs.lax.pmax(v, "x") + 1
            return v

        return ours(64, body)

    short = compare.peer("10 runs of 10", repeated(chain(10), 10), within=1.2)
    assert compare(chain(100), short, rounds=3)[0] == 163
