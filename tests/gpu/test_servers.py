"""`explain` on transformers' continuous batching, with CUDA graphs on. Run this file alone: it needs the whole GPU.

The server's own clock says how many steps of each kind it made, and how long they took.
"""

import collections
import json
import statistics
from pathlib import Path

import pytest
from conftest import Bench, line, torchrun
from windows import Job

SCRIPT = "planted/hf_server.py"
SERVING_SECONDS, DELAY_NS, SHORTEST_IDLE_NS = 10, 30e6, 20e6
# A step's four all-reduces of 128 floats for each token, and its all-gather of 512 logits for each.
BYTES_OF_A_TOKEN = 4 * (4 * 128 + 512)
# The median of fewer steps is chance, since the ranks take turns on the GPU.
FEWEST_FOR_A_MEDIAN = 10
CASES = [("none", "graphed"), ("none", "eager"), ("host", "eager"), ("output", "graphed"), ("kernel", "graphed")]


@pytest.fixture(scope="module")
def servers(request, tmp_path_factory):
    """Starts the servers of all chosen cases. Each imports its framework, and then waits for its turn on the GPU."""
    started = {}
    for case in (item.callspec.params["case"] for item in request.session.items if item.module is request.module):
        bench = Bench(tmp_path_factory.mktemp("-".join(case), numbered=False))
        job = torchrun(SCRIPT, *case, SERVING_SECONDS)
        started[case] = bench, Job(bench, "job", [bench.binary, "explain", "--out", "run", "--", *job])
    yield started
    for _, job in started.values():
        job.__exit__()


def own_clock(bench, fault):
    """The times of the steps after start-up, by the name of their phase, and the time without requests."""
    steps = [json.loads(text) for text in (bench.folder / "clock").read_text().splitlines()]
    first_replay = next(at for at, step in enumerate(steps) if step["kind"].startswith("graph"))
    steps = steps[1 + max(at for at in range(first_replay) if steps[at]["kind"] == "capture") :]
    times, idle_ns, previous_end = collections.defaultdict(list), 0, steps[0]["began_ns"]
    for step in steps:
        start, end = step["began_ns"], step["began_ns"] + step["time_ns"]
        # After a gap, rank 0 waits for up to 100 ms until rank 1 polls again. The step begins once both have the
        # requests. With the fault `output`, rank 1 has spent the first part of that gap at work.
        if start - previous_end > SHORTEST_IDLE_NS:
            start = step["agreed_ns"] - (DELAY_NS if fault == "output" else 0)
            idle_ns += start - previous_end
        previous_end = end
        is_graph = step["kind"].startswith("graph")
        name = f"graph of {step['tokens'] * BYTES_OF_A_TOKEN // 1024}KiB" if is_graph else step["kind"]
        times[name].append(end - start)
    times.pop("capture", None)
    return times, idle_ns


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_phases_agree_with_the_servers_own_clock_and_only_a_late_rank_is_blamed(servers, case):
    bench, job = servers[case]
    fault = case[0]
    (bench.folder / "go").touch()
    assert job.process.wait(120) == 0, job.output()[-6000:]
    bench.rangeshim("report", "run")
    report = bench.report("run")

    times, idle_ns = own_clock(bench, fault)
    phases = {phase["name"]: phase for phase in report["phases"] if phase["name"] != "capturing graphs"}
    assert phases.keys() == times.keys() and len(times) >= 2
    for name, own in times.items():
        phase, median = phases[name], statistics.median(own)
        print(f"{case} {name}: {phase['count']} steps of {phase['time_ns']} ns; by its clock {len(own)} of {median} ns")
        assert phase["count"] == pytest.approx(len(own), rel=0.1)
        assert len(own) < FEWEST_FOR_A_MEDIAN or phase["time_ns"] == pytest.approx(median, rel=0.1)
    print(f"{case} idle: {report['idle']['time_ns']} ns; by its clock {idle_ns} ns")
    assert report["idle"]["time_ns"] == pytest.approx(idle_ns, rel=0.1)
    assert all(series["sites"] for series in report["step"]["series"])

    shares = collections.Counter()
    for cause in report["causes"]:
        shares[cause["kind"]] += cause["share"]
    assert (report["pauses"], report["stragglers_unknown"], shares["imbalance"]) == ([], None, 0)
    assert shares["host"] < 0.3
    if fault == "none":
        assert report["stragglers"] == []
        return
    (straggler,) = report["stragglers"]
    print(f"{case} straggler: {straggler}")
    assert straggler["rank"] == 1 and straggler["cost_ns"] == pytest.approx(DELAY_NS, rel=0.2)
    if fault == "kernel":
        assert "--select kernel=spin_kernel,skip=2 --ranks 1 " in report["next"]
    else:
        site = report["causes"][0]["sites"][0]
        assert (f"planted/{Path(site['file']).name}", site["line"]) == line(SCRIPT, fault)
