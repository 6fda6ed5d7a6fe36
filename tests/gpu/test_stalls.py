"""A hang under the real ncu ends in a diagnosis, and leaves no process."""

import time

from conftest import processes_in, torchrun


def test_a_rank_that_skips_a_collective(bench):
    job = torchrun("skips_one.py")
    done = bench.rangeshim("ncu", "--select", "op=send", "--stall-timeout", "25s", "--", *job, status=1)
    assert "Missing: rank 1 is running outside NCCL, and never came to allreduce 1KiB" in done.stderr
    waited = time.time() - (bench.folder / "stuck").stat().st_mtime
    print(f"ended {waited:.1f} s after the hang began")
    assert waited < 25 + 10
    assert processes_in(bench.folder) == []


def test_a_child_that_is_stuck_before_nccl_starts(bench):
    job = ["bash", "-c", "sleep 987; true"]
    done = bench.rangeshim("ncu", "--select", "op=send", "--stall-timeout", "3s", "--", *job, status=1)
    assert "sleep 987 (waits" in done.stderr
    assert processes_in(bench.folder) == []
