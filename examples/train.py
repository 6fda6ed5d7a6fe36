"""The job of the manual's walk-through: six feed-forward blocks under FSDP2, with 64 MiB of weights in each.

torchrun --nproc-per-node 2 train.py [--slow-rank 1]    on two GPUs
python one_gpu.py [--slow-rank 1]                       on one GPU, with a thread for each rank
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

LAYERS, WIDTH, TOKENS = 6, 2048, 16384
ON_GPU = {"device": "cuda", "dtype": torch.bfloat16}


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False, **ON_GPU)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False, **ON_GPU)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(nn.functional.gelu(self.up(x)))


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(LAYERS))

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
        return x


def load_batch(from_slow_disk: bool) -> Tensor:
    if from_slow_disk:
        time.sleep(0.1)
    return torch.randn(TOKENS, WIDTH, **ON_GPU)


def train() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--slow-rank", type=int, help="this rank takes 100 ms to load each batch")
    options = parser.parse_args()
    rank = dist.get_rank()

    model = Model()
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
    for module in (*model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    for step in range(options.steps):
        batch = load_batch(from_slow_disk=rank == options.slow_rank)
        loss = nn.functional.mse_loss(model(batch), batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        value = loss.item()
        if rank == 0 and step % 100 == 0:
            print(f"step {step}: loss {value:.3f}", flush=True)


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    train()
    dist.destroy_process_group()
