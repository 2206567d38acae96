"""The verdict on a program that the model cannot compute: its run on one device is the right value.

Sharding reorders sums, so the two sides round differently, and a top-k or an optimiser can make
that difference as large as a defect's. No tolerance tells them apart. So an output that is not
the same on both sides is compared again with both in float64, where rounding shrinks a billionfold
and a defect does not. A difference that is left is still excused if nudging the inputs by a few
roundings moves the one-device run as far. Defects of one dtype are sought in the native runs, under
a tolerance measured in the same two ways.
"""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import ml_dtypes
import numpy as np

import refshard as rs
from refshard._internals import Array, as_sharding, filler, kind_of
from refshard_backends._protocol.subject import Held, Outline, Side, Way
from refshard_backends._protocol.wire import Message
from refshard_conformance._expect.expectation import ExpectedOutput
from refshard_conformance._expect.types import model_mesh, model_spec
from refshard_conformance._judge.comparison import agree
from refshard_conformance._judge.incidents import Died, Incident
from refshard_conformance._judge.judge import judge_shards, signature_of
from refshard_conformance._judge.rulings import judge_incident
from refshard_conformance._judge.verdict import PASSED, Outcome, Verdict
from refshard_conformance._ops.bounds import as_float, magnitude

Agreement = Literal["agrees", "differs", "undecided"]

_WIDE_EPSILON = 1e-9  # of an output's largest value: what float64 may lose in a long program
_WIDE_SHARE = 1e-3  # of the native rounding error: what may be left of it in float64
_MARGIN = 16  # times a measured rounding error: what another order of sums may reach
_NUDGES = 16
_MOSTLY = 0.9
_KINDS = "buifc"  # of dtype, each of which can stand for those before it
_MASK = 1e8  # values past this stand for infinity, and do not set the scale of the others
_DECIDED_BY_ROUNDING = "rounding alone moves it as far as sharding does"
_NOT_THE_BACKEND = (
    "The function gives the same on one device, so look for the cause in the function or in the "
    "reference; more rarely, in how the framework traces it."
)
_COARSE = 1e-3  # an epsilon that bfloat16 passes, and float16 does not
_HELD_LOOSELY = (
    "The program has floats as narrow as bfloat16, so a difference of a few percent from the "
    "reference would pass. Check it in float32 as well."
)
# Signs that the machine gave out, which says nothing about the backend.
_EXHAUSTED = ("SIGKILL", "Termination timeout", "RESOURCE_EXHAUSTED", "MemoryError", "bad_alloc")


class RunFailed(Exception):
    """A request about a subject gave no result. ``what`` is the worker's reply, or an incident."""

    def __init__(self, what: Message | Incident) -> None:
        self.what = what
        if isinstance(what, Incident):
            super().__init__(what.account)
        else:
            super().__init__(str(what.get("message") or what.get("limit")))


@dataclass(frozen=True)
class OutputRuling:
    """One output. ``why`` says how it differs, or why it was not checked."""

    path: str
    shape: tuple[int, ...]
    dtype: str
    verdict: Agreement = "agrees"
    why: str = ""
    devices: tuple[int, ...] = ()  # those that hold a wrong block
    outcome: Outcome = PASSED


@dataclass(frozen=True)
class Ruling:
    """The verdict on a subject. ``outcome`` is that of its first wrong output, or of its failure.

    An outcome of `Verdict.UNSUPPORTED` is the framework's refusal. ``against`` is the side that the
    sharded one differs from, and ``wide`` says whether it does so in float64.
    """

    outcome: Outcome
    outputs: tuple[OutputRuling, ...] = ()
    notes: tuple[str, ...] = ()
    against: Side = "plain"
    wide: bool = False
    replicas_disagree: bool = False

    @property
    def differs_from_plain(self) -> bool:
        """For one that differs: whether a step must then go wrong between the two sides."""
        return self.against == "plain" or self.replicas_disagree

    @property
    def verdict(self) -> Agreement:
        if self.outcome.verdict.is_failure:
            return "differs"
        return "agrees" if self.outcome.verdict is Verdict.PASS else "undecided"


def undecided(why: str, signature: str = "undecided") -> Ruling:
    return Ruling(Outcome(Verdict.INCONCLUSIVE, signature, why))


def excused(ruling: Ruling, op: str, why: str) -> Ruling:
    """A difference from a step whose result nothing promises is no defect, and no pass."""
    outputs = tuple(
        replace(each, verdict="undecided") if each.verdict == "differs" else each
        for each in ruling.outputs
    )
    diagnosis = f"the outputs differ, but nothing promises the result of the {op}: {why}"
    return replace(ruling, outcome=undecided(diagnosis, "not promised").outcome, outputs=outputs)


def _judge_failed_run(failed: RunFailed) -> Ruling:
    """For a sharded run that failed where the one-device run did not."""
    what, message = failed.what, str(failed)
    if isinstance(what, Incident):
        if not isinstance(what, Died) or any(sign in message + what.log for sign in _EXHAUSTED):
            return undecided(f"the sharded run did not finish: {message}")
        outcome = judge_incident(what)
        return Ruling(replace(outcome, diagnosis=f"the sharded run aborts: {outcome.diagnosis}"))
    if what.get("ours"):
        return undecided(f"refshard itself failed: {what['ours']}")
    if what["type"] == "rejected":
        diagnosis = f"the backend refuses the sharded run: {message}"
        return Ruling(Outcome(Verdict.UNSUPPORTED, signature_of(message), diagnosis))
    if what["type"] != "error" or any(sign in message for sign in _EXHAUSTED):
        return undecided(message)
    diagnosis = f"the sharded run fails internally: {message}"
    log = str(what.get("log") or "")
    return Ruling(Outcome(Verdict.ERROR, signature_of(message), diagnosis, log=log))


def _value(held: Held) -> Array:
    """The value of an output that lies on one device."""
    return held.shards[0].data.numpy()


def _converted(held: Held, dtype: np.dtype[Any]) -> Held:
    value = _value(held)
    if _KINDS.index(kind_of(value.dtype)) > _KINDS.index(kind_of(dtype).replace("u", "i")):
        return held
    return Held.whole(held.path, value.astype(dtype))


def _as_placed(value: Array, held: Held) -> rs.ShardedArray | Array:
    """The value under the output's sharding, from which the model knows each device's block."""
    if held.mesh is None or held.sharding is None:
        return value
    named = rs.NamedSharding(model_mesh(held.mesh), model_spec(held.sharding))
    layout = as_sharding(named).layout(value.shape, held.sharding.uneven)  # type: ignore[arg-type]
    terms = [value]
    if layout.reduction is not None:
        rows = layout.device_ids, layout.starts, layout.stops, layout.term_ids
        layout = rs.Layout(layout.shape, layout.tiles, *rows, held.sharding.reduction)  # type: ignore[arg-type]
        terms += [filler(value, layout.reduction or "sum")] * (layout.num_terms - 1)
    return rs.ShardedArray(named, layout, terms=terms)


def _compare(want: Array, got: Held, error: Array | float = 0.0) -> Outcome:
    if want.shape != got.shape:
        return Outcome(Verdict.WRONG, "shape", f"its shape is {got.shape}, not {want.shape}")
    bound = np.broadcast_to(error, want.shape) if np.any(error) else None
    return judge_shards(ExpectedOutput(_as_placed(want, got), True, bound), got.shards)


def _wrong_counts(want: Array, got: Held, error: Array | float) -> dict[int, int]:
    """How many wrong elements each device has, of those that have any and say where they lie."""
    counts, bound = {}, np.broadcast_to(error, want.shape)
    for shard in got.shards:
        if shard.index is not None and want.shape == got.shape:
            box: Any = (*(slice(*each) for each in shard.index), ...)
            if want[box].shape == shard.data.shape:
                right = agree(want[box], shard.data.numpy(), error=bound[box])
                counts[shard.device] = int(np.count_nonzero(~right))
    return {device: count for device, count in counts.items() if count}


def _replicas_disagree(got: Held, error: Array | float) -> bool:
    firsts: dict[object, Array] = {}
    for shard in got.shards:
        if shard.index is not None and not (got.sharding and got.sharding.unreduced):
            data = shard.data.numpy()
            first = firsts.setdefault(shard.index, data)
            if first.shape == data.shape and not agree(first, data, error=2 * np.max(error)).all():
                return True
    return False


def _briefly(diagnosis: str, wide: bool) -> str:
    """For beside an output's shape and its wrong devices. It says which run its numbers are of."""
    diagnosis = diagnosis.replace("1 of 1 elements differ, first at []: ", "")
    return re.sub(r"\(\d+ of \d+ devices wrong, ", "(run in float64, " if wide else "(", diagnosis)


def _distance(one: Array, other: Array) -> Array:
    """How far apart each pair of elements is: infinitely, if only one of the two is a number."""
    if one.shape != other.shape:
        return np.full(one.shape, math.inf)
    a, b = as_float(one), as_float(other)
    with np.errstate(invalid="ignore"):
        return np.where(agree(a, b), 0.0, np.nan_to_num(abs(a - b), nan=math.inf, posinf=math.inf))


def _tolerance(want: Array, epsilon: float, noise: Array, share: float) -> Array | float:
    """``epsilon`` of the output's scale, and a ``share`` of the largest measured ``noise``."""
    if kind_of(want.dtype) not in "fc":
        return 0.0
    sizes = magnitude(want)
    ordinary = np.isfinite(noise) & ((sizes < _MASK) | (np.median(sizes) >= _MASK))
    floor = epsilon * sizes[ordinary].max(initial=0) + share * noise[ordinary].max(initial=0)
    return np.asarray(floor + epsilon * sizes + share * np.where(np.isfinite(noise), noise, 0))


class _Trial:
    """The runs of one subject, each made when it is first needed, and what they show."""

    def __init__(self, outline: Outline, run: Callable[[Way], Sequence[Held]]) -> None:
        self.outline = outline
        self.notes = list(outline.notes)
        self._ask = run
        self.run = functools.cache(self._run_afresh)
        self._optional = functools.cache(self._try)
        self._sway = functools.cache(self._measure_sway)
        self.shown_wide = self.replicas_disagree = False

    def _run_afresh(self, way: Way) -> Sequence[Held]:
        """A reference may compute in a dtype of its own, and is compared in the function's."""
        outputs = self._ask(way)
        if way.side != "reference":
            return outputs
        own = [_value(each).dtype for each in self.run(Way("plain", way.wide))]
        return [*map(_converted, outputs, own), *outputs[len(own) :]]

    def _try(self, way: Way) -> Sequence[Held] | None:
        try:
            return self.run(way)
        except RunFailed as failed:
            cause = str(failed).partition("\n")[0][:200]
            self.notes.append(
                f"The {way.side} side could not run in float64, so only differences well above "
                f"rounding were sought: {cause}"
            )
            return None

    def _measure_sway(self, side: Side, wide: bool, coarse: bool = False) -> list[Array]:
        """For each element of each output, the farthest that nudging the inputs moves it."""
        values = [_value(held) for held in self.run(Way(side, wide))]
        sway = [np.zeros(value.shape) for value in values]
        for nudge in range(1, _NUDGES + 1):
            for at, held in enumerate(self._run_afresh(Way(side, wide, nudge, coarse))):
                sway[at] = np.maximum(sway[at], _distance(values[at], _value(held)))
        return sway

    def _differs(self, at: int, want: Array, got: Held, error: Array | float) -> OutputRuling:
        outcome = _compare(want, got, error)
        if outcome.signature == "values" and _replicas_disagree(got, error):
            self.replicas_disagree = True
            # The run on one device may only have picked that replica, as of a `shard_map`.
            diagnosis = outcome.diagnosis.replace(" is right", " has the expected value")
            outcome = replace(outcome, diagnosis=f"its replicas disagree: {diagnosis}")
        devices = sorted(_wrong_counts(want, got, error)) or [each.device for each in got.shards]
        why = _briefly(outcome.diagnosis, wide=got is not self.run(Way("sharded"))[at])
        return self._ruling(at, "differs", why, tuple(devices), outcome)

    def _ruling(
        self,
        at: int,
        verdict: Agreement = "agrees",
        why: str = "",
        devices: tuple[int, ...] = (),
        outcome: Outcome = PASSED,
    ) -> OutputRuling:
        held = self.run(Way("sharded"))[at]
        return OutputRuling(held.path, held.shape, held.dtype, verdict, why, devices, outcome)

    def _only_in_float64(self, at: int, side: Side, error: Array | float) -> bool:
        """Whether the native runs would show a difference of that size, and are much closer."""
        right, wide_right = (_value(self.run(Way(side, wide))[at]) for wide in (False, True))
        got, wide_got = (self.run(Way("sharded", wide))[at] for wide in (False, True))
        close = _tolerance(right, 4 * self.outline.epsilon, np.zeros(right.shape), 0)
        is_large = _compare(wide_right, wide_got, error + _MARGIN * close) is not PASSED
        return is_large and _compare(right, got, close) is PASSED

    def _in_its_own_dtype(self, at: int, noise: Array) -> OutputRuling | None:
        """Holds an output closer to the reference if its dtype is finer than the program's.

        A float32 weight's whole update is less than a bfloat16 rounding of the weight. So what the
        rounding of inputs and constants does to each of the two functions is measured.
        """
        dtype = _value(self.run(Way("plain"))[at]).dtype
        epsilon = float(ml_dtypes.finfo(dtype).eps) if kind_of(dtype) in "fc" else math.inf
        if epsilon >= self.outline.epsilon:
            return None
        want, got = _value(self.run(Way("reference", True))[at]), self.run(Way("sharded", True))[at]
        error = _tolerance(want, _MARGIN * epsilon, noise, 1)
        if _compare(want, got, error) is PASSED:
            return None
        with contextlib.suppress(RunFailed):
            sway = sum(self._sway(side, True, True)[at].max() for side in ("plain", "reference"))
            if math.isfinite(sway) and _compare(want, got, error + sway) is not PASSED:
                return self._differs(at, want, got, error)
        return None

    def _in_float64(self, at: int, side: Side, noise: Array) -> OutputRuling | None:
        """The ruling on an output, unless the two sides agree in float64."""
        want, got = _value(self.run(Way(side, True))[at]), self.run(Way("sharded", True))[at]
        if side == "plain":
            error = _tolerance(want, _WIDE_EPSILON, noise, _WIDE_SHARE)
        else:  # another function has other constants, which were rounded to the native dtype
            error = _tolerance(want, 4 * self.outline.epsilon, noise, 1)
        if _compare(want, got, error) is PASSED:
            return self._in_its_own_dtype(at, noise) if side == "reference" else None
        sway = self._sway(side, side == "plain")[at]
        if side == "reference":
            sway = np.full(sway.shape, sway.max(initial=0) / _MARGIN)
        allowed = error + _MARGIN * sway
        wrong, unexplained = (sum(_wrong_counts(want, got, e).values()) for e in (error, allowed))
        if 2 * unexplained < wrong or _compare(want, got, allowed) is PASSED:
            return self._ruling(at, "undecided", _DECIDED_BY_ROUNDING)
        if self._only_in_float64(at, side, error):
            self.notes.append(f"{got.path} differs in float64, but not as the program is written.")
            return None
        self.shown_wide = True
        return self._differs(at, want, got, error)

    def _as_written(self, at: int, side: Side, noise: Array, alone: bool) -> OutputRuling:
        """The ruling from the native runs: ``alone``, or after those in float64 agreed."""
        want, got = _value(self.run(Way(side))[at]), self.run(Way("sharded"))[at]
        error = _tolerance(want, _MARGIN * self.outline.epsilon, noise, _MARGIN)
        if _compare(want, got, error) is PASSED:
            return self._ruling(at)
        sway = self._sway(side, False)
        allowed = error + _MARGIN / 2 * max(sway[at].max(initial=0), noise.max(initial=0))
        if kind_of(want.dtype) not in "fc" and np.any(allowed):  # an index that flips goes anywhere
            allowed = math.inf
        # If the nudges moved nothing they missed the program, and then they bound nothing.
        measured = self.outline.epsilon == 0 or any(each.any() for each in sway)
        if measured and np.isfinite(allowed).all() and _compare(want, got, allowed) is not PASSED:
            return self._differs(at, want, got, error)
        return self._ruling(at, "undecided", _DECIDED_BY_ROUNDING) if alone else self._ruling(at)

    def output(self, at: int, side: Side) -> OutputRuling:
        ruling, want = self._compared(at, side), _value(self.run(Way(side))[at])
        if ruling.verdict != "agrees" or kind_of(want.dtype) not in "fc" or not want.size:
            return ruling
        if not np.isfinite(want).any():
            what = "NaN" if np.isnan(want).all() else "NaN or infinite"
            return self._ruling(at, "undecided", f"every value is {what} on both sides")
        if np.isnan(want).mean() > _MOSTLY:
            return self._ruling(at, "undecided", "nearly every value is NaN on both sides")
        return ruling

    def _compared(self, at: int, side: Side) -> OutputRuling:
        right, got = self.run(Way(side))[at], self.run(Way("sharded"))[at]
        if why := right.unchecked or got.unchecked:
            return self._ruling(at, "undecided", why)
        want = _value(right)
        outcome = _compare(want, got)
        if outcome is PASSED:
            return self._ruling(at)
        if outcome.signature not in ("values", "bits") or self.outline.epsilon == 0:
            return self._differs(at, want, got, 0.0)
        wide = self._optional(Way(side, True))
        noise = np.zeros(want.shape) if wide is None else _distance(want, _value(wide[at]))
        if wide is None or self._optional(Way("sharded", True)) is None:
            return self._as_written(at, side, noise, alone=True)
        return self._in_float64(at, side, noise) or self._as_written(at, side, noise, alone=False)


def _judge_against(trial: _Trial, side: Side) -> Ruling:
    right, sharded = trial.run(Way(side)), trial.run(Way("sharded"))
    if len(right) != len(sharded):
        return undecided(f"the function has {len(sharded)} outputs, and its {side} {len(right)}")
    outputs = tuple(trial.output(at, side) for at in range(len(sharded)))
    outcome = next((each.outcome for each in outputs if each.verdict == "differs"), PASSED)
    if outcome is PASSED:
        outcome = _judge_coverage(outputs)
    notes = tuple(dict.fromkeys(trial.notes))
    return Ruling(outcome, outputs, notes, side, trial.shown_wide, trial.replicas_disagree)


def _judge_against_reference(trial: _Trial, plain: Ruling) -> Ruling:
    """Where replicas disagree, only the reference can say which of them is right, if any is."""
    if plain.verdict == "differs":
        with contextlib.suppress(RunFailed):
            ruling = _judge_against(trial, "reference") if plain.replicas_disagree else plain
            return ruling if ruling.verdict == "differs" else plain
        return plain
    ruling = _judge_against(trial, "reference")
    if ruling.verdict == "differs":
        return replace(ruling, notes=(*ruling.notes, _NOT_THE_BACKEND))
    is_coarse = trial.outline.epsilon > _COARSE and ruling.verdict == "agrees"
    return replace(ruling, notes=(*ruling.notes, _HELD_LOOSELY)) if is_coarse else ruling


def _judge_coverage(outputs: Sequence[OutputRuling]) -> Outcome:
    """Outputs that agree are no pass if as many values could not be compared."""
    unchecked = [each for each in outputs if each.verdict == "undecided"]
    total, missed = (sum(math.prod(each.shape) for each in some) for some in (outputs, unchecked))
    if total == 0:
        return undecided("the function returns no values to compare").outcome
    if 2 * missed < total:
        return PASSED
    share = "no output could" if missed == total else "most of the values could not"
    return undecided(f"{share} be compared: {unchecked[0].why}").outcome


def judge_subject(outline: Outline, run: Callable[[Way], Sequence[Held]]) -> Ruling:
    """Asks ``run`` for the ways that it needs, each of which may raise `RunFailed`."""
    trial = _Trial(outline, run)
    try:
        trial.run(Way("plain"))
    except RunFailed as failed:
        if isinstance(failed.what, dict) and failed.what["type"] == "unsupported":
            return undecided(str(failed))
        return undecided(f"the function does not run on one device: {failed}", "fails unsharded")
    try:
        trial.run(Way("sharded"))
    except RunFailed as failed:
        return _judge_failed_run(failed)
    try:
        ruling = _judge_against(trial, "plain")
        if outline.has_reference:
            return _judge_against_reference(trial, ruling)
    except RunFailed as failed:
        return undecided(f"the reference, or a further run on one device, failed: {failed}")
    if ruling.verdict == "agrees" and not outline.is_split:
        why = "nothing in the program is sharded; place its arguments on a mesh of several devices"
        return replace(ruling, outcome=undecided(why, "not sharded").outcome)
    return ruling
