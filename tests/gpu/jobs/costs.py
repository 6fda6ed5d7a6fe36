"""Prints rank 0's median host time of ncclAllReduce, of a kernel launch and of an FSDP2 step, for scripts/job_cost.py.

The first two are called through ctypes, so that PyTorch's own work does not hide a difference. They are mixed with
direct calls of the same function, since launches of a job differ by more than a hook costs. With the argument
`profiler`, everything runs under torch.profiler. With `bursts`, it times a second's first launches instead, among which
the journal records its CUDA events.
"""

import json
import os
import random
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


def host_ns(function, *arguments):
    start = time.perf_counter_ns()
    status = function(*arguments)
    taken = time.perf_counter_ns() - start
    assert not status
    return taken


def warm_median(values):
    return statistics.median(values[len(values) // 5 :])


def with_direct(library, name):
    """A function as a job gets it, and as glibc's own dlsym gives it."""
    usual, dlsym = library[name], CDLL("libc.so.6")["dlsym"]
    dlsym.restype = c_void_p
    address = dlsym(c_void_p(library._handle), name.encode())
    assert (address != cast(usual, c_void_p).value) == ("rangeshim" in os.environ.get("LD_PRELOAD", ""))
    return usual, type(usual)(address)


def mixed_times(functions, arguments, batch, batches):
    """The times of each of two `functions`, which share each batch of calls equally."""
    times = [], []
    for _ in range(batches):
        # A random order, so that neither keeps step with anything that recurs in NCCL or the driver.
        for which in random.sample([0, 1] * (batch // 2), batch):
            times[which].append(host_ns(functions[which], *arguments))
        # So that no call waits for room in a queue.
        torch.cuda.synchronize()
    return times


def call_costs(library, name, arguments, batch, batches):
    times = mixed_times(with_direct(library, name), arguments, batch, batches)
    return {name: warm_median(times[0]), f"{name}, direct": warm_median(times[1])}


def allreduce():
    nccl, comm, data = open_nccl(), c_void_p(), torch.zeros(1024, device="cuda")
    passed = [make_id(nccl) if rank == 0 else None]
    dist.broadcast_object_list(passed)
    assert nccl.ncclCommInitRank(byref(comm), dist.get_world_size(), UniqueId.from_buffer_copy(passed[0]), rank) == 0
    arguments = c_void_p(data.data_ptr()), c_void_p(data.data_ptr()), c_size_t(1024), FLOAT32, SUM, comm, None
    figures = call_costs(nccl, "ncclAllReduce", arguments, 20, 50)
    assert nccl.ncclCommDestroy(comm) == 0
    return figures


def empty_launch():
    """The driver, and the arguments of its cuLaunchKernel for an empty kernel."""
    (driver, _), module, kernel = open_driver(), c_void_p(), c_void_p()
    assert driver.cuModuleLoadData(byref(module), EMPTY_KERNEL) == 0
    assert driver.cuModuleGetFunction(byref(kernel), module, b"empty") == 0
    return driver, (kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)


def launch():
    driver, arguments = empty_launch()
    return call_costs(driver, "cuLaunchKernel", arguments, 100, 60)


def bursts():
    """Sums over 1,200 launches a second, since a median of single launches would leave out those with an event."""
    driver, arguments = empty_launch()
    functions, sums = with_direct(driver, "cuLaunchKernel"), {"1,200 launches": [], "1,200 launches, direct": []}
    for _ in range(15):
        time.sleep(1)
        for of_bursts, times in zip(sums.values(), mixed_times(functions, arguments, 100, 24), strict=True):
            of_bursts.append(sum(times))
    return sums


def fsdp_step():
    (model, optimizer), batch = sharded(), torch.randn(32, WIDTH, device="cuda")

    def step():
        torch.nn.functional.mse_loss(model(batch), batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()

    return {"FSDP step": warm_median([host_ns(step) for _ in range(100)])}


rank = int(os.environ["RANK"])
torch.cuda.set_device(device_for(rank, torch.cuda.device_count()))
dist.init_process_group("nccl")
profiler = torch.profiler.profile() if sys.argv[1:] == ["profiler"] else None
if profiler:
    profiler.start()
figures = allreduce() | (bursts() if sys.argv[1:] == ["bursts"] else launch() | fsdp_step())
if rank == 0:
    print("costs", json.dumps(figures), flush=True)
dist.destroy_process_group()
if profiler:
    # Stopping it would sort out its events, which takes long and is not what is measured.
    os._exit(0)
