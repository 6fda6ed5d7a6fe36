"""Jobs with accumulation, varying sizes, crossed groups, pipelines and experts, against what they are known to call."""

import collections
import json
import re

import pytest
from conftest import JOBS, assert_measured, line, losses, nccl_version, torchrun

ENDLESS = 100_000
needs_plugin = pytest.mark.skipif(nccl_version() < (2, 27), reason="NCCL tells its choices from 2.27 on")


def places(row):
    return {(site["file"].rsplit("/", 1)[-1], site["line"]) for site in row["sites"]}


def functions(row):
    return {site["function"] for site in row["sites"]}


def listed(bench, job, calls_by_rank):
    """The step's rows, after checking its length on each rank, NCCL's choices, and the length of the table."""
    log = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "TUNING", "NCCL_DEBUG_FILE": "%p.nccl"}
    listing = json.loads(bench.rangeshim("list", "--settle", "4s", "--format", "json", "--", *job, env=log).stdout)
    assert {rank: step["calls"] for step in listing["steps"] for rank in step["ranks"]} == dict(
        enumerate(calls_by_rank)
    )
    assert all(step["time_ns"] > 0 for step in listing["steps"])
    rows = [row for row in listing["collectives"] if row["per_step"]]
    if nccl_version() >= (2, 27):
        assert_choices_are_those_of_the_log(rows, "".join(file.read_text() for file in bench.folder.glob("*.nccl")))
    assert len(bench.rangeshim("list", "--settle", "2s", "--", *job).stdout.splitlines()) < 40
    return rows


def assert_choices_are_those_of_the_log(rows, log):
    told = re.findall(r"(\w+): (\d+) Bytes -> Algo (\w+) proto (\w+) channel\{Lo..Hi\}=\{(\d+)..(\d+)\}", log)
    for row in (row for row in rows if row["op"] in ("allreduce", "allgather", "reducescatter")):
        shares = 1 if row["op"] == "allreduce" else row["nranks"]
        theirs = {
            (algorithm, protocol, int(last) - int(first) + 1)
            for op, size, algorithm, protocol, first, last in told
            if op.lower() == row["op"] and row["size_min"] <= int(size) * shares <= row["size_max"]
        }
        ours = {(choice["algorithm"], choice["protocol"], choice["channels"]) for choice in row["choices"]}
        assert ours == theirs and (row["algorithm"], row["protocol"], row["channels"]) in theirs, row


def by_op(rows, rank=0):
    counts = collections.Counter()
    for row in (row for row in rows if rank in row["ranks"]):
        counts[row["op"]] += row["per_step"]
    return counts


def test_llama_under_fsdp_with_accumulation(bench):
    """Each of three micro-batches gathers the embeddings once and two layers twice. The last scatters all three."""
    rows = listed(bench, torchrun("llama.py", ENDLESS), [19, 19])
    assert by_op(rows) == {"allgather": 15, "reducescatter": 3, "allreduce": 1}
    for row in rows:
        assert row["size_min"] == row["size_max"] and row["members"] == "0-1"
        if row["op"] == "reducescatter":
            assert all("post_backward" in function for function in functions(row))
        else:
            assert line("llama.py", "forward" if row["op"] == "allgather" else "mean loss") in places(row)


def test_llama_with_tensor_parallelism_and_random_lengths(bench):
    """In each micro-batch, each layer also reduces two outputs and five gradients."""
    rows = listed(bench, torchrun("llama.py", ENDLESS, "tp", ranks=4), [61] * 4)
    assert by_op(rows) == {"allgather": 15, "reducescatter": 3, "allreduce": 43}
    (varying,) = [row for row in rows if row["size_min"] != row["size_max"]]
    assert (varying["per_step"], varying["members"], varying["ranks"]) == (42, "0-1", [0, 1, 2, 3])
    assert line("llama.py", "forward") in places(varying)
    assert {row["members"] for row in rows if row["op"] == "allgather"} == {"0,2"}


def test_a_pipeline_of_four_stages(bench):
    rows = listed(bench, torchrun("pipeline.py", ENDLESS, ranks=4), [12, 24, 24, 12])
    assert [by_op(rows, rank) for rank in range(4)] == [{"send": count, "recv": count} for count in (6, 12, 12, 6)]
    assert all(places(row) == {line("pipeline.py", "schedule")} for row in rows)


def test_experts_with_uneven_exchanges(bench):
    """Each of two layers sends its counts, and has two exchanges forward and two backward."""
    rows = listed(bench, torchrun("experts.py", ENDLESS, ranks=4), [68] * 4)
    assert by_op(rows) == {"alltoallv": 8, "alltoall": 2, "allreduce": 2} and len(rows) == 3
    comments = {"alltoallv": "exchange", "alltoall": "counts", "allreduce": "routers"}
    assert all(places(row) == {line("experts.py", comments[row["op"]])} for row in rows)


def test_exchanges_are_timed_as_one_series_and_losses_stay_the_same(bench):
    job = torchrun("experts.py", 6, ranks=4)
    plain = losses(bench.run(*job).stdout)
    assert len(plain) == 24 and losses(bench.rangeshim("run", "--time", "--", *job).stdout) == plain
    (timing,) = [timing for timing in bench.report()["timings"] if timing["op"] == "alltoallv"]
    assert timing["busbw_gb_s"] > 0 and [rank["samples"] for rank in timing["ranks"]] == [47] * 4
    assert places(timing) == {line("experts.py", "exchange")}


def test_reading_every_site_and_choice_leaves_the_losses_the_same(bench):
    job = torchrun("llama.py", 3, "tp", ranks=4)
    plain = losses(bench.run(*job).stdout)
    assert len(plain) == 12 and losses(bench.rangeshim("run", "--", *job, env={"RANGESHIM_SITES": "1"}).stdout) == plain


@needs_plugin
def test_ncu_profiles_the_call_from_a_line(bench):
    mean_loss = line("llama.py", "mean loss")
    select = "at=post_backward,skip=3;at=*{}:{},skip=1".format(*mean_loss)
    hook, loss = bench.profile("--select", select, job=torchrun("llama.py", 4), timeout=120)["ranges"]
    assert (loss["op"], loss["size"], places(loss), loss["protocol"]) == ("allreduce", 4, {mean_loss}, "LL")
    assert_measured(loss, "ncclDevKernel_AllReduce")
    assert_measured(hook, "ncclDevKernel_ReduceScatter")


@needs_plugin
def test_another_profiler_plugin_keeps_its_slot(bench):
    bench.run("cc", "-shared", "-fPIC", JOBS / "other_plugin.c", "-o", "other.so")
    (bench.folder / "nccl.conf").write_text("NCCL_PROFILER_PLUGIN=./other.so\n")
    for variables in ({"NCCL_PROFILER_PLUGIN": "./other.so"}, {"NCCL_CONF_FILE": "nccl.conf"}):
        done = bench.rangeshim("run", "--select", "reduce_scatter", "--", *bench.builtin_job, env=variables)
        assert done.stdout.count("the other plugin runs") == 2 and bench.report()["ranges"][0]["protocol"] is None
