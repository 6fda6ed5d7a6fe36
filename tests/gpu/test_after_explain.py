"""What works in a process after `explain` has had CUPTI there."""

import json
import os
import subprocess

import pytest
from conftest import assert_measured, torchrun
from windows import START_SECONDS, Job, OrderedJob

JOB = torchrun("profiles_on_request.py")


def assert_profiles_itself(bench, job):
    (bench.folder / "profile").touch()
    job.wait_until(lambda: job.output().count("profiled ") == 2, "both profiles")
    for line in job.output().splitlines():
        if line.startswith("profiled "):
            # Each of its three steps has 6 all-gathers and 3 reduce-scatters.
            assert json.loads(line.removeprefix("profiled ")) == {"AllGather": 18, "ReduceScatter": 9}
    before = len(job.losses())
    job.wait_until(lambda: len(job.losses()) > before + 4, "steps after the profile")


def test_explain_counters_and_torch_profiler_each_work_after_an_explain(bench):
    def report():
        line = [bench.binary, "report", "--format", "json", bench.folder / "run"]
        return json.loads(subprocess.run(line, capture_output=True, timeout=20, check=False).stdout or "{}")

    def has_answer(steps):
        found = report()
        is_over = not any("still" in warning for warning in found.get("warnings", []))
        return is_over and (step := found.get("step")) and step["steps"] == steps and len(step["ranks"]) == 2

    def explain(steps):
        bench.rangeshim("policy", "set", "job.policy", "--explain", "--steps", steps, "--for", "2s")
        job.wait_until(lambda: has_answer(steps), f"an answer over {steps} steps")
        assert all(rank["compute_ns"] > 0 for rank in report()["step"]["ranks"])

    def whole_readings():
        return [each for each in report().get("ranges", []) if not each["counters"]["missing"]]

    def count(readings):
        bench.rangeshim("policy", "set", "job.policy", "--select", "op=reduce_scatter", "--metrics", "default")
        job.wait_until(lambda: len(whole_readings()) == readings, "the counters")
        assert_measured(whole_readings()[-1], "ncclDevKernel_ReduceScatter")

    (bench.folder / "job.policy").touch()
    library = bench.rangeshim("lib-path").stdout.strip()
    with Job(
        bench, "job", JOB, {"LD_PRELOAD": library, "RANGESHIM_POLICY": "job.policy", "RANGESHIM_DIR": "run"}
    ) as job:
        job.wait_until(job.losses, "its first step", START_SECONDS)
        explain(3)
        explain(4)
        count(1)
        explain(5)
        count(2)
        assert_profiles_itself(bench, job)


def test_torch_profiler_gets_all_its_kernels_when_it_starts_inside_a_window(bench):
    with OrderedJob(bench, "run", JOB, 2) as job:
        job.await_start()
        job.open_window()
        job.await_tracing()
        assert_profiles_itself(bench, job)
        assert all("the job uses CUPTI itself" in trace["unavailable"] for trace in job.close_window())


@pytest.mark.skipif("RANGESHIM_TEST_CUPTI_13_0_48" not in os.environ, reason="it needs that CUPTI, named there")
def test_with_a_cupti_that_cannot_be_detached_the_answer_comes_from_timed_calls(bench):
    flags = ["--cupti", os.environ["RANGESHIM_TEST_CUPTI_13_0_48"], "--stop-after", "--for", "3s", "--format", "json"]
    report = json.loads(bench.rangeshim("explain", *flags, "--", *JOB).stdout)
    assert report["step"] is None and report["timings"] and report["next"]
    assert any("13.0 Update 1" in warning for warning in report["warnings"])
