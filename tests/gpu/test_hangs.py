"""The stall guard and `status` name the one rank at fault in real jobs."""

import json

import pytest
from conftest import line, processes_in, torchrun


def diagnosis(bench, job, status):
    bench.rangeshim("run", "--stall-timeout", "8s", "--", *job, status=status, timeout=100)
    assert processes_in(bench.folder) == []
    return json.loads(bench.rangeshim("status", "--format", "json").stdout)


def assert_is_at(found, rank, script, comment):
    frames = [frame for stack in found["stacks"] if rank in stack["ranks"] for frame in stack["frames"]]
    assert any(frame.endswith("/{}:{})".format(*line(script, comment))) for frame in frames), frames


@pytest.mark.parametrize("fault", ["sleeps", "dies", "calls"])
@pytest.mark.parametrize(
    "job", [["llama.py", 99, "tp"], ["pipeline.py", 99], ["experts.py", 99]], ids=lambda job: job[0]
)
def test_one_rank_of_four_goes_wrong(bench, job, fault):
    found = diagnosis(bench, torchrun("faulty.py", fault, 2, *job, ranks=4), status=1 if fault == "dies" else 124)
    assert [verdict["culprits"] for verdict in found["verdicts"]] == [[2]], found["findings"]
    if fault != "dies":
        assert_is_at(found, 2, "faulty.py", fault)


def test_the_watchdogs_victim_is_not_blamed(bench):
    """PyTorch aborts a rank that has waited too long, and torchrun then ends the rest."""
    job = torchrun("faulty.py", "sleeps", 2, "experts.py", 99, ranks=4)
    impatient = {"WATCHDOG_SECONDS": "12", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500"}
    bench.rangeshim("run", "--", *job, env=impatient, status=1)
    found = json.loads(bench.rangeshim("status", "--format", "json").stdout)
    assert [verdict["culprits"] for verdict in found["verdicts"]] == [[2]], found["findings"]


def test_a_crossed_send_and_receive(bench):
    found = diagnosis(bench, torchrun("crossed.py"), status=124)
    assert [(verdict["kind"], verdict["culprits"]) for verdict in found["verdicts"]] == [("cycle", [1])]
    assert_is_at(found, 1, "crossed.py", "waits")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("graph", "every CUDA graph that has captured"),
        ("gloo", "waiting for other ranks on the CPU"),
        ("extra_barrier", "The odd one out is rank 1"),
    ],
)
def test_ranks_that_wait_outside_launches_or_have_finished_are_not_blamed(bench, fault, words):
    found = diagnosis(bench, torchrun("unseen_hangs.py", fault, ranks=3), status=124)
    assert [verdict["culprits"] for verdict in found["verdicts"]] == [[1]], found["findings"]
    assert words in found["verdicts"][0]["text"]
    assert_is_at(found, 1, "unseen_hangs.py", fault)


def test_a_non_blocking_init_that_one_rank_never_joins(bench):
    found = diagnosis(bench, torchrun("unseen_hangs.py", "never_joins", ranks=3), status=124)
    assert [(it["kind"], it["culprits"], it["waiting"]) for it in found["verdicts"]] == [("joining", [1], [0, 2])]
    assert_is_at(found, 1, "unseen_hangs.py", "never_joins")


def test_a_gpu_that_works_through_its_queue_is_not_ended(bench):
    done = bench.rangeshim("run", "--stall-timeout", "4s", "--", *torchrun("unseen_hangs.py", "queue"))
    assert int(done.stdout.split("waited ")[1].split()[0]) > 8
    assert "progressed" not in done.stderr
