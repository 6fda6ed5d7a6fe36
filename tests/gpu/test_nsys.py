"""`rangeshim nsys` on FSDP2. It needs a whole Nsight Systems: one without its importer writes no report."""

import json
import sqlite3

from conftest import losses, torchrun


def test_the_window_holds_the_chosen_collectives_of_both_ranks_and_the_job_runs_on(bench):
    select = "op=reduce_scatter,skip=9,span=3"
    done = bench.rangeshim("nsys", "--select", select, "--format", "json", "--", *torchrun("train.py", 30), timeout=150)
    (report,) = json.loads(done.stdout)["nsys_reports"]
    assert len(losses(done.stderr)) == 60
    bench.run("nsys", "export", "--type", "sqlite", "--output", "window.sqlite", report)
    query = """select count(*) from CUPTI_ACTIVITY_KIND_KERNEL join StringIds on shortName = id
        where value like 'ncclDevKernel_ReduceScatter%' group by globalPid"""
    assert sqlite3.connect(bench.folder / "window.sqlite").execute(query).fetchall() == [(3,), (3,)]
