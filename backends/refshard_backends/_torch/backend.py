"""PyTorch's DTensor as a backend: one process a rank, or all ranks simulated in one."""

from __future__ import annotations

import contextlib
import logging
import resource
import warnings
from typing import Any

import torch
import torch._dynamo  # the first DTensor op imports it, and ranks that are forked share this one

from refshard_backends._protocol.backend import (
    Answer,
    Backend,
    Description,
    Device,
    Options,
    Phase,
    Rejected,
    Script,
    Trial,
    Unavailable,
    Unsupported,
)
from refshard_backends._protocol.question import Question
from refshard_backends._record.address import host_and_port
from refshard_backends._record.script import in_processes, record_return
from refshard_backends._record.stage import Expression, Stage
from refshard_backends._torch import ops, placement, plain  # noqa: F401  (they fill STEPS)
from refshard_backends._torch.groups import SharedGroups
from refshard_backends._torch.platforms import lacking_dtypes, limit_behind, own_gpu
from refshard_backends._torch.program import STEPS, Program
from refshard_backends._torch.script import TorchRecorder
from refshard_backends._torch.timing import trial

_SIMULATED = "local"
_PLATFORMS = {"cpu": ("cpu", "gloo"), "gpu": ("cuda", "nccl")}

# torch refuses and fails with the same classes, so only the words tell them apart.
_REFUSALS = (
    "redistributing to Partial is for internal use",
    "only Shard to Partial(sum) redistribution is supported",
    "conversion is not supported",
    "Dimension out of range",
    "Expected tensor.dim",
    "must be a multiple of group_size",
)

# `plain.join_ranks`, less what a script on one machine has no use for.
_JOIN = """\
os.environ['{0}_SOCKET_IFNAME'] = socket.if_indextoname(1)  # loopback
listener = socket.create_server(('127.0.0.1', port)).detach() if rank == 0 else None
store = dist.TCPStore('127.0.0.1', port, {2}, rank == 0, master_listen_fd=listener)
dist.init_process_group('{1}', store=store, rank=rank, world_size={2})"""


def _own_shard(recorder: TorchRecorder, x: Any) -> Any:
    """`plain.local_shards`, for the script of one real rank."""
    locate = Expression(recorder, "compute_local_shape_and_global_offset")
    located = recorder.unpack(["sizes", "starts"], locate(x.shape, x.device_mesh, x.placements))
    sizes, starts, local = map(recorder.source_of, [*located, x.to_local()])
    box = f"tuple(slice(a, a + n) for a, n in zip({starts}, {sizes}))"
    return Expression(recorder, f"[(rank, {box}, as_numpy({local}))]")


def _classified(error: Exception) -> Exception:
    if limit := limit_behind(str(error)):
        return Unsupported(limit)
    if any(words in str(error) for words in _REFUSALS):
        return Rejected(f"{type(error).__name__}: {error}")
    return error


class TorchBackend(Backend):
    forkable = True

    @classmethod
    def group_size(cls, options: Options) -> int:
        return 1 if options.mode == _SIMULATED else cls._ranks(options)

    @staticmethod
    def _ranks(options: Options) -> int:
        if options.platform not in _PLATFORMS:
            raise Unavailable(f"torch runs on cpu or gpu here, not on {options.platform!r}")
        if options.platform == "gpu" and not torch.cuda.device_count():
            raise Unavailable(f"torch {torch.__version__} finds no GPU")
        if options.mode not in ("", _SIMULATED, _PLATFORMS[options.platform][1]):
            modes = f"{_PLATFORMS[options.platform][1]} or {_SIMULATED}"
            raise Unavailable(f"it has no mode {options.mode!r}; choose {modes}")
        if options.devices and options.processes not in (None, options.devices):
            raise Unavailable("torch has one device a process; give --devices alone")
        found = 8 if options.platform == "cpu" else int(torch.cuda.device_count())
        return options.devices or options.processes or found

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        self._count = self._ranks(options)
        self._device_type, self._library = _PLATFORMS[options.platform]
        self._simulated = options.mode == _SIMULATED
        self._groups = None
        if self._simulated:
            torch.set_num_threads(1)
            return
        with contextlib.suppress(ValueError):  # a group has a socket for each pair of ranks
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        if self._library == "nccl":
            torch.cuda.set_device(own_gpu(options, torch.cuda.device_count()))
        address = host_and_port(options.coordinator or "127.0.0.1:0")
        plain.join_ranks(self._library, options.process, self._count, *address)
        self._groups = SharedGroups()

    def describe(self) -> Description:
        features = {
            *STEPS.features(lacking_dtypes(self._library)),
            *(f"reduction:{kind}" for kind in ("mean", "max", "min", "product")),
            *("axis:explicit", "uneven:nested", "spec:tuple", "spec:unreduced"),
            "collective:groups",
        }
        return Description(
            name="torch",
            version=str(torch.__version__),
            platform=self.options.platform,
            devices=tuple(Device(at, 0 if self._simulated else at) for at in range(self._count)),
            features=frozenset(features),
            limits=STEPS.limits,
            settings={"source": ("local", "scatter"), "flatten": ("off", "on")},
            mode=_SIMULATED if self._simulated else self._library,
        )

    def run(self, question: Question) -> Answer:
        if self._groups is not None:
            self._groups.end_case()
        try:
            program = Program(Stage(), question, self._device_type, self._simulated)
            if not self._simulated and self.options.process not in program.grid.devices:
                return Answer()
            with program.context():
                return program.answer(program.outputs())
        except Exception as error:
            raise _classified(error) from None

    def prepare(self, question: Question, phase: Phase) -> Trial:
        if self._groups is None:  # simulated ranks
            return super().prepare(question, phase)
        self._groups.end_case()
        program = Program(Stage(), question, self._device_type, self._simulated)
        if self.options.process not in program.grid.devices:
            return Trial(lambda _: None, lambda _: Answer())
        return trial(program, phase)

    def script(self, question: Question) -> Script:
        write = self._simulated_source if self._simulated else self._forking_source
        refused = f"any(words in str(error) for words in {_REFUSALS})"
        return Script(write(TorchRecorder(), question), "Exception", refused)

    def _simulated_source(self, recorder: TorchRecorder, question: Question) -> str:
        recorder.open_block("def run():")
        program = Program(recorder, question, self._device_type, simulated=True)
        with program.context():
            read = program.plain("local_shards")
            found = [recorder.let("shards", read(x, program.positions)) for x in program.outputs()]
        on_host = "[(at, box, as_numpy(local)) for at, box, local in {}]"
        outputs = [Expression(recorder, on_host.format(recorder.source_of(x))) for x in found]
        record_return(recorder, question, outputs)
        return recorder.source()

    def _forking_source(self, recorder: TorchRecorder, question: Question) -> str:
        recorder.open_block("def run_process(rank, port):")
        if self._library == "nccl":
            recorder.line("torch.cuda.set_device(rank % torch.cuda.device_count())")
        for line in _JOIN.format(self._library.upper(), self._library, self._count).splitlines():
            recorder.line(line)
        program = Program(recorder, question, self._device_type, simulated=False)
        if len(program.grid.devices) < self._count:
            recorder.line(f"if rank not in {program.grid.devices}:")
            recorder.line("    return []")
        record_return(recorder, question, [_own_shard(recorder, x) for x in program.outputs()])
        return in_processes(recorder.source(), self._count, question)
