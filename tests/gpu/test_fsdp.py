"""An unchanged FSDP job under torchrun."""

from conftest import JOBS, assert_holds, assert_measured, torchrun


def test_a_reduce_scatter_is_profiled_in_one_launch(bench):
    job = ["torchrun", "--nproc-per-node", "2", JOBS / "train.py"]
    printed = bench.rangeshim("ncu", "--select", "op=reduce_scatter,skip=2", "--", *job).stdout
    (range_,) = bench.report()["ranges"]
    assert range_["label"] == "reducescatter 1026KiB float32 comm=0 #2 rank=0"
    assert range_["passes"] == 1
    assert_measured(range_, "ncclDevKernel_ReduceScatter")
    for expected in (range_["label"], "ncclDevKernel_ReduceScatter", "smsp__inst_executed.sum", range_["ncu_report"]):
        assert expected in printed
    assert all(range_["label"] in str(row) for row in bench.read_with_ncu(range_["ncu_report"]))


def test_losses_are_the_same_bit_for_bit(bench):
    def losses(done):
        return sorted(line for line in done.stdout.splitlines() if line.startswith("loss "))

    plain = losses(bench.run(*torchrun("train.py")))
    select = ["--select", "op=reduce_scatter,skip=2,count=3", "--ranks", "all"]
    assert losses(bench.rangeshim("run", *select, "--", *torchrun("train.py"))) == plain
    assert len(plain) == 12
    ranges = bench.report()["ranges"]
    assert [range_["rank"] for range_ in ranges] == [0, 0, 0, 1, 1, 1]
    for range_ in ranges:
        assert_holds(range_, "ncclDevKernel_ReduceScatter")
