"""Backends and their worker. This package needs only NumPy, and never imports the model."""

from refshard_backends._protocol.backend import (
    Answer,
    Backend,
    Description,
    Device,
    Options,
    Phase,
    Rejected,
    Script,
    Shard,
    Trial,
    Unavailable,
    Unsupported,
)
from refshard_backends._protocol.question import (
    Body,
    Buffer,
    Input,
    Mesh,
    Output,
    Question,
    Sharding,
    Step,
)

__all__ = [
    "Answer",
    "Backend",
    "Body",
    "Buffer",
    "Description",
    "Device",
    "Input",
    "Mesh",
    "Options",
    "Output",
    "Phase",
    "Question",
    "Rejected",
    "Script",
    "Shard",
    "Sharding",
    "Step",
    "Trial",
    "Unavailable",
    "Unsupported",
]
