"""Several `rangeshim` processes around one job, on loopback."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor

from conftest import JOBS, assert_measured, mpirun, processes_in


def test_two_torchrun_agents_finish_several_passes(bench):
    def node(number):
        place = ["--nnodes", "2", "--node-rank", number, "--master-addr", "127.0.0.1", "--master-port", "29513"]
        flags = ["--select", "op=reduce_scatter,skip=2", "--ranks", "1", "--metrics", "default,cache", "--out", "run"]
        return bench.profile(*flags, job=["torchrun", *place, JOBS / "train.py"], timeout=110)

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(node, [0, 1])
    assert first == second
    (range_,) = first["ranges"]
    assert range_["rank"] == 1 and range_["passes"] >= 2
    assert_measured(range_, "ncclDevKernel_ReduceScatter")
    assert processes_in(bench.folder) == []


def test_as_each_task_of_mpirun(bench):
    launcher = mpirun("with_ctypes.py")[:-2]
    flags = ["--select", "op=allgather,comm=1,skip=1", "--ranks", "1", "--format", "json", "--out", "run"]
    job = ["env", "MEETING=tasks", sys.executable, JOBS / "with_ctypes.py"]
    (range_,) = json.loads(bench.run(*launcher, bench.binary, "ncu", *flags, "--", *job).stdout)["ranges"]
    assert range_["rank"] == 1
    assert_measured(range_, "ncclDevKernel_AllGather")
