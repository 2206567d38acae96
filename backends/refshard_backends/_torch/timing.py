"""One phase of a question on a real rank, ready to be timed. DTensor runs it eagerly."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from refshard_backends._protocol.backend import Phase, Trial
from refshard_backends._protocol.question import Sharding
from refshard_backends._torch.program import Program


def _finished(x: Any) -> Any:
    local = x.to_local()
    if isinstance(local, AsyncCollectiveTensor):
        local.wait()
    if local.is_cuda:
        torch.cuda.synchronize()
    return x


def trial(p: Program, phase: Phase) -> Trial:
    if phase == "place":
        given = p.question.inputs[-1]
        host, sharding = p.tensor(given.value).cpu(), given.sharding or Sharding()
        return Trial(
            lambda _: _finished(p.distribute(host, sharding, host.ndim)),
            lambda placed: p.answer([placed]),
        )
    inputs = list(map(_finished, p.inputs()))
    if phase == "gather":
        return Trial(
            lambda _: inputs[-1].full_tensor().cpu().numpy(),
            lambda whole: p.gathered_answer(inputs[-1], whole),
        )
    return Trial(lambda _: list(map(_finished, p.outputs_of(inputs))), p.answer)
