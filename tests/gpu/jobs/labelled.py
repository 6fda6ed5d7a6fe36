"""Equal all-reduces in three NVTX ranges of the user's. With `mismatch`, the ranks then make different calls."""

import sys

import torch
import torch.distributed as dist
from sharing import join

rank, _ = join()
values = torch.ones(1024, device="cuda")
for _ in range(3):
    for number in range(3):
        with torch.cuda.nvtx.range(f"block.{number}"):
            dist.all_reduce(values)
if "mismatch" in sys.argv:
    if rank == 0:
        dist.all_reduce(torch.ones(4096, device="cuda"))  # reduces
    else:
        dist.all_gather_into_tensor(torch.ones(2048, device="cuda"), values)  # gathers
torch.cuda.synchronize()
dist.destroy_process_group()
