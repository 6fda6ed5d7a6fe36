"""Kernels that wait for peers and are not NCCL's: PyTorch's symmetric all-reduce, and one that is in no table."""

import json
import sys

import pytest
from conftest import JOBS, assert_measured, from_wheels, line, torchrun

with_and_without_a_graph = pytest.mark.parametrize("form", [[], ["--graph"]], ids=["eager", "graph"])
OWN = "add_the_peers_part"


def job(*arguments):
    return torchrun("symmetric.py", *map(str, arguments))


def result(bench, command, *flags, of):
    return json.loads(bench.rangeshim(command, "--format", "json", *flags, "--", *of).stdout)


def explained(bench, *flags, of):
    report = result(bench, "explain", "--for", "2s", "--stop-after", *flags, of=of)
    bench.rangeshim("report")
    return report


def stragglers(report):
    return [each["rank"] for each in report["stragglers"]]


def verdicts(bench, *flags, of):
    bench.rangeshim("run", "--stall-timeout", "3s", *flags, "--", *of, status=124)
    return json.loads(bench.rangeshim("status", "--format", "json").stdout)["verdicts"]


@with_and_without_a_graph
def test_list_gives_the_op_the_size_and_the_line(bench, form):
    rows = result(bench, "list", of=job(*form))["collectives"]
    (row,) = [each for each in rows if each["provider"] == "torch" and each["per_step"]]
    assert [row[key] for key in ("op", "size", "dtype", "members")] == ["allreduce", 16384, "bfloat16", "0-1"]
    sites = [(site["file"].split("/")[-1], site["line"]) for site in row["sites"]]
    assert sites == [line("symmetric.py", "reduces")]


@with_and_without_a_graph
def test_explain_names_a_late_rank(bench, form):
    report = explained(bench, of=job(*form, "--late", 1))
    assert stragglers(report) == [1]
    (cause,) = [each for each in report["causes"] if each["kind"] == "straggler"]
    assert cause["share"] > 0.3


@with_and_without_a_graph
def test_explain_names_nobody_if_none_is_late(bench, form):
    report = explained(bench, of=job(*form, "--kernel", "two_shot"))
    assert stragglers(report) == [] and not report["stragglers_unknown"]
    assert ("torch", 16384) in [(each["provider"], each["size"]) for each in report["timings"]]


@with_and_without_a_graph
@pytest.mark.parametrize("command", ["counters", "ncu"])
def test_a_range_holds_the_one_kernel(bench, form, command):
    flags = ["--select", "provider=torch,op=allreduce,skip=9", *(["--stop-after"] if command == "counters" else [])]
    (range_,) = result(bench, command, *flags, of=job(*form))["ranges"]
    assert_measured(range_, "one_shot_all_reduce_kernel")
    assert (range_["launches"], range_["provider"]) == (1, "torch")


@with_and_without_a_graph
def test_status_names_a_rank_that_stops(bench, form):
    assert [each["culprits"] for each in verdicts(bench, of=job(*form, "--stops", 1))] == [[1]]


def test_a_job_with_no_nccl_call_is_explained(bench):
    # The job's calls are all alike, so its step is one call, and the late rank is late at every fourth.
    report = explained(bench, of=job("--no-nccl", "--late", 0))
    assert [each["rank"] for each in report["pauses"]] == [0] and stragglers(report) == []


def test_copies_between_barriers_are_communication(bench):
    report = explained(bench, of=job("--kernel", "barriers"))
    assert "barrier" in [each["op"] for each in report["timings"]]
    assert all(rank["copies_ns"] < 50_000 for rank in report["step"]["ranks"])


def test_a_collective_on_copy_engines_is_timed_and_names_its_straggler(bench, overlapping):
    threads = [sys.executable, JOBS / "copy_engines.py", "300"]
    report = explained(bench, "--cupti", from_wheels("*/lib/libcupti.so*"), of=threads)
    assert stragglers(report) == [1] and report["timings"][0]["kernels"] == ["(copy engines)"]


def test_an_unknown_kernel_that_waits_gets_no_wrong_verdict(bench):
    report = explained(bench, of=job("--kernel", "own", "--late", 1))
    assert stragglers(report) == [1] or (stragglers(report) == [] and report["stragglers_unknown"])
    assert f"--comm-kernel {OWN}" in json.dumps(report)
    assert all(each["culprits"] in ([], [1]) for each in verdicts(bench, of=job("--kernel", "own", "--stops", 1)))


def test_it_gets_the_right_verdict_once_it_is_named(bench):
    assert stragglers(explained(bench, "--comm-kernel", OWN, of=job("--kernel", "own", "--late", 1))) == [1]
    found = verdicts(bench, "--comm-kernel", OWN, of=job("--kernel", "own", "--stops", 1, "--no-nccl"))
    assert [each["culprits"] for each in found] == [[1]]
