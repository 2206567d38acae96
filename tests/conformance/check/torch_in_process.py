"""A user's own distributed test: `check` on each of two ranks."""

import os
import socket
import sys

import torch
import torch.distributed as dist
import torch_correct
import torch_defects

from refshard_conformance import CheckFailed, check


def main(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(0)
    step, args = torch_correct.fsdp_adam()
    before = step(*args).item()
    assert check(step, *args).verdict == "agrees"
    assert step(*args).item() < before  # it trains on afterwards
    loss, args = torch_defects.uneven_last_batch()
    try:
        check(loss, *args)
    except CheckFailed as failed:
        print(rank, failed.report.culprit.source, flush=True)
    dist.barrier()
    os._exit(0)


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (sys.argv[1],), 2, start_method="fork")
