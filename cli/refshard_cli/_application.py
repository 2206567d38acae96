"""The commands as one application. Only the one asked for is imported, so each starts quickly."""

from __future__ import annotations

import importlib
import io
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import typer
from typer.core import TyperGroup

from refshard import ShardingError, __version__
from refshard_cli._errors import CommandError, printable

# Command `name` is the function `name` of the module `refshard_cli._name`.
_JOBS = {
    "Check your own training step": ("check", "traffic"),
    "Gate a backend's release": (
        "conform",
        "replay",
        "compare",
        "report",
        "hunt",
        "bench",
        "vectors",
        "backends",
    ),
    "Size a model": ("memory", "plan", "explain", "convert"),
}
_COMMANDS = [name for names in _JOBS.values() for name in names]


class _CommandsByJob(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        formatter.write_paragraph()
        formatter.write_text("Commands:")
        for job, names in _JOBS.items():
            with formatter.section(job):
                formatter.write_dl(
                    [(name, self.commands[name].get_short_help_str(200)) for name in names]
                )


def _command(name: str) -> Any:
    return getattr(importlib.import_module(f"refshard_cli._{name}"), name)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"refshard {__version__}")
        raise typer.Exit


def _root(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Show the version."
    ),
) -> None:
    """Tells whether a sharded program or a backend is right, and what a sharding costs."""


def _application(names: Sequence[str]) -> typer.Typer:
    application = typer.Typer(
        cls=_CommandsByJob,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    application.callback()(_root)
    for name in names:
        application.command()(_command(name))
    return application


def _dispatch(arguments: list[str]) -> Any:
    name = arguments[0]
    application = _application([name] if name in _COMMANDS else _COMMANDS)
    return application(arguments, prog_name="refshard", standalone_mode=False)


def _fail(message: str) -> NoReturn:
    print(f"refshard: {printable(message)}", file=sys.stderr)
    sys.exit(2)


def _usage_message(error: Any) -> str:
    """One who leaves out an argument is shown the examples in the command's help."""
    if type(error).__name__ != "MissingParameter":
        return str(error.format_message())
    examples = re.findall("^\b\n(Example.*(?:\n.+)*)", error.ctx.command.help, re.MULTILINE)
    return "\n\n".join([error.format_message(), *examples])


def _prepare_streams() -> None:
    """Stands in for a closed stream, and escapes any character that the output's encoding lacks."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode, encoding="utf-8"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def run(arguments: list[str]) -> NoReturn:
    """Runs a command, and exits with its status."""
    _prepare_streams()
    try:
        status = _dispatch(arguments)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has gone; Python would fail again when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except (CommandError, ShardingError, OSError) as error:
        _fail(str(error))
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except Exception as error:
        # Typer has no public name for the base class of its usage errors.
        if not hasattr(error, "format_message"):
            raise
        _fail(_usage_message(error))
    sys.exit(status or 0)
