"""Failures that the user can mend, and text that is safe to show."""

from __future__ import annotations


class CommandError(Exception):
    """Bad usage or set-up: the command prints the message and exits with status 2."""


def printable(text: str) -> str:
    """The text with its control characters escaped, so that a terminal shows and never obeys it."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)
