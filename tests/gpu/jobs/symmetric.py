"""Decoding as inference servers do it: each layer's all-reduce spins for its peer, and is not NCCL's."""

import argparse
import os
import time

os.environ.update(TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1", TORCH_SYMM_MEM_DISABLE_MULTICAST="1")

import sharing
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symm
import triton
import triton.language as tl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--kernel", choices=["one_shot", "two_shot", "own", "barriers"], default="one_shot")
parser.add_argument("--graph", action="store_true", help="replay the layers as a CUDA graph")
parser.add_argument("--no-nccl", action="store_true", help="leave out the all-gather of the logits")
parser.add_argument("--late", type=int, help="the rank whose host takes 30 ms longer in each step")
parser.add_argument("--stops", type=int, help="the rank that stops at its tenth step")
parser.add_argument("--steps", type=int, default=100_000)
options = parser.parse_args()

rank, size = sharing.join()
group = dist.group.WORLD.group_name
partial = symm.empty(8, 1024, dtype=torch.bfloat16, device="cuda")
peer_partial = symm.rendezvous(partial, group).get_buffer(1 - rank, partial.shape, partial.dtype)
turns = symm.empty(1024, dtype=torch.int32, device="cuda").zero_()
torch.cuda.synchronize()
peer_turns = symm.rendezvous(turns, group).get_buffer(1 - rank, turns.shape, turns.dtype)
large = symm.empty(64 << 20, dtype=torch.bfloat16, device="cuda") if options.kernel == "barriers" else None
weight = torch.randn(1024, 1024, device="cuda").bfloat16() / 64
hidden = torch.ones_like(partial)
logits = torch.empty(8 * size, 1024, dtype=torch.bfloat16, device="cuda")


@triton.jit
def add_the_peers_part(own, peer, own_turns, other_turns, out, count: tl.constexpr):
    turn = tl.atomic_add(own_turns, 1, sem="acq_rel", scope="sys") + 1
    while tl.atomic_add(other_turns, 0, sem="acquire", scope="sys") < turn:
        pass
    at = tl.arange(0, count)
    tl.store(out + at, tl.load(own + at) + tl.load(peer + at))


def reduced():
    if options.kernel == "one_shot":
        return torch.ops.symm_mem.one_shot_all_reduce(partial, "sum", group)  # reduces
    if options.kernel == "two_shot":
        return torch.ops.symm_mem.two_shot_all_reduce_(partial, "sum", group)
    if options.kernel == "barriers":
        torch.ops._c10d_functional.wait_tensor(torch.ops.symm_mem._low_contention_all_gather(large, group))
        return partial
    total = torch.empty_like(partial)
    add_the_peers_part[(1,)](partial, peer_partial, turns, peer_turns, total, partial.numel())
    return total


def layers():
    for _ in range(4):
        torch.mm(hidden, weight, out=partial)
        hidden.copy_(reduced().tanh())


layers()
forward = layers
if options.graph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        layers()
    forward = graph.replay
for step in range(options.steps):
    if rank == options.late:
        time.sleep(0.03)  # is late
    if rank == options.stops and step == 10:
        time.sleep(600)  # stops
    forward()
    if not options.no_nccl:
        dist.all_gather_into_tensor(logits, hidden)
    torch.cuda.synchronize()
os._exit(0)
