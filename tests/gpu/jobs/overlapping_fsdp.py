"""FSDP2 with overlapping ranks.

overlapping_fsdp.py STEPS         a small model
overlapping_fsdp.py STEPS TRACE   one that keeps the GPU busy; torch.profiler then writes more steps to the file TRACE
"""

import os
import sys

import threads
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

STEPS, TRACE = int(sys.argv[1]), sys.argv[2:]
WIDTH, ROWS = (4096, 2048) if TRACE else (1024, 32)
PROFILED_STEPS = 12


def train(rank):
    mesh = dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, "cuda")
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, device="cuda") for _ in range(3)))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(ROWS, WIDTH, device="cuda")

    def run(steps):
        for step in range(steps):
            threads.meet()
            loss = torch.nn.functional.mse_loss(model(batch), batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            os.write(1, f"loss rank={rank} step={step} {loss.item()}\n".encode())
        threads.meet()

    run(STEPS)
    if TRACE and rank == 0:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            run(PROFILED_STEPS)
        profile.export_chrome_trace(TRACE[0])
    elif TRACE:
        run(PROFILED_STEPS)


threads.run(train)
