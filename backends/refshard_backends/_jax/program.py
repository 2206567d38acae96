"""Turning a question into JAX calls, on a stage that either runs or records them."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Sequence
from typing import Any

import jax as installed_jax

from refshard_backends._jax.screening import CHEAP_CODE, compiled_without_symbols
from refshard_backends._jax.shards import local_shards
from refshard_backends._protocol.backend import Shard
from refshard_backends._protocol.question import Body, Input, Mesh, Question, Sharding
from refshard_backends._record.program import BaseProgram, packed
from refshard_backends._record.stage import Stage
from refshard_backends._record.steps import Steps

VERSION = tuple(int(part) for part in re.findall(r"\d+", installed_jax.__version__)[:3])

_LIMITS = {
    "unreduced-text": "JAX 0.12 lowers unreduced axes to an extra dimension, not to a mark",
    "long-vector": "the compiled program would hold in memory a vector that is only peeked at",
    "across-hosts": "between processes, an array moves only within one set of devices",
    "pmap-across-hosts": "pmap across processes maps over all, each with an equal run of devices",
}

STEPS = Steps(_LIMITS)
step, query = STEPS.step, STEPS.query

ENZYME_SETTING, ENZYME_OPTION = "enzyme_comms_opt", "xla_enable_enzyme_comms_opt"


@functools.cache
def _takes(**options: bool | int) -> bool:
    try:
        installed_jax.jit(lambda: 0).lower().compile(options)
    except installed_jax.errors.JaxRuntimeError:
        return False
    return True


def knows_option(name: str, value: bool | int = False) -> bool:
    """Whether this release of XLA has an option of this name that takes this value."""
    return _takes(**{name: value})


def compiler_options(question: Question) -> dict[str, bool | int]:
    """The XLA options that the question's settings stand for."""
    options: dict[str, bool | int] = {}
    if "screening" in question.config:
        every = _takes(**CHEAP_CODE)  # one compile, where each new worker would make four
        options |= {name: x for name, x in CHEAP_CODE.items() if every or knows_option(name, x)}
    if ENZYME_SETTING in question.config and knows_option(ENZYME_OPTION):
        options[ENZYME_OPTION] = question.config[ENZYME_SETTING] == "on"
    return options


class Program(BaseProgram):
    """One question's meshes, and JAX's modules as the stage provides them."""

    steps = STEPS

    def __init__(
        self, stage: Stage, question: Question, devices: Any, owners: Sequence[int] = ()
    ) -> None:
        super().__init__(stage, question)
        self.devices = devices
        self.owners = owners  # the process of each device; empty for a single process
        self.in_shard_map = False  # whether the steps now being traced are in the body of one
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
        mesh = self.meshes[sharding.mesh]
        if self.in_shard_map and VERSION >= (0, 7):  # these want the mesh with its manual axes
            mesh = self.jax.sharding.get_abstract_mesh()
        return self.stage.member("jax.sharding", "NamedSharding")(
            mesh,
            self.spec(sharding),
            **{name: value for name, value in extras.items() if value is not None},
        )

    def is_explicit(self, mesh: int = 0) -> bool:
        return "explicit" in self.question.meshes[mesh].types

    def under_mesh(self, mesh: int = 0) -> Any:
        """A context in which this mesh is current."""
        enter = self.jax.set_mesh if VERSION >= (0, 7, 1) else self.jax.sharding.use_mesh
        return enter(self.meshes[mesh])

    def function(self, name: str, arity: int, body: Body, *, shard_map: bool = False) -> Any:
        """A body as a function for JAX to trace. ``shard_map`` says that it is the body of one."""

        def call(*arguments: Any) -> Any:
            outside = self.in_shard_map
            self.in_shard_map = outside or shard_map
            try:
                return packed(self.evaluate(body, arguments))
            finally:
                self.in_shard_map = outside

        return self.stage.function(name, arity, call)

    def placed(self, value: Any, sharding: Sharding, rank: int) -> Any:
        if not self.owners or sharding.unreduced or len(sharding.spec) > rank:
            return self.jax.device_put(value, self.sharding(sharding))
        # `device_put` would first compare the processes' values, which fails on NaN.
        whole = self.stage.let("whole", value)
        return self.jax.make_array_from_callback(
            whole.shape, self.sharding(sharding), lambda index: whole[index]
        )

    def input(self, number: int, given: Input) -> Any:
        value = self.stage.array(given.value)
        if given.sharding is not None:
            value = self.placed(value, given.sharding, len(given.value.shape))
        return self.stage.let(f"v{number}", value)

    def shards(self, array: Any) -> list[Shard]:
        positions = {device: position for position, device in enumerate(self.devices)}
        return local_shards(array, positions.__getitem__)

    def outputs(self) -> list[Any]:
        """All that is reported: for each call in turn, its outputs and the inputs that it kept."""
        calls = self.inputs_of_calls()
        if not self.question.jit:
            return [x for inputs in calls for x in self._eager(inputs) + self.kept(inputs)]
        function = self.jitted() if len(calls) == 1 else self.stage.let("jitted", self.jitted())
        with self.jit_context():
            if "screening" in self.question.config and len(calls) == 1:
                function = compiled_without_symbols(function.lower(*calls[0]))
            return [x for v in calls for x in self.named_outputs(function(*v)) + self.kept(v)]

    def _eager(self, inputs: Sequence[Any]) -> list[Any]:
        question = self.question
        moved = [
            x if wanted.sharding is None else self.jax.device_put(x, self.sharding(wanted.sharding))
            for x, wanted in zip(self.evaluate(question.body, inputs), question.wanted, strict=True)
        ]
        return self.named_outputs(packed(moved))

    def jitted(self) -> Any:
        """The steps and the outputs' moves, as one function to call under `jit_context`."""
        question = self.question
        function = self.function("program", len(question.inputs), question.body)
        targets = [each.sharding for each in question.wanted]
        options: dict[str, Any] = {}
        if any(targets):
            options["out_shardings"] = packed([each and self.sharding(each) for each in targets])
        if donated := tuple(at for at, each in enumerate(question.inputs) if each.donated):
            options["donate_argnums"] = donated
        if chosen := compiler_options(question):
            options["compiler_options"] = chosen
        return self.jax.jit(function, **options)

    def jit_context(self) -> Any:
        # Explicit types need a current mesh, which a program over several cannot have.
        typed = len(self.meshes) == 1 and self.is_explicit()
        return self.under_mesh() if typed else contextlib.nullcontext()
