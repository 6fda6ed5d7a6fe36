"""Writes a tokenizer and a data set for torchtitan into the folder `assets`."""

import json
from pathlib import Path

import plant

plant.tokenizer().save_pretrained("assets/tokenizer")
Path("assets/data").mkdir()
Path("assets/data/train.jsonl").write_text("".join(json.dumps({"text": it}) + "\n" for it in plant.texts(2000, 255)))
