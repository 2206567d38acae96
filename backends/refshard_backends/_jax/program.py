"""Turning a question into JAX calls, on a stage that either runs or records them."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax as installed_jax

from refshard_backends._protocol.question import Body, Mesh, Question, Sharding, Step
from refshard_backends._record.stage import Stage, entry_for

VERSION = tuple(int(part) for part in re.findall(r"\d+", installed_jax.__version__)[:3])

# An entry is called as `entry(program, *args, **params)`.
STEPS: dict[str, Callable[..., Any]] = {}
# The steps that give facts in place of an array.
QUERIES: set[str] = set()
# The gaps for which an entry may raise `Unsupported`, each with its reason.
LIMITS: dict[str, str] = {}

step = functools.partial(entry_for, STEPS)


def query(op: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """`step`, for one that gives facts."""
    QUERIES.add(op)
    return step(op)


class Program:
    """One question's meshes, and JAX's modules as the stage provides them."""

    def __init__(
        self, stage: Stage, question: Question, devices: Any, owners: Sequence[int] = ()
    ) -> None:
        self.stage = stage
        self.question = question
        self.devices = devices
        self.owners = owners  # the process of each device; empty for a single process
        self.jax = stage.module("jax")
        self.jnp = stage.module("jax.numpy", "jnp")
        self.lax = stage.member("jax", "lax")
        self.np = stage.module("numpy", "np")
        self.P = stage.member("jax.sharding", "PartitionSpec", "P")
        self.meshes = [stage.let("mesh", self._mesh(mesh)) for mesh in question.meshes]

    def _mesh(self, mesh: Mesh) -> Any:
        count = len(mesh.devices)
        if mesh.devices == tuple(range(count)):
            devices = self.np.array(self.devices[:count])
        else:
            devices = self.np.array(self.devices)[list(mesh.devices)]
        types = {}
        if mesh.types != ("auto",) * len(mesh.sizes):
            axis_type = self.stage.member("jax.sharding", "AxisType")
            types["axis_types"] = tuple(getattr(axis_type, each.title()) for each in mesh.types)
        build = self.stage.member("jax.sharding", "Mesh")
        return build(devices.reshape(mesh.sizes), mesh.names, **types)

    def spec(self, sharding: Sharding) -> Any:
        entries = [
            self.P.UNCONSTRAINED if axes is None else axes[0] if len(axes) == 1 else axes or None
            for axes in sharding.spec
        ]
        marks = {"unreduced": sharding.unreduced, "reduced": sharding.reduced}
        return self.P(*entries, **{mark: set(axes) for mark, axes in marks.items() if axes})

    def sharding(self, sharding: Sharding) -> Any:
        extras = {"memory_kind": sharding.memory, "_logical_device_ids": sharding.logical_ids}
        return self.stage.member("jax.sharding", "NamedSharding")(
            self.meshes[sharding.mesh],
            self.spec(sharding),
            **{name: value for name, value in extras.items() if value is not None},
        )

    def is_explicit(self, mesh: int = 0) -> bool:
        return "explicit" in self.question.meshes[mesh].types

    def under_mesh(self, mesh: int = 0) -> Any:
        """A context in which this mesh is current."""
        enter = self.jax.set_mesh if VERSION >= (0, 7, 1) else self.jax.sharding.use_mesh
        return enter(self.meshes[mesh])

    def evaluate(self, steps: Sequence[Step], arguments: Sequence[Any]) -> Any:
        return self.stage.evaluate(STEPS, self, steps, arguments)

    def function(self, name: str, arity: int, body: Body) -> Any:
        return self.stage.function(name, arity, lambda *args: self.evaluate(body.steps, args))

    def placed(self, value: Any, sharding: Sharding, rank: int) -> Any:
        if not self.owners or sharding.unreduced or len(sharding.spec) > rank:
            return self.jax.device_put(value, self.sharding(sharding))
        # `device_put` would first compare the processes' values, which fails on NaN.
        whole = self.stage.let("whole", value)
        return self.jax.make_array_from_callback(
            whole.shape, self.sharding(sharding), lambda index: whole[index]
        )

    def result(self) -> Any:
        question, stage = self.question, self.stage
        inputs = []
        for number, each in enumerate(question.inputs):
            value = stage.array(each.value)
            if each.sharding is not None:
                value = self.placed(value, each.sharding, len(each.value.shape))
            inputs.append(stage.let(f"v{number}", value))

        if not question.jit:
            result = self.evaluate(question.steps, inputs)
            if question.out is not None:
                result = self.jax.device_put(result, self.sharding(question.out))
            return stage.let("result", result)

        function = self.jitted()
        with self.jit_context():
            return stage.let("result", function(*inputs))

    def jitted(self) -> Any:
        """The steps and the move to ``out``, as one function to call under `jit_context`."""
        question = self.question
        function = self.function("program", len(question.inputs), Body(question.steps))
        out = {} if question.out is None else {"out_shardings": self.sharding(question.out)}
        return self.jax.jit(function, **out)

    def jit_context(self) -> Any:
        # Explicit types need a current mesh, which a program over several cannot have.
        typed = len(self.meshes) == 1 and self.is_explicit()
        return self.under_mesh() if typed else contextlib.nullcontext()
