"""Runs train.py on one GPU, with its two ranks as threads. It takes train.py's flags, and needs NCCL 2.30 or later.

Two processes would take turns on the GPU, and their timings would mean nothing. The kernels of two threads overlap.
"""

import os
import threading
import traceback

import torch
import torch.distributed as dist
import train
from torch.testing._internal.distributed import multi_threaded_pg

both_ranks = threading.Barrier(2)
load_batch = train.load_batch


def load_batch_together(from_slow_disk: bool) -> torch.Tensor:
    """Starts each step on both ranks at once."""
    torch.cuda.current_stream().synchronize()
    both_ranks.wait()
    return load_batch(from_slow_disk)


def run_rank(rank: int, store: dist.Store) -> None:
    torch.cuda.set_device(0)
    torch.cuda.set_stream(torch.cuda.Stream())
    # One autograd thread for both ranks would wait in one rank's collective for the other's.
    torch.autograd.set_multithreading_enabled(False)
    dist.init_process_group("nccl", rank=rank, world_size=2, store=store)
    train.train()


def end_process(failure: threading.ExceptHookArgs) -> None:
    """Keeps the other rank from waiting for ever for one that has failed."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)


def main() -> None:
    # Each rank's streams need hardware queues of their own, and both ranks' NCCL kernels must fit on the GPU at once.
    os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1", CUDA_DEVICE_MAX_CONNECTIONS="32", NCCL_MAX_CTAS="16")
    # Loading a kernel at its first use waits for the GPU, where the other rank may be waiting for this one.
    os.environ["CUDA_MODULE_LOADING"] = "EAGER"
    # These give each thread a default process group of its own.
    multi_threaded_pg._install_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    threading.excepthook = end_process
    train.load_batch = load_batch_together

    store = dist.HashStore()
    ranks = [threading.Thread(target=run_rank, args=(rank, store)) for rank in range(2)]
    for thread in ranks:
        thread.start()
    for thread in ranks:
        thread.join()
    # PyTorch cannot destroy a thread's own process group.
    os._exit(0)


if __name__ == "__main__":
    main()
