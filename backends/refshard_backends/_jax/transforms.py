"""The steps that transform a body: batching, control flow, remat and forward derivatives."""

from __future__ import annotations

from typing import Any

from refshard_backends._jax.program import Program, step
from refshard_backends._protocol.question import Body
from refshard_backends._record.params import Ints, result_count
from refshard_backends._record.program import packed


def _items(p: Program, name: str, values: Any, count: int) -> list[Any]:
    """The items of a tuple that JAX gave."""
    return [p.stage.let(name, values[number]) for number in range(count)]


@step("vmap")
def vmap(
    p: Program, *operands: Any, body: Body, in_axes: Any, out_axes: Ints, **axis_names: Any
) -> Any:
    function = p.function("one_index", len(operands), body)
    return p.jax.vmap(function, in_axes, packed(out_axes), **axis_names)(*operands)


@step("scan")
def scan(p: Program, *operands: Any, body: Body, carried: int, scanned: int, **options: Any) -> Any:
    fixed = carried + scanned

    def turn(carry: Any, rows: Any) -> Any:
        given = [*_items(p, "carry", carry, carried), *_items(p, "row", rows, scanned)]
        results = p.evaluate(body, [*given, *operands[fixed:]])
        return tuple(results[:carried]), tuple(results[carried:])

    function = p.stage.function("turn", 2, turn)
    done = p.lax.scan(function, operands[:carried], operands[carried:fixed], **options)
    carries, outputs = p.stage.unpack(["carries", "outputs"], done)
    stacked = [outputs[number] for number in range(result_count(body) - carried)]
    return packed([*(carries[number] for number in range(carried)), *stacked])


@step("cond")
def cond(p: Program, predicate: Any, *operands: Any, body: Body, otherwise: Body) -> Any:
    on_true = p.function("on_true", len(operands), body)
    on_false = p.function("on_false", len(operands), otherwise)
    return p.lax.cond(predicate, on_true, on_false, *operands)


@step("while_loop")
def while_loop(p: Program, *operands: Any, condition: Body, body: Body) -> Any:
    carried = result_count(body)

    def of_carry(name: str, given: Body) -> Any:
        def call(carry: Any) -> Any:
            carries = p.stage.unpack(["carry"] * carried, carry)
            return packed(p.evaluate(given, [*carries, *operands[carried:]]))

        return p.stage.function(name, 1, call)

    goes_on, turn = of_carry("goes_on", condition), of_carry("turn", body)
    return p.lax.while_loop(goes_on, turn, packed(operands[:carried]))


@step("remat")
def remat(p: Program, *operands: Any, body: Body, policy: str = "nothing") -> Any:
    saved = getattr(p.jax.checkpoint_policies, f"{policy}_saveable")
    return p.jax.checkpoint(p.function("recomputed", len(operands), body), policy=saved)(*operands)


@step("jvp")
def jvp(p: Program, *operands: Any, body: Body, wrt: int | Ints) -> Any:
    numbers = (wrt,) if isinstance(wrt, int) else wrt
    tangents, arguments = operands[: len(numbers)], operands[len(numbers) :]

    def forward(*primals: Any) -> Any:
        tracked = dict(zip(numbers, primals, strict=True))
        return packed(p.evaluate(body, [tracked.get(at, x) for at, x in enumerate(arguments)]))

    function = p.stage.function("forward", len(numbers), forward)
    return p.jax.jvp(function, tuple(arguments[at] for at in numbers), tangents)[1]
