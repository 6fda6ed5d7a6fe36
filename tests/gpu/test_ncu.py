"""`rangeshim ncu` and `rangeshim demo` on the built-in job."""

import pytest
from conftest import assert_holds, assert_measured, metric

THIRD_GATHER = ["--select", "op=allgather,skip=2"]


def test_the_demo_uses_the_gpu(bench):
    printed = bench.rangeshim("demo").stdout
    assert "reducescatter 32KiB float32 comm=0 #2 rank=0" in printed
    assert "stand-ins" not in printed
    assert_measured(bench.report()["ranges"][0], "ncclDevKernel_ReduceScatter")


def test_metrics_that_take_several_passes(bench):
    metrics = "smsp__inst_executed.sum,dram__bytes_read.sum,sm__throughput.avg.pct_of_peak_sustained_elapsed"
    (range_,) = bench.profile("--select", "op=reduce_scatter,skip=2", "--metrics", metrics)["ranges"]
    assert range_["passes"] > 1
    assert_measured(range_, "ncclDevKernel_ReduceScatter")
    assert all(range_["label"] in str(row) for row in bench.read_with_ncu(range_["ncu_report"]))


@pytest.mark.parametrize("marker", ["nvtx", "profiler"])
def test_one_marker_alone(bench, marker):
    (range_,) = bench.profile(*THIRD_GATHER, "--marker", marker)["ranges"]
    assert_measured(range_, "ncclDevKernel_AllGather")


@pytest.mark.parametrize(("ranks", "expected"), [("1", [1]), ("all", [0, 1])])
def test_other_ranks(bench, ranks, expected):
    ranges = bench.profile(*THIRD_GATHER, "--ranks", ranks)["ranges"]
    assert [range_["rank"] for range_ in ranges] == expected
    for range_ in ranges:
        assert_measured(range_, "ncclDevKernel_AllGather")


def test_a_grouped_collective(bench):
    (range_,) = bench.profile("--select", "op=broadcast,skip=2")["ranges"]
    assert (range_["grouped"], range_["calls"]) == (True, 2)
    assert_measured(range_, "ncclDevKernel_")


def test_a_span_and_a_second_range_with_the_job_run_to_its_end(bench):
    select = "op=allgather+reduce_scatter,skip=2,span=2;op=allgather,skip=3"
    span, single = bench.profile("--select", select, "--to-end")["ranges"]
    assert_measured(span, "ncclDevKernel_AllGather")
    assert_holds(span, "ncclDevKernel_ReduceScatter")
    assert_measured(single, "ncclDevKernel_AllGather")


def test_every_preset_is_accepted_and_what_the_gpu_lacks_is_dropped(bench):
    result = bench.profile(*THIRD_GATHER, "--metrics", "dram,pcie,nvlink,cache,stalls", timeout=180)
    (range_,) = result["ranges"]
    for name in ("dram__bytes_read.sum", "pcie__read_bytes.sum", "lts__t_bytes.sum", "smsp__warps_active.sum"):
        assert metric(range_, name) > 0
    collected = any(each["name"] == "nvltx__bytes.sum" for each in range_["metrics"])
    assert collected != any("nvltx__bytes.sum" in warning for warning in result["warnings"])


def test_a_section_of_ncu(bench):
    (range_,) = bench.profile(*THIRD_GATHER, "--metrics", "SchedulerStats")["ranges"]
    assert metric(range_, "smsp__warps_active.avg.per_cycle_active") > 0


def test_an_unknown_metric_is_refused_before_the_launch(bench):
    done = bench.rangeshim("ncu", *THIRD_GATHER, "--metrics", "dram__byte_read.sum", "--", *bench.builtin_job, status=1)
    assert "did you mean `dram__bytes_read.sum`?" in done.stderr
    assert not (bench.folder / "rangeshim-runs").exists()


def test_a_selector_that_matches_nothing_fails(bench):
    result = bench.profile("--select", "op=send", status=1)
    assert result["ranges"] == []
    assert any("matched nothing on rank 0: it ran all" in error for error in result["errors"])
