"""Prints rank 0's median host time of ncclAllReduce, of a kernel launch and of an FSDP2 step, for scripts/job_cost.py.

The first two are called through ctypes, so that PyTorch's own work does not hide a difference. They take turns with
direct calls of the same function, since launches of a job differ by more than a hook costs. With the argument
`profiler`, everything runs under torch.profiler.
"""

import contextlib
import json
import os
import statistics
import sys
import time
from ctypes import CDLL, byref, c_size_t, c_void_p, cast

import torch
import torch.distributed as dist
from sharing import UniqueId, device_for, make_id, open_driver, open_nccl
from small_model import WIDTH, sharded

FLOAT32, SUM = 7, 0
EMPTY_KERNEL = b".version 7.0\n.target sm_70\n.address_size 64\n.visible .entry empty() { ret; }\n"


def timed(call, batch):
    """The nanoseconds for each call until the host is done, and until the GPU is. The GPU starts idle."""
    start = time.perf_counter_ns()
    for _ in range(batch):
        assert not call()
    host = time.perf_counter_ns()
    torch.cuda.synchronize()
    return (host - start) / batch, (time.perf_counter_ns() - start) / batch


def warm_median(values):
    return statistics.median(values[len(values) // 5 :])


def with_direct(library, name):
    """A function as a job gets it, and as glibc's own dlsym gives it."""
    usual, dlsym = library[name], CDLL("libc.so.6")["dlsym"]
    dlsym.restype = c_void_p
    address = dlsym(c_void_p(library._handle), name.encode())
    assert (address != cast(usual, c_void_p).value) == ("rangeshim" in os.environ.get("LD_PRELOAD", ""))
    return usual, type(usual)(address)


def call_costs(library, name, arguments, batch, batches):
    functions, times = with_direct(library, name), ([], [])
    for turn in range(batches):
        # Each goes first and second equally often, also if the ranks' turns on a shared GPU alternate.
        for which in (0, 1) if turn % 4 < 2 else (1, 0):
            times[which].append(timed(lambda function=functions[which]: function(*arguments), batch)[0])
    return {name: warm_median(times[0]), f"{name}, direct": warm_median(times[1])}


def allreduce():
    nccl, comm, data = open_nccl(), c_void_p(), torch.zeros(1024, device="cuda")
    passed = [make_id(nccl) if rank == 0 else None]
    dist.broadcast_object_list(passed)
    assert nccl.ncclCommInitRank(byref(comm), dist.get_world_size(), UniqueId.from_buffer_copy(passed[0]), rank) == 0
    arguments = c_void_p(data.data_ptr()), c_void_p(data.data_ptr()), c_size_t(1024), FLOAT32, SUM, comm, None
    figures = call_costs(nccl, "ncclAllReduce", arguments, 10, 60)
    assert nccl.ncclCommDestroy(comm) == 0
    return figures


def launch():
    (driver, _), module, kernel = open_driver(), c_void_p(), c_void_p()
    assert driver.cuModuleLoadData(byref(module), EMPTY_KERNEL) == 0
    assert driver.cuModuleGetFunction(byref(kernel), module, b"empty") == 0
    return call_costs(driver, "cuLaunchKernel", (kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None), 100, 100)


def fsdp_step():
    (model, optimizer), batch = sharded(), torch.randn(32, WIDTH, device="cuda")

    def step():
        torch.nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    host, whole = zip(*(timed(step, 1) for _ in range(100)), strict=True)
    return {"FSDP step, host": warm_median(host), "FSDP step": warm_median(whole)}


rank = int(os.environ["RANK"])
torch.cuda.set_device(device_for(rank, torch.cuda.device_count()))
dist.init_process_group("nccl")
with torch.profiler.profile() if sys.argv[1:] == ["profiler"] else contextlib.nullcontext():
    figures = allreduce() | launch() | fsdp_step()
if rank == 0:
    print("costs", json.dumps(figures))
dist.destroy_process_group()
