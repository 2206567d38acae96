"""The bookkeeping of a step: which rules and features it has, and what it allows a backend."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass
class Notes:
    """What one step exercises. They are read off the step after the program has run.

    ``path`` numbers the step in the program, then in each body on the way to it. Placing an input
    or an output counts as a step too, with the op "input" or "output" and that one's number.
    """

    op: str
    path: tuple[int, ...] = ()
    features: set[str] = field(default_factory=set)
    needs: set[str] = field(default_factory=set)  # features that a backend must declare
    rules: set[str] = field(default_factory=set)
    rule: str | None = None  # the one that a wrong result of this step breaks
    may_refuse: bool = False
    as_numbers: bool = False  # whether its result is compared as numbers, and not as bits

    def cite(self, *rules: str) -> None:
        """Notes rules that the step exercises."""
        self.rules.update(rules)

    def define_by(self, rule: str) -> None:
        """Notes the rule that says what the step must give."""
        self.cite(rule)
        self.rule = rule

    def allow_refusal(self, rule: str) -> None:
        """Notes that, by this implementation-defined rule, a backend may refuse the step."""
        self.cite(rule)
        self.may_refuse = True

    def tag(self, *features: str) -> None:
        self.features.update(features)

    def tag_traits(self, traits: Mapping[str, object]) -> None:
        """Tags each trait that holds, as ``op:trait``."""
        self.tag(*(f"{self.op}:{trait}" for trait, holds in traits.items() if holds))
