"""An FSDP2 job that never ends. Once the file `profile` is there, each rank runs three steps under torch.profiler, and
prints how many of NCCL's kernels that has recorded."""

import itertools
import json
import os

import torch
from sharing import join, print_loss
from small_model import WIDTH, sharded

rank, _ = join()
model, optimizer = sharded()
numbers = itertools.count()


def step():
    batch = torch.randn(32, WIDTH, device="cuda")
    loss = torch.nn.functional.mse_loss(model(batch), batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print_loss(rank, next(numbers), loss)


while not os.path.exists("profile"):
    step()
with torch.profiler.profile() as profile:
    for _ in range(3):
        step()
kernels = [event.name for event in profile.events() if event.name.startswith("ncclDevKernel") and event.device_time > 0]
counts = {op: sum(op in name for name in kernels) for op in ["AllGather", "ReduceScatter"]}
os.write(1, f"profiled {json.dumps(counts)}\n".encode())
while True:
    step()
