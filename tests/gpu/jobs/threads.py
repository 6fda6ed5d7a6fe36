"""Two PyTorch ranks as threads of one process on one GPU, so that their kernels overlap. It needs NCCL 2.30 or later.

Import it before anything uses the GPU.
"""

import os
import sys
import threading
import traceback

import torch
import torch.distributed as dist
from torch.testing._internal.distributed import multi_threaded_pg

# Each rank's streams need hardware queues of their own, and both ranks' kernels must fit on the GPU at once.
os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1", CUDA_DEVICE_MAX_CONNECTIONS="32", NCCL_MAX_CTAS="16")

in_step = threading.Barrier(2)


def meet():
    """Waits for this rank's stream, and for the other rank."""
    torch.cuda.current_stream().synchronize()
    in_step.wait()


def run(train):
    """Calls `train` with each rank, and ends the process."""

    def join_and_train(rank):
        torch.cuda.set_device(0)
        torch.cuda.set_stream(torch.cuda.Stream())
        # One autograd thread for both ranks would wait in one rank's collective for the other's.
        torch.autograd.set_multithreading_enabled(False)
        dist.init_process_group("nccl", rank=rank, world_size=2, store=store)
        train(rank)

    def fail(failure):
        traceback.print_exception(failure.exc_value)
        os._exit(1)

    # These give each thread a default process group of its own.
    multi_threaded_pg._install_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    store, threading.excepthook = dist.HashStore(), fail
    ranks = [threading.Thread(target=join_and_train, args=(rank,)) for rank in range(2)]
    for thread in ranks:
        thread.start()
    for thread in ranks:
        thread.join()
    sys.stdout.flush()
    # PyTorch cannot destroy a thread's own process group.
    os._exit(0)
