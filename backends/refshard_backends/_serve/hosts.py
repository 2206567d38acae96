"""Where the processes of a group run: which share a machine, and which share its accelerators."""

from __future__ import annotations

import dataclasses
import os
import socket
from collections.abc import Mapping, Sequence

from refshard_backends._protocol.backend import Options, Unavailable
from refshard_backends._record.address import host_and_port, is_loopback

# The variables by which a launcher gives a process some of its machine's accelerators.
_VISIBLE_DEVICES = (
    "CUDA_VISIBLE_DEVICES",
    "HIP_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "JAX_LOCAL_DEVICE_IDS",
)

Host = Mapping[str, str]


def this_host() -> Host:
    """Processes for which this is equal see the same accelerators."""
    visible = {name: os.environ[name] for name in _VISIBLE_DEVICES if name in os.environ}
    return {"machine": socket.gethostname(), **visible}


def placed(options: Options, process: int, hosts: Sequence[Host]) -> Options:
    """The options of one process, given every process's host, or none if they are not known."""
    if not hosts:
        return dataclasses.replace(options, process=process, local_process=process)
    if options.coordinator and len({host["machine"] for host in hosts}) > 1:
        _check_reachable(options.coordinator, hosts[process]["machine"], hosts[0]["machine"])
    sharing = [at for at, host in enumerate(hosts) if host == hosts[process]]
    return dataclasses.replace(
        options, process=process, local_process=sharing.index(process), local_processes=len(sharing)
    )


def _check_reachable(coordinator: str, machine: str, first_machine: str) -> None:
    """Many machines map their own name to 127.0.1.1, where no other machine can reach them."""
    name, port = host_and_port(coordinator)
    advice = f"give --coordinator the IP address at which the others reach {first_machine}"
    try:
        address = str(socket.getaddrinfo(name, port, type=socket.SOCK_STREAM)[0][4][0])
    except socket.gaierror:
        raise Unavailable(f"{machine} cannot resolve {name}; {advice}") from None
    if is_loopback(address):
        alias = "" if name == address else f" ({address})"
        raise Unavailable(
            f"the processes are on several machines, but the coordinator {name}{alias} "
            f"is a loopback address on {machine}; {advice}"
        )
