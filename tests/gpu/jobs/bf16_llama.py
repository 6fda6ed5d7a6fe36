"""A Hugging Face Llama on four ranks, under tensor parallelism and FSDP2, in mixed precision. It never ends.

Its many memsets, on two threads, are what crashes a CUPTI that is flushed at the wrong moment.
"""

import itertools
import os
import random

import torch
from sharing import join, print_loss
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

MICRO_BATCHES, BATCH, VOCABULARY = 2, 4, 8192

# Two launches must give the same losses.
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.use_deterministic_algorithms(True)

rank, world = join()
mesh = init_device_mesh("cuda", (world // 2, 2), mesh_dim_names=("dp", "tp"))
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=VOCABULARY,
    hidden_size=512,
    intermediate_size=1408,
    num_hidden_layers=2,
    num_attention_heads=8,
    num_key_value_heads=2,
    use_cache=False,
)
model = LlamaForCausalLM(config).cuda()
sharding = {"mesh": mesh["dp"], "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
columns = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"]
rows = ["self_attn.o_proj", "mlp.down_proj"]
for layer in model.model.layers:
    plan = {name: ColwiseParallel() for name in columns} | {name: RowwiseParallel() for name in rows}
    parallelize_module(layer, mesh["tp"], plan)
    fully_shard(layer, **sharding)
fully_shard(model, **sharding)
# A norm can be taken only over parameters that are on one mesh.
by_mesh = [[each for each in model.parameters() if each.device_mesh.ndim == dimensions] for dimensions in (1, 2)]
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, foreach=False)


def clip_gradients():
    norms = [torch.nn.utils.get_total_norm([each.grad for each in group]).full_tensor() for group in by_mesh]
    scale = (1 / torch.stack(norms).norm()).clamp(max=1)
    for parameter in model.parameters():
        parameter.grad.to_local().mul_(scale)


lengths = random.Random(rank // 2)
for step in itertools.count():
    for micro_batch in range(MICRO_BATCHES):
        tokens = torch.randint(VOCABULARY, (BATCH, lengths.randrange(256, 1025, 8)), device="cuda")
        model.set_requires_gradient_sync(micro_batch == MICRO_BATCHES - 1)
        loss = model(tokens, labels=tokens).loss / MICRO_BATCHES
        loss.backward()
    clip_gradients()
    optimizer.step()
    optimizer.zero_grad()
    mean = loss.detach().float().clone()
    torch.distributed.all_reduce(mean, torch.distributed.ReduceOp.AVG, mesh["dp"].get_group())
    print_loss(rank, step, mean)
