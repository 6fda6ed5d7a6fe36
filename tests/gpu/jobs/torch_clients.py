"""Several ways to use NCCL from PyTorch, in one launch. Each has a size of its own, to be selected by."""

import os
import sys

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from sharing import device_for
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

STEPS = range(3)


def train(wrap, width):
    model = wrap(torch.nn.Linear(width, width, bias=False).cuda())
    for _ in STEPS:
        model(torch.randn(4, width, device="cuda")).sum().backward()


def fsdp1():
    train(FullyShardedDataParallel, 96)


def fsdp2():
    train(fully_shard, 128)


def ddp():
    train(DistributedDataParallel, 160)


def batched():
    mine, theirs = torch.full([3000], float(rank), device="cuda"), torch.empty(3000, device="cuda")
    for _ in STEPS:
        transfers = [dist.P2POp(dist.isend, mine, 1 - rank), dist.P2POp(dist.irecv, theirs, 1 - rank)]
        for request in dist.batch_isend_irecv(transfers):
            request.wait()
    assert theirs[0].item() == 1 - rank


def non_blocking():
    options = dist.ProcessGroupNCCL.Options()
    options.config.blocking = 0
    group, data = dist.new_group(pg_options=options), torch.ones(5000, device="cuda")
    for _ in STEPS:
        dist.all_reduce(data, group=group)
    assert data[0].item() == 8


def graph():
    data, captured = torch.ones(7000, device="cuda"), torch.cuda.CUDAGraph()
    dist.all_reduce(data)
    with torch.cuda.graph(captured, capture_error_mode="thread_local"):
        data += 1
        dist.all_reduce(data)
    for _ in STEPS:
        captured.replay()
    assert data[0].item() == 30


@triton.jit
def double_it(pointer):
    places = pointer + tl.arange(0, 1024)
    tl.store(places, 2 * tl.load(places))


def triton_kernel():
    data = torch.ones(1024, device="cuda")
    for _ in STEPS:
        double_it[(1,)](data)
        dist.all_reduce(data)
    assert data[0].item() == 64


def own_markers():
    """Every rank starts the profiler, as under Megatron's --profile."""
    data = torch.ones(9000, device="cuda")
    dist.all_reduce(data)
    torch.cuda.profiler.start()
    dist.all_reduce(data)
    torch.cuda.profiler.stop()


rank = int(os.environ["RANK"])
torch.cuda.set_device(device_for(rank, torch.cuda.device_count()))
dist.init_process_group("nccl")
for name in sys.argv[1:]:
    globals()[name]()
    torch.cuda.synchronize()
dist.destroy_process_group()
