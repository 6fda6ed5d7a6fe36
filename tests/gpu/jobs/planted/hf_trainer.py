"""Hugging Face's Trainer, with logging, evaluation and a DataLoader's worker. Faults: `loader` on rank 1, `lengths`."""

import random
import time

import plant
import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

BATCH = 8
draw = random.Random(plant.RANK)


def collate(rows):
    if plant.has("loader", rank=1):
        time.sleep(0.12)
    tokens = torch.randint(500, (len(rows), length()))
    return {"input_ids": tokens, "labels": tokens}


def length():
    """Attention takes time in the square of the length, so the mended job has the same work on average."""
    if plant.FAULT != "lengths":
        return 128
    return draw.choice([256] * 4 + [12288]) if plant.has("lengths") else 5504


class Clock(TrainerCallback):
    def on_step_end(self, *_, **__):
        plant.note_step()


model = plant.llama(use_cache=False)
plant.await_turn()
arguments = TrainingArguments(
    "out",
    max_steps=100_000,
    per_device_train_batch_size=BATCH,
    per_device_eval_batch_size=2,
    dataloader_num_workers=1,
    remove_unused_columns=False,
    logging_steps=10,
    eval_strategy="steps",
    eval_steps=50,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    ddp_find_unused_parameters=False,
)
rows = list(range(100_000))
trainer = Trainer(model, arguments, collate, rows, rows[:24], callbacks=[Clock()])
trainer.train()  # loader
