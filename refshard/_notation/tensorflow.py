"""The layout and mesh strings of TensorFlow's DTensor."""

from __future__ import annotations

import re

import numpy as np

from refshard._core.device import Ints
from refshard._core.limits import MAX_AXES
from refshard._notation.axes import Ref
from refshard._notation.meshes import (
    Binder,
    NamedDim,
    Setting,
    TextMesh,
    counts_up,
    named_roles,
    on_mesh,
    one_device,
    text_mesh,
)
from refshard._notation.parsed import ParsedSharding, Roles
from refshard._notation.scanner import Scanner

RESERVED = ("unsharded", "any", "match", "scalar", "mesh")

_NAME = re.compile(r"[\w.-]++")
_MESH = re.compile(r"mesh\s*:")
_DEVICE = re.compile(r"(?:/(?:job:[\w-]++|replica:[0-9]++|task:[0-9]++))*+/?(?:device:)?[A-Z_]++:")
_WILDCARD = re.compile(r"\*[A-Z_]++")


def _read_device(scanner: Scanner) -> int:
    scanner.need(_DEVICE, "a device such as /job:localhost/task:0/device:CPU:0")
    return scanner.integer()


def _read_ids(scanner: Scanner) -> Ints:
    ids = np.empty(0, np.int64) if scanner.peek() == "|" else scanner.device_list()
    scanner.expect("|")
    return ids


def read_mesh(scanner: Scanner) -> TextMesh:
    """``name|x=2,y=2|global ids|local ids|local devices``, or ``name|x=2,y=2|*TPU``."""
    scanner.match(_NAME)
    scanner.expect("|")
    names: list[str] = []
    sizes: list[int] = []
    while not names or (len(names) <= MAX_AXES and scanner.take(",")):
        names.append(scanner.need(_NAME, "an axis name")[0])
        scanner.expect("=")
        sizes.append(scanner.integer(1))
    scanner.expect("|")
    if scanner.match(_WILDCARD):
        return text_mesh(sizes, names)
    ids, local = _read_ids(scanner), _read_ids(scanner)
    numbers: list[int] = []
    for _ in local:
        if numbers:
            scanner.expect(",")
        numbers.append(_read_device(scanner))
    # Ids always ascend, so it is the list of devices that gives a mesh another order.
    if len(set(numbers)) == len(ids) and np.array_equal(ids, local):
        return text_mesh(sizes, names, np.array(numbers))
    doubt = "Devices are numbered by their global ids, since their names do not tell all apart."
    return text_mesh(sizes, names, ids, doubt="" if counts_up(np.array(numbers)) else doubt)


def read(scanner: Scanner) -> Binder:
    if scanner.take("maximal:true"):
        scanner.expect(",", "mesh:")
        device = one_device(_read_device(scanner))
        return lambda setting: on_mesh("tensorflow", device, Roles())
    if scanner.text.startswith("parted:", scanner.position):
        raise scanner.error("a parted layout leaves each device its own shape", "PARSE-9")
    scanner.expect("sharding_specs", ":")
    specs: list[str] = []
    while not scanner.match(_MESH):
        specs.append(scanner.need(_NAME, "an axis name, 'unsharded' or 'mesh:'")[0])
        if specs[-1] == "match":
            raise scanner.error("'match' stands for the layout of another tensor", "PARSE-9")
        if len(specs) > MAX_AXES:
            raise scanner.error(f"the rank is past the limit of {MAX_AXES}", "PARSE-12")
        scanner.expect(",")
    mesh = read_mesh(scanner)
    dims = [
        NamedDim(() if spec in RESERVED else [Ref(spec)], is_open=spec == "any")
        for spec in specs
        if spec != "scalar"
    ]

    def bind(setting: Setting) -> ParsedSharding:
        on = setting.mesh_for(mesh, "")
        return on_mesh("tensorflow", on, named_roles(on.mesh, dims, True, {}))

    return bind
