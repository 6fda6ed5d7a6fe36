"""Two ranks in one process on one GPU, whose kernels run at the same time."""

import json
import statistics
import sys

import pytest
from conftest import JOBS, assert_holds, assert_measured, from_wheels, losses

SMALL, LARGE = 4 << 10, 64 << 20
WARM_UP = 5
every_form = pytest.mark.parametrize("form", ["group", "threads"])
every_size = pytest.mark.parametrize("size", [SMALL, LARGE])


def assert_each_rank_has_a_range_of_both_kernels(report, size):
    assert [(each["rank"], each["size"], each["calls"], each["launches"]) for each in report["ranges"]] == [
        (0, size, 1, 2),
        (1, size, 1, 2),
    ]
    for range_ in report["ranges"]:
        assert_measured(range_, "ncclDevKernel_AllReduce")
        assert "other_ranks" in range_["flags"]
    assert not [warning for warning in report["warnings"] if "was skipped" in warning or "stays open" in warning]


@every_form
@every_size
def test_ncu_profiles_each_rank(bench, overlapping, form, size):
    report = bench.profile("--select", "op=allreduce,skip=8", "--ranks", "all", job=[overlapping, form, size, 10])
    assert_each_rank_has_a_range_of_both_kernels(report, size)
    assert [range_["occurrence"] for range_ in report["ranges"]] == [8, 8]

    bench.rangeshim("run", "--time", "--", overlapping, form, size, 100)
    timed = bench.report()["timings"][0]["transfer_ns"]
    for range_ in report["ranges"]:
        print("own time:", form, size, range_["kernel_ns"], "against", timed, range_["flags"])
        if {"launched_apart", "waited"} & set(range_["flags"]):
            assert range_["kernel_ns"] is None and (form, size) != ("group", LARGE)
        else:
            assert range_["kernel_ns"] == pytest.approx(timed, rel=0.1)


@every_form
@every_size
def test_counters_reads_each_rank(bench, overlapping, form, size):
    flags = ["--select", "op=allreduce,skip=8", "--ranks", "all", "--metrics", "default,dram", "--format", "json"]
    done = bench.rangeshim("counters", *flags, "--", overlapping, form, size, 40)
    assert_each_rank_has_a_range_of_both_kernels(json.loads(done.stdout), size)


@every_form
@every_size
def test_list_and_status_see_both_ranks(bench, overlapping, form, size):
    (row,) = json.loads(bench.rangeshim("list", "--format", "json", "--", overlapping, form, size, 50).stdout)[
        "collectives"
    ]
    assert (row["op"], row["size"], row["calls"], row["ranks"]) == ("allreduce", size, WARM_UP + 50, [0, 1])
    status = json.loads(bench.rangeshim("status", "--format", "json").stdout)
    assert [group["ranks"] for group in status["ranks"]] == ["0-1"] and status["findings"] == []


@every_form
@every_size
@pytest.mark.parametrize("blocking", [[], ["nonblocking"]])
def test_every_call_of_both_ranks_is_timed(bench, overlapping, form, size, blocking):
    job = json.loads(bench.rangeshim("run", "--time", "--", overlapping, form, size, 400, *blocking).stdout)
    report = bench.report()
    (timing,) = report["timings"]
    assert (timing["size"], timing["calls"], report["warnings"]) == (size, 1, [])
    assert [(rank["rank"], rank["samples"]) for rank in timing["ranks"]] == [(0, WARM_UP + 399), (1, WARM_UP + 399)]
    print("bandwidth:", form, size, blocking, timing["transfer_ns"], job)
    # NCCL starts a thread for each non-blocking call, which can take the host longer than the GPU needs.
    if size == LARGE and not blocking:
        assert timing["busbw_gb_s"] == pytest.approx(size / job["total_us"] / 1000, rel=0.05)


def test_the_late_rank_is_named(bench, overlapping):
    bench.rangeshim("run", "--time", "--", overlapping, "threads", SMALL, 50, "late=500")
    assert bench.report()["timings"][0]["late_rank"] == 1


@every_form
@pytest.mark.parametrize("size", [SMALL, 1 << 20, 8 << 20, LARGE])
def test_times_agree_with_cupti(bench, overlapping, form, size):
    """In two launches, since CUPTI's tracing puts work of its own between the events."""
    job = json.loads(bench.run(overlapping, form, size, 400, f"cupti={from_wheels('*/lib/libcupti.so.*')}").stdout)
    bench.rangeshim("run", "--time", "--", overlapping, form, size, 400)
    ours, theirs = bench.report()["timings"][0]["transfer_ns"], statistics.median(map(min, *job["kernels_ns"]))
    print("against CUPTI:", form, size, ours, theirs)
    assert ours == pytest.approx(theirs, rel=0.05, abs=3000)


def test_the_built_in_job_can_overlap(bench, overlapping):
    job = [*bench.builtin_job, "--overlap"]
    (range_,) = bench.profile("--select", "op=reduce_scatter,skip=2", "--ranks", "1", job=job)["ranges"]
    assert (range_["rank"], range_["launches"]) == (1, 2)
    assert_measured(range_, "ncclDevKernel_ReduceScatter")


def test_fsdp_with_a_thread_for_each_rank(bench, overlapping):
    job = [sys.executable, JOBS / "overlapping_fsdp.py", 4]
    done = bench.rangeshim("run", "--select", "op=reduce_scatter,skip=4", "--ranks", "1", "--", *job)
    report = bench.report()
    assert len(losses(done.stdout)) == 8 and report["warnings"] == []
    assert [rank["rank"] for rank in report["ranks"]] == [0, 1]
    assert report["ranks"][0]["calls"] == report["ranks"][1]["calls"]
    (range_,) = report["ranges"]
    assert (range_["rank"], range_["occurrence"]) == (1, 4) and "other_ranks" in range_["flags"]
    assert_holds(range_, "ncclDevKernel_ReduceScatter")
