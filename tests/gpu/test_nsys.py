"""`rangeshim nsys` on FSDP2. It needs a whole Nsight Systems: one without its importer writes no report."""

import json
import os
import sqlite3

import pytest
from conftest import losses, torchrun


def window(bench, *flags):
    """The database of a window around three reduce-scatters, in a job that ran on to its end."""
    select = ["--select", "op=reduce_scatter,skip=9,span=3"]
    done = bench.rangeshim("nsys", *select, *flags, "--format", "json", "--", *torchrun("train.py", 30), timeout=150)
    (report,) = json.loads(done.stdout)["nsys_reports"]
    assert len(losses(done.stderr)) == 60
    bench.run("nsys", "export", "--type", "sqlite", "--output", "window.sqlite", report)
    return sqlite3.connect(bench.folder / "window.sqlite")


@pytest.mark.parametrize("marker", ["both", "nvtx"])
def test_the_window_holds_the_chosen_collectives_of_both_ranks_with_their_labels(bench, marker):
    database = window(bench, "--marker", marker)
    kernels = """select count(*) from CUPTI_ACTIVITY_KIND_KERNEL join StringIds on shortName = id
        where value like 'ncclDevKernel_ReduceScatter%' group by globalPid"""
    assert database.execute(kernels).fetchall() == [(3,), (3,)]
    labels = "select count(*) from NVTX_EVENTS where text like 'reducescatter % seq=%' group by text"
    assert database.execute(labels).fetchall() == [(2,), (2,), (2,)]


@pytest.mark.skipif(
    os.environ.get("RANGESHIM_TEST_GPU_METRICS") != "1",
    reason="sampling is reported to lock the GPU's clocks; set RANGESHIM_TEST_GPU_METRICS=1 to allow it",
)
def test_gpu_metrics_are_sampled_during_the_windows_kernels(bench):
    samples = """select count(*) from GPU_METRICS, CUPTI_ACTIVITY_KIND_KERNEL
        where timestamp between start and end and value > 0"""
    assert window(bench, "--gpu-metrics").execute(samples).fetchone()[0] > 0
