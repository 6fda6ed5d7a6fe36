"""What the jobs share: two real NCCL ranks, also on a machine with a single GPU."""

import ctypes
import datetime
import os
import sys
import time
from pathlib import Path


def device_for(rank, gpus):
    """The GPU of a rank. NCCL refuses two ranks on one GPU, unless it takes them for two hosts."""
    if gpus == 1:
        os.environ["NCCL_HOSTID"] = f"host-{rank}"
    return rank % gpus


def join():
    """Joins the job that torchrun has started. Returns this rank, and the number of ranks."""
    import torch  # Only here, since some jobs must run without it.

    rank = int(os.environ["RANK"])
    torch.cuda.set_device(device_for(rank, torch.cuda.device_count()))
    timeout = datetime.timedelta(seconds=int(os.environ.get("WATCHDOG_SECONDS", 600)))
    torch.distributed.init_process_group("nccl", timeout=timeout)
    return rank, torch.distributed.get_world_size()


def print_loss(rank, step, loss):
    """With every bit, and in one write, so that the lines of ranks do not mix."""
    os.write(1, f"loss rank={rank} step={step} {loss.item().hex()}\n".encode())


def mpi_rank():
    return int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"])


def from_rank_0(rank, make):
    """Bytes that rank 0 makes, passed through the working directory."""
    path = Path(f"from-rank-0-{os.environ.get('MEETING', os.getppid())}")
    if rank == 0:
        path.with_suffix(".partial").write_bytes(make())
        path.with_suffix(".partial").rename(path)
    while not path.exists():
        time.sleep(0.01)
    return path.read_bytes()


def open_nccl():
    """The NCCL that the tests were given, or the one from its wheel, or else the system's."""
    if chosen := os.environ.get("RANGESHIM_TEST_NCCL"):
        return ctypes.CDLL(chosen)
    wheels = (Path(folder, "nvidia/nccl/lib/libnccl.so.2") for folder in sys.path)
    return ctypes.CDLL(next((str(path) for path in wheels if path.exists()), "libnccl.so.2"))


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_byte * 128)]


def make_id(nccl):
    made = UniqueId()
    assert nccl.ncclGetUniqueId(ctypes.byref(made)) == 0
    return bytes(made)


def open_driver():
    """The initialised driver, and the number of GPUs."""
    driver, gpus = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    assert driver.cuInit(0) == 0 and driver.cuDeviceGetCount(ctypes.byref(gpus)) == 0
    return driver, gpus.value
