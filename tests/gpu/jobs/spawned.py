"""mp.spawn sets no RANK."""

import os

import torch
import torch.distributed as dist
from sharing import device_for


def work(rank, rendezvous):
    torch.cuda.set_device(device_for(rank, torch.cuda.device_count()))
    dist.init_process_group("nccl", init_method=rendezvous, rank=rank, world_size=2)
    mine, gathered = torch.ones(1024, device="cuda"), torch.empty(2048, device="cuda")
    for _ in range(3):
        dist.all_gather_into_tensor(gathered, mine)
    torch.cuda.synchronize()
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(work, [f"file://{os.getcwd()}/rendezvous-{os.getpid()}"], nprocs=2)
