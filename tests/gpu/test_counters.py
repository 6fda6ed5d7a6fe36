"""`rangeshim counters` with the real CUPTI, and a job that is armed while it runs."""

import json
import subprocess
import time

from conftest import assert_measured, end, losses, metric, torchrun

SCATTER = ["--select", "op=reduce_scatter,skip=2"]


def test_both_ranks_with_dram_and_pcie_in_one_launch(bench):
    flags = [*SCATTER, "--ranks", "all", "--metrics", "default,dram", "--stop-after", "--format", "json"]
    report = json.loads(bench.rangeshim("counters", *flags, "--", *bench.endless_job, timeout=40).stdout)
    assert [range_["rank"] for range_ in report["ranges"]] == [0, 1]
    assert len(report["ranks"]) == 2
    for range_ in report["ranges"]:
        assert_measured(range_, "ncclDevKernel_ReduceScatter")
        assert metric(range_, "pcie__write_bytes.sum") > 0
        assert metric(range_, "dram__bytes_read.sum") >= 0
        assert all(time_ns > 0 for time_ns in range_["counters"]["pass_times_ns"])


def test_fsdp_gives_many_passes_in_one_launch_and_the_same_losses(bench):
    job = torchrun("train.py", "10")
    plain = losses(bench.run(*job).stdout)
    done = bench.rangeshim("counters", *SCATTER, "--metrics", "full", "--format", "json", "--", *job)
    assert len(plain) == 20 and losses(done.stderr) == plain
    (range_,) = json.loads(done.stdout)["ranges"]
    assert range_["passes"] >= 8 and "site-packages" in range_["counters"]["cupti"]
    assert_measured(range_, "ncclDevKernel_ReduceScatter")


def test_a_running_job_is_armed_twice(bench):
    def results(count):
        deadline = time.monotonic() + 20
        while time.monotonic() < deadline:
            line = [bench.binary, "report", "--format", "json", bench.folder / "run"]
            report = json.loads(subprocess.run(line, capture_output=True, timeout=20, check=False).stdout or "{}")
            whole = [each for each in report.get("ranges", []) if not each["counters"]["missing"]]
            if len(report.get("ranks", [])) == 2 and len(whole) == count:
                return whole
            time.sleep(0.2)
        raise AssertionError(report)

    preload = f"LD_PRELOAD={bench.rangeshim('lib-path').stdout.strip()}"
    job = bench.start("env", preload, "RANGESHIM_POLICY=job.policy", "RANGESHIM_DIR=run", *bench.endless_job)
    try:
        results(0)
        bench.rangeshim("policy", "set", "job.policy", *SCATTER, "--metrics", "default")
        results(1)
        bench.rangeshim("policy", "set", "job.policy", "--select", "op=allgather,count=2", "--metrics", "default,cache")
        first, second, third = results(3)
        assert job.poll() is None
    finally:
        print(end(job))
    assert_measured(first, "ncclDevKernel_ReduceScatter")
    for later in (second, third):
        assert_measured(later, "ncclDevKernel_AllGather")
        assert metric(later, "l1tex__t_bytes.sum") > 0
    assert first["counters"]["request"] != second["counters"]["request"]
