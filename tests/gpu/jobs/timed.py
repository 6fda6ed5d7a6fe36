"""All-reduces of three sizes under torch.profiler, whose kernel times go to a file. Rank 1 is late for the third."""

import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from sharing import device_for

rank = int(os.environ["RANK"])
torch.cuda.set_device(device_for(rank, torch.cuda.device_count()))
dist.init_process_group("nccl")
small, large, delayed = (torch.ones(size // 4, device="cuda") for size in (4 << 10, 16 << 20, 64 << 10))

with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
    for _ in range(12):
        for data in (small, large, delayed):
            time.sleep(0.05 if rank == 1 and data is delayed else 0)
            dist.all_reduce(data)
            torch.cuda.synchronize()

kernels = sorted(
    (event for event in profile.events() if "ncclDevKernel" in event.name), key=lambda it: it.time_range.start
)
Path(f"kernels-{rank}.json").write_text(json.dumps([1000 * event.time_range.elapsed_us() for event in kernels]))
dist.destroy_process_group()
