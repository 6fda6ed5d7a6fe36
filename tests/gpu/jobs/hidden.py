"""Overlapping ranks, with a step whose parts are known. Each rank prints them, as it has timed them one by one.

hidden.py HIDDEN [LATE]

A step has four layers, each a kernel that only spins and an all-reduce. So many of those run beside their layer's
kernel, and the others after it. Then come a copy, a small all-reduce and a pause. Rank 1's last kernel spins LATE times
as long.
"""

import itertools
import json
import os
import sys
import time

import threads
import torch
import torch.distributed as dist

LAYERS, STEPS, CYCLES, PAUSE_SECONDS = 4, 130, 20_000_000, 0.004
HIDDEN, LATE = int(sys.argv[1]), int([*sys.argv, 1][2])


def nanoseconds(work, repeats=8):
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    work()
    threads.meet()
    work()
    start.record()
    for _ in range(repeats):
        work()
    end.record()
    threads.meet()
    return 1e6 * start.elapsed_time(end) / repeats


def train(rank):
    gradient, loss = torch.zeros(128 << 20, device="cuda"), torch.zeros(1, device="cuda")
    # The ranks copy in opposite directions, so that neither waits for the other.
    source, target = [torch.zeros(32 << 20, device="cuda"), torch.zeros(32 << 20).pin_memory()][:: 1 - 2 * rank]
    # The first use of each kernel loads it, which waits for the whole GPU.
    torch.cuda._sleep(1)
    threads.meet()
    dist.all_reduce(loss)
    spin = nanoseconds(lambda: torch.cuda._sleep(CYCLES))
    transfer = nanoseconds(lambda: dist.all_reduce(gradient))
    copy = nanoseconds(lambda: target.copy_(source, non_blocking=True))

    starts = []
    for _ in range(STEPS):
        starts.append(time.time_ns())
        for layer in range(LAYERS):
            beside = dist.all_reduce(gradient, async_op=True) if layer < HIDDEN else None
            torch.cuda._sleep(CYCLES * (LATE if (rank, layer) == (1, LAYERS - 1) else 1))
            beside.wait() if beside else dist.all_reduce(gradient)  # layer
        target.copy_(source, non_blocking=True)
        dist.all_reduce(loss)
        threads.meet()
        time.sleep(PAUSE_SECONDS)

    step = sorted(after - before for before, after in itertools.pairwise(starts))[STEPS // 2]
    wait = (LATE - 1) * spin * (rank == 0)
    parts = {
        "compute_ns": (LAYERS + (LATE - 1) * rank) * spin,
        "exposed_ns": (LAYERS - HIDDEN) * transfer + wait,
        "copies_ns": copy,
    }
    parts |= {"idle_ns": step - sum(parts.values()), "exposed_wait_ns": wait, "hidden_ns": HIDDEN * transfer}
    os.write(1, f"known {json.dumps({'rank': rank, 'step_ns': step, 'parts': parts})}\n".encode())


threads.run(train)
