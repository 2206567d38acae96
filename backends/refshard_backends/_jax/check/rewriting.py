"""Running a jaxpr again in another way: on one device, in float64, or with every value watched.

Models hard-code their casts and constraints, so neither can be changed from outside. Calls are
inlined, and loops, branches and `shard_map` are built again around their rewritten bodies.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal
from jax.sharding import PartitionSpec

from refshard_backends._jax.check import emulation
from refshard_backends._jax.check.arrays import Input, is_inexact, is_key, wide_dtype
from refshard_backends._protocol.subject import CannotCheck

# Where an equation stands: its number in each jaxpr on the way to it. A value's address is that of
# its equation and then its own number. Addresses sort in the order of the program.
Address = tuple[int, ...]
ARGUMENTS = (-1,)

# Primitives that only call a jaxpr, and the names of the parameter that may hold it.
_CALLS = (
    *("jit", "pjit", "closed_call", "core_call", "remat2", "checkpoint", "composite"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr", "custom_vmap_call"),
)
_CALLED = ("jaxpr", "call_jaxpr", "fun_jaxpr", "call")
# On one device these change nothing.
MOVES = (
    *("sharding_constraint", "reshard", "mesh_cast", "device_put", "layout_constraint", "relayout"),
    *("pvary", "preduced", "vary_unreduced_cast", "reduced_vary_cast", "shard_alike"),
)
# These depend on the width of their operands, or run code that cannot be widened.
_NATIVE_ONLY = ("bitcast_convert_type", "nextafter", "pure_callback", "io_callback", "ffi_call")
# These hold a function of scalars, such as the sum of a scatter.
_COMBINING = ("scatter", "reduce", "select_and_scatter")
_SUMS = ("dot_general", "conv_general_dilated", "reduce_sum", "cumsum", "scatter-add")
_PRINTS = ("debug_callback", "debug_print")
_WATCHED_TRIPS = 4  # of a while loop, whose number of trips is not known
_AFTER_BODY = 2**30  # ends the address of an equation with a body, so that it sorts after its steps
_ELEMENTWISE = """
    abs add add_any and atan2 broadcast_in_dim ceil clamp complex conj convert_element_type copy cos
    div eq erf erf_inv erfc exp exp2 expm1 floor ge gt imag integer_pow is_finite le log log1p
    logistic lt max min mul name ne neg not or pow real rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sqrt square squeeze stop_gradient sub tan
    tanh transpose xor
""".split()  # noqa: SIM905

# Stands in for a step. It gets the address, the step as a function of its operands, and those.
Edit = Callable[[Address, Callable[..., list[Any]], list[Any]], list[Any]]


class Value(NamedTuple):
    """An array being traced, and the address under which it is watched. A constant has none."""

    array: Any
    address: Address | None = None


class Level(NamedTuple):
    """A loop or a `shard_map` around a step, which gives its watched values a leading dimension."""

    address: Address
    eqn: Any


@dataclass(frozen=True)
class Site:
    """A watched equation. If it has a body, its ``results`` may be that body's arguments.

    The program's own arguments, and constants, are the results of a site with no equation.
    """

    eqn: Any
    operands: tuple[Value, ...]
    results: tuple[Address, ...]
    levels: tuple[Level, ...]
    callers: tuple[Any, ...]  # the equations around it, the outermost first
    blocks: tuple[Address | None, ...] = ()  # for a `shard_map`, what its body returns

    @property
    def has_body(self) -> bool:
        return self.eqn.primitive.name in ("scan", "while", "cond", "shard_map")


def is_elementwise(eqn: Any) -> bool:
    """Whether each device computes its part of the result from its own parts of the operands."""
    return eqn.primitive.name in _ELEMENTWISE


def body_of(eqn: Any) -> Any:
    """The jaxpr that an equation calls, if calling is all that it does."""
    if eqn.primitive.name not in _CALLS:
        return None
    return next(eqn.params[name] for name in _CALLED if name in eqn.params)


def jaxprs_in(params: Any) -> Iterator[Any]:
    for each in params:
        if hasattr(each, "eqns"):
            yield each
        elif isinstance(each, tuple):
            yield from jaxprs_in(each)


def all_eqns(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for body in jaxprs_in(eqn.params.values()):
            yield from all_eqns(body)


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants, whether it is closed or not."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def given_shardings(shardings: Sequence[Any]) -> list[Any]:
    """A `jit`'s shardings, with None for each that was left to the compiler."""
    return [each if isinstance(each, jax.sharding.Sharding) else None for each in shardings]


def manual_sizes(eqn: Any) -> dict[Any, int]:
    """The axes that a `shard_map` makes manual."""
    manual = eqn.params.get("newly_manual_axes", eqn.params.get("manual_axes"))
    return {axis: size for axis, size in eqn.params["mesh"].shape.items() if axis in manual}


def scan_counts(eqn: Any) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "num_consts" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carried, _ = eqn.params["ft_in"].update(eqn.invars).unpack()
    return len(list(consts)), len(list(carried))


def _arrays(values: Sequence[Value]) -> list[Any]:
    return [each.array for each in values]


def _cast(array: Any, dtype: Any) -> Any:
    if array.dtype == dtype or not jax.dtypes.issubdtype(dtype, np.number):
        return array
    return lax.convert_element_type(array, dtype)


def _bind(eqn: Any, arrays: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    bound = eqn.primitive.get_bind_params(params)
    functions, params = bound if isinstance(bound, tuple) else ((), bound)
    results = eqn.primitive.bind(*functions, *arrays, **params)
    return list(results) if eqn.primitive.multiple_results else [results]


def _is_traced_in(eqn: Any, function: str) -> bool:
    """Whether a function of JAX's collectives wrote the equation."""
    frames = eqn.source_info.traceback.frames if eqn.source_info.traceback else ()
    return any(
        each.function_name.partition(".")[0] == function and each.file_name.endswith("parallel.py")
        for each in frames
    )


def _pool_gradient(eqn: Any, source: Any, operand: Any) -> list[Any]:
    """A float32 max-pool's gradient, to the accuracy of float64.

    XLA partitions this op only in float32, so widening it would hide its defects. It is linear in
    ``source``, whose leading bits have exact sums in float32, and go through it in that dtype.
    """
    largest = jnp.where(jnp.isfinite(source), abs(source), 0).max(initial=2.0**-100)
    unit = jnp.ldexp(np.float64(1), jnp.frexp(largest)[1] - 10)
    leading = jnp.nan_to_num(jnp.round(source / unit) * unit, posinf=0, neginf=0)
    narrow = operand.astype(np.float32)
    (most,) = _bind(eqn, [leading.astype(np.float32), narrow], eqn.params)
    (rest,) = _bind(eqn, [source - leading, narrow.astype(np.float64)], eqn.params)
    return [most.astype(np.float64) + rest]


def _where(condition: Any, arrays: Any, others: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), arrays, others)


@dataclass
class Rewriter:
    """Evaluates jaxprs while JAX traces.

    With ``watching``, ``watched`` gets every value by its address, and ``sites`` every equation.
    """

    plain: bool = False
    wide: bool = False
    watching: bool = False
    nudge: Callable[[Any], Any] | None = None  # is applied to each sum
    nudge_constant: Callable[[Any, Any], Any] | None = None  # gets one, and its dtype as written
    edit: Edit | None = None
    watched: dict[Address, Any] = field(default_factory=dict)
    sites: dict[Address, Site] = field(default_factory=dict)
    blocks: dict[Address, tuple[Address | None, ...]] = field(default_factory=dict)
    levels: tuple[Level, ...] = ()
    callers: tuple[Any, ...] = ()
    _last_sum: Any = None  # the parameters of the latest collective, if it has groups

    def dtype(self, dtype: Any) -> Any:
        return wide_dtype(dtype) if self.wide else dtype

    def _constant(self, value: Any, aval: Any) -> Value:
        if isinstance(value, jax.Array):
            if self.plain and not isinstance(value, jax.core.Tracer):
                with jax.ensure_compile_time_eval():
                    given = Input.of(value)
                value = given.unplaced()
            value = _cast(value, self.dtype(aval.dtype))
        else:
            value = np.asarray(value).astype(aval.dtype).astype(self.dtype(aval.dtype))
        return Value(self.nudge_constant(value, aval.dtype) if self.nudge_constant else value)

    def watch(self, at: Address, eqn: Any, operands: Sequence[Value], arrays: Any) -> list[Value]:
        """The results of an equation, as values."""
        if not self.watching:
            return list(map(Value, arrays))
        results = [Value(array, (*at, number)) for number, array in enumerate(arrays)]
        addresses = tuple((*at, number) for number in range(len(results)))
        for address, array in zip(addresses, arrays, strict=True):
            if getattr(array, "dtype", jax.dtypes.float0) != jax.dtypes.float0:
                self.watched[address] = jax.random.key_data(array) if is_key(array) else array
        kept = tuple(Value(None, x.address) if x.address else x for x in operands)
        blocks = self.blocks.get(at, ())
        self.sites[at] = Site(eqn, kept, addresses, self.levels, self.callers, blocks)
        return results

    def call(self, closed: Any, arrays: Sequence[Any]) -> list[Any]:
        """The results of a whole program."""
        return _arrays(self.evaluate(closed, self.watch(ARGUMENTS, None, (), arrays)))

    def evaluate(self, closed: Any, arguments: Sequence[Value], at: Address = ()) -> list[Value]:
        jaxpr, consts = opened(closed)
        values = dict(zip(jaxpr.invars, arguments, strict=True))
        if consts:
            pairs = zip(consts, jaxpr.constvars, strict=True)
            arrays = [self._constant(const, var.aval).array for const, var in pairs]
            values.update(
                zip(jaxpr.constvars, self.watch((*at, -3), None, (), arrays), strict=True)
            )

        def read(var: Any) -> Value:
            return self._constant(var.val, var.aval) if isinstance(var, Literal) else values[var]

        for number, eqn in enumerate(jaxpr.eqns):
            # An equation's context holds the mesh that was set when it was traced.
            with contextlib.nullcontext() if self.plain else eqn.ctx.manager:
                results = self.equation((*at, number), eqn, list(map(read, eqn.invars)))
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def equation(self, at: Address, eqn: Any, operands: list[Value]) -> list[Value]:
        name = eqn.primitive.name
        if body_of(eqn) is not None or (self.plain and name == "custom_partitioning"):
            return self._call(at, eqn, operands)
        if name == "custom_linear_solve":
            lengths = eqn.params["const_lengths"]
            consts = operands[lengths.matvec + lengths.vecmat :][: lengths.solve]
            arguments = [*consts, *operands[sum(lengths) :]]
            return self._within(eqn).evaluate(eqn.params["jaxprs"].solve, arguments, at)
        rebuilt = {"scan": self._scan, "while": self._while, "cond": self._cond}
        rebuilt["shard_map"] = self._shard_map

        def step(*arrays: Any) -> list[Any]:
            if name not in rebuilt:
                return self._primitive(eqn, list(arrays))
            given = [Value(x, old.address) for x, old in zip(arrays, operands, strict=True)]
            return rebuilt[name](at, eqn, given)

        arrays = _arrays(operands)
        results = step(*arrays) if self.edit is None else self.edit(at, step, arrays)
        return self.watch((*at, _AFTER_BODY) if name in rebuilt else at, eqn, operands, results)

    def _within(self, eqn: Any) -> Rewriter:
        return replace(self, callers=(*self.callers, eqn))

    def _body(self, at: Address, eqn: Any) -> Rewriter:
        """For a body whose watched values must be handed out as its results."""
        return replace(self._within(eqn), watched={}, levels=(*self.levels, Level(at, eqn)))

    def _constrained(self, values: Sequence[Value], shardings: Sequence[Any]) -> list[Value]:
        def constrained(value: Value, sharding: Any) -> Value:
            if sharding is None or self.plain:
                return value
            return Value(jax.jit(lambda x: x, out_shardings=sharding)(value.array), value.address)

        return list(map(constrained, values, given_shardings(shardings)))

    def _call(self, at: Address, eqn: Any, operands: list[Value]) -> list[Value]:
        params = eqn.params
        body = eqn.params["call"] if body_of(eqn) is None else body_of(eqn)
        if "in_shardings" in params:
            operands = self._constrained(operands, params["in_shardings"])
        if params.get("differentiated") and params.get("prevent_cse") and not self.plain:
            kept_apart = lax.optimization_barrier(_arrays(operands))  # as remat does
            operands = [Value(x, old.address) for x, old in zip(kept_apart, operands, strict=True)]
        results = self._within(eqn).evaluate(body, operands, at)
        if "out_shardings" in params:
            results = self._constrained(results, params["out_shardings"])
        return results

    def _param(self, name: str, param: Any) -> Any:
        if self.plain and isinstance(param, jax.sharding.Sharding):
            return None
        if self.wide and name == "precision":
            return None
        if name.endswith(("dtype", "element_type")) and param is not None:
            return self.dtype(param)
        if hasattr(param, "eqns") and (self.plain or self.wide):
            jaxpr, scalar = opened(param)[0], Rewriter(plain=True, wide=self.wide)
            types = [jax.ShapeDtypeStruct((), self.dtype(var.aval.dtype)) for var in jaxpr.invars]
            traced = jax.make_jaxpr(lambda *arrays: scalar.call(param, arrays))
            return traced(*types).jaxpr if jaxpr is param else traced(*types)
        return param

    def _primitive(self, eqn: Any, arrays: list[Any]) -> list[Any]:
        name = eqn.primitive.name
        if name in _PRINTS:
            return []
        if (self.plain and name in MOVES) or (self.wide and name == "reduce_precision"):
            return arrays
        is_opaque = any(jaxprs_in(eqn.params.values())) and not name.startswith(_COMBINING)
        if is_opaque and self.wide:
            raise CannotCheck(f"the inside of a {name} cannot be widened")
        if self.plain and name == "div" and self._last_sum and _is_traced_in(eqn, "pmean"):
            arrays[1] = emulation.group_size(self._last_sum).astype(arrays[0].dtype)
        if self.plain and name in emulation.COLLECTIVES:
            self._last_sum = eqn.params if eqn.params.get("axis_index_groups") else None
            results = emulation.collective(name, arrays, eqn.params)
        elif (
            self.wide
            and name == "select_and_scatter_add"
            and eqn.outvars[0].aval.dtype == "float32"
        ):
            results = _pool_gradient(eqn, *arrays)
        elif name in _NATIVE_ONLY or is_opaque:
            native = [_cast(x, var.aval.dtype) for x, var in zip(arrays, eqn.invars, strict=True)]
            results = _bind(eqn, native, eqn.params)
        else:
            params = {name: self._param(name, param) for name, param in eqn.params.items()}
            results = _bind(eqn, arrays, params)
        if self.nudge is not None and name in _SUMS:
            results = list(map(self.nudge, results))
        pairs = zip(results, eqn.outvars, strict=True)
        return [_cast(x, self.dtype(v.aval.dtype)) if hasattr(x, "dtype") else x for x, v in pairs]

    def _scan(self, at: Address, eqn: Any, operands: list[Value]) -> list[Any]:
        consts, carried = scan_counts(eqn)

        def turn(carry: list[Any], slices: list[Any]) -> Any:
            inner = self._body(at, eqn)
            arguments = inner.watch((*at, -1), eqn, operands, [*carry, *slices])
            results = inner.evaluate(eqn.params["jaxpr"], [*operands[:consts], *arguments], at)
            return _arrays(results[:carried]), (_arrays(results[carried:]), inner.watched)

        arrays = _arrays(operands[consts:])
        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        carry, (stacked, watched) = lax.scan(turn, arrays[:carried], arrays[carried:], **options)
        self.watched.update(watched)
        return [*carry, *stacked]

    def _while(self, at: Address, eqn: Any, operands: list[Value]) -> list[Any]:
        params, silent = eqn.params, replace(self._within(eqn), watching=False)
        tests, consts = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def goes_on(carry: list[Any]) -> Any:
            arguments = [*operands[:tests], *map(Value, carry)]
            return silent.evaluate(params["cond_jaxpr"], arguments, (*at, -2))[0].array

        def turn(carry: list[Any], inner: Rewriter = silent) -> list[Any]:
            arguments = [*operands[tests:consts], *inner.watch((*at, -1), eqn, operands, carry)]
            return _arrays(inner.evaluate(params["body_jaxpr"], arguments, at))

        def watched_turn(carry: list[Any], _: None) -> Any:
            inner, running = self._body(at, eqn), goes_on(carry)
            return _where(running, turn(carry, inner), carry), inner.watched

        carry, test = _arrays(operands[consts:]), opened(params["cond_jaxpr"])[0].outvars[0]
        if test.aval.shape:  # under `vmap`, each element of the batch has its own test

            def each_turn(carry: list[Any]) -> list[Any]:
                running, pairs = goes_on(carry), zip(turn(carry), carry, strict=True)
                return [jnp.where(running.T, new.T, old.T).T for new, old in pairs]

            return list(lax.while_loop(lambda carry: goes_on(carry).any(), each_turn, carry))
        if self.watching:
            carry, watched = lax.scan(watched_turn, carry, length=_WATCHED_TRIPS)
            self.watched.update(watched)
        return list(lax.while_loop(goes_on, turn, carry))

    def _cond(self, at: Address, eqn: Any, operands: list[Value]) -> list[Any]:
        (index, *rest), branches, inner = operands, eqn.params["branches"], self._within(eqn)

        def branch(number: int) -> Callable[[], list[Any]]:
            return lambda: _arrays(inner.evaluate(branches[number], rest, (*at, number)))

        if platforms := eqn.params.get("branches_platforms"):
            ours = {
                jax.default_backend(),
                *(["cuda", "rocm"] if jax.default_backend() == "gpu" else []),
            }
            fitting = (n for n, names in enumerate(platforms) if names is None or ours & {*names})
            return branch(next(fitting))()
        if not self.watching:
            return list(lax.switch(index.array, list(map(branch, range(len(branches))))))
        results = branch(0)()  # a value can be watched only outside a branch, so all of them run
        for number in range(1, len(branches)):
            results = _where(index.array == number, branch(number)(), results)
        return results

    def _shard_map(self, at: Address, eqn: Any, operands: list[Value]) -> list[Any]:
        params, sizes = eqn.params, manual_sizes(eqn)
        in_specs, out_specs = params["in_specs"], params["out_specs"]

        def body(*blocks: Any) -> Any:
            inner = self._body(at, eqn)
            results = inner.evaluate(
                params["jaxpr"], inner.watch((*at, -1), eqn, operands, blocks), at
            )
            self.blocks[(*at, _AFTER_BODY)] = tuple(each.address for each in results)
            return tuple(_arrays(results)), {key: x[None] for key, x in inner.watched.items()}

        stacked = PartitionSpec(tuple(sizes))
        if self.plain:
            pairs = list(zip(_arrays(operands), in_specs, strict=True))
            blocks, watched = emulation.on_each_device(
                lambda: body(*(emulation.block_of(x, spec, sizes) for x, spec in pairs)), sizes
            )
            results = [
                emulation.assembled(*each, sizes) for each in zip(blocks, out_specs, strict=True)
            ]
            watched = {key: emulation.assembled(x, stacked, sizes) for key, x in watched.items()}
        else:
            results, watched = jax.shard_map(
                body,
                mesh=params["mesh"],
                in_specs=tuple(in_specs),
                out_specs=(tuple(out_specs), stacked),
                axis_names=set(sizes),
                check_vma=params["check_vma"],
            )(*_arrays(operands))
        self.watched.update(watched)
        return list(results)


def epsilon_of(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps) if is_inexact(dtype) else 0.0


def coarsest_epsilon(jaxpr: Any) -> float:
    """The epsilon of the narrowest floating dtype in a program; 0 if it has none."""
    variables = [*opened(jaxpr)[0].invars]
    variables += (var for eqn in all_eqns(jaxpr) for var in (*eqn.invars, *eqn.outvars))
    dtypes = {var.aval.dtype for var in variables if hasattr(var.aval, "dtype")}
    return max(map(epsilon_of, dtypes), default=0.0)
