"""A case as the compiler sees it."""

from __future__ import annotations

from typing import Literal

from refshard_backends._protocol.compiler import Module
from refshard_conformance._case.errors import SetupError
from refshard_conformance._case.ids import parse_id
from refshard_conformance._generate.family import Target
from refshard_conformance._generate.profiles import expect_id
from refshard_conformance._run.calls import is_call_id
from refshard_conformance._run.stage import hlo_before_partitioning
from refshard_conformance._workers.compiler import lowered
from refshard_conformance._workers.session import Launch, Session


def case_module(
    case_id: str, launch: Launch | None = None, form: Literal["stablehlo", "hlo"] = "stablehlo"
) -> str:
    """A case as a StableHLO module with its shardings, or as HLO just before partitioning.

    A case that runs eagerly is lowered as if under jit. Raises `SetupError` if there is no module.
    """
    if is_call_id(case_id):
        raise SetupError("a library call has no module here; --script and --issue take its id")
    parse_id(case_id)  # a bad id is refused before a worker is started for it
    with Session(launch or Launch()) as session:
        backend = session.description
        expectation = expect_id(case_id, Target.of(backend))
        if missing := expectation.missing_from(backend):
            raise SetupError(f"{backend.name} does not declare {', '.join(missing)}")
        module = lowered(session, expectation.case.question)
        if not isinstance(module, Module):
            cause = str(module.get("message")).strip().partition("\n")[0]
            raise SetupError(f"backend {backend.name} has no module for this case: {cause:.300}")
        if form == "stablehlo":
            return module.text
        if backend.name == "shardy":
            raise SetupError("Shardy's own partitioner takes no HLO; ask for --stablehlo")
        hlo = hlo_before_partitioning(session, module)
    if not hlo:
        raise SetupError("the case does not reach the partitioner; --stablehlo prints its module")
    return hlo
