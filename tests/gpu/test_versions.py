"""One range under ncu, one reading and one timed run. It is short enough to repeat for each version of NCCL."""

import json

from conftest import assert_measured

SCATTER = ["--select", "op=reduce_scatter,skip=2"]


def test_ncu_counters_and_timing(bench):
    (range_,) = bench.profile(*SCATTER)["ranges"]
    assert_measured(range_, "ReduceScatter")

    done = bench.rangeshim(
        "counters", *SCATTER, "--stop-after", "--format", "json", "--", *bench.endless_job, timeout=40
    )
    assert_measured(json.loads(done.stdout)["ranges"][0], "ReduceScatter")

    bench.rangeshim("run", "--time", "--", *bench.builtin_job)
    timings = bench.report()["timings"]
    assert sorted(row["op"] for row in timings) == ["allgather", "allreduce", "broadcast", "reducescatter"]
    assert all([rank["samples"] for rank in row["ranks"]] == [3, 3] for row in timings)
