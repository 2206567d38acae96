"""What a user names on the command line, and the backend that it calls for."""

from __future__ import annotations

import math
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from refshard_conformance._case.errors import SetupError
from refshard_conformance._case.files import read_text
from refshard_conformance._workers.launch import Launch

_DUMPS = (".mlir", ".mlirbc", ".stablehlo", ".txt", ".gz")
_PARTITIONS = re.compile(r"mhlo\.num_partitions = ([0-9]{1,9})")
_MOST_DEVICES = 512  # on CPU; past that the run time gives out
_FORMS = "give FILE.py:NAME, MODULE:NAME or DUMP.mlir"
_IMPORT = re.compile(r"^\s*(?:import|from)\s+(jax|flax|torch)\b", re.MULTILINE)
_DEVICE_COUNT = re.compile(
    r"^[^#\n]*(?:host_platform_device_count=|jax_num_cpu_devices['\"],\s*)([1-9]\d{0,2})\b",
    re.MULTILINE,
)
_TORCH_MESH = re.compile(
    r"^[^#\n]*init_device_mesh\([^,()]+,[\s\w=]*[(\[]([\d, ]+)[)\]]", re.MULTILINE
)


def parse_target(text: str) -> dict[str, Any]:
    """The target as a worker gets it. Raises `SetupError`."""
    text = text.strip()
    source, _, name = text.rpartition(":")
    if text.endswith(_DUMPS):
        target = {"kind": "dump", "source": os.path.expanduser(text)}
    elif source and name.isidentifier():
        target = {"kind": "program", "source": os.path.expanduser(source), "name": name}
    else:
        hint = f"name its function, as in {text}:build" if text.endswith(".py") else _FORMS
        raise SetupError(f"{text!r:.100} is not something to check; {hint}")
    is_file = target["kind"] == "dump" or target["source"].endswith(".py")
    if is_file and not os.path.isfile(target["source"]):
        raise SetupError(f"there is no file {target['source']}")
    if target["kind"] == "dump" and not text.endswith(".mlirbc"):
        target["text"] = read_text(Path(target["source"]))
    return target


def file_of(target: dict[str, Any]) -> Path | None:
    """The file that holds the target, if it can be found without importing anything."""
    source = target["source"]
    files = Path(source), Path(source.replace(".", os.sep) + ".py")
    return next((each for each in files if each.is_file()), None)


def launch_for(target: dict[str, Any], launch: Launch) -> Launch:
    """The framework and devices that a program asks for, where flags left the default."""
    if launch.options.devices is None and (count := _PARTITIONS.search(target.get("text", ""))):
        devices = min(max(int(count[1]), 2), _MOST_DEVICES)
        return replace(launch, options=replace(launch.options, devices=devices))
    file = file_of(target)
    if file is None or target["kind"] != "program":
        return launch
    text = file.read_text("utf-8-sig", errors="replace")
    if launch.backend == Launch.backend and set(_IMPORT.findall(text)) == {"torch"}:
        launch = replace(launch, backend="torch")
    if launch.backend == "torch" and not (launch.options.devices or launch.options.processes):
        shapes = (map(int, re.findall(r"\d+", each)) for each in _TORCH_MESH.findall(text))
        ranks = max(map(math.prod, shapes), default=None)
        return replace(launch, options=replace(launch.options, devices=ranks))
    if launch.options.devices is None and (count := _DEVICE_COUNT.search(text)):
        return replace(launch, options=replace(launch.options, devices=int(count[1])))
    return launch
