"""`rangeshim explain` on jobs with a process for each rank."""

import json

import pytest
from conftest import line, losses, torchrun

SLOWER_MS = 300
JOBS = [["llama.py", 12, "tp"], ["pipeline.py", 40], ["experts.py", 16]]


def explain(bench, job):
    done = bench.rangeshim("explain", "--format", "json", "--", *job)
    bench.rangeshim("report")
    return json.loads(done.stdout), done.stderr


@pytest.mark.parametrize("cause", [None, "host", "slow_kernels"])
@pytest.mark.parametrize("job", JOBS, ids=lambda job: job[0])
def test_the_slowed_rank_of_four_is_the_only_straggler(bench, job, cause):
    culprit = {None: 9, "host": 2, "slow_kernels": 1}[cause]
    report, _ = explain(bench, torchrun("slowed.py", cause or "host", culprit, SLOWER_MS, *job, ranks=4))
    assert [rank["rank"] for rank in report["step"]["ranks"]] == [0, 1, 2, 3]
    assert [(each["rank"], each["cause"]) for each in report["stragglers"]] == [(culprit, cause)] * bool(cause)
    assert {timing["late_rank"] for timing in report["timings"]} <= {None, culprit}


def test_losses_are_as_without_it(bench):
    job = torchrun("llama.py", 14)
    report, output = explain(bench, job)
    assert report["step"] and losses(output) == losses(bench.run(*job).stdout) != []


def test_the_calls_in_a_graph_are_told_apart(bench):
    report, _ = explain(bench, torchrun("graphed.py", 150))
    sites = {each["op"]: (each["per_step"], each["sites"][0]["line"]) for each in report["step"]["series"]}
    lines = {f"all{comment}": (1, line("graphed.py", comment)[1]) for comment in ["gather", "reduce"]}
    assert sites == lines and all(rank["compute_ns"] > 0 for rank in report["step"]["ranks"])


@pytest.mark.parametrize("queues", ["1", "8"])
def test_a_receive_that_needs_a_later_send_does_not_hang(bench, queues):
    job = ["env", f"CUDA_DEVICE_MAX_CONNECTIONS={queues}", *torchrun("posts_ahead.py", 300)]
    done = bench.rangeshim("explain", "--format", "json", "--", *job, timeout=40)
    assert len(losses(done.stderr)) == 600 and len(json.loads(done.stdout)["step"]["ranks"]) == 2
