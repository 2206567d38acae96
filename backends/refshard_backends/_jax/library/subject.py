"""A call of JAX's library as a subject of `check`."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from refshard_backends._jax.backend import JaxBackend
from refshard_backends._jax.check.arrays import Input
from refshard_backends._jax.check.limits import require_memory, require_sendable
from refshard_backends._jax.check.loading import use_defaults
from refshard_backends._jax.check.promises import broken_promise
from refshard_backends._jax.check.traced import Traced, quick_jit
from refshard_backends._jax.library.call import Call, Spec
from refshard_backends._jax.library.source import defined, source_of
from refshard_backends._protocol.subject import CannotCheck, Held, Outline, Subject, Way


@contextlib.contextmanager
def as_users_run(backend: JaxBackend) -> Iterator[None]:
    """JAX's defaults, for a while. The same worker may go on to cases, which need 64 bits."""
    x64 = jax.config.jax_enable_x64
    use_defaults(backend)
    jax.config.update("jax_enable_x64", False)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", x64)


class CallSubject(Subject):
    """Raises `CannotCheck` if the call does not trace."""

    def __init__(self, backend: JaxBackend, call: Call, screening: bool) -> None:
        self._backend, self._screening = backend, screening
        names, sizes = zip(*call.mesh, strict=True)
        if (count := math.prod(sizes)) > jax.device_count():
            raise CannotCheck(f"the call needs {count} devices, and there are {jax.device_count()}")
        self._mesh = Mesh(np.array(jax.devices()[:count]).reshape(sizes), names)
        with as_users_run(backend):
            try:
                self.source = source_of(call)
                run = self._function()
                jaxpr = jax.make_jaxpr(run)(*self.source.inputs)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}".partition("\n")[0]
                raise CannotCheck(f"the call does not trace: {cause}") from None
        require_memory(jaxpr.out_avals)
        require_sendable(jaxpr.out_avals)
        pairs = zip(self.source.inputs, self.source.in_specs, strict=True)
        inputs = [Input(x, self._sharding(spec)) for x, spec in pairs]
        outs = [None if spec is None else self._sharding(spec) for spec in self.source.out_specs]
        paths = [f"the gradient of v{at}" for at in call.wrt]
        paths = paths or [f"result {at}" for at in range(len(outs))]
        native = (quick_jit if screening else jax.jit)(run, out_shardings=outs)
        self.traced = Traced(jaxpr, inputs, paths, outs, native)

    def _sharding(self, spec: Spec) -> Any:
        return NamedSharding(self._mesh, PartitionSpec(*(axes or None for axes in spec)))

    def _function(self) -> Any:
        def constrain(x: Any, spec: Any) -> Any:
            return jax.lax.with_sharding_constraint(x, NamedSharding(self._mesh, spec))

        return defined(self.source.text, "run", P=PartitionSpec, constrain=constrain)

    @functools.cached_property
    def _broken_promise(self) -> str:
        """Why the call has no one right result, as when two updates go to one element."""
        rewriter = self.traced.rewriter(Way("plain"), watching=True)

        def watched(*arrays: Any) -> Any:
            rewriter.call(self.traced.jaxpr, arrays)
            steps = [site for site in rewriter.sites.values() if _may_break_promise(site)]
            values = rewriter.watched
            return [
                [values[x.address] if x.address else x.array for x in s.operands] for s in steps
            ]

        operands = jax.device_get(quick_jit(watched)(*self.source.inputs))
        eqns = [site.eqn for site in rewriter.sites.values() if _may_break_promise(site)]
        return next(filter(None, map(broken_promise, eqns, operands)), "")

    def outline(self) -> Outline:
        return self.traced.outline()

    def run(self, way: Way) -> Sequence[Held]:
        with as_users_run(self._backend):
            outputs = self.traced.run(way)
            if way == Way("plain") and not self._screening:
                return [replace(each, unchecked=self._broken_promise) for each in outputs]
            return outputs

    def script(self) -> str:
        return self._backend.preamble() + self.source.script()


def _may_break_promise(site: Any) -> bool:
    is_step = site.eqn is not None and not site.levels
    return is_step and site.eqn.primitive.name.startswith(("gather", "scatter", "sort"))
