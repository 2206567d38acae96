"""The `refshard` command: arguments and display. It has no Python interface."""

__all__: list[str] = []
