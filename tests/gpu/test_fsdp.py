"""An unchanged FSDP job under torchrun."""

import json

from conftest import JOBS, assert_holds, assert_measured, losses, torchrun


def test_a_reduce_scatter_is_profiled_in_one_launch(bench):
    job = ["torchrun", "--nproc-per-node", "2", JOBS / "train.py"]
    printed = bench.rangeshim("ncu", "--select", "op=reduce_scatter,skip=2", "--", *job).stdout
    (range_,) = bench.report()["ranges"]
    assert range_["label"] == "reducescatter 1026KiB float32 comm=0 #2 rank=0"
    assert range_["passes"] == 1
    assert 0 < range_["kernel_ns"] < range_["range_ns"] and range_["rates"]
    assert_measured(range_, "ncclDevKernel_ReduceScatter")
    for expected in (range_["label"], "ncclDevKernel_ReduceScatter", "smsp__inst_executed.sum", range_["ncu_report"]):
        assert expected in printed
    assert all(range_["label"] in str(row) for row in bench.read_with_ncu(range_["ncu_report"]))


def test_losses_are_the_same_bit_for_bit(bench):
    plain = losses(bench.run(*torchrun("train.py")).stdout)
    select = ["--select", "op=reduce_scatter,skip=2,count=3", "--ranks", "all"]
    assert losses(bench.rangeshim("run", *select, "--", *torchrun("train.py")).stdout) == plain
    assert len(plain) == 12
    ranges = bench.report()["ranges"]
    assert [range_["rank"] for range_ in ranges] == [0, 0, 0, 1, 1, 1]
    for range_ in ranges:
        assert_holds(range_, "ncclDevKernel_ReduceScatter")


def test_list_finds_the_step_and_its_selectors_pick_their_rows(bench):
    done = bench.rangeshim("list", "--format", "json", "--settle", "1s", "--", *torchrun("train.py", "1000000"))
    rows = json.loads(done.stdout)["collectives"]
    assert [(row["op"], row["per_step"], row["ranks"]) for row in rows] == [
        ("allgather", 6, [0, 1]),
        ("reducescatter", 3, [0, 1]),
    ]
    ranges = bench.ranges_of("--select", ";".join(row["selector"] for row in rows), job=torchrun("train.py"))
    assert [(each["op"], each["size"]) for each in ranges] == [(row["op"], row["size"]) for row in rows]


def test_ncu_needs_no_flag(bench):
    (range_,) = bench.profile(job=torchrun("train.py"), timeout=120)["ranges"]
    assert_measured(range_, "ncclDevKernel_AllGather")
