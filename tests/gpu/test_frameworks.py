"""Each way of reaching NCCL gets a range that holds the chosen kernel, by the journal."""

import pytest
from conftest import JOBS, Bench, assert_holds, mpirun, torchrun

# The client in torch_clients.py, its selector, the start of its label, and its kernel.
TORCH_CLIENTS = [
    ("fsdp1", "op=reduce_scatter,size=36KiB,skip=1", "reducescatter 36KiB", "ncclDevKernel_ReduceScatter"),
    ("fsdp2", "op=reduce_scatter,size=64KiB,skip=1", "reducescatter 64KiB", "ncclDevKernel_ReduceScatter"),
    ("ddp", "op=allreduce,size=100KiB,skip=1", "allreduce 100KiB", "ncclDevKernel_AllReduce"),
    ("batched", "op=recv,size=12000,skip=1", "recv 12000B", "ncclDevKernel_SendRecv"),
    ("non_blocking", "op=allreduce,size=20000,skip=1", "allreduce 20000B", "ncclDevKernel_AllReduce"),
    ("graph", "op=allreduce,size=28000,skip=2", "allreduce 28000B", "ncclDevKernel_AllReduce"),
    ("triton_kernel", "kernel=double*,skip=1", "kernel double_it", "double_it"),
    ("own_markers", "app", "app", "ncclDevKernel_AllReduce"),
]


@pytest.fixture(scope="module")
def torch_ranges(tmp_path_factory):
    """One launch serves them all, because PyTorch is slow to start."""
    clients, selectors, _, _ = zip(*TORCH_CLIENTS, strict=True)
    bench = Bench(tmp_path_factory.mktemp("torch"))
    return bench.ranges_of("--select", ";".join(selectors), job=torchrun("torch_clients.py", *clients))


@pytest.mark.parametrize(("label", "kernel"), [pytest.param(*row[2:], id=row[0]) for row in TORCH_CLIENTS])
def test_pytorch(torch_ranges, label, kernel):
    (range_,) = [each for each in torch_ranges if each["label"].startswith(label)]
    assert_holds(range_, kernel)
    assert range_["closed"] and not range_["notes"]


def test_accelerate_launch(bench):
    flags = ["--multi_gpu", "--num_processes", "2", "--main_process_port", "29512"]
    job = ["accelerate", "launch", *flags, JOBS / "accelerated.py"]
    (range_,) = bench.ranges_of("--select", "op=allreduce,size=100KiB,skip=1", job=job)
    assert_holds(range_, "ncclDevKernel_AllReduce")


@pytest.mark.parametrize(
    ("script", "op"), [("with_ctypes.py", "AllGather"), ("with_cupy.py", "AllReduce"), ("with_jax.py", "AllReduce")]
)
def test_clients_under_mpirun(bench, script, op):
    (range_,) = bench.ranges_of("--select", f"op={op},size=4KiB..,skip=1", "--ranks", "1", job=mpirun(script))
    assert range_["rank"] == 1
    assert_holds(range_, f"ncclDevKernel_{op}")
