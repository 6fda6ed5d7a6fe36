"""Other launchers, graphs, kernels and the job's own markers, under the real ncu."""

import sys

from conftest import JOBS, assert_measured, mpirun, torchrun


def test_megatron_core_behind_a_bash_script(bench):
    (range_,) = bench.profile("--select", "op=allreduce,size=16KiB,skip=3", job=[JOBS / "pretrain.sh"])["ranges"]
    assert_measured(range_, "ncclDevKernel_AllReduce")


def test_mp_spawn_with_no_rank_variable(bench):
    result = bench.profile("--select", "op=allgather,skip=1", "--ranks", "1", job=[sys.executable, JOBS / "spawned.py"])
    assert [(rank["rank"], rank["rank_source"]) for rank in result["ranks"]] == [(1, "communicator")]
    assert_measured(result["ranges"][0], "ncclDevKernel_AllGather")


def test_mpirun_and_one_of_nccls_kernels_by_name(bench):
    select = "op=allgather,comm=1,skip=1;kernel=nccl*AllGather*,skip=2"
    result = bench.profile("--select", select, job=mpirun("with_ctypes.py"))
    assert result["ranks"][0]["rank_source"] in ("OMPI_COMM_WORLD_RANK", "PMI_RANK")
    assert [range_["opened_by"] for range_ in result["ranges"]] == ["call", "kernel"]
    for range_ in result["ranges"]:
        assert_measured(range_, "ncclDevKernel_AllGather")


def test_a_graph_replay_the_jobs_own_markers_and_a_non_blocking_communicator(bench):
    select = "op=allreduce,size=28000,skip=2,whole_graph;app;op=allreduce,size=20000,skip=1"
    job = torchrun("torch_clients.py", "graph", "own_markers", "non_blocking")
    ranges = bench.profile("--select", select, job=job)["ranges"]
    assert [(range_["opened_by"], range_["graph"]) for range_ in ranges] == [
        ("call", True),
        ("app", False),
        ("call", False),
    ]
    for range_ in ranges:
        assert_measured(range_, "ncclDevKernel_AllReduce")


def test_kernel_replay_keeps_nccl_and_the_jobs_own_markers_out(bench):
    job = torchrun("torch_clients.py", "own_markers", "triton_kernel")
    result = bench.profile("--replay", "kernel", "--select", "kernel=double*+*AllReduce*,count=3", job=job)
    assert [range_["label"] for range_ in result["ranges"]] == [f"kernel double_it #{n} rank=0" for n in range(3)]
    for range_ in result["ranges"]:
        assert_measured(range_, "double_it")
        assert range_["passes"] == 1
    assert {row["Kernel Name"] for row in bench.read_with_ncu(range_["ncu_report"])} == {"double_it"}
    assert any("held back" in warning for warning in result["warnings"])
