"""`refshard backends`."""

from __future__ import annotations

from typing import Annotated

import typer

from refshard_cli._errors import CommandError
from refshard_cli._report_view import Terminal, backend_title
from refshard_conformance import Launch, SetupError, probe_backends


def backends(
    python: Annotated[
        str | None, typer.Option(metavar="PATH", help="Look in this interpreter.")
    ] = None,
    features: Annotated[bool, typer.Option("--features", help="List what each declares.")] = False,
) -> None:
    """List the backends, and start each to see whether it works here."""
    console, working = Terminal(), 0
    for name, found in probe_backends(Launch(python=python)):
        if isinstance(found, SetupError):
            cause = str(found).removeprefix(f"cannot start backend {name}: ")
            console.print(f"{name:<12} unavailable: {cause}", style="dim")
            continue
        working += 1
        settings = "".join(f"; {key}: {', '.join(each)}" for key, each in found.settings.items())
        console.print(f"{name:<12} {backend_title(found)}{settings}")
        if features:
            console.print(f"  features: {' '.join(sorted(found.features))}")
            for limit, reason in found.limits.items():
                console.print(f"  limit {limit}: {reason}")
    if not working:
        raise CommandError(f"no backend starts in {python or 'this interpreter'}")
