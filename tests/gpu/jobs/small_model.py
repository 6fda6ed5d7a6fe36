"""The model of train.py and costs.py."""

import torch
from torch.distributed.fsdp import fully_shard

WIDTH = 512


def sharded():
    """Three blocks under FSDP2, and their optimizer. A step makes six all-gathers and three reduce-scatters."""
    torch.manual_seed(0)
    blocks = [torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU()) for _ in range(3)]
    model = torch.nn.Sequential(*blocks).cuda()
    for module in [*blocks, model]:
        fully_shard(module)
    return model, torch.optim.AdamW(model.parameters(), lr=1e-3)
