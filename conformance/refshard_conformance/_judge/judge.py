"""Comparing a backend's reply with what the case allows. Nothing else gives a verdict on values."""

from __future__ import annotations

import re
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import refshard as rs
from refshard._internals import Array, buffers_of, combine, value_of
from refshard_backends import Answer, Description, Shard
from refshard_backends._protocol.wire import Message, answer_from_json
from refshard_conformance._expect.expectation import Expectation, ExpectedOutput
from refshard_conformance._judge.comparison import agree
from refshard_conformance._judge.diagnosis import diagnose
from refshard_conformance._judge.verdict import PASSED, Block, DeviceView, Outcome, Verdict
from refshard_conformance._ops.bounds import Bounded

_SHOWN = 64  # elements of each buffer that a report keeps
_CLAIMS = (("index", "LAYOUT-1"), ("replica id", "LAYOUT-4"), ("memory kind", "MEM-1"))
_GROUPS_AS_TERMS = (("manual", "replicated"), ("manual", "unreduced"))


def signature_of(message: str) -> str:
    """An error's first line, less the numbers, names and shapes that vary from case to case.

    Users' known failures quote signatures, so the result for a given message must not change.
    """
    line = next((line for line in message.splitlines() if line.strip()), "")
    line = re.sub(r"%[\w.-]+|\b\w+\[[\d,]*\](\{[\d,]*\})?|'[^']*'|0x[0-9a-f]+|\b\d+\b", "_", line)
    return re.sub(r"[(\[{<][_, ]*[)\]}>]", "_", line)[:160].strip()


def _text(array: Array) -> str:
    body = np.array2string(
        array, threshold=_SHOWN, max_line_width=sys.maxsize, separator=", ", formatter={"all": str}
    )
    return f"{array.dtype}{list(array.shape)} {' '.join(body.split())}"


def _block(array: Array) -> Block:
    return Block(array.dtype.name, array.shape, tuple(map(str, array.ravel()[:_SHOWN])))


def _wrong(signature: str, diagnosis: str, **evidence: Any) -> Outcome:
    return Outcome(Verdict.WRONG, signature, diagnosis, **evidence)


def _differing(want: Bounded, got: Array, as_numbers: bool) -> Array | None:
    """The elements that are wrong; None if the shape or the dtype is."""
    if (want.value.shape, want.value.dtype) != (got.shape, got.dtype):
        return None
    if want.value.tobytes() == got.tobytes():
        return np.zeros(got.shape, bool)
    error = 0 if want.error is None else want.error
    return np.asarray(~agree(want.value, got, bits=not as_numbers, error=error))


def compare_buffers(
    blocks: Mapping[int, Bounded], actual: Mapping[int, Array], as_numbers: bool
) -> Outcome:
    """Compares every device, and explains the first that is wrong."""
    masks = {at: _differing(block, actual[at], as_numbers) for at, block in blocks.items()}
    failing = [device for device, mask in masks.items() if mask is None or mask.any()]
    if not failing:
        return PASSED
    device, expected = failing[0], {at: block.value for at, block in blocks.items()}
    comparison = "numbers" if as_numbers else "bits"
    if (error := blocks[device].error) is not None:
        comparison += f" within {error.max(initial=0):.2g}"
    want, got, mask = expected[device], actual[device], masks[device]
    if mask is not None:
        signature, diagnosis = diagnose(device, expected, actual, mask)
    elif want.dtype != got.dtype:
        signature, diagnosis = "dtype", f"the buffer is {got.dtype}, not {want.dtype}"
    else:
        signature, diagnosis = "shape", f"the buffer has shape {got.shape}, not {want.shape}"
    views = tuple(
        DeviceView(
            each,
            _block(expected[each]),
            _block(actual[each]),
            tuple(range(_SHOWN) if bad is None else np.flatnonzero(bad.ravel()[:_SHOWN]).tolist()),
        )
        for each, bad in masks.items()
    )
    return _wrong(
        signature,
        f"{diagnosis} ({len(failing)} of {len(masks)} devices wrong, compared as {comparison})",
        device=device,
        expected=_text(want),
        actual=_text(got),
        devices=views,
    )


def reduction_groups(layout: rs.Layout) -> list[list[int]]:
    """The devices whose terms are reduced together."""
    groups = defaultdict(list)
    rows = zip(
        layout.starts.tolist(), layout.stops.tolist(), layout.replica_ids.tolist(), strict=True
    )
    for device, (start, stop, replica) in zip(layout.device_ids.tolist(), rows, strict=True):
        groups[*start, *stop, replica].append(device)
    return list(groups.values())


def _reduced(array: rs.ShardedArray, actual: Mapping[int, Array]) -> dict[int, Array]:
    """For each device, the reduction of its group's terms; its own buffer if they do not stack."""
    layout, reduced = array.layout, dict(actual)
    for devices in reduction_groups(layout):
        if len({(actual[each].shape, actual[each].dtype) for each in devices}) == 1:
            terms = np.stack([actual[each] for each in devices])
            reduced.update(dict.fromkeys(devices, combine(terms, layout.reduction or "sum")))
    return reduced


def right_claims(layout: rs.Layout, memory: str | None) -> dict[int, tuple[Any, int, str | None]]:
    """Each device's index, replica id and memory kind; None for what is the backend's choice."""
    claims = {}
    for row, device in enumerate(layout.device_ids.tolist()):
        box = tuple(zip(layout.starts[row].tolist(), layout.stops[row].tolist(), strict=True))
        empty = any(start == stop for start, stop in box)
        claims[device] = None if empty else box, int(layout.replica_ids[row]), memory
    return claims


def breaks_a_claim(outcome: Outcome) -> bool:
    return outcome.signature in dict(_CLAIMS)


def right_blocks(array: rs.ShardedArray, output: ExpectedOutput) -> dict[int, Bounded]:
    """What each device must hold; or, if the terms of a reduction are free, what they come to."""
    layout = array.layout
    if output.error is None and (layout.reduction is None or output.terms_given):
        blocks = list(map(Bounded, buffers_of(array)))
    else:
        value = Bounded(value_of(array), output.error)
        blocks = [value.part(box) for box in layout.indices]
    return dict(zip(layout.device_ids.tolist(), blocks, strict=True))


def _check_claims(array: rs.ShardedArray, shards: Sequence[Shard], memory: str | None) -> Outcome:
    claims = right_claims(array.layout, memory)
    for shard in shards:
        given = shard.index, shard.replica_id, shard.memory
        for (what, rule), right, claimed in zip(_CLAIMS, claims[shard.device], given, strict=True):
            if None not in (right, claimed) and right != claimed:
                return _wrong(
                    what,
                    f"the data is right, but device {shard.device} claims the wrong {what}",
                    rule=rule,
                    device=shard.device,
                    expected=str(right),
                    actual=str(claimed),
                )
    return PASSED


def _judge_placed(
    array: rs.ShardedArray, output: ExpectedOutput, shards: Sequence[Shard]
) -> Outcome:
    """Shards against an array whose sharding is known."""
    devices, reported = array.layout.device_ids.tolist(), [shard.device for shard in shards]
    if sorted(devices) != sorted(reported):
        odd = (Counter(devices) - Counter(reported)) + (Counter(reported) - Counter(devices))
        return _wrong(
            "devices",
            "each device of the mesh, and no other, must be reported exactly once",
            device=min(odd),
            expected=str(sorted(devices)),
            actual=str(sorted(reported)),
        )
    actual = {shard.device: shard.data.numpy() for shard in shards}
    if array.layout.reduction is not None and not output.terms_given:
        actual = _reduced(array, actual)
    outcome = compare_buffers(right_blocks(array, output), actual, output.as_numbers)
    return _check_claims(array, shards, output.memory) if outcome is PASSED else outcome


def _lies_in(box: Sequence[tuple[int, int]], shape: Sequence[int]) -> bool:
    """Where an empty block lies is anyone's choice."""
    inside = (a == b or 0 <= a < b <= extent for (a, b), extent in zip(box, shape, strict=True))
    return len(box) == len(shape) and all(inside)


def _judge_unplaced(value: Array, output: ExpectedOutput, shards: Sequence[Shard]) -> Outcome:
    """Shards against a value that the backend placed as it chose: each by the box it claims."""
    covered = np.zeros(value.shape, bool)
    expected = {}
    for shard in shards:
        if (
            shard.index is None
            or not _lies_in(shard.index, value.shape)
            or shard.device in expected
        ):
            return _wrong("index", f"device {shard.device} must claim one box of {value.shape}")
        box = [slice(*bounds) for bounds in shard.index]
        expected[shard.device] = Bounded(value, output.error).part(box)
        covered[tuple(box)] = True
    if not shards or not covered.all():
        return _wrong("index", f"the shards do not cover the result, of shape {value.shape}")
    return compare_buffers(expected, {s.device: s.data.numpy() for s in shards}, output.as_numbers)


def judge_shards(output: ExpectedOutput, shards: Sequence[Shard]) -> Outcome:
    """The verdict on the shards of one array."""
    if isinstance(output.value, rs.ShardedArray):
        return _judge_placed(output.value, output, shards)
    return _judge_unplaced(np.asarray(output.value), output, shards)


def _same_tiles(expectation: Expectation, right: str, given: object) -> bool:
    """Whether two spellings of an HLO sharding give each position the same tile (TEXT-1)."""
    case = expectation.case
    params = [step for step in case.steps if step.op == "to_hlo"][-1].params
    count = len(case.meshes[params["sharding"].mesh].devices)
    mesh, shape = rs.make_mesh([count], ["all"]), (count,) * params["rank"]
    try:
        # A layout has no place for manual groups, so they are read as terms.
        want, got = (
            [rs.parse(text.replace(*swap), mesh).layout(shape) for swap in _GROUPS_AS_TERMS]
            for text in (right, str(given))
        )
    except rs.ShardingError:
        return False
    return want == got


def _judge_facts(
    expectation: Expectation, expected: Mapping[str, Any], actual: Mapping[str, Any]
) -> Outcome:
    for name, right in expected.items():
        given = actual.get(name)
        if given != right and not (name == "hlo" and _same_tiles(expectation, right, given)):
            diagnosis = f"the backend's {name} differs from the model's"
            return _wrong(name, diagnosis, expected=str(right), actual=str(given))
    return PASSED


def judge_answer(expectation: Expectation, answer: Answer) -> Outcome:
    """The verdict on every output: that on the first which is wrong."""
    if expectation.must_refuse:
        diagnosis = f"the backend took what it must refuse: {expectation.refusal}"
        return Outcome(Verdict.ACCEPTED, expectation.rule, diagnosis)
    count = len(expectation.outputs)
    if count and (stray := [each for each in answer.shards if each.output not in range(count)]):
        return _wrong("outputs", f"there is no output {stray[0].output}; there are {count}")
    for number, output in enumerate(expectation.outputs):
        if isinstance(output.value, dict):
            outcome = _judge_facts(expectation, output.value, answer.facts)
        else:
            outcome = judge_shards(output, [s for s in answer.shards if s.output == number])
        if outcome is not PASSED:
            which = f", in output {number}" if count > 1 else ""
            return replace(outcome, diagnosis=outcome.diagnosis + which)
    return PASSED


def _judge_reply(expectation: Expectation, reply: Message, backend: Description) -> Outcome:
    kind, message = reply.get("type"), str(reply.get("message") or "")
    if kind == "answer":
        answer = answer_from_json(reply)
        for shard in answer.shards:
            if shard.device not in range(len(backend.devices)):
                diagnosis = (
                    f"there is no device {shard.device}; a shard names a position, not an id"
                )
                return _wrong("devices", diagnosis)
        return judge_answer(expectation, answer)
    if kind == "rejected" and expectation.may_refuse:
        return PASSED
    if kind == "rejected":
        diagnosis = f"the backend refused a valid request: {message}"
        return Outcome(Verdict.ERROR, signature_of(message), diagnosis)
    if kind == "error":
        diagnosis = f"the backend failed internally: {message}"
        return Outcome(Verdict.ERROR, signature_of(message), diagnosis)
    if kind == "unsupported":
        limit = str(reply.get("limit"))
        if limit in backend.limits:
            return Outcome(Verdict.UNSUPPORTED, limit, backend.limits[limit])
        return Outcome(Verdict.ERROR, "undeclared limit", f"{limit!r} is not a declared limit")
    raise ValueError(f"a reply of type {kind!r:.40}")


def judge(expectation: Expectation, reply: Message, backend: Description) -> Outcome:
    """The verdict on a worker's reply. Raises `ValueError` if it is not one of the protocol's."""
    outcome = _judge_reply(expectation, reply, backend)
    log = "".join(str(reply.get(name) or "") for name in ("printed", "log"))
    return replace(outcome, log=log) if outcome.verdict.is_failure else outcome
