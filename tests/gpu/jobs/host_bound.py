"""Two replicas of a small model on one GPU, driven by one thread, which is what bounds the step. It needs NCCL 2.30 or
later. It prints when each step began, by the name of its phase.

host_bound.py [--graphs] [PHASE:SECONDS...]

Without phases, it reads one from each line of its input. The phase `profiled` is under torch.profiler. `asked`
begins by running the command in the variable ASK, if that is set. With --graphs, each replica's work is one CUDA graph.
"""

import contextlib
import ctypes
import json
import os
import subprocess
import sys
import time

import torch
from sharing import UniqueId, make_id, open_nccl

FLOAT32, SUM, LAYERS, WIDTH = 7, 0, 24, 64

os.environ["NCCL_MULTI_RANK_GPU_ENABLE"] = "1"
torch.manual_seed(0)
streams = [torch.cuda.Stream() for _ in range(2)]
weights = [[torch.randn(WIDTH, WIDTH, device="cuda") / WIDTH for _ in range(LAYERS)] for _ in streams]
values = [torch.ones(WIDTH, WIDTH, device="cuda") for _ in streams]
nccl, comms = open_nccl(), [ctypes.c_void_p() for _ in streams]
identity = UniqueId.from_buffer_copy(make_id(nccl))
nccl.ncclGroupStart()
for rank, comm in enumerate(comms):
    nccl.ncclCommInitRank(ctypes.byref(comm), 2, identity, rank)
assert nccl.ncclGroupEnd() == 0


def all_reduce(count):
    nccl.ncclGroupStart()
    for value, comm, stream in zip(values, comms, streams, strict=True):
        data, queue = ctypes.c_void_p(value.data_ptr()), ctypes.c_void_p(stream.cuda_stream)
        nccl.ncclAllReduce(data, data, ctypes.c_size_t(count), FLOAT32, SUM, comm, queue)
    assert nccl.ncclGroupEnd() == 0


def launch_one_by_one():
    for first in range(0, LAYERS, 6):
        for rank, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                for weight in weights[rank][first : first + 6]:
                    values[rank] = torch.tanh(values[rank] @ weight * 1.5 + 0.1)
        all_reduce(WIDTH * WIDTH)
    all_reduce(1)


def capture(value, weight):
    """A graph of 600 small kernels."""
    value @ weight  # cuBLAS cannot start inside a capture.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(200):
            value.copy_(torch.tanh(value @ weight))
    return graph


def replay_graphs():
    for graph, stream in zip(graphs, streams, strict=True):
        with torch.cuda.stream(stream):
            graph.replay()
    all_reduce(WIDTH * WIDTH)
    all_reduce(1)
    torch.cuda.synchronize()


def run_phase(phase):
    name, seconds = phase.split(":")
    if name == "asked" and "ASK" in os.environ:
        subprocess.run(os.environ["ASK"], shell=True, check=True)
    with torch.profiler.profile() if name == "profiled" else contextlib.nullcontext():
        starts, end = [], time.time() + float(seconds)
        while time.time() < end:
            starts.append(time.time_ns())
            step()
        torch.cuda.synchronize()
    return name, starts


step = launch_one_by_one
if "--graphs" in sys.argv:
    graphs = [capture(value, own[0]) for value, own in zip(values, weights, strict=True)]
    step = replay_graphs
if phases := [word for word in sys.argv[1:] if ":" in word]:
    print("starts", json.dumps(dict(map(run_phase, phases))))
else:
    for line in sys.stdin:
        print("starts", json.dumps(dict([run_phase(line)])), flush=True)
