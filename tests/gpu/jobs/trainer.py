"""Hugging Face's Trainer for 30 steps, with logging and evaluation. It prints each loss with every bit."""

import os

import torch
from sharing import print_loss
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

set_seed(0, deterministic=True)
sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "vocab_size": 512}
model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=3, use_cache=False, attn_implementation="eager", **sizes))
losses = []
model.register_forward_hook(lambda module, inputs, output: losses.append(output.loss.detach()))
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(512, (512, 64))]
arguments = TrainingArguments(
    "out",
    max_steps=30,
    logging_steps=1,
    eval_strategy="steps",
    eval_steps=10,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    ddp_bucket_cap_mb=1,
    ddp_find_unused_parameters=False,
)
Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:32]).train()  # train
for step, loss in enumerate(losses):
    print_loss(os.environ["RANK"], step, loss)
