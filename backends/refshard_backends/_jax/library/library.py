"""JAX's library: which call each number of a hunt is."""

from __future__ import annotations

import functools
import math
import random
import re
from dataclasses import replace
from typing import Any

import jax

from refshard_backends._jax.backend import JaxBackend
from refshard_backends._jax.check.arrays import is_inexact, is_key
from refshard_backends._jax.library import forms
from refshard_backends._jax.library.arguments import Arguments
from refshard_backends._jax.library.call import Call, Operand, Spec, parse_call
from refshard_backends._jax.library.features import features_of
from refshard_backends._jax.library.simpler import simpler_ids
from refshard_backends._jax.library.source import result_types
from refshard_backends._jax.library.subject import CallSubject, as_users_run
from refshard_backends._protocol.backend import Backend
from refshard_backends._protocol.library import Catalogue, Library, LibraryCall
from refshard_backends._protocol.subject import CannotCheck, Subject

_MESHES = {(2,): 3, (3,): 1, (4,): 3, (2, 2): 5, (2, 3): 2, (4, 2): 2}  # and their weights
_TRIES = 60
_MOST_ELEMENTS = 4096  # of a result
_GRADIENTS, _BATCHED, _UNEVEN, _OUT = 0.5, 0.25, 0.55, 0.75  # shares of the calls


def _spec(rng: random.Random, call: Call, shape: tuple[int, ...], uneven: bool) -> Spec:
    spec: Spec = ((),) * len(shape)
    for axis, _ in rng.sample(call.mesh, len(call.mesh)):
        choices = [(*spec[:d], (*spec[d], axis), *spec[d + 1 :]) for d in range(len(shape))]
        choices = [each for each in choices if uneven or call.divides(each, shape)]
        if choices and rng.random() < 0.85:
            spec = rng.choice(choices)
    return spec


def _placed(rng: random.Random, call: Call, returned: Any) -> Call:
    """The call with shardings, and at times as a gradient."""
    uneven, results = rng.random() < _UNEVEN, jax.tree.leaves(returned)
    operands = tuple(replace(x, spec=_spec(rng, call, x.shape, uneven)) for x in call.operands)
    call, shape = replace(call, operands=operands), results[0].shape
    floats = [at for at, x in enumerate(operands) if x.dtype in ("f32", "c64")]
    at = rng.randrange(len(results))
    if floats and is_inexact(results[at].dtype) and rng.random() < _GRADIENTS:
        if returned is not results[at]:
            call = replace(call, expression=f"{call.expression}[{at}]")
        wrt = tuple(floats if rng.random() < 0.5 else [rng.choice(floats)])
        call = replace(call, wrt=wrt, cotangent=_spec(rng, call, results[at].shape, uneven))
        shape = operands[wrt[0]].shape
    return replace(call, out=_spec(rng, call, shape, uneven)) if rng.random() < _OUT else call


@functools.lru_cache(2)
def _lap(seed: int, lap: int) -> list[str]:
    """The first lap has every function once. Those that move data are first, and come back most."""
    rng = random.Random(f"{seed}/{lap}")
    moving = [name for name in forms.names() if forms.moves_data(name)]
    others = [name for name in forms.names() if name not in moving]
    if lap == 0:
        return rng.sample(moving, len(moving)) + rng.sample(others, len(others))
    weights = [3 if name in forms.IDIOMS else 1 for name in moving] + [0.05] * len(others)
    return rng.choices(moving + others, weights, k=len(forms.names()))


class JaxLibrary(Library):
    def __init__(self, backend: JaxBackend) -> None:
        self._backend, self._name = backend, backend.describe().name
        self._meshes = {m: w for m, w in _MESHES.items() if math.prod(m) <= jax.device_count()}
        self._subject = functools.lru_cache(4)(functools.partial(CallSubject, backend))

    def catalogue(self) -> Catalogue:
        if not self._meshes:
            raise CannotCheck("JAX's library is hunted on two devices or more")
        return Catalogue(forms.names(), f"{len(forms.IDIOMS)} are idioms, such as x.at[i].add(v).")

    def _candidate(self, name: str, rng: random.Random) -> Call | None:
        """None if the arguments that were drawn do not suit the function."""
        sizes = rng.choices(list(self._meshes), list(self._meshes.values()))[0]
        batch = rng.choice((2, 3, 4)) if rng.random() < _BATCHED else 0
        arguments = Arguments(rng, batch, forms.domain_of(name))
        expression = re.sub(r"\{(.*?)\}", lambda hole: arguments[hole[1]], forms.form_of(name, rng))
        mesh, operands = tuple(zip("xy", sizes, strict=False)), map(Operand.of, arguments.arrays)
        call = Call(self._name, mesh, tuple(operands), expression, vmap=batch > 0)
        try:
            with as_users_run(self._backend):
                returned = result_types(call)
                if any(map(is_key, jax.tree.leaves(returned))):
                    call = replace(call, expression=f"jax.random.key_data({expression})")
                    returned = result_types(call)
        except Exception:
            return None
        counts = [each.size for each in jax.tree.leaves(returned)]
        if not counts or min(counts) == 0 or sum(counts) > _MOST_ELEMENTS:
            return None
        return _placed(rng, call, returned)

    def draw(self, seed: int, number: int) -> tuple[str, str] | None:
        lap, at = divmod(number, len(forms.names()))
        name, rng = _lap(seed, lap)[at], random.Random(f"{seed}/call/{number}")
        for _ in range(_TRIES):
            if (call := self._candidate(name, rng)) is None:
                continue
            try:
                subject = self._subject(parse_call(call.id), True)
            except CannotCheck:
                continue
            if subject.outline().is_split:
                return name, call.id
        return None

    def describe(self, call_id: str) -> LibraryCall:
        call = parse_call(call_id)
        transforms = [name for name, has in (("vmap", call.vmap), ("grad", call.wrt)) if has]
        features = features_of(call, self._subject(call, True).traced.jaxpr)
        return LibraryCall(call.id, (*call.functions(), *transforms), tuple(features))

    def smaller(self, call_id: str) -> list[str]:
        return simpler_ids(parse_call(call_id))

    def subject(self, call_id: str, screening: bool) -> Subject:
        return self._subject(parse_call(call_id), screening)


def library(backend: Backend) -> Library:
    assert isinstance(backend, JaxBackend)
    return JaxLibrary(backend)
