"""Prints rank 0's median host time of ncclAllReduce, of a kernel launch and of an FSDP2 step, for scripts/job_cost.py.

The first two are called through ctypes, so that PyTorch's own work does not hide a difference. With the argument
`profiler`, everything runs under torch.profiler.
"""

import contextlib
import json
import os
import statistics
import sys
import time
from ctypes import byref, c_size_t, c_void_p

import torch
import torch.distributed as dist
from sharing import UniqueId, device_for, make_id, open_driver, open_nccl
from small_model import WIDTH, sharded

FLOAT32, SUM = 7, 0
EMPTY_KERNEL = b".version 7.0\n.target sm_70\n.address_size 64\n.visible .entry empty() { ret; }\n"


def median_ns(call, batch, batches):
    """The GPU is drained between batches, so that no call waits for room in a queue. The first fifth is warm-up."""
    times = []
    for _ in range(batches):
        torch.cuda.synchronize()
        start = time.perf_counter_ns()
        for _ in range(batch):
            assert not call()
        times.append((time.perf_counter_ns() - start) / batch)
    return statistics.median(times[batches // 5 :])


def allreduce():
    nccl, comm, data = open_nccl(), c_void_p(), torch.zeros(1024, device="cuda")
    passed = [make_id(nccl) if rank == 0 else None]
    dist.broadcast_object_list(passed)
    assert nccl.ncclCommInitRank(byref(comm), dist.get_world_size(), UniqueId.from_buffer_copy(passed[0]), rank) == 0
    arguments = c_void_p(data.data_ptr()), c_void_p(data.data_ptr()), c_size_t(1024), FLOAT32, SUM, comm, None
    figure = median_ns(lambda: nccl.ncclAllReduce(*arguments), 10, 60)
    torch.cuda.synchronize()
    assert nccl.ncclCommDestroy(comm) == 0
    return figure


def launch():
    (driver, _), module, kernel = open_driver(), c_void_p(), c_void_p()
    assert driver.cuModuleLoadData(byref(module), EMPTY_KERNEL) == 0
    assert driver.cuModuleGetFunction(byref(kernel), module, b"empty") == 0
    return median_ns(lambda: driver.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None), 100, 100)


def fsdp_step():
    (model, optimizer), batch = sharded(), torch.randn(32, WIDTH, device="cuda")

    def step():
        torch.nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()

    return median_ns(step, 1, 100)


rank = int(os.environ["RANK"])
torch.cuda.set_device(device_for(rank, torch.cuda.device_count()))
dist.init_process_group("nccl")
with torch.profiler.profile() if sys.argv[1:] == ["profiler"] else contextlib.nullcontext():
    figures = {"ncclAllReduce": allreduce(), "cuLaunchKernel": launch(), "FSDP step": fsdp_step()}
if rank == 0:
    print("costs", json.dumps(figures))
dist.destroy_process_group()
