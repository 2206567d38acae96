"""Running a dump on CPU devices, and finding the first of its steps that goes wrong."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax._src.interpreters import mlir
from jax._src.sharding_impls import GSPMDSharding
from jaxlib import lapack
from jaxlib.mlir import ir

from refshard_backends._jax.check.arrays import Input, is_inexact
from refshard_backends._jax.check.limits import require_bytes, require_memory, require_sendable
from refshard_backends._jax.check.program import REPLICATE
from refshard_backends._jax.check.seeding import made_positive, seeded
from refshard_backends._jax.dump import rewriting
from refshard_backends._jax.dump.lifting import mesh_of
from refshard_backends._jax.dump.rewriting import name_of, ops_in, steps_of
from refshard_backends._jax.dump.watching import Watch, values_of, whole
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

# The custom calls that CPU has. XLA ends the process on any other.
_ON_CPU = re.compile(
    r"@(Sharding|SPMD\w+|xla\.sdy\..*|(mhlo|stablehlo)\..*|lapack_.*|(Approx)?TopK|"
    r"annotate_device_placement|LayoutConstraint)"
)
_EDITS: dict[str, Callable[..., None]] = {
    "until": rewriting.cut_after,
    "peeled": rewriting.peel,
    "replicated": rewriting.replicate_around,
}
_DEEPEST_LOOP = 2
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


class Dump(Subject):
    """A module and its seeded inputs. ``edits`` are keys that begin with a name in `_EDITS`."""

    def __init__(self, backend: Any, source: str | bytes, edits: Sequence[Key] = ()) -> None:
        self._backend, self._source, self._edits = backend, source, edits
        self._watched = functools.cache(self._run_watched)
        self._edited = functools.cache(self._with_edit)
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
            if inlined or self._edits:
                rewriting.inline(code)
            for name, *arguments in self._edits:
                _EDITS[name](code, *arguments)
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
                require_memory(_struct(each.type) for each in values_of(code))
                rewriting.add_results(code, values_of(code), keep=True)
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
            found.append(Held.whole(path, whole(held)) if way.side == "plain" and not why else held)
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

    def _run_watched(self, wide: bool) -> list[list[Held]]:
        """On one device and sharded, every value of ``main``."""
        with self._code() as code:
            own = len(main_of(code).type.results)
        ways = Way("plain", wide), Way("sharded", wide)
        return [self._run_on(self._inputs(), way, watched=True)[own:] for way in ways]

    @contextlib.contextmanager
    def _watch(self, wide: bool, last: int | None = None) -> Iterator[Watch]:
        """With ``last``, no later step is run."""
        sides: list[list[Held]] = [[], []]
        if last is None:
            sides = self._watched(wide)
        else:
            with contextlib.suppress(Exception):  # the steps before it cannot always be watched
                sides = self._edited("until", last)._watched(wide)
        with self._code(inlined=True) as code:
            yield Watch(code, mesh_of(str(code), self._devices(code)), *sides)

    def _suspect(self, watch: Watch, number: int, wide: bool, last: int | None) -> Suspect:
        op, alone = watch.steps[number], ["alone", self._edits, number, wide, last]
        return replace(
            watch.suspect(number),
            alone=[*alone, False],
            with_neighbours=[*alone, True],
            remedies={REPLICATE: ["replicated", name_of(op), rewriting.place_of(op)]},
        )

    def suspects(self, wide: bool) -> Sequence[Suspect]:
        with self._watch(wide) as watch:
            if (number := watch.first_guilty(wide, self._epsilon)) is None:
                return ()
            found = [self._suspect(watch, number, wide, None)]
        if found[0].op == "while" and len(self._edits) < _DEEPEST_LOOP:
            with contextlib.suppress(Exception):  # the loop itself is named then
                inside = self._edited("peeled", number).suspects(wide)
                return [each for each in inside if "loop" in each.within] or found
        return found

    def count_steps(self) -> int:
        with self._code(inlined=True) as code:
            return len(steps_of(code)) - 1

    def step(self, number: int) -> Suspect:
        with self._watch(False, number - 1) as watch:
            return self._suspect(watch, number, False, number - 1)

    def _with_edit(self, *edit: Any) -> Dump:
        edited = Dump(self._backend, self._source, [*self._edits, edit])
        edited._given = self._inputs()
        return edited

    def variant(self, key: Key) -> Subject:
        if key[0] != "alone":
            return self._with_edit(*key)
        _, edits, number, wide, last, with_producers = key
        dump = functools.reduce(lambda dump, edit: dump._edited(*edit), edits, self)
        with dump._watch(wide, last) as watch:
            return watch.excerpt(number, with_producers)


def load(backend: Any, target: Mapping[str, Any]) -> Subject:
    """The suite sends the text, decoded; bytecode is read from its file."""
    source = target["text"] if "text" in target else Path(target["source"]).read_bytes()
    # A step that is run alone goes to the partitioner that the dump was lowered for.
    has_gspmd = "gspmd" in backend.describe().settings["partitioner"]
    is_shardy = b"sdy" in source if isinstance(source, bytes) else "sdy." in source
    jax.config.update("jax_use_shardy_partitioner", is_shardy or not has_gspmd)
    return Dump(backend, source)
