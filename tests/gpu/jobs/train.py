"""An ordinary FSDP2 training script, which knows nothing of any profiler."""

import os
import sys

import torch
import torch.distributed as dist
from sharing import device_for
from small_model import WIDTH, sharded

rank = int(os.environ["RANK"])
torch.cuda.set_device(device_for(rank, torch.cuda.device_count()))
dist.init_process_group("nccl")

model, optimizer = sharded()

torch.manual_seed(1 + rank)
for step in range(int(sys.argv[1]) if sys.argv[1:] else 6):
    batch = torch.randn(32, WIDTH, device="cuda")
    loss = torch.nn.functional.mse_loss(model(batch), batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    os.write(1, f"loss rank={rank} step={step} {loss.item().hex()}\n".encode())
dist.destroy_process_group()
