"""CUPTI is attached and detached thousands of times, with no crash, no hang and no changed loss.

A window counts once for each process that has recorded a kernel in it. RANGESHIM_TEST_OLD_CUPTIS names other copies of
CUPTI to soak, with colons between them.
"""

import collections
import os
import time

import pytest
from conftest import torchrun
from windows import START_SECONDS, Job, LeaderlessJob

ENDLESS = 10**6
OLD_CUPTIS = [path for path in os.environ.get("RANGESHIM_TEST_OLD_CUPTIS", "").split(":") if path]


def soak(bench, command, ranks, wanted, env=None):
    # The same job runs beside it without the library, for the losses.
    with Job(bench, "plain", command) as plain, LeaderlessJob(bench, "soaked", command, ranks, env) as job:
        job.await_start()
        outcomes = collections.Counter()
        while outcomes["traced"] < wanted:
            job.open_window()
            job.await_tracing()
            time.sleep(0.05)
            for trace in job.close_window():
                has_kernels = any(name is not None for name, *_ in trace["work"])
                outcomes[trace["unavailable"] or ("traced" if has_kernels else "no kernel")] += 1
            assert set(outcomes) <= {"traced", "no kernel"} and outcomes["no kernel"] < wanted, outcomes
        during = job.losses()
        job.wait_until(lambda: len(job.losses()) >= len(during) + 2 * ranks, "steps after the last window")
        soaked = job.losses()
        steps = {line.rsplit(" ", 1)[0] for line in soaked}
        plain.wait_until(
            lambda: steps <= {line.rsplit(" ", 1)[0] for line in plain.losses()}, "its steps", START_SECONDS
        )
        print(f"{dict(outcomes)} in {job.number} windows; {len(soaked)} losses compared")
        assert soaked <= plain.losses()
        assert "rangeshim[" not in job.output()


def test_a_llama_under_tensor_parallelism_and_fsdp(bench):
    soak(bench, torchrun("llama.py", ENDLESS, "tp", "bf16", ranks=4), 4, 1400)


def test_graphs_with_nccl_beside_a_thread_that_copies(bench):
    soak(bench, torchrun("graphed.py", ENDLESS, "busy"), 2, 300)


@pytest.mark.parametrize("cupti", OLD_CUPTIS)
@pytest.mark.parametrize("job", ["llama.py tp bf16", "graphed.py busy"])
def test_an_older_cupti(bench, job, cupti):
    script, *options = job.split()
    ranks = 4 if "tp" in options else 2
    soak(bench, torchrun(script, ENDLESS, *options, ranks=ranks), ranks, 200, {"RANGESHIM_CUPTI": cupti})
