"""A user's whole program as a subject, which can say where it goes wrong and what cures it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from refshard_backends._jax.check.arrays import entries_of, placement_text, sharding_text, spec_text
from refshard_backends._jax.check.excerpts import excerpt
from refshard_backends._jax.check.limits import require_memory
from refshard_backends._jax.check.promises import broken_promise
from refshard_backends._jax.check.rewriting import (
    MOVES,
    Address,
    Edit,
    Site,
    is_elementwise,
    manual_sizes,
)
from refshard_backends._jax.check.sources import Place, is_in_gradient, line_of
from refshard_backends._jax.check.traced import Traced
from refshard_backends._jax.check.watching import Moment, Watch, are_copies, is_map, turn_number
from refshard_backends._protocol.subject import Held, Key, Subject, Suspect, Way

_ADVICE = (
    "Put lax.with_sharding_constraint on what goes into and comes out of the call on that line"
)
REPLICATE = f"{_ADVICE}: P() for each array"
_AXES_TRIED = 2


def _type_text(aval: Any) -> str:
    return f"{aval.dtype}{list(aval.shape)}"


def _op_name(site: Site) -> str:
    return str(site.eqn.primitive.name).replace("-", "_").removesuffix("_invariant")


def _within(site: Site, turns: Sequence[int] | None) -> str:
    parts = ["the gradient"] if is_in_gradient(site) else []
    for at, level in reversed(list(enumerate(site.levels))):
        what = "a while loop" if level.eqn.primitive.name == "while" else "a scan"
        if is_map(level):
            what = "a shard_map"
        elif turns is not None:
            what = f"turn {turn_number(level, turns[at]) + 1} of {what}"
        parts.append(what)
    return ", in ".join(parts)


def _may_be_guilty(site: Site) -> bool:
    """Whether cutting a program short takes the step out. The rest carry shardings along."""
    if site.eqn is None or site.has_body or is_elementwise(site.eqn) or not site.results:
        return False
    in_while = any(eqn.primitive.name == "while" for eqn in site.callers)  # it might never end
    return site.eqn.primitive.name not in MOVES and not in_while


def _remedies(watch: Watch, address: Address) -> dict[str, Key]:
    """Constraints that take one mesh axis off a step's arrays, the last axis first; then all."""
    site = watch.sites[address]
    if site.has_body or any(map(is_map, site.levels)):
        return {}
    addresses = [*(each.address for each in site.operands), *site.results]
    shardings: dict[tuple[int, ...], Any] = {}  # the first array of each shape speaks for all
    for at, var in zip(addresses, (*site.eqn.invars, *site.eqn.outvars), strict=True):
        if at is not None and var.aval.shape and (sharding := watch.sharding(at)):
            shardings.setdefault(var.aval.shape, sharding)
    remedies: dict[str, Key] = {}
    for mesh in list({each.mesh for each in shardings.values()})[:1]:
        for axis in mesh.axis_names[::-1][:_AXES_TRIED]:
            specs = {
                shape: [[a for a in axes if a != axis] for axes in entries_of(x.spec, len(shape))]
                for shape, x in shardings.items()
            }
            if any(map(any, specs.values())):
                texts = (
                    f"{sharding_text(_named(mesh, spec), len(shape))} for shape {list(shape)}"
                    for shape, spec in specs.items()
                )
                remedies[f"{_ADVICE}: {', '.join(texts)}"] = [
                    "constrained",
                    address,
                    [*specs.items()],
                ]
    return {**remedies, REPLICATE: ["constrained", address, None]}


def _false_copies(watch: Watch, site: Site) -> tuple[str, Place] | None:
    """If a `shard_map`'s spec calls blocks copies that are none: that slip, and who made them."""
    if site.eqn.primitive.name != "shard_map":
        return None
    sizes = manual_sizes(site.eqn)
    for spec, block in zip(site.eqn.params["out_specs"], site.blocks, strict=False):
        if block not in watch.plain:
            continue
        values = np.moveaxis(watch.plain[block], len(site.levels), 0)
        values = values.reshape(*sizes.values(), *values.shape[1:])
        named = {*spec.unreduced, *(a for axes in entries_of(spec, values.ndim) for a in axes)}
        for at, axis in enumerate(sizes):
            if axis not in named and not are_copies(np.moveaxis(values, at, 0)):
                maker = watch.sites[block[:-1]]
                slip = (
                    f"out_specs has {spec_text(spec)}, which says that the blocks along {axis!r} "
                    f"are copies, but the body gives different ones. A psum or pmean over {axis!r} "
                    "may be missing; check_vma=True refuses such a body."
                )
                return slip, line_of(maker if maker.eqn is not None else site)
    return None


def _named(mesh: Any, entries: Sequence[Sequence[Any]]) -> Any:
    return NamedSharding(mesh, PartitionSpec(*(tuple(axes) or None for axes in entries)))


@dataclass(eq=False)
class _Remedied(Traced):
    """A program with a constraint more. On one device that changes nothing."""

    original: Traced | None = None

    def run(self, way: Way) -> Sequence[Held]:
        assert self.original is not None
        return super().run(way) if way.side == "sharded" else self.original.run(way)


@dataclass(eq=False)
class Program(Traced):
    """The key of a variant is a list that begins with "until", "alone" or "constrained"."""

    def __post_init__(self) -> None:
        self._watch = functools.lru_cache(1)(self._watched)

    @functools.cached_property
    def _sites(self) -> dict[Address, Site]:
        rewriter = self.rewriter(Way("sharded"), watching=True)
        jax.make_jaxpr(lambda *xs: rewriter.call(self.jaxpr, xs))(*self.arguments(Way("sharded")))
        return dict(sorted(rewriter.sites.items()))

    @functools.cached_property
    def _steps(self) -> list[Address]:
        return [address for address, site in self._sites.items() if _may_be_guilty(site)]

    def count_steps(self) -> int:
        return len(self._steps)

    def _dropping(self, first: int) -> Edit:
        """Puts zeros in the place of every step from number ``first`` on."""
        dropped = set(self._steps[first:])

        def edit(at: Address, step: Callable[..., list[Any]], operands: list[Any]) -> list[Any]:
            results = step(*operands)
            return list(map(jnp.zeros_like, results)) if at in dropped else results

        return edit

    def _watched(self, wide: bool, first_dropped: int | None) -> Watch:
        return Watch(self, wide, None if first_dropped is None else self._dropping(first_dropped))

    def _described(self, watch: Watch, address: Address | None, var: Any) -> str:
        text = _type_text(var.aval)
        if address is None or address not in watch.sharded:
            return text
        if any(map(is_map, watch.levels_of(address))):
            return f"{text} on each device"
        if (sharding := watch.sharding(address)) is None:
            return text
        text += f" {placement_text(sharding, len(var.aval.shape))}"
        return f"{text}, whose replicas disagree" if watch.replicas_disagree(address) else text

    def _suspect(self, moment: Moment, wide: bool, dropped: int | None) -> Suspect:
        watch = self._watch(wide, dropped)
        site = watch.sites[moment.address]
        eqn, (file, line) = site.eqn, line_of(site)
        pairs = list(zip(site.operands, eqn.invars, strict=True))
        results = zip(site.results, eqn.outvars, strict=False)
        excuse = ""
        is_seen = all(x.address in watch.plain for x in site.operands if x.address)
        if is_seen and not any(map(is_map, site.levels)):
            values = (
                watch.value(x.address, moment.turns) if x.address else x.array for x, _ in pairs
            )
            excuse = broken_promise(eqn, list(map(np.asarray, values)))
        op = _op_name(site)
        slip, (file, line) = _false_copies(watch, site) or ("", (file, line))
        alone = ["alone", moment.address, moment.turns, wide, dropped]
        return Suspect(
            op=op,
            file=file,
            line=line,
            within=_within(site, moment.turns if dropped is None else None),
            operands=tuple(self._described(watch, x.address, var) for x, var in pairs),
            results=tuple(self._described(watch, address, var) for address, var in results),
            alone=[*alone, False],
            with_neighbours=[*alone, True],
            features=(f"op:{op}",),
            remedies=_remedies(watch, moment.address),
            excuse=excuse,
            slip=slip,
        )

    def suspects(self, wide: bool) -> Sequence[Suspect]:
        moment = self._watch(wide, None).first_guilty()
        return [] if moment is None else [self._suspect(moment, wide, None)]

    def step(self, number: int) -> Suspect:
        address = self._steps[number]
        turns = [
            level.eqn.params.get("length", 1) - 1 if level.eqn.params.get("reverse") else 0
            for level in self._sites[address].levels
        ]
        with contextlib.suppress(Exception):  # the steps before it cannot always be watched
            return self._suspect(Moment(address, tuple(turns)), False, number)
        site = self._sites[address]
        return Suspect(_op_name(site), *line_of(site), _within(site, None))

    def _until(self, last: int) -> Traced:
        """What the dropped steps took from the others is returned, to keep those alive."""
        dropped = [self._sites[at] for at in self._steps[last + 1 :]]
        taken = {x.address for site in dropped for x in site.operands if x.address}
        kept = sorted({*taken, *self._sites[self._steps[last]].results} if last >= 0 else taken)
        rewriter = self.rewriter(Way("sharded"), watching=True, edit=self._dropping(last + 1))

        def cut(*arrays: Any) -> list[Any]:
            results = rewriter.call(self.jaxpr, arrays)
            return results + [rewriter.watched[at] for at in kept if at in rewriter.watched]

        jaxpr = jax.make_jaxpr(cut)(*self.arguments(Way("sharded")))
        require_memory(jaxpr.out_avals)
        more = len(jaxpr.out_avals) - len(self.paths)
        paths, shardings = (
            [*self.paths, *["a step"] * more],
            [*self.asked_shardings, *[None] * more],
        )
        return Traced(jaxpr, self.inputs, paths, shardings, compiler_options=self.compiler_options)

    def _constrained(self, address: Address, specs: Sequence[Any] | None) -> Traced:
        """A constraint in the source holds in the gradient too: on every step of the line."""
        line = line_of(self._sites[address])
        chosen = {
            at
            for at, site in self._sites.items()
            if (at == address or _may_be_guilty(site))
            and not any(map(is_map, site.levels))
            and line_of(site) == line
        }
        mesh = next(each.mesh for each in self.shardings() if isinstance(each, NamedSharding))

        by_shape = {tuple(shape): spec for shape, spec in specs or ()}

        def constrained(x: Any) -> Any:
            if not x.shape or (specs is not None and x.shape not in by_shape):
                return x
            return jax.lax.with_sharding_constraint(x, _named(mesh, by_shape.get(x.shape, ())))

        def edit(at: Address, step: Callable[..., list[Any]], operands: list[Any]) -> list[Any]:
            if at not in chosen:
                return step(*operands)
            return list(map(constrained, step(*map(constrained, operands))))

        rewriter = self.rewriter(Way("sharded"), edit=edit)
        traced = jax.make_jaxpr(lambda *xs: rewriter.call(self.jaxpr, xs))
        jaxpr = traced(*self.arguments(Way("sharded")))
        return _Remedied(
            jaxpr,
            self.inputs,
            self.paths,
            self.out_shardings,
            compiler_options=self.compiler_options,
            original=self,
        )

    def variant(self, key: Key) -> Subject:
        kind, *rest = key
        if kind == "until":
            return self._until(*rest)
        if kind == "constrained":
            return self._constrained(tuple(rest[0]), rest[1])
        address, turns, wide, dropped, with_producers = rest
        moment = Moment(tuple(address), tuple(turns))
        return excerpt(self._watch(wide, dropped), moment, with_producers)
