"""`rangeshim doctor` keeps off a GPU that another process uses, so these tests run by themselves."""

import json
import sys

import pytest
from conftest import Bench, processes_in

HOLD_EVERY_GPU = """
import ctypes, time
cuda, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
assert cuda.cuInit(0) == 0 and cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
for gpu in range(count.value):
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), gpu) == 0
print("holding", flush=True)
time.sleep(90)
"""


@pytest.fixture(scope="module")
def doctor(tmp_path_factory):
    """The checks by their names, and the facts about the machine, from one run that leaves no process behind."""
    bench = Bench(tmp_path_factory.mktemp("doctor"))
    result = json.loads(bench.rangeshim("doctor", "--format", "json", timeout=150).stdout)
    assert not processes_in(bench.folder)
    return {each["name"]: each for each in result["checks"]}, result["machine"]


def test_doctor_finds_everything_and_makes_a_range(doctor):
    checks, _ = doctor
    assert [checks[name]["status"] for name in ("library", "gpus", "ncu", "nccl", "range")] == ["ok"] * 5
    assert "libtorch_cuda.so" in checks["nccl"]["found"]
    assert "ncclDevKernel_ReduceScatter" in checks["range"]["found"]


def test_doctor_describes_the_machine_and_finds_its_gpus_free(doctor):
    checks, machine = doctor
    assert machine["cuda"] and machine["nccl"].startswith("2.")
    assert all(gpu["occupancy"] == "free" and not gpu["mig"] for gpu in machine["gpus"]), machine
    if any(gpu["nvlink_peers"] for gpu in machine["gpus"]):
        assert checks["nvlink"]["status"] == "ok", checks["nvlink"]
    else:
        assert checks["nvlink"]["status"] == "skipped"


def test_pcie_counts_what_an_all_gather_sends_through_the_host(doctor):
    check = doctor[0]["pcie"]
    assert check["status"] == "ok", check
    details = check["details"]
    assert details["transports"] == ["NET/Socket"] and details["had_gpus_alone"]
    assert len(details["comparisons"]) == 2 * len(details["gpus"])
    moved = (len(details["gpus"]) - 1) * details["bytes_per_rank"]
    assert all(each["measured"] >= 0.98 * moved for each in details["comparisons"])


def test_times_add_up_to_the_jobs_own_clock(doctor):
    check = doctor[0]["time"]
    assert check["status"] == "ok", check
    assert len(check["details"]["comparisons"]) == len(check["details"]["gpus"])


def test_doctor_keeps_off_a_gpu_that_is_in_use(bench):
    holder = bench.start(sys.executable, "-c", HOLD_EVERY_GPU)
    try:
        assert holder.stdout.readline() == "holding\n"
        checks = json.loads(bench.rangeshim("doctor", "--format", "json").stdout)["checks"]
    finally:
        holder.kill()
        holder.wait()
    with_a_job = [each for each in checks if each["name"] in ("range", "nvlink", "pcie", "time")]
    assert [each["status"] for each in with_a_job] == ["skipped"] * 4
    assert all("other processes use every GPU" in each["found"] for each in with_a_job)
