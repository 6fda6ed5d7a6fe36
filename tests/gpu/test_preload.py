"""The library by itself, under the user's own ncu line."""

import pytest

NCU = ["ncu", "--replay-mode", "app-range", "--target-processes", "all", "--clock-control", "none", "--nvtx"]


@pytest.mark.parametrize("source", ["variables", "policy file"])
def test_the_plain_preload_line(bench, source):
    select = "op=allreduce,skip=2"
    env = {"LD_PRELOAD": bench.rangeshim("lib-path").stdout.strip()}
    if source == "variables":
        env |= {"RANGESHIM_SELECT": select, "RANGESHIM_RANKS": "0"}
    else:
        bench.rangeshim("policy", "set", "job.policy", "--select", select)
        env |= {"RANGESHIM_POLICY": "job.policy"}
    metrics = ["--metrics", "dram__bytes_read.sum,smsp__inst_executed.sum"]
    done = bench.run(*NCU, *metrics, "--export", "own", *bench.builtin_job, env=env)
    assert "gave the right results" in done.stdout
    rows = bench.read_with_ncu("own.ncu-rep")
    (instructions,) = [row for row in rows if row["Metric Name"] == "smsp__inst_executed.sum"]
    assert "allreduce 32KiB float32 comm=0 #2 rank=0" in str(instructions)
    assert float(instructions["Metric Value"].replace(",", "")) > 0
