"""A traced JAX function as a subject."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from refshard_backends._jax.backend import _is_refusal
from refshard_backends._jax.check.arrays import (
    Input,
    enable_x64,
    held,
    is_inexact,
    on_one_device,
    splits,
    to_host,
    use_mesh,
)
from refshard_backends._jax.check.limits import elements, memory_limit, require_room
from refshard_backends._jax.check.rewriting import (
    Rewriter,
    all_eqns,
    coarsest_epsilon,
    epsilon_of,
    given_shardings,
)
from refshard_backends._jax.program import knows_option
from refshard_backends._jax.screening import CHEAP_CODE
from refshard_backends._protocol.backend import Rejected
from refshard_backends._protocol.subject import (
    CannotCheck,
    Held,
    Outline,
    Subject,
    Way,
    nudge_size,
    nudged,
)

_NO_KERNEL = re.compile(r"^(UNIMPLEMENTED|NOT_FOUND).*(CPU|Host|platform|Dot with multiple)")
_BODY_RAN_TWICE = (
    "The body of each shard_map ran on both sides, so a slip inside one, such as a missing psum, "
    "shows only if replicas disagree. A reference function finds the rest, and checks JAX's rules "
    "for a collective under vmap or in a gradient."
)


def quick_jit(fn: Callable[..., Any], **options: Any) -> Any:
    """With cheap code generation. Only the user's own sharded run keeps the default settings."""
    quick = {name: value for name, value in CHEAP_CODE.items() if knows_option(name, value)}
    return jax.jit(fn, compiler_options=quick | options.pop("compiler_options", {}), **options)


@contextlib.contextmanager
def running(way: Way) -> Iterator[None]:
    """The settings under which a way is traced and run."""
    with (
        enable_x64(way.wide),
        contextlib.nullcontext() if way.side == "sharded" else on_one_device(),
    ):
        yield


@dataclass(eq=False)
class Traced(Subject):
    """A closed jaxpr, its inputs, and a path for each of its outputs.

    ``native`` is the user's own function on the flat inputs, if the sharded side is to call that.
    ``out_shardings`` has None for each output that is left to the compiler.
    """

    jaxpr: Any
    inputs: Sequence[Input]
    paths: Sequence[str]
    out_shardings: Sequence[Any] | None = None
    native: Callable[..., Sequence[Any]] | None = None
    reference: Subject | None = None
    mesh: Any = None  # that must be set for the sharded side
    compiler_options: Mapping[str, Any] = field(default_factory=dict)  # of the sharded side
    notes: tuple[str, ...] = ()
    _compiled: dict[Way, Any] = field(default_factory=dict, init=False)

    @functools.cached_property
    def epsilon(self) -> float:
        own = coarsest_epsilon(self.jaxpr)
        return max(own, self.reference.epsilon) if isinstance(self.reference, Traced) else own

    def shardings(self) -> Iterator[Any]:
        """Every sharding that the program names."""
        yield from (each.sharding for each in self.inputs)
        yield from self.out_shardings or ()
        for eqn in all_eqns(self.jaxpr):
            for param in eqn.params.values():
                yield from given_shardings(param if isinstance(param, tuple) else [param])

    def outline(self) -> Outline:
        maps = [eqn for eqn in all_eqns(self.jaxpr) if eqn.primitive.name == "shard_map"]
        is_split = any(eqn.params["mesh"].size > 1 for eqn in maps)
        notes = (_BODY_RAN_TWICE,) if maps and not self.reference else ()
        return Outline(
            epsilon=self.epsilon,
            is_split=is_split or any(map(splits, self.shardings())),
            has_reference=self.reference is not None,
            notes=self.notes + notes,
        )

    def arguments(self, way: Way) -> list[Any]:
        if way == Way("sharded") and self.native is not None:
            return [each.as_given() for each in self.inputs]
        inputs = [each.widened() if way.wide else each for each in self.inputs]
        for at, (each, given) in enumerate(zip(inputs, self.inputs, strict=True)):
            epsilon = epsilon_of(given.value.dtype) if way.coarse else self.epsilon
            inputs[at] = replace(each, value=nudged(each.value, way, epsilon))
        return [each.placed() if way.side == "sharded" else each.unplaced() for each in inputs]

    @property
    def asked_shardings(self) -> list[Any]:
        return list(self.out_shardings or [None] * len(self.paths))

    def rewriter(self, way: Way, **options: Any) -> Rewriter:
        return Rewriter(plain=way.side != "sharded", wide=way.wide, **options)

    def context(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self.mesh is None else use_mesh(self.mesh)

    def jit(self, fn: Callable[..., Any], way: Way, out_shardings: Any, quick: bool = True) -> Any:
        if way.side != "sharded":
            return quick_jit(fn)
        options = {"out_shardings": out_shardings, "compiler_options": dict(self.compiler_options)}
        return (quick_jit if quick else jax.jit)(fn, **options)

    def _rewritten(self, way: Way) -> Any:
        def rewritten(*arrays: Any) -> list[Any]:
            return self.rewriter(way).call(self.jaxpr, arrays)

        return self.jit(rewritten, way, self.asked_shardings, quick=way != Way("sharded"))

    def _nudging(self, way: Way) -> Any:
        """Sums are nudged too, since weights may be constants, or be drawn from a key."""

        def rewritten(number: Any, *arrays: Any) -> list[Any]:
            def nudge(x: Any, dtype: Any = None) -> Any:
                if not is_inexact(x.dtype):
                    return x
                size = nudge_size(way, self.epsilon if dtype is None else epsilon_of(dtype))
                exact = x.astype(np.float32) if x.dtype.itemsize < 4 else x
                moved = exact * (1 + size * jnp.sin(jnp.log(abs(exact)) * 1e3 * number))
                return jnp.where(jnp.isfinite(moved), moved, exact).astype(x.dtype)

            options = {"nudge_constant" if way.coarse else "nudge": nudge}
            return self.rewriter(way, **options).call(self.jaxpr, arrays)

        return self.jit(rewritten, way, None)

    def _require_room(self, way: Way) -> None:
        """Only the compiler knows which of a program's large values ever exist in memory."""
        sizes = (elements(var.aval) for eqn in all_eqns(self.jaxpr) for var in eqn.outvars)
        if 8 * sum(sizes) * jax.device_count() > memory_limit():
            require_room(self._rewritten(way).lower(*self.arguments(way)).compile(), way)

    def results(self, way: Way) -> Sequence[Any]:
        """The outputs as JAX's arrays. Call it under `running`."""
        kind = replace(way, nudge=min(way.nudge, 1))  # one compile serves every nudge
        if kind not in self._compiled and way.nudge:
            self._compiled[kind] = self._nudging(way)
        elif kind not in self._compiled:
            self._require_room(way)
            native = self.native if way == Way("sharded") else None
            self._compiled[kind] = native or self._rewritten(way)
        number = [np.float32(way.nudge)] if way.nudge else []
        results = self._compiled[kind](*number, *self.arguments(way))
        return list(jax.block_until_ready(results))

    def run(self, way: Way) -> Sequence[Held]:
        if way.side == "reference" and self.reference is not None:
            return self.reference.run(replace(way, side="plain"))
        with running(way):
            try:
                pairs = list(zip(self.paths, self.results(way), strict=True))
            except Exception as error:
                if isinstance(error, jax.errors.JaxRuntimeError):  # the compiler's, so no refusal
                    if _NO_KERNEL.search(str(error)):
                        raise CannotCheck(f"this platform lacks a kernel: {error}") from None
                elif _is_refusal(error):
                    raise Rejected(f"{type(error).__name__}: {error}") from None
                raise
            if way.side == "sharded":
                return [
                    held(*pair, asked)
                    for pair, asked in zip(pairs, self.asked_shardings, strict=True)
                ]
            return [Held.whole(path, to_host(array)) for path, array in pairs]
