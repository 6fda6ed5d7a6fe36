"""A range around one node of a CUDA graph, with the real driver and profilers."""

import json
import shutil
import statistics
import subprocess
from pathlib import Path

import pytest
from conftest import JOBS, Bench, assert_holds, line, losses, metric, torchrun

INSTRUCTIONS = "smsp__inst_executed.sum"
CALLS_A_STEP = 3
FEW_STEPS = (8, 8, 8)
MANY_STEPS = (8, 203, 203)


def middle_calls(steps, count):
    """For each way of graph_nodes.py, a selector of the middle call of its steps, from the fourth step on."""
    firsts = [CALLS_A_STEP * (sum(steps[:way]) + 3) + 1 for way in range(len(steps))]
    return [f"op=reduce_scatter,skip={first},every={CALLS_A_STEP},count={count}" for first in firsts]


def job_of(steps):
    return torchrun("graph_nodes.py", *steps)


@pytest.fixture(scope="module")
def plain_results(tmp_path_factory):
    output = Bench(tmp_path_factory.mktemp("plain")).run(*job_of(MANY_STEPS), timeout=100).stdout
    assert len(losses(output)) == 2 * sum(MANY_STEPS)
    return losses(output)


def assert_same_as_without_a_graph(ranges, count):
    ranges = sorted(ranges, key=lambda range_: range_["occurrence"])
    assert [range_["in_graph"] for range_ in ranges] == [False] * count + [True] * 2 * count
    for range_ in ranges:
        assert_holds(range_, "ncclDevKernel_ReduceScatter")
        assert (range_["calls"], range_["launches"], range_["graph"]) == (1, 1, False)
        assert range_["label"].split("#")[0] == ranges[0]["label"].split("#")[0]
    counts = [metric(range_, INSTRUCTIONS) for range_ in ranges]
    print("instructions:", counts, "kernel times:", [range_["kernel_ns"] for range_ in ranges])
    eager, captured, compiled = (statistics.median(counts[at : at + count]) for at in range(0, len(counts), count))
    assert captured == pytest.approx(eager, rel=0.02) and compiled == pytest.approx(eager, rel=0.02)
    (site,) = ranges[count]["sites"]
    assert (Path(site["file"]).name, site["line"]) == line("graph_nodes.py", "scatter")


def test_results_are_the_same_after_200_replays_in_pieces_and_the_group_still_ends(bench, plain_results):
    select = ";".join(middle_calls(MANY_STEPS, 200)[1:])
    done = bench.rangeshim("run", "--select", select, "--ranks", "all", "--", *job_of(MANY_STEPS), timeout=120)
    assert losses(done.stdout) == plain_results and done.stdout.count("ended rank=") == 2
    assert "whole CUDA graph" not in done.stderr and "was skipped" not in done.stderr
    report = bench.report()
    assert [rank["ranges"] for rank in report["ranks"]] == [400, 400]
    assert all(range_["in_graph"] and range_["launches"] == 1 for range_ in report["ranges"])


def test_counters_of_a_node_are_those_of_the_call_without_a_graph(bench, plain_results):
    flags = ["--select", ";".join(middle_calls(FEW_STEPS, 3)), "--metrics", INSTRUCTIONS, "--format", "json"]
    done = bench.rangeshim("counters", *flags, "--", *job_of(FEW_STEPS))
    assert_same_as_without_a_graph(json.loads(done.stdout)["ranges"], 3)
    results = losses(done.stderr)
    assert len(results) == 2 * sum(FEW_STEPS) and set(results) <= set(plain_results)
    assert done.stderr.count("ended rank=") == 2


def test_ncu_counts_a_node_as_it_does_the_call_without_a_graph(bench):
    select = ";".join(middle_calls(FEW_STEPS, 3))
    assert_same_as_without_a_graph(bench.profile("--select", select, job=job_of(FEW_STEPS), timeout=100)["ranges"], 3)


def test_each_gives_every_call_of_a_graph_its_row(bench):
    flags = ["--each", "--metrics", INSTRUCTIONS, "--stop-after", "--format", "json"]
    ranges = json.loads(bench.rangeshim("counters", *flags, "--", *torchrun("graphed.py", 100)).stdout)["ranges"]
    rows = sorted((each["op"], each["launches"], each["counters"]["per_step"], each["in_graph"]) for each in ranges)
    assert rows == [("allgather", 1, 1, True), ("allreduce", 1, 1, True)]


@pytest.fixture(scope="module")
def edits(tmp_path_factory):
    """The program of jobs/graph_edits.cu."""
    if not shutil.which("nvcc"):
        pytest.skip("this job is built with nvcc")
    program = tmp_path_factory.mktemp("jobs") / "graph_edits"
    subprocess.run(["nvcc", "-arch=native", JOBS / "graph_edits.cu", "-o", program], check=True, timeout=120)
    return program


def test_programmatic_edges_updates_and_the_order_of_launches_survive_cuts(bench, edits):
    plain = losses(bench.run(edits).stdout)
    select = (
        "kernel=early+updated+allocating+updatable,count=all;kernel=moved,skip=1,every=2,count=all;"
        "kernel=among_many,skip=2,count=2"
    )
    # NVTX alone waits for nothing, so only our own ordering keeps the replays on two streams apart.
    done = bench.rangeshim("run", "--select", select, "--marker", "nvtx", "--", edits)
    assert len(plain) == 6 and losses(done.stdout) == plain
    held = [(range_["label"].split(" #")[0], range_["launches"]) for range_ in bench.report()["ranges"]]
    assert held == [
        *[("kernel early", 1)] * 3,
        *[("kernel updated", 1)] * 5,
        *[("kernel moved", 1)] * 3,
        ("whole graph with kernel allocating", 2),
        ("whole graph with kernel updatable", 2),
        *[("kernel among_many", 1)] * 2,
    ]
    assert "allocates or frees memory" in done.stderr and "kernels may change the graph's nodes" in done.stderr


def test_kernel_replay_profiles_one_kernel_of_a_graph(bench, edits):
    (range_,) = bench.profile("--replay", "kernel", "--select", "kernel=early,skip=1", job=[edits])["ranges"]
    assert range_["label"] == "kernel early #1 rank=0" and range_["in_graph"] and metric(range_, INSTRUCTIONS) > 0
    assert {row["Kernel Name"].split("(")[0] for row in bench.read_with_ncu(range_["ncu_report"])} == {"early"}
