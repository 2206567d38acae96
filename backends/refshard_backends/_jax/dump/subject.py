"""Running a dump on CPU devices, and finding the first of its steps that goes wrong."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src.interpreters import mlir
from jax._src.sharding_impls import GSPMDSharding
from jaxlib import lapack
from jaxlib.mlir import ir
from jaxlib.mlir.passmanager import PassManager
from numpy.typing import NDArray

from refshard_backends._jax.check.arrays import Input, is_inexact
from refshard_backends._jax.check.limits import require_bytes, require_memory, require_sendable
from refshard_backends._jax.check.seeding import made_positive, seeded
from refshard_backends._jax.dump import rewriting
from refshard_backends._jax.dump.rewriting import name_of, ops_in, steps_of
from refshard_backends._jax.interpreter import dtype_of
from refshard_backends._jax.modules import compile_module, output_shards
from refshard_backends._jax.shardy_partitioner import main_of
from refshard_backends._protocol.subject import (
    CannotCheck,
    Held,
    Key,
    Outline,
    Subject,
    Suspect,
    Way,
    nudged,
)
from refshard_backends._record.target import is_users

# The custom calls that CPU has. XLA ends the process on any other.
_ON_CPU = re.compile(
    r"@(Sharding|SPMD\w+|xla\.sdy\..*|(mhlo|stablehlo)\..*|lapack_.*|(Approx)?TopK|"
    r"annotate_device_placement|LayoutConstraint)"
)
_UNPROMISED = {
    "stablehlo.rng": "the numbers that it draws may depend on the sharding",
    "stablehlo.rng_bit_generator": "the numbers that it draws may depend on the sharding",
    "@ApproxTopK": "its result is approximate",
}
_PLACE = re.compile(r'"([^"]+\.(?:py|ipynb))":(\d+)')
_SMALL_BOUND = 4  # for integers, unless the program gathers with them


def _struct(kind: Any) -> Any:
    if not (isinstance(kind, ir.RankedTensorType) and kind.has_static_shape):
        raise CannotCheck(f"the dump takes or gives a {kind}, and only arrays can be compared")
    try:
        return jax.ShapeDtypeStruct(tuple(kind.shape), dtype_of(kind))
    except (KeyError, TypeError):
        raise CannotCheck(f"the dump takes or gives a {kind}, whose dtype is not known") from None


def _index_bound(code: Any) -> int:
    """A bound for integer arguments that is in range for every gather's first dimension."""
    gathers = (op for op in ops_in(code.operation) if name_of(op) == "stablehlo.gather")
    extents = [op.operands[0].type.shape[0] for op in gathers if op.operands[0].type.rank]
    return int(min(extents, default=_SMALL_BOUND))


def _whole(held: Held) -> NDArray[Any]:
    """The value as its last replicas hold it."""
    value = np.zeros(held.shape, held.shards[0].data.numpy().dtype)
    for shard in held.shards:
        value[tuple(slice(*each) for each in shard.index or ())] = shard.data.numpy()
    return value


def _is_same(right: Held, got: Held, tolerance: float) -> bool:
    want = _whole(right)
    exact = not is_inexact(want.dtype)
    want = want.astype(np.complex128)
    scale = 0 if exact else tolerance * abs(want[np.isfinite(want)]).max(initial=1e-30)
    boxes = (tuple(slice(*each) for each in shard.index or ()) for shard in got.shards)
    return bool(got.unchecked) or all(
        np.allclose(shard.data.numpy().astype(np.complex128), want[box], 0, scale, equal_nan=True)
        for shard, box in zip(got.shards, boxes, strict=True)
    )


def _excuse(op: Any, indices: NDArray[Any] | None) -> str:
    """Why nothing promises the result of this step, or of one inside it."""
    for each in (op, *ops_in(op)):
        name = name_of(each)
        if name in _UNPROMISED:
            return _UNPROMISED[name]
        if (
            name == "stablehlo.sort"
            and len(each.operands) > 1
            and "is_stable = true" not in str(each)
        ):
            return "a sort that is not stable may put equal keys in any order"
    if name_of(op) == "stablehlo.scatter" and indices is not None and indices.ndim > 1:
        overwrites = len(ops_in(op)) == 1 or "unique_indices = true" in str(op)
        rows = indices.reshape(-1, indices.shape[-1])
        if overwrites and len(np.unique(rows, axis=0)) < len(rows):
            return "several updates go to one element, and any of them may win"
    return ""


def _suspect(op: Any, excuse: str = "") -> Suspect:
    places = _PLACE.findall(str(op.location))
    file, line = next(
        (each for each in places if is_users(each[0])), places[0] if places else (None, 0)
    )
    operands, results = (tuple(str(x.type) for x in side) for side in (op.operands, op.results))
    within = "the gradient" if "transpose(" in str(op.location) else ""
    name = name_of(op).removeprefix("stablehlo.")
    return Suspect(name, file, int(line) or None, within, operands, results, excuse=excuse)


class Dump(Subject):
    """A module and its seeded inputs. With ``last``, it ends after that step of ``main``."""

    def __init__(self, backend: Any, source: str | bytes, last: int | None = None) -> None:
        self._backend, self._source, self._last = backend, source, last
        self._executable = functools.cache(self._compile)
        self._given: Sequence[Input] | None = None

    @contextlib.contextmanager
    def _code(self, inlined: bool = False) -> Iterator[Any]:
        """A fresh copy of the module. Steps are counted with its calls ``inlined``."""
        with mlir.make_ir_context(), ir.Location.unknown():
            try:
                code = ir.Module.parse(self._source)
                main_of(code)
            except (ir.MLIRError, KeyError) as error:
                cause = " ".join(str(error).split())[:300]
                raise CannotCheck(
                    f"jaxlib {jax.__version__} finds no StableHLO module with a main here; give "
                    f"the text of jit(f).lower(...).as_text(debug_info=True): {cause}"
                ) from None
            if inlined or self._last is not None:
                PassManager.parse("builtin.module(inline)").run(code.operation)
            if self._last is not None:
                rewriting.cut_after(code, self._last)
            yield code

    def _devices(self, code: Any) -> list[Any]:
        attributes = code.operation.attributes
        counts = {
            name: attributes[f"mhlo.num_{name}"].value if f"mhlo.num_{name}" in attributes else 1
            for name in ("partitions", "replicas")
        }
        if counts["replicas"] > 1:
            raise CannotCheck(
                "the dump runs as replicas, as pmap did, so nothing in it is partitioned"
            )
        if counts["partitions"] > jax.device_count():
            raise CannotCheck(
                f"the dump is for {counts['partitions']:,} devices, and there are "
                f"{jax.device_count()}; give --devices, or lower it for a smaller mesh"
            )
        return list(jax.devices()[: counts["partitions"]])

    def outline(self) -> Outline:
        with self._code() as code:
            signature, ops = main_of(code).type, ops_in(code.operation)
            results = list(map(_struct, signature.results))
            require_memory([*map(_struct, signature.inputs), *results])
            require_sendable(results)
            calls = {name for name in map(name_of, ops) if name.startswith("@")}
            if missing := sorted(name for name in calls if not _ON_CPU.fullmatch(name)):
                raise CannotCheck(
                    f"the dump calls the kernel {missing[0][1:]}, which CPU lacks; "
                    "lower the program with a plain implementation in its place"
                )
            kinds = {x.type for op in ops for x in op.results} | set(signature.inputs)
            dtypes = [
                _struct(each).dtype for each in kinds if isinstance(each, ir.RankedTensorType)
            ]
            epsilons = [float(jax.dtypes.finfo(each).eps) for each in dtypes if is_inexact(each)]
            notes = ["The arguments have seeded values, since a dump holds none."]
            if rewriting.has_manual_code(code):
                notes.append(
                    "A shard_map body ran on both sides, so its own logic was not checked."
                )
            is_split = len(self._devices(code)) > 1
            return Outline(max(epsilons, default=0), is_split, notes=tuple(notes))

    def _compile(self, side: str, wide: bool, watched: bool) -> tuple[Any, list[Any], list[Any]]:
        """The executable, its devices, and the name and type of each of its outputs."""
        # This loads all of LAPACK.
        lapack.prepare_lapack_call("getrf_ffi", np.float32)  # type: ignore[no-untyped-call]
        with self._code(inlined=watched) as code:
            if watched:
                values = [x for op in steps_of(code) for x in op.results]
                rewriting.add_results(code, values, keep=True)
            if wide:
                rewriting.widen(code)
            if side == "plain":
                rewriting.unshard(code)
            try:
                code.operation.verify()
            except ir.MLIRError as error:
                raise CannotCheck(f"the dump could not be rewritten: {error}") from None
            main, devices = main_of(code), self._devices(code)
            tables = (
                list(map(str, main.attributes["res_attrs"]))
                if "res_attrs" in main.attributes
                else []
            )
            outputs = []
            for number, kind in enumerate(main.type.results):
                named = re.search(r'result_info = "(.+?)"', "".join(tables[number : number + 1]))
                outputs.append((named[1] if named else f"result {number}", _struct(kind)))
            if side == "sharded":
                code = self._backend.partitioned(code)
            executable = compile_module(code, devices, {})
        require_bytes(executable.get_compiled_memory_stats().temp_size_in_bytes * len(devices))
        return executable, devices, outputs

    def _run_on(self, inputs: Sequence[Input], way: Way, watched: bool = False) -> list[Held]:
        executable, devices, outputs = self._executable(way.side, way.wide, watched)
        shardings, arrays = executable.get_parameter_shardings(), []
        for number, each in enumerate(inputs):
            value = nudged((each.widened() if way.wide else each).value, way, self._epsilon)
            split = len(devices) > 1 and shardings
            where = (
                GSPMDSharding(devices, shardings[number])
                if split
                else GSPMDSharding.get_replicated(devices)
            )
            arrays.append(jax.device_put(value.copy(), where))
        shapes = [struct.shape for _, struct in outputs]
        shards = output_shards(executable, arrays, shapes, devices, range(len(devices)))
        found = []
        for number, (path, struct) in enumerate(outputs):
            own = shards[number * len(devices) : (number + 1) * len(devices)]
            why = "its buffers are terms of a pending sum" if own[0].index is None else ""
            held = Held(path, struct.shape, struct.dtype.name, own, unchecked=why)
            found.append(
                Held.whole(path, _whole(held)) if way.side == "plain" and not why else held
            )
        return found

    @functools.cached_property
    def _epsilon(self) -> float:
        return self.outline().epsilon

    def _inputs(self) -> Sequence[Input]:
        def count_nans(inputs: Sequence[Input]) -> int:
            values = (held.shards[0].data.numpy() for held in self._run_on(inputs, Way("plain")))
            return sum(int(np.count_nonzero(each != each)) for each in values)

        if self._given is None:
            with self._code() as code:
                bound, structs = _index_bound(code), list(map(_struct, main_of(code).type.inputs))
            drawn = [
                seeded(x, n, bound if x.shape else _SMALL_BOUND) for n, x in enumerate(structs)
            ]
            self._given = made_positive(drawn, range(len(drawn)), count_nans)
        return self._given

    def run(self, way: Way) -> Sequence[Held]:
        return self._run_on(self._inputs(), way)

    def suspects(self, wide: bool) -> Sequence[Suspect]:
        sides = [
            self._run_on(self._inputs(), Way(side, wide), True) for side in ("plain", "sharded")
        ]
        tolerance = 1e-6 if wide else 32 * self._epsilon
        with self._code(inlined=True) as code:
            steps = steps_of(code)
            values = [x for op in steps for x in op.results]
            seen = dict(
                zip(reversed(values), zip(*map(reversed, sides), strict=True), strict=False)
            )
            known = {x: held for x, (held, _) in seen.items()}
            known |= {
                x: Held.whole("", each.value)
                for x, each in zip(main_of(code).arguments, self._inputs(), strict=True)
            }
            for op in steps:
                if not all(_is_same(seen[x][0], seen[x][1], tolerance) for x in op.results):
                    indices = _whole(known[op.operands[1]]) if len(op.operands) > 1 else None
                    return [_suspect(op, _excuse(op, indices))]
        return ()

    def count_steps(self) -> int:
        with self._code(inlined=True) as code:
            return len(steps_of(code)) - 1

    def step(self, number: int) -> Suspect:
        with self._code(inlined=True) as code:
            op = steps_of(code)[number]
            return _suspect(op, _excuse(op, None))

    def variant(self, key: Key) -> Subject:
        shorter = Dump(self._backend, self._source, key[1])
        shorter._given = self._inputs()
        return shorter


def load(backend: Any, target: Mapping[str, Any]) -> Subject:
    """The suite sends the text, decoded; bytecode is read from its file."""
    return Dump(
        backend, target["text"] if "text" in target else Path(target["source"]).read_bytes()
    )
