"""What torch's collective libraries lack, and which GPU a rank gets. This module imports no torch.

No GPU has run the suite. NCCL's dtypes are the table `ncclDataType` in torch's NCCLUtils.hpp, and
its words are those in torch 2.16's CUDA library.
"""

from __future__ import annotations

import re

from refshard_backends._protocol.backend import Options, Unavailable

# The words with which torch declines, by the limit that they fall under.
_DECLINED = {
    "simulation": "LocalIntNode",
    "dtype": "Invalid scalar type|not implemented for '|does not support bool"
    r"|data type is not supported for NCCL|Unsupported Float\d type for NCCL",
    "strategy": "does not have a sharding strategy registered|does not support _StridedShard"
    "|Please redistribute the",
}


def lacking_dtypes(library: str) -> tuple[str, ...]:
    unsendable = ("int16", "uint16", "uint32", "uint64") if library == "nccl" else ()
    return ("int4", "uint4", *unsendable)


def limit_behind(failure: str) -> str | None:
    """The limit under which torch declines with these words, if any."""
    return next((limit for limit, words in _DECLINED.items() if re.search(words, failure)), None)


def own_gpu(options: Options, gpus: int) -> int:
    """Which of the GPUs that it sees this rank takes. NCCL fails if two ranks take the same."""
    if options.local_processes > gpus:
        raise Unavailable(
            f"{options.local_processes} ranks cannot share {gpus} GPU(s); "
            "give fewer --devices, or a --launcher for each further machine"
        )
    return options.local_process % gpus
