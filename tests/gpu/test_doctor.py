"""`rangeshim doctor` fails if another profiler has the GPU's counters, so this test runs by itself."""

import json


def test_doctor_finds_everything_and_makes_a_range(bench):
    checks = {each["name"]: each for each in json.loads(bench.rangeshim("doctor", "--format", "json").stdout)["checks"]}
    assert [checks[name]["status"] for name in ("library", "gpus", "ncu", "nccl", "range")] == ["ok"] * 5
    assert "libtorch_cuda.so" in checks["nccl"]["found"]
    assert "ncclDevKernel_ReduceScatter" in checks["range"]["found"]
