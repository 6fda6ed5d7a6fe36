"""`rangeshim explain` on ranks whose kernels run at the same time, so that their times mean something."""

import collections
import itertools
import json
import statistics
import sys

import pytest
from conftest import JOBS

# `explain` counts a copy that is shorter than this as idle time.
BRIEF_COPY_NS = 10_000

pytestmark = pytest.mark.usefixtures("overlapping")


def explain(bench, *job):
    done = bench.rangeshim("explain", "--format", "json", "--", sys.executable, JOBS / job[0], *job[1:])
    bench.rangeshim("report")
    return json.loads(done.stdout), done.stderr


def printed(output, word):
    return [json.loads(line.removeprefix(word)) for line in output.splitlines() if line.startswith(word)]


@pytest.mark.parametrize(("hidden", "late"), [(0, 1), (2, 1), (4, 1), (0, 2)])
def test_each_part_is_near_its_known_value(bench, hidden, late):
    report, output = explain(bench, "hidden.py", hidden, late)
    for known in sorted(printed(output, "known "), key=lambda known: known["rank"]):
        ours = report["step"]["ranks"][known["rank"]]
        errors = {part: round(100 * (ours[part] - time) / known["step_ns"], 2) for part, time in known["parts"].items()}
        print("percent of the step:", hidden, late, errors)
        assert max(map(abs, errors.values())) <= 3
    assert len(printed(output, "known ")) == 2
    assert [(each["rank"], each["cause"]) for each in report["stragglers"]] == [(1, "slow_kernels")] * (late > 1)


def covered(events, start, end):
    """For how long between `start` and `end` one of `events` was under way."""
    total, reached = 0, start
    for first, last in sorted((event["ts"], min(event["ts"] + event["dur"], end)) for event in events):
        total += max(0, last - max(first, reached))
        reached = max(reached, last)
    return total


def steps_in_trace(file, per_step):
    """The parts of each step of each thread in a trace of torch.profiler's, in nanoseconds."""
    events = json.loads(file.read_text())["traceEvents"]
    calls = [event for event in events if event.get("cat") in ("cuda_runtime", "cuda_driver")]
    threads = {call["args"]["correlation"]: call["tid"] for call in calls}
    work = collections.defaultdict(list)
    for event in events:
        is_a_copy = event.get("cat") in ("gpu_memcpy", "gpu_memset")
        if event.get("cat") == "kernel" or (is_a_copy and 1000 * event["dur"] >= BRIEF_COPY_NS):
            work[threads[event["args"]["correlation"]]].append(event)
    for own in work.values():
        nccl = sorted((it for it in own if it["name"].startswith("nccl")), key=lambda it: it["args"]["correlation"])
        compute = [it for it in own if it["cat"] == "kernel" and it not in nccl]
        for start, end in itertools.pairwise(it["ts"] + it["dur"] for it in nccl[2 * per_step - 1 :: per_step]):
            alone, both, busy = (covered(some, start, end) for some in (compute, compute + nccl, own))
            parts = {"compute": alone, "exposed": both - alone, "copies": busy - both, "idle": end - start - busy}
            parts["hidden"] = covered(nccl, start, end) - parts["exposed"]
            yield {f"{name}_ns": 1000 * time for name, time in parts.items()}


def test_fsdp_agrees_with_torch_profiler_which_works_afterwards(bench):
    step = explain(bench, "overlapping_fsdp.py", 250, "trace.json")[0]["step"]
    theirs = list(steps_in_trace(bench.folder / "trace.json", sum(series["per_step"] for series in step["series"])))
    assert len(theirs) >= 16
    for part in theirs[0]:
        times, ours = [each[part] for each in theirs], statistics.mean(rank[part] for rank in step["ranks"])
        print("against torch.profiler:", part, ours, "in", min(times), statistics.median(times), max(times))
        assert abs(ours - statistics.median(times)) <= max(times) - min(times)
