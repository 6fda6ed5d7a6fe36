"""Megatron-Core's GPT under its own DDP, with one hardware queue.

Faults: `pause`, in which rank 1 collects garbage at every eighth step, and `kernel`, which is slow on rank 1.
"""

import gc
import itertools
import os

import plant

os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.models.gpt.gpt_model import GPTModel
from megatron.core.pipeline_parallel.schedules import get_forward_backward_func
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer.transformer_config import TransformerConfig

LENGTH, BATCH, VOCABULARY = 128, 8, 512


def forward(_, model):
    tokens = torch.randint(VOCABULARY, (BATCH, LENGTH), device="cuda")
    positions = torch.arange(LENGTH, device="cuda").expand(BATCH, -1)
    torch.cuda._sleep(plant.CYCLES_IN_A_MILLISECOND * 40 if plant.has("kernel", rank=1) else 1000)
    return model(tokens, positions, mask, labels=tokens), lambda each: (each.mean(), {"loss": each.mean().detach()})


gc.disable()
garbage = [[] for _ in range(3_000_000)] if plant.FAULT == "pause" else []
plant.await_turn()
torch.distributed.init_process_group("nccl")
parallel_state.initialize_model_parallel()
model_parallel_cuda_manual_seed(0)
config = TransformerConfig(num_layers=2, hidden_size=128, num_attention_heads=4, use_cpu_initialization=True)
config.finalize_model_grads_func = finalize_model_grads
gpt = GPTModel(config, get_gpt_layer_local_spec(), VOCABULARY, LENGTH).cuda()
model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt)
optimizer = torch.optim.Adam(model.parameters())
mask = torch.ones(1, 1, LENGTH, LENGTH, device="cuda").triu(1).bool()
for step in itertools.count(1):
    model.zero_grad_buffer()
    results = get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=None,
        model=model,
        num_microbatches=2,
        seq_length=LENGTH,
        micro_batch_size=BATCH,
        forward_only=False,
    )
    for parameter in model.parameters():
        parameter.grad = parameter.main_grad
    optimizer.step()
    optimizer.zero_grad()
    torch.distributed.all_reduce(results[0]["loss"])
    assert results[0]["loss"].item() > 0
    if step % 8 == 0 and plant.has("pause", rank=1):
        gc.collect()  # pause
    plant.note_step()
