"""The one interpreter. It goes over a program three times: for types, for values, and for notes."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar, dataclass_transform, get_type_hints

from refshard_backends import Body, Step
from refshard_conformance._case.errors import InvalidCase, MalformedCase
from refshard_conformance._case.values import MOST_ELEMENTS
from refshard_conformance._expect.notes import Notes
from refshard_conformance._expect.types import FACTS, Scope, ValueType
from refshard_conformance._expect.values import Value

_Item = TypeVar("_Item")


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Definition:
    """What a step means. A subclass is a frozen dataclass, whose fields are the wire parameters.

    `types` and `values` take an argument for each operand, and return an entry for each result.
    Either refuses by raising the model's `ShardingError`, whose rule then decides whether a backend
    must refuse too, and raises `InvalidCase` when the model has no answer.
    """

    # Whether it may stand "outside" per-device code, "inside" it, or "anywhere".
    stands: ClassVar[str] = "anywhere"

    def __init_subclass__(cls, ops: str | Sequence[str] = ()) -> None:
        dataclass(frozen=True, kw_only=True)(cls)
        STEPS.update(dict.fromkeys([ops] if isinstance(ops, str) else ops, cls))

    @classmethod
    def of(cls, step: Step) -> Definition:
        return cls(**step.params)

    @classmethod
    def signature(cls, op: str) -> inspect.Signature:
        """The operands, by position, and the wire parameters, by keyword."""
        operands = list(inspect.signature(cls.types).parameters.values())[2:]
        bare = [each.replace(annotation=each.empty) for each in operands]
        return inspect.Signature([*bare, *cls.parameters().values()])

    @classmethod
    def parameters(cls) -> dict[str, inspect.Parameter]:
        hints, found = get_type_hints(cls), inspect.signature(cls).parameters
        return {name: each.replace(annotation=hints[name]) for name, each in found.items()}

    def types(self, site: Site, *operands: Any, **_: Any) -> Sequence[ValueType]:
        """The results' types, from the operands' types alone."""
        raise NotImplementedError

    def values(self, site: Site, *operands: Any, **_: Any) -> Sequence[Value]:
        """The results' values. It runs only on a step whose types are right."""
        raise NotImplementedError

    def note(self, site: Site, notes: Notes) -> None:
        """Fills in the notes. A step that was refused has no results, and may have no values."""


STEPS: dict[str, type[Definition]] = {}


@dataclass(eq=False)
class Site:
    """A step where it stands in a program, with what each pass has learnt of it."""

    step: Step
    definition: Definition
    scope: Scope
    operands: Sequence[ValueType]
    results: Sequence[ValueType] = ()
    bodies: list[Function] = field(default_factory=list)
    # The operands of each evaluation. A step in a loop has several.
    evaluations: list[Sequence[Value]] = field(default_factory=list)

    def check(self) -> Sequence[ValueType]:
        op, stands = self.step.op, self.definition.stands
        if stands == ("outside" if self.scope.per_device else "inside"):
            raise InvalidCase(f"{op} belongs {stands} the body of a shard_map or pmap")
        if any(each is FACTS for each in self.operands):
            raise InvalidCase(f"{op} takes arrays, not a query's facts")
        results = self.definition.types(self, *self.operands)
        if len(results) != self.step.results:
            raise MalformedCase(f"{op} has {len(results)} result(s), not {self.step.results}")
        if any(each.size * self.scope.points > MOST_ELEMENTS for each in results):
            raise InvalidCase(f"a result of {op} has more than {MOST_ELEMENTS} elements")
        self.results = results
        return results

    def check_body(
        self, body: Body, arguments: Sequence[ValueType], scope: Scope | None = None
    ) -> Sequence[ValueType]:
        """The types of a body's results. It becomes the next of this step's ``bodies``."""
        self.bodies.append(Function(body, scope or self.scope))
        return self.bodies[-1].check(arguments)

    def evaluate(self, operands: Sequence[Value]) -> Sequence[Value]:
        self.evaluations.append(operands)
        if not self.results:
            raise InvalidCase(f"{self.step.op} was refused, and has no value")
        return self.definition.values(self, *operands)

    def notes(self, path: tuple[int, ...]) -> Iterator[Notes]:
        """Those of the steps in its bodies, then its own."""
        for function in self.bodies:
            yield from function.notes(path)
        notes = Notes(self.step.op, path)
        if any(len(each.shape) > 3 for each in (*self.operands, *self.results)):
            notes.tag("rank:4-or-more")
        self.definition.note(self, notes)
        yield notes


def site_of(step: Step, scope: Scope, operands: Sequence[ValueType]) -> Site:
    if step.op not in STEPS:
        raise MalformedCase(f"there is no op {step.op!r}")
    return Site(step, STEPS[step.op].of(step), scope, operands)


@dataclass(eq=False)
class Function:
    """A body in its scope. `check` gives it a site for each step, up to one that is refused."""

    body: Body
    scope: Scope
    sites: list[Site] = field(default_factory=list)
    results: Sequence[ValueType] = ()

    def _interpret(
        self, arguments: Sequence[_Item], apply: Callable[[int, list[_Item]], Sequence[_Item]]
    ) -> list[_Item]:
        """Every value, in order, where ``apply`` gives the results of step number so-and-so."""
        values = list(arguments)
        for number, step in enumerate(self.body.steps):
            values += apply(number, _chosen(values, step.args))
        return values

    def all_types(self, arguments: Sequence[ValueType]) -> list[ValueType]:
        if self.body.arguments not in (None, len(arguments)):
            raise MalformedCase(f"a body of {self.body.arguments} arguments got {len(arguments)}")

        def check_step(number: int, operands: list[ValueType]) -> Sequence[ValueType]:
            self.sites.append(site_of(self.body.steps[number], self.scope, operands))
            return self.sites[-1].check()

        return self._interpret(arguments, check_step)

    def all_values(self, arguments: Sequence[Value]) -> list[Value]:
        return self._interpret(arguments, lambda at, operands: self.sites[at].evaluate(operands))

    def check(self, arguments: Sequence[ValueType]) -> Sequence[ValueType]:
        self.results = _chosen(self.all_types(arguments), self.body.returned(len(arguments)))
        return self.results

    def __call__(self, *arguments: Value) -> list[Value]:
        return _chosen(self.all_values(arguments), self.body.returned(len(arguments)))

    def notes(self, path: tuple[int, ...] = ()) -> Iterator[Notes]:
        for number, site in enumerate(self.sites):
            yield from site.notes((*path, number))

    def all_sites(self) -> Iterator[Site]:
        """Its sites, and those of their bodies."""
        for site in self.sites:
            yield site
            for function in site.bodies:
                yield from function.all_sites()


def numbered(values: Sequence[_Item], number: int) -> _Item:
    if not 0 <= number < len(values):
        raise MalformedCase(f"there is no value v{number} yet")
    return values[number]


def _chosen(values: Sequence[_Item], numbers: Sequence[int]) -> list[_Item]:
    return [numbered(values, number) for number in numbers]
