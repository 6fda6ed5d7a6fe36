"""A small Hugging Face Llama under FSDP2, with gradient accumulation.

llama.py STEPS       every rank has a shard, and sequences have one length
llama.py STEPS tp    pairs of ranks also split each layer's matrices, and sequences have random lengths
"""

import random
import sys

import torch
from sharing import join, print_loss
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

LAYERS, MICRO_BATCHES, VOCABULARY = 2, 3, 512

rank, world = join()
width = 2 if sys.argv[2:] == ["tp"] else 1
mesh = init_device_mesh("cuda", (world // width, width), mesh_dim_names=("dp", "tp"))

torch.manual_seed(0)
sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "vocab_size": VOCABULARY}
model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=LAYERS, use_cache=False, **sizes)).cuda()
columns = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"]
rows = ["self_attn.o_proj", "mlp.down_proj"]
for layer in model.model.layers:
    if width > 1:
        plan = {name: ColwiseParallel() for name in columns} | {name: RowwiseParallel() for name in rows}
        parallelize_module(layer, mesh["tp"], plan)
    fully_shard(layer, mesh=mesh["dp"])
fully_shard(model, mesh=mesh["dp"])
optimizer = torch.optim.SGD(model.parameters(), lr=1e-2, foreach=False)

# The ranks of a pair must have the same data.
torch.manual_seed(1 + rank // width)
lengths = random.Random(rank // width)
for step in range(int(sys.argv[1])):
    for micro_batch in range(MICRO_BATCHES):
        tokens = torch.randint(VOCABULARY, (2, lengths.randrange(16, 256) if width > 1 else 64), device="cuda")
        model.set_requires_gradient_sync(micro_batch == MICRO_BATCHES - 1)
        loss = model(tokens, labels=tokens).loss  # forward
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    mean = loss.detach().clone()
    torch.distributed.all_reduce(mean)  # mean loss
    print_loss(rank, step, mean)
torch.distributed.destroy_process_group()
