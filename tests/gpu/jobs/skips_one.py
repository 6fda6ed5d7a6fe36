"""Rank 1 leaves out a collective, so rank 0 waits for it for ever."""

import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from sharing import device_for

rank = int(os.environ["RANK"])
torch.cuda.set_device(device_for(rank, torch.cuda.device_count()))
dist.init_process_group("nccl")
data = torch.ones(256, device="cuda")
for _ in range(3 - rank):
    dist.all_reduce(data)
Path("stuck").touch()
torch.cuda.synchronize()
time.sleep(600)
