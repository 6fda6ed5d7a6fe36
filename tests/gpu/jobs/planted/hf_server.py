"""transformers' continuous batching under tensor parallelism, with CUDA graphs, varying prompts and idle gaps.

hf_server.py FAULT PROMPTS SECONDS

The faults are on rank 1: `host` delays each launch of the model, `output` delays the handling of each step's output,
and `kernel` lengthens its graphs. PROMPTS is `graphed`, or `eager` for a server that replays graphs only to decode.
Rank 0 writes the file `clock`, with a line of JSON for each step.
"""

import json
import os
import random
import sys
import time

import plant
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig, LlamaForCausalLM
from transformers.distributed import DistributedConfig

PROMPTS, SECONDS = sys.argv[1], float(sys.argv[2])
DELAY_MS = 30
# Batches are padded to a multiple of this many tokens, and each such size gets a graph.
PADDING = 32

batching = ContinuousBatchingConfig(
    block_size=32,
    num_blocks=128,
    max_batch_tokens=4 * PADDING,
    q_padding_interval_size=PADDING,
    use_cuda_graph=True,
    allow_block_sharing=False,
    seed=0,
)
torch.manual_seed(0)
plant.llama().save_pretrained(f"model-{plant.RANK}")
plant.await_turn()
model = LlamaForCausalLM.from_pretrained(
    f"model-{plant.RANK}", distributed_config=DistributedConfig(tp_size=2), attn_implementation="paged|sdpa"
)
if plant.has("kernel", rank=1):
    model.model.layers[1].register_forward_pre_hook(
        lambda *_: torch.cuda._sleep(DELAY_MS * plant.CYCLES_IN_A_MILLISECOND)
    )
manager = model.init_continuous_batching(GenerationConfig(do_sample=False, eos_token_id=-1), batching)
manager.warmup()
processor = manager.batch_processor
runner, batch = processor.model_runner, processor.inputs_and_outputs
choose_forward, compute_batch, update_batch = runner._get_forward_fn, runner.compute_batch, processor.update_batch
agree = processor._update_tp_group_state
steps = []
agreed_ns = None


def agree_and_note():
    """The ranks agree on new requests before each step. After a time without any, that waits for rank 1 to wake."""
    global agreed_ns
    must_stop = agree()
    agreed_ns = time.perf_counter_ns()
    return must_stop


def forward_for(use_block_table):
    forward, is_graphed = choose_forward(use_block_table)
    return forward, is_graphed and (PROMPTS == "graphed" or batch.num_q_tokens == PADDING)


def compute_and_note(*arguments):
    if plant.has("host", rank=1):
        time.sleep(DELAY_MS / 1000)  # host
    if not forward_for(batch.use_block_table)[1]:
        kind = "prompts"
    else:
        kind = "capture" if batch.get_graph() is None else f"graph {batch._get_graph_key()}"
    steps.append({"kind": kind, "tokens": batch.num_q_tokens, "agreed_ns": agreed_ns})
    compute_batch(*arguments)


def update():
    if plant.has("output", rank=1):
        time.sleep(DELAY_MS / 1000)  # output
    update_batch()


def timed(iterate):
    def iteration(*arguments, **options):
        known, began = len(steps), time.perf_counter_ns()
        goes_on = iterate(*arguments, **options)
        if len(steps) > known:
            steps[-1] |= {"began_ns": began, "time_ns": time.perf_counter_ns() - began}
        return goes_on

    return iteration


def send_requests():
    """Sends a few requests at a time, and after their answers none for a while."""
    draw = random.Random(0)
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        count = draw.randint(2, 5)
        for _ in range(count):
            prompt = draw.choices(range(500), k=draw.randint(PADDING + 1, 3 * PADDING + 20))
            manager.add_request(prompt, max_new_tokens=draw.randint(10, 16))
            time.sleep(draw.uniform(0.02, 0.1))
        for _ in range(count):
            answer = manager.get_result(timeout=30)
            assert answer and not answer.error, answer
        time.sleep(draw.uniform(0.15, 0.5))


runner._get_forward_fn, runner.compute_batch, processor.update_batch = forward_for, compute_and_note, update
processor._update_tp_group_state = agree_and_note
manager._generation_loop_body = timed(manager._generation_loop_body)
manager.start()
if plant.RANK == 0:
    send_requests()
    # The library saves its times twice a second.
    time.sleep(1)
    manager.stop()
    with open("clock", "w") as file:
        file.writelines(json.dumps(step) + "\n" for step in steps)
else:
    manager.join(time.perf_counter())
# NCCL does not end a communicator while a graph holds it.
os._exit(0)
