"""A step that is one CUDA graph, with an all-gather and an all-reduce between its kernels.

graphed.py STEPS
graphed.py STEPS busy    another thread keeps making copies and memsets, and the graph is often captured anew
"""

import ctypes
import sys
import threading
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


def capture():
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        return graph, step()


def copy_for_ever():
    """As a data loader's thread does."""
    driver, pinned = ctypes.CDLL("libcuda.so.1"), torch.ones(1024).pin_memory()
    with torch.cuda.stream(stream := torch.cuda.Stream(priority=-1)):
        batch = torch.empty(1024, device="cuda")
        address, queue = ctypes.c_void_p(batch.data_ptr()), ctypes.c_void_p(stream.cuda_stream)
        while True:
            for _ in range(20):
                batch.copy_(pinned, non_blocking=True)
                assert driver.cuMemsetD8Async(address, 0, ctypes.c_size_t(4096), queue) == 0
            batch.cpu()


is_busy = sys.argv[2:] == ["busy"]
step()
torch.cuda.synchronize()
graph, loss = capture()
if is_busy:
    threading.Thread(target=copy_for_ever, daemon=True).start()
for number in range(int(sys.argv[1])):
    if is_busy:
        shard.mul_(0.99).add_(1e-5 * (number % 7 + rank))
    if is_busy and number % 20 == 19:
        graph, loss = capture()
    graph.replay()
    print_loss(rank, number, loss)
    time.sleep(0.002)
# NCCL does not end a communicator while a graph holds it.
del graph
dist.destroy_process_group()
