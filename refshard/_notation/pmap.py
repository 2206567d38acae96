"""pmap's ``ShardingSpec``, and the ``PmapSharding`` that gave it devices."""

from __future__ import annotations

from refshard._core.device import Ints
from refshard._core.mesh import ids_of
from refshard._notation.axes import whole
from refshard._notation.jax import read_devices
from refshard._notation.meshes import Binder, Setting, on_mesh, text_mesh
from refshard._notation.parsed import Dim, ParsedSharding, Roles
from refshard._notation.scanner import Scanner
from refshard._per_device.sharding_spec import (
    Chunked,
    NoSharding,
    Replicated,
    ShardedAxis,
    ShardingSpec,
    Unstacked,
)


def _read_numbers(scanner: Scanner) -> list[int]:
    """The arguments of a call: ``(2,2)`` as printed, ``([2, 2])`` as typed, or ``(axis=0)``."""

    def argument() -> tuple[int, ...]:
        scanner.keyword()
        return scanner.sizes() if scanner.peek() in ("(", "[") else (scanner.integer(),)

    return [number for numbers in scanner.few("(", argument) for number in numbers]


def _read_number(scanner: Scanner) -> int:
    numbers = _read_numbers(scanner)
    if len(numbers) != 1:
        raise scanner.error("expected one number in the brackets")
    return numbers[0]


def _read_dimension(scanner: Scanner) -> NoSharding | Chunked | Unstacked:
    kind = scanner.one_of("NoSharding", "Chunked", "Unstacked")
    if kind == "NoSharding":
        scanner.expect("(", ")")
        return NoSharding()
    if kind == "Chunked":
        return Chunked(_read_numbers(scanner))
    return Unstacked(_read_number(scanner))


def _read_mapping(scanner: Scanner) -> ShardedAxis | Replicated:
    sharded = scanner.one_of("ShardedAxis", "Replicated") == "ShardedAxis"
    return ShardedAxis(_read_number(scanner)) if sharded else Replicated(_read_number(scanner))


def _read_spec(scanner: Scanner) -> ShardingSpec:
    scanner.expect("(")
    scanner.keyword()
    dimensions = scanner.few("([", lambda: _read_dimension(scanner))
    scanner.expect(",")
    scanner.keyword()
    mapping = scanner.few("([", lambda: _read_mapping(scanner))
    scanner.take(",")
    scanner.expect(")")
    return ShardingSpec(dimensions, mapping)


def _binder(spec: ShardingSpec, ids: Ints | None) -> Binder:
    def bind(setting: Setting) -> ParsedSharding:
        sizes, given = spec.mesh_shape or (1,), setting.given
        if ids is None and given and given.mesh.axis_sizes != sizes:
            fits = given.mesh.size == spec.num_devices
            doubt = "" if fits else setting.conflict(f"{spec.num_devices} devices")
            on = text_mesh(sizes, ids=ids_of(given.mesh) if fits else None, doubt=doubt)
        else:
            on = setting.mesh_for(text_mesh(sizes, ids=ids), "")
        by_factor = sorted(
            (entry.axis, axis)
            for axis, entry in enumerate(spec.mesh_mapping)
            if isinstance(entry, ShardedAxis)
        )
        parts = iter(whole(on.mesh, (axis for _, axis in by_factor)))
        dims = []
        for dimension in spec.sharding:
            unstacked = isinstance(dimension, Unstacked)
            count = len(dimension.chunks) if isinstance(dimension, Chunked) else int(unstacked)
            dims.append(Dim(tuple(next(parts) for _ in range(count)), unstacked=unstacked))
        return on_mesh("pmap", on, Roles(tuple(dims), len(dims)))

    return bind


def read(scanner: Scanner) -> Binder:
    if scanner.one_of("ShardingSpec", "PmapSharding") == "ShardingSpec":
        return _binder(_read_spec(scanner), None)
    spec = ids = None
    for argument in scanner.arguments("devices", "sharding_spec"):
        if argument == "sharding_spec":
            scanner.one_of("ShardingSpec")
            spec = _read_spec(scanner)
        elif argument in ("devices", "device_ids"):
            ids = read_devices(scanner)[1]
        else:
            scanner.skip_value()
    if spec is None:
        raise scanner.error("the PmapSharding has no sharding_spec")
    return _binder(spec, ids)
