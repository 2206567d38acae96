"""Errors of the suite itself, as opposed to verdicts on a backend."""


class SetupError(Exception):
    """The run cannot start or go on: a bad option, id or file, or a backend that is not there."""


class ModelError(SetupError):
    """refshard's own code failed on a well-typed case. That is never the backend's fault."""


class InvalidCase(Exception):
    """The model cannot say what a case must give, as when it compares numbers that were rounded."""


class MalformedCase(InvalidCase):
    """The case is no program at all: a step's operands or parameters do not fit it."""
