"""Errors of the suite itself, as opposed to verdicts on a backend."""


class SetupError(Exception):
    """The run cannot start or go on: a bad option, id or file, or a backend that is not there."""


class InvalidCase(Exception):
    """The model cannot say what a case must give: it is malformed, or its arithmetic is inexact."""
