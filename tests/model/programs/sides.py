"""Runs the same code on JAX and on the model, and compares values and shardings."""

import importlib
import types

import jax
import numpy as np
import pytest

import refshard

X = (np.arange(64, dtype=np.float32) * 7 % 23 - 9).reshape(8, 8)


def side(package, numpy, axis_type):
    """One library's names, and X under several specs on its mesh."""
    kind = package.sharding.AxisType[axis_type]
    mesh = package.make_mesh((2, 4), ("x", "y"), (kind, kind))

    def on(*entries):
        return package.NamedSharding(mesh, package.P(*entries))

    def experimental(name):
        return importlib.import_module(f"{package.__name__}.experimental.{name}")

    specs = {"tiles": ("x", "y"), "rows": ("x",), "columns": (None, "y"), "whole": ()}
    arrays = {name: package.device_put(X, on(*spec)) for name, spec in specs.items()}
    names = {"jax": package, "lax": package.lax, "P": package.P, "np": numpy, "mesh": mesh}
    return types.SimpleNamespace(on=on, experimental=experimental, **names, **arrays)


def on_both(snippet, axis_type="Explicit", jit=False, our_numpy=np):
    results = []
    for package, numpy in ((jax, jax.numpy), (refshard, our_numpy)):
        s = side(package, numpy, axis_type)

        def run(arrays, s=s):
            return snippet(types.SimpleNamespace(**{**vars(s), **arrays}))

        arrays = {name: getattr(s, name) for name in ("tiles", "rows", "columns", "whole")}
        with package.set_mesh(s.mesh):
            results.append(package.tree.leaves((package.jit(run) if jit else run)(arrays)))
    return list(zip(*results, strict=True))


def assert_same(pairs, placed=True):
    assert pairs
    for theirs, ours in pairs:
        assert np.shape(ours) == np.shape(theirs)
        np.testing.assert_allclose(np.asarray(ours), np.asarray(theirs), rtol=1e-4, atol=1e-4)
        if placed:
            assert ours.sharding.is_equivalent_to(
                refshard.NamedSharding(theirs.sharding.mesh, theirs.sharding.spec), ours.ndim
            ), (ours.sharding.spec, theirs.sharding.spec)


def cases(**snippets):
    return pytest.mark.parametrize("snippet", snippets.values(), ids=snippets)
