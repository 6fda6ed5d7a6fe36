"""A training loop for `accelerate launch`."""

import os

import torch
from accelerate import Accelerator
from sharing import device_for

# Accelerate takes the local rank for the number of the GPU.
os.environ["LOCAL_RANK"] = str(device_for(int(os.environ["RANK"]), torch.cuda.device_count()))
accelerator = Accelerator()
model = accelerator.prepare(torch.nn.Linear(160, 160, bias=False))
for _ in range(3):
    accelerator.backward(model(torch.randn(4, 160, device=accelerator.device)).sum())
torch.cuda.synchronize()
accelerator.end_training()
