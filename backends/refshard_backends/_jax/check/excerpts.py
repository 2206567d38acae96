"""A step taken out of its program, with the operands and the shardings that it had there."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from refshard_backends._jax.check.arrays import Input, is_inexact, use_mesh
from refshard_backends._jax.check.rewriting import (
    ARGUMENTS,
    MOVES,
    Address,
    Rewriter,
    Site,
    Value,
    is_elementwise,
    manual_sizes,
)
from refshard_backends._jax.check.scripts import script_of
from refshard_backends._jax.check.traced import Traced
from refshard_backends._jax.check.translation import question_of
from refshard_backends._jax.check.watching import Moment, Watch, is_map
from refshard_backends._protocol.question import Question
from refshard_backends._protocol.subject import CannotCheck, Key, Outline, Subject

MOST_NEIGHBOURS = 5
_MOST_CONSTANT = 64  # indices in an operand that stays a constant


def stays_constant(array: Any) -> bool:
    """Whether an operand that the compiler knew is small enough to be written into the step."""
    return bool(array.size <= (1 if is_inexact(array.dtype) else _MOST_CONSTANT))


def _is_constant(watch: Watch, address: Address | None, depth: int = 8) -> bool:
    """Whether the compiler knew the value, as it does an index written in the source."""
    if address is None:
        return True
    site = watch.sites[address[:-1]]
    if site.eqn is None:
        return address[:-1] != ARGUMENTS
    if depth == 0 or site.has_body or site.eqn.primitive.name == "axis_index":
        return False
    return all(_is_constant(watch, each.address, depth - 1) for each in site.operands)


def _neighbourhood(watch: Watch, address: Address, with_producers: bool) -> list[Address]:
    """The step, the constraints that touch it, and perhaps the steps that lead up to it."""
    site, chosen = watch.sites[address], [address]

    def may_join(other: Site) -> bool:
        if other.eqn is None or other.has_body or other.levels != site.levels:
            return False
        name = other.eqn.primitive.name
        return name in MOVES or (with_producers and not is_elementwise(other.eqn))

    for at in chosen:  # which grows
        for value in watch.sites[at].operands:
            if value.address is not None and not _is_constant(watch, value.address):
                source = value.address[:-1]
                has_room = len(chosen) <= MOST_NEIGHBOURS and source not in chosen
                if has_room and may_join(watch.sites[source]):
                    chosen.append(source)
    for at, other in watch.sites.items():
        is_move = may_join(other) and other.eqn.primitive.name in MOVES
        if is_move and other.operands[0].address in site.results:
            return [*sorted(chosen), at]
    return sorted(chosen)


def _mesh_of(inputs: Sequence[Input], shardings: Sequence[Any]) -> Any:
    named = (each for each in (*(x.sharding for x in inputs), *shardings) if each is not None)
    return next((each.mesh for each in named), None)


@dataclass(eq=False)
class Excerpt(Traced):
    """A few steps, which can be shrunk and written out."""

    @classmethod
    def of(
        cls,
        fn: Any,
        inputs: Sequence[Input],
        out_shardings: Sequence[Any],
        compiler_options: Mapping[str, Any] | None = None,
    ) -> Excerpt:
        """``fn`` gives a list, with a result for each of ``out_shardings``."""
        if (mesh := _mesh_of(inputs, out_shardings)) is None:
            raise CannotCheck("the step has no named sharding")
        with use_mesh(mesh):
            jaxpr = jax.make_jaxpr(fn)(*(each.placed() for each in inputs))
        paths = [f"result[{number}]" for number in range(len(out_shardings))]
        return cls(jaxpr, inputs, paths, out_shardings, compiler_options=compiler_options or {})

    def _smaller(self) -> Iterator[Key]:
        """An extent cut down in every operand that has it, or an operand that is not split."""
        for extent in sorted({n for each in self.inputs for n in each.value.shape}, reverse=True):
            lessers = sorted({1, 2, 4, extent // 2})
            yield from (["extent", extent, less] for less in lessers if 0 < less < extent)
        for number, each in enumerate(self.inputs):
            if each.sharding is not None and not each.sharding.is_fully_replicated:
                yield ["replicated", number]

    def outline(self) -> Outline:
        return replace(super().outline(), smaller=tuple(self._smaller()))

    def variant(self, key: Key) -> Subject:
        inputs = list(self.inputs)
        if key[0] == "replicated":
            given = inputs[key[1]]
            whole = NamedSharding(given.sharding.mesh, PartitionSpec())
            inputs[key[1]] = replace(given, sharding=whole)
        else:
            for number, each in enumerate(inputs):
                box: list[Any] = [slice(key[2] if n == key[1] else n) for n in each.value.shape]
                inputs[number] = replace(each, value=each.value[(*box, ...)])
        asked = self.asked_shardings, self.compiler_options
        return self.of(lambda *xs: Rewriter().call(self.jaxpr, xs), inputs, *asked)

    def question(self) -> Question | None:
        return question_of(self, _mesh_of(self.inputs, self.asked_shardings))

    def script(self) -> str | None:
        return script_of(self, _mesh_of(self.inputs, self.asked_shardings))


def _per_device(fn: Any, inputs: Sequence[Input], eqn: Any, mesh: Any) -> tuple[Any, list[Input]]:
    """A step of a `shard_map`'s body in one of its own. Blocks are joined along dimension 0."""
    spec, sizes = PartitionSpec(tuple(manual_sizes(eqn))), manual_sizes(eqn)
    shapes = [each.value.shape[1:] for each in inputs]
    joined = [
        Input(x.value.reshape(len(x.value) * math.prod(s[:1]), *s[1:]), NamedSharding(mesh, spec))
        for x, s in zip(inputs, shapes, strict=True)
    ]

    def body(*blocks: Any) -> Any:
        results = fn(*(x if s else x.reshape(()) for x, s in zip(blocks, shapes, strict=True)))
        return [x if x.ndim else x.reshape(1) for x in results]

    options = {"axis_names": set(sizes), "check_vma": eqn.params["check_vma"]}
    return jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec, **options), joined


def excerpt(watch: Watch, moment: Moment, with_producers: bool) -> Excerpt:
    """The step of one moment as a subject of its own."""
    sites = [watch.sites[at] for at in _neighbourhood(watch, moment.address, with_producers)]
    maps = [level.eqn for level in sites[0].levels if is_map(level)]
    if len(maps) > 1:
        raise CannotCheck("a step of nested shard_maps cannot be run alone")
    made = {address for site in sites for address in site.results}
    given: dict[Address, Input] = {}
    constants: dict[Address, Any] = {}
    for site in sites:
        for value, var in zip(site.operands, site.eqn.invars, strict=True):
            if value.address is not None and value.address not in made:
                array = watch.value(value.address, moment.turns).astype(var.aval.dtype)
                if stays_constant(array) and not maps and _is_constant(watch, value.address):
                    constants[value.address] = array
                else:
                    given[value.address] = Input(array, watch.sharding(value.address))

    def steps(*arrays: Any) -> list[Any]:
        values = {**constants, **dict(zip(given, arrays, strict=True))}
        for site in sites:
            operands = [
                Value(x.array.astype(var.aval.dtype) if x.address is None else values[x.address])
                for x, var in zip(site.operands, site.eqn.invars, strict=True)
            ]
            results = [each.array for each in Rewriter().equation((), site.eqn, operands)]
            values.update(zip(site.results, results, strict=True))
        return results

    fn, inputs, last = steps, list(given.values()), sites[-1].results
    out_shardings = [watch.sharding(each) for each in last]
    mesh = _mesh_of(inputs, out_shardings)
    if maps:
        fn, inputs = _per_device(steps, inputs, maps[0], mesh)
        out_shardings = [None] * len(last)
    return Excerpt.of(fn, inputs, out_shardings, watch.subject.compiler_options)
