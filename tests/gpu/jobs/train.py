"""An ordinary FSDP2 training script, which knows nothing of any profiler."""

import os
import sys

import torch
import torch.distributed as dist
from sharing import device_for
from torch.distributed.fsdp import fully_shard

rank = int(os.environ["RANK"])
torch.cuda.set_device(device_for(rank, torch.cuda.device_count()))
dist.init_process_group("nccl")

torch.manual_seed(0)
blocks = [torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.GELU()) for _ in range(3)]
model = torch.nn.Sequential(*blocks).cuda()
for module in [*blocks, model]:
    fully_shard(module)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

torch.manual_seed(1 + rank)
for step in range(int(sys.argv[1]) if sys.argv[1:] else 6):
    batch = torch.randn(32, 512, device="cuda")
    loss = torch.nn.functional.mse_loss(model(batch), batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    os.write(1, f"loss rank={rank} step={step} {loss.item().hex()}\n".encode())
dist.destroy_process_group()
