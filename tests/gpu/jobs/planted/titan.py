"""torchtitan's Llama 3 `debugmodel` under FSDP2, with its default logging. Fault: `loader`, on all ranks."""

import dataclasses
import json
import sys
import time
from pathlib import Path

import plant

# torchtitan takes its arguments when it is imported.
folder = Path(f"assets-{plant.RANK}")
sys.argv += ["--model.name", "llama3", "--model.flavor", "debugmodel", "--model.hf_assets_path", f"{folder}/tokenizer"]
sys.argv += ["--training.dataset", "c4_test", "--training.dataset_path", f"{folder}/data", "--training.seq_len", "256"]
sys.argv += ["--training.steps", "100000"]

from torchtitan import train  # noqa: E402
from torchtitan.hf_datasets.text_datasets import DATASETS  # noqa: E402

plant.tokenizer().save_pretrained(folder / "tokenizer")
(folder / "data").mkdir()
(folder / "data/train.jsonl").write_text("".join(json.dumps({"text": it}) + "\n" for it in plant.texts(4000, 255)))


def text_of(sample):
    if plant.has("loader"):
        time.sleep(0.03)  # loader
    return sample["text"]


class Trainer(train.Trainer):
    def train_step(self, batches):
        super().train_step(batches)
        plant.note_step()


DATASETS["c4_test"] = dataclasses.replace(DATASETS["c4_test"], sample_processor=text_of)
plant.await_turn()
train.main(Trainer)
