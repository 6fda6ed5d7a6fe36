"""What the jobs with a planted fault share. Each is a framework's usual script, on ranks that share one GPU.

The first argument names the fault, or is `none`. The fault lasts until the file `mended` exists. Each rank writes the
time of each step in `steps-RANK`, and waits for the file `go` before it touches the GPU.
"""

import os
import random
import sys
import time
from pathlib import Path

RANK = int(os.environ["RANK"])
FAULT = sys.argv.pop(1)
WORDS = [f"w{number}" for number in range(500)]
CYCLES_IN_A_MILLISECOND = 1_980_000

# NCCL accepts two ranks on one GPU only if it takes them for two hosts.
os.environ |= {"NCCL_HOSTID": f"host-{RANK}", "LOCAL_RANK": "0", "GROUP_RANK": str(RANK), "LOCAL_WORLD_SIZE": "1"}
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(Path(f"hf-{RANK}").absolute()), "TOKENIZERS_PARALLELISM": "false"}
STEPS = os.open(f"steps-{RANK}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)


def has(fault, rank=RANK):
    return fault == FAULT and rank == RANK and not os.path.exists("mended")


def await_turn():
    while not os.path.exists("go"):
        time.sleep(0.05)


def note_step():
    os.write(STEPS, f"{time.time()}\n".encode())


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    special = {"unk_token": "<unk>", "pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate([*special.values(), *WORDS])}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, **special)


def texts(count, length):
    draw = random.Random(0)
    return [" ".join(draw.choices(WORDS, k=length)) for _ in range(count)]


def llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "vocab_size": 512}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, max_position_embeddings=16384, **sizes, **options))
