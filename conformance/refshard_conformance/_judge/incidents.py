"""What can happen to a worker in place of a usable reply.

These are facts, which `_workers` reports. `rulings.judge_incident` decides what each one means.
"""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Incident:
    """``account`` tells a person what happened. ``log`` is the end of the worker's output."""

    account: str
    log: str = ""


class TimedOut(Incident):
    """The deadline passed before every process had replied."""


class TooLarge(Incident):
    """A request or a reply was past the protocol's limit."""


class BrokeProtocol(Incident):
    """The worker wrote something that is not a reply to the request."""


@dataclass(frozen=True, kw_only=True)
class Died(Incident):
    """``how`` is a signal's name or an exit status. ``fatal_line`` is the log's reason, if any."""

    how: str
    fatal_line: str


@dataclass(frozen=True, kw_only=True)
class Disagreed(Incident):
    """The processes of a group contradict each other ``about`` a fact, or who has a device."""

    about: str
    device: int | None = None


def broke_protocol(what: object) -> BrokeProtocol:
    return BrokeProtocol(f"the worker broke the protocol: {what}")
