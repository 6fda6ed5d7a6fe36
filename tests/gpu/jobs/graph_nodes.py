"""The same step of three reduce-scatters, in three ways: without a graph, under torch.cuda.graph, and compiled.

graph_nodes.py EAGER_STEPS GRAPH_STEPS COMPILED_STEPS

Each step prints a hash of all bits of its result, which depends on the steps before it.
"""

import gc
import hashlib
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from sharing import join

rank, world = join()
torch.manual_seed(rank)
weight, start = torch.randn(512, 512, device="cuda") / 16, torch.randn(64 * world, 512, device="cuda")
state = start.clone()


def layers(x):
    for _ in range(3):
        shard = functional.reduce_scatter_tensor(torch.tanh(x @ weight), "sum", 0, dist.group.WORLD)  # scatter
        # This kernel does not need the shard, so it lies on a parallel branch of the graph.
        beside = torch.sin(x)
        x = functional.wait_tensor(shard).repeat(world, 1) + beside
    return x


def run(way, steps, step):
    state.copy_(start)
    for number in range(int(steps)):
        state.copy_(step())
        bits = hashlib.sha256(state.cpu().numpy().tobytes()).hexdigest()
        os.write(1, f"loss rank={rank} way={way} step={number} {bits}\n".encode())


def run_captured(steps):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        result = layers(state)

    def replay():
        graph.replay()
        return result

    run("graph", steps, replay)


def run_compiled(steps):
    compiled = torch.compile(layers, mode="reduce-overhead", fullgraph=True)
    run("compiled", steps, lambda: compiled(state))


with torch.no_grad():
    run("eager", sys.argv[1], lambda: layers(state))
    run_captured(sys.argv[2])
    run_compiled(sys.argv[3])
# NCCL does not end a communicator while a graph holds it.
torch.compiler.reset()
gc.collect()
dist.destroy_process_group()
os.write(1, f"ended rank={rank}\n".encode())
