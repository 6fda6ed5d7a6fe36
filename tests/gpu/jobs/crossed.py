"""Two ranks pass a tensor there and back, until the second also sends before it receives."""

import torch
import torch.distributed as dist
from sharing import join

rank, _ = join()
data = torch.ones(16 << 20, device="cuda")
for step in range(9):
    for transfer in (dist.send, dist.recv) if rank == 0 or step == 5 else (dist.recv, dist.send):
        transfer(data, 1 - rank)
    torch.cuda.synchronize()  # waits
