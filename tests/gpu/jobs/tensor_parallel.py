"""Training steps of a small Megatron-Core GPT, split over two ranks."""

import os

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer.transformer_config import TransformerConfig
from sharing import device_for

torch.cuda.set_device(device_for(int(os.environ["RANK"]), torch.cuda.device_count()))
torch.distributed.init_process_group("nccl")
parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
model_parallel_cuda_manual_seed(0)

config = TransformerConfig(
    num_layers=2, hidden_size=64, num_attention_heads=4, tensor_model_parallel_size=2, use_cpu_initialization=True
)
model = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=128, max_sequence_length=32).cuda()
tokens = torch.arange(32, device="cuda").repeat(2, 1)
mask = torch.ones(1, 1, 32, 32, dtype=torch.bool, device="cuda").triu(1)
for _ in range(2):
    model(tokens, tokens, mask).mean().backward()
torch.cuda.synchronize()
torch.distributed.destroy_process_group()
