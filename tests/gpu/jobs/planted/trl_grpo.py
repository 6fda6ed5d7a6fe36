"""TRL's GRPO. Fault: `pause`, in which the reward function of rank 1 stalls at every eighth step."""

import itertools
import time

import plant
from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

calls = itertools.count(1)


def reward(completions, **_):
    if next(calls) % 8 == 0 and plant.has("pause", rank=1):
        time.sleep(2)  # pause
    return [float(len(set(text.split()))) for text in completions]


class Clock(TrainerCallback):
    def on_step_end(self, *_, **__):
        plant.note_step()


model, tokenizer = plant.llama(), plant.tokenizer()
prompts = Dataset.from_dict({"prompt": plant.texts(20_000, 8)})
plant.await_turn()
arguments = GRPOConfig(
    "out",
    max_steps=100_000,
    per_device_train_batch_size=4,
    num_generations=4,
    max_completion_length=12,
    logging_steps=10,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
GRPOTrainer(model, reward, arguments, prompts, processing_class=tokenizer, callbacks=[Clock()]).train()
