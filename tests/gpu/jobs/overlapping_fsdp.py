"""FSDP2 with its two ranks as threads of one process on one GPU. It needs NCCL 2.30 or later."""

import os
import sys
import threading
import traceback

# Each rank's streams need hardware queues of their own, and both ranks' kernels must fit on the GPU at once.
os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1", CUDA_DEVICE_MAX_CONNECTIONS="32", NCCL_MAX_CTAS="16")

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed import multi_threaded_pg

WIDTH = 1024


def train(rank):
    torch.cuda.set_device(0)
    torch.cuda.set_stream(torch.cuda.Stream())
    # One autograd thread for both ranks would wait in one rank's collective for the other's.
    torch.autograd.set_multithreading_enabled(False)
    dist.init_process_group("nccl", rank=rank, world_size=2, store=store)
    mesh = dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, "cuda")
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, device="cuda") for _ in range(3)))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(32, WIDTH, device="cuda")
    for step in range(int(sys.argv[1])):
        torch.cuda.current_stream().synchronize()
        in_step.wait()
        loss = torch.nn.functional.mse_loss(model(batch), batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        os.write(1, f"loss rank={rank} step={step} {loss.item()}\n".encode())


def fail(failure):
    traceback.print_exception(failure.exc_value)
    os._exit(1)


# These give each thread a default process group of its own.
multi_threaded_pg._install_threaded_pg()
torch._C._distributed_c10d._set_thread_isolation_mode(True)
store, in_step, threading.excepthook = dist.HashStore(), threading.Barrier(2), fail
ranks = [threading.Thread(target=train, args=(rank,)) for rank in range(2)]
for thread in ranks:
    thread.start()
for thread in ranks:
    thread.join()
# PyTorch cannot destroy a thread's own process group.
os._exit(0)
