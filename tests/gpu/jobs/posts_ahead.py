"""Two ranks. Rank 0 posts a receive, computes, and only then sends what rank 1 needs before it can answer.

posts_ahead.py STEPS
"""

import sys

import torch
import torch.distributed as dist
from sharing import join, print_loss

rank, _ = join()
there, back = dist.new_group(), dist.new_group()
question, answer = torch.ones(256, device="cuda"), torch.zeros(256, device="cuda")

for step in range(int(sys.argv[1])):
    if rank == 1:
        dist.recv(question, 0, there)
        dist.send(question * 2, 0, back)
    elif step == 0:
        # NCCL connects in a first call, and CUDA loads a kernel at its first launch. Both would wait for the receive.
        dist.send(question.cos(), 1, there)
        dist.recv(answer, 1, back)
    else:
        posted = dist.irecv(answer, 1, back)
        dist.send(question.cos(), 1, there)
        posted.wait()
    dist.all_reduce(answer)
    print_loss(rank, step, answer.sum())
dist.destroy_process_group()
