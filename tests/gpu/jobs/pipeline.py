"""A pipeline with a stage on each rank, under PyTorch's 1F1B schedule. Its argument is the steps."""

import sys

import torch
from sharing import join, print_loss
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

WIDTH, MICRO_BATCHES = 256, 6

rank, world = join()
torch.manual_seed(rank)
layers = torch.nn.Sequential(torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU()).cuda()
stage = PipelineStage(layers, rank, world, torch.device("cuda", torch.cuda.current_device()))
schedule = Schedule1F1B(stage, MICRO_BATCHES, loss_fn=torch.nn.functional.mse_loss)
optimizer = torch.optim.SGD(layers.parameters(), lr=1e-2)

for step in range(int(sys.argv[1])):
    batch, losses = torch.randn(8 * MICRO_BATCHES, WIDTH, device="cuda"), []
    inputs, ends = [batch] * (rank == 0), {"target": batch, "losses": losses} if rank == world - 1 else {}
    schedule.step(*inputs, **ends)  # schedule
    optimizer.step()
    optimizer.zero_grad()
    if losses:
        print_loss(rank, step, sum(losses))
torch.distributed.destroy_process_group()
