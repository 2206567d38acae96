"""The flags that every command which starts a backend shares."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from refshard_backends import Options
from refshard_cli._errors import CommandError
from refshard_conformance import KnownFailure, Launch, SetupError, load_known_failures
from refshard_conformance._case.saved import save_text

Seed = Annotated[int, typer.Option(metavar="N", help="Fixes the sampled cases.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Write one self-contained page.")]
Select = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PATTERN",
        help="A family, a case id, text in an id, or a pattern with *. May be repeated.",
    ),
]
Jobs = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="Workers to run at once. By default, one a core."),
]


def _launch(
    backend: Annotated[
        str, typer.Option(metavar="NAME", help="A name from `refshard backends`, or module:Class.")
    ] = "jax",
    python: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="Run the backend in this interpreter or environment."),
    ] = None,
    platform: Annotated[
        str, typer.Option(metavar="NAME", help="cpu, gpu, tpu, or a PJRT plugin's name.")
    ] = "cpu",
    devices: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=4096, help="Devices to use: 8 on cpu, else all."),
    ] = None,
    processes: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, max=1024, help="Processes that share the devices."),
    ] = None,
    mode: Annotated[
        str, typer.Option(metavar="NAME", help="Another way to run the backend, if it has one.")
    ] = "",
    launcher: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COMMAND",
            help="Starts each worker, as in 'ssh node{process} {worker}'. May be repeated.",
        ),
    ] = None,
    coordinator: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Where process 0 listens. By default, on loopback."),
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="S", help="Seconds that one case may take.")
    ] = 60.0,
) -> Launch:
    options = Options(platform.lower(), devices, processes, mode, coordinator)
    return Launch(backend, python, options, timeout, launcher or ())


def _known(
    known_failures: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="More known failures, in TOML. May be repeated."),
    ] = None,
    shipped_failures: Annotated[
        bool, typer.Option(help="Whether the known failures that ship with refshard count.")
    ] = True,
) -> list[KnownFailure]:
    return load_known_failures(known_failures or (), shipped=shipped_failures)


_GROUPS: dict[str, Callable[..., Any]] = {"launch": _launch, "known": _known}


def starts_backend(command: Callable[..., Any]) -> Callable[..., Any]:
    """Replaces a command's parameters ``launch`` and ``known`` with the flags that make them.

    A flag that the command declares itself is its own, and keeps its default there.
    It also treats SIGTERM and SIGHUP as Ctrl-C, so that workers end and reports are written.
    """
    own = inspect.signature(command, eval_str=True).parameters
    groups = {
        name: {
            flag: parameter
            for flag, parameter in inspect.signature(build, eval_str=True).parameters.items()
            if flag not in own
        }
        for name, build in _GROUPS.items()
        if name in own
    }

    @functools.wraps(command)
    def run(**given: Any) -> Any:
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, signal.default_int_handler)
        outputs = (each for each in given.values() if isinstance(each, Path))
        _check_distinct(outputs, given.get("known_failures") or ())
        try:
            for name, flags in groups.items():
                given[name] = _GROUPS[name](**{flag: given.pop(flag) for flag in flags})
            return command(**given)
        except SetupError as error:
            raise CommandError(str(error)) from None

    parameters = [
        each.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in own.items()
        for each in (groups[name].values() if name in groups else [parameter])
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def _check_distinct(outputs: Iterable[Path], inputs: Iterable[Path]) -> None:
    taken = set(map(os.path.realpath, inputs))
    for path in outputs:
        if os.path.realpath(path) in taken and (path.is_file() or not path.exists()):
            raise CommandError(f"{path} is named twice, and would be overwritten; name another")
        taken.add(os.path.realpath(path))


def check_writable(*paths: Path | None, inputs: Iterable[Path] = ()) -> None:
    """Refuses a report's path before the run, and not after it."""
    _check_distinct(filter(None, paths), inputs)
    for path in filter(None, paths):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if not os.path.lexists(path):
                path.touch()
                path.unlink()
            writable = not path.is_dir() and (os.access(path, os.W_OK) or not path.exists())
        except OSError:
            writable = False
        if not writable:
            raise CommandError(f"cannot write {path}; give a file in a writable directory")


@contextlib.contextmanager
def saving(*files: tuple[Path | None, Callable[[], str]]) -> Iterator[None]:
    """Writes the files that were asked for, and then lets the results be shown.

    One that cannot be written is reported last, so that it costs neither those nor another file.
    """
    failed = []
    for path, render in files:
        try:
            if path:
                save_text(path, render())
        except SetupError as error:
            failed.append(str(error))
    yield
    if failed:
        raise CommandError("; ".join(failed))
