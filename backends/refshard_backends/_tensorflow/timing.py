"""One phase of a question, ready to be timed. The runtime is synchronous, so nothing must wait."""

from __future__ import annotations

from typing import Any

import numpy as np

from refshard_backends._protocol.backend import Phase, Trial
from refshard_backends._protocol.question import Sharding
from refshard_backends._tensorflow.program import Program


def trial(p: Program, phase: Phase) -> Trial:
    """DTensor partitions a function during its first call, so compiling is not told apart."""
    inputs = p.inputs()
    last = inputs[-1]
    if phase == "place":
        layout = p.layout(last.sharding or Sharding(), last.rank)
        return Trial(
            lambda _: p.dtensor.relayout(p.tf.constant(last.given), layout),
            lambda placed: p.answer([placed]),
        )
    if phase == "gather":
        return Trial(
            lambda _: np.asarray(p.relayout(last, Sharding())),
            lambda whole: p.gathered_answer(last.tensor, whole),
        )
    function = p.function(inputs)

    def run(_: object) -> Any:
        with p.context():
            return function(*(value.tensor for value in inputs))

    return Trial(run, lambda returned: p.answer(p.named_outputs(returned)))
