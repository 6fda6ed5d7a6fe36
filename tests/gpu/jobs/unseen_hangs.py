"""Hangs that launch nothing, or that lie partly outside NCCL. Rank 1 is at fault, unless the case is `queue`.

unseen_hangs.py graph|gloo|never_joins|extra_barrier|queue
"""

import os
import sys
import time

import sharing
import torch
import torch.distributed as dist

IS_CULPRIT = os.environ["RANK"] == "1"


def graph():
    sharing.join()
    data = torch.ones(256, device="cuda")
    dist.all_reduce(data)
    torch.cuda.synchronize()
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        dist.all_reduce(data)
    captured.replay()
    torch.cuda.synchronize()
    if not IS_CULPRIT:
        del captured
    dist.destroy_process_group()  # graph


def gloo():
    sharing.join()
    on_host, data = dist.new_group(backend="gloo"), torch.ones(256, device="cuda")
    for step in range(9):
        if step != 5 or not IS_CULPRIT:
            dist.barrier(on_host)
        dist.all_reduce(data), data.cpu()  # gloo


def never_joins():
    os.environ["TORCH_NCCL_USE_COMM_NONBLOCKING"] = "1"
    sharing.join()
    if IS_CULPRIT:
        time.sleep(600)  # never_joins
    dist.all_reduce(torch.ones(256, device="cuda"))


def extra_barrier():
    sharing.join()
    data = torch.ones(256, device="cuda")
    for _ in range(5):
        dist.all_reduce(data)
    if IS_CULPRIT:
        dist.barrier()
    dist.barrier()  # extra_barrier
    dist.destroy_process_group()


def queue():
    """Each rank queues about ten seconds of work at once, and then only waits."""
    sharing.join()
    data = torch.ones(256, device="cuda")
    dist.all_reduce(data), torch.cuda._sleep(1), data.cpu()
    for _ in range(40):
        torch.cuda._sleep(500_000_000)
        dist.all_reduce(data)
    began = time.monotonic()
    torch.cuda.synchronize()
    print(f"waited {time.monotonic() - began:.0f} s")
    dist.destroy_process_group()


globals()[sys.argv[1]]()
