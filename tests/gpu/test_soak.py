"""CUPTI is attached and detached thousands of times, with no crash, no hang and no changed loss.

A window counts once for each process that has recorded a kernel in it. RANGESHIM_TEST_OLD_CUPTIS names other copies of
CUPTI to soak, with colons between them.
"""

import os
import time

import pytest
from conftest import torchrun
from windows import START_SECONDS, Job, OrderedJob

OLD_CUPTIS = [path for path in os.environ.get("RANGESHIM_TEST_OLD_CUPTIS", "").split(":") if path]
# Each job's command, and its number of ranks.
JOBS = {"llama": (torchrun("bf16_llama.py", ranks=4), 4), "graphs": (torchrun("graphed.py", 10**6, "busy"), 2)}
# The losses of each job's longest run without the library so far.
PLAIN_LOSSES = {name: set() for name in JOBS}


def losses_through_windows(bench, name, wanted, env):
    command, ranks = JOBS[name]
    with OrderedJob(bench, "soaked", command, ranks, env) as job:
        job.await_start()
        began, traced, empty = time.monotonic(), 0, 0
        while traced < wanted:
            job.open_window()
            job.await_tracing()
            time.sleep(0.03)
            for trace in job.close_window():
                assert trace["unavailable"] is None
                has_kernels = any(kernel is not None for kernel, *_ in trace["work_kinds"])
                traced, empty = traced + has_kernels, empty + (not has_kernels)
            assert empty < wanted
            if job.number % 25 == 0 or traced >= wanted:
                print(f"{traced} windows with kernels and {empty} without, in {time.monotonic() - began:.0f} s")
        during = len(job.losses())
        job.wait_until(lambda: len(job.losses()) >= during + 2 * ranks, "steps after the last window")
        assert "rangeshim[" not in job.output()
        return job.losses()


def add_plain_losses(bench, name, count):
    with Job(bench, "plain", JOBS[name][0]) as plain:
        plain.wait_until(lambda: len(plain.losses()) >= count, "as many steps", START_SECONDS + count)
        PLAIN_LOSSES[name] = plain.losses()


def soak(bench, name, wanted, env=None):
    soaked = losses_through_windows(bench, name, wanted, env)
    # Ranks are never more than a few steps apart.
    enough = len(soaked) + 4 * JOBS[name][1]
    if len(PLAIN_LOSSES[name]) < enough:
        add_plain_losses(bench, name, enough)
    assert soaked <= PLAIN_LOSSES[name]
    print(f"{len(soaked)} losses are as without the library")


def test_a_llama_under_tensor_parallelism_and_fsdp(bench):
    soak(bench, "llama", 1400)


def test_graphs_with_nccl_beside_a_thread_that_copies(bench):
    soak(bench, "graphs", 200)


@pytest.mark.parametrize("cupti", OLD_CUPTIS)
@pytest.mark.parametrize("name", JOBS)
def test_an_older_cupti(bench, name, cupti):
    soak(bench, name, 200, {"RANGESHIM_CUPTI": cupti})
