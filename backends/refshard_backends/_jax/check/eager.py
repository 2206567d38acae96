"""A function that cannot be traced, as when it reads a value on the host, as a subject."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp

from refshard_backends._jax.check.arrays import Input, held, is_inexact, splits, to_host
from refshard_backends._jax.check.flat import Flat
from refshard_backends._jax.check.traced import running
from refshard_backends._protocol.subject import CannotCheck, Held, Outline, Subject, Way, nudged
from refshard_backends._record.target import account_of


@dataclass
class Eager(Subject):
    """It is called as it is: on sharded arguments, and on the same values on one device."""

    function: Flat
    inputs: Sequence[Input]
    why: str  # it cannot be traced
    reference: Subject | None = None

    def outline(self) -> Outline:
        dtypes = [each.value.dtype for each in self.inputs if is_inexact(each.value.dtype)]
        # Its casts cannot be seen, so it is allowed to round more than its arguments' dtypes do.
        return Outline(
            epsilon=max(float(jnp.finfo(each).eps) for each in (*dtypes, jnp.float16)),
            is_split=any(splits(each.sharding) for each in self.inputs),
            has_reference=self.reference is not None,
            notes=(f"The function ran without jit, since tracing it raised {self.why}",),
        )

    def run(self, way: Way) -> Sequence[Held]:
        if way.wide:
            raise CannotCheck("it cannot be traced")
        if way.side == "reference" and self.reference is not None:
            return self.reference.run(replace(way, side="plain"))
        function = self.function
        if way.side == "sharded":
            results = function(*(each.as_given() for each in self.inputs))
            return [held(*each) for each in zip(function.paths, results, strict=True)]
        epsilon = self.outline().epsilon
        inputs = [replace(each, value=nudged(each.value, way, epsilon)) for each in self.inputs]
        with running(way):
            try:
                results = function(*(replace(each, sharding=None).as_given() for each in inputs))
            except Exception as error:
                raise CannotCheck(
                    f"on one device the function raised {account_of(error)}"
                ) from None
        if any(len(each.devices()) > 1 for each in results if isinstance(each, jax.Array)):
            raise CannotCheck(
                "the function shards arrays itself, and cannot be run on one device because "
                f"tracing it raised {self.why}"
            )
        pairs = zip(function.paths, results, strict=True)
        return [Held.whole(path, to_host(array)) for path, array in pairs]
