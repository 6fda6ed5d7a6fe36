"""A step that is one CUDA graph, with an all-gather and an all-reduce between its kernels.

graphed.py STEPS
"""

import sys
import time

import torch
import torch.distributed as dist
from sharing import join, print_loss

rank, world = join()
shard, whole = torch.full((512, 1024), 1e-3, device="cuda"), torch.empty(512 * world, 1024, device="cuda")


def step():
    dist.all_gather_into_tensor(whole, shard)  # gather
    product = whole.T @ whole
    dist.all_reduce(product)  # reduce
    return product.mean()


step()
torch.cuda.synchronize()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    loss = step()
for number in range(int(sys.argv[1])):
    graph.replay()
    print_loss(rank, number, loss)
    time.sleep(0.002)
# NCCL does not end a communicator while a graph holds it.
del graph
dist.destroy_process_group()
