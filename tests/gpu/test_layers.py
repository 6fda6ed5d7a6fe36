"""Layers, groups and sites under the real PyTorch. torchtitan runs unchanged."""

import json
import sys

import pytest
from conftest import JOBS, Bench, assert_measured, line, losses, torchrun

ONE_METRIC = ["--metrics", "smsp__inst_executed.sum"]


def as_hosts(*program, ranks=2):
    *launcher, script = torchrun("own_host.sh", ranks=ranks)
    return [*launcher, "--no-python", script, sys.executable, *program]


@pytest.fixture(scope="module")
def titan(tmp_path_factory):
    """Gives the command line of torchtitan's Llama 3 `debugmodel`, which has six layers."""
    bench = Bench(tmp_path_factory.mktemp("titan"))
    bench.run(sys.executable, JOBS / "planted/titan_assets.py", "none", env={"RANK": "0"})
    assets = bench.folder / "assets"
    flags = ["--model.name", "llama3", "--model.flavor", "debugmodel", "--model.hf_assets_path", assets / "tokenizer"]
    flags += ["--training.dataset", "c4_test", "--training.dataset_path", assets / "data", "--training.seq_len", "256"]
    return lambda *more, ranks=2: as_hosts("-m", "torchtitan.train", *flags, *more, ranks=ranks)


def rows_of_the_step(bench, job):
    listing = json.loads(bench.rangeshim("list", "--format", "json", "--", *job, timeout=120).stdout)
    return [row for row in listing["collectives"] if row["per_step"]]


def labels_of_all_gathers(trace):
    """For each all-gather in a trace of torch.profiler, the labels around it, innermost first."""
    events = [event for event in json.loads(trace.read_text())["traceEvents"] if event.get("ph") == "X"]
    labels = sorted((event for event in events if event["cat"] == "user_annotation"), key=lambda event: event["dur"])
    calls = sorted(
        (event for event in events if event["name"] == "c10d::_allgather_base_"), key=lambda event: event["ts"]
    )

    def around(call):
        return [
            it["name"] for it in labels if it["tid"] == call["tid"] and it["ts"] <= call["ts"] <= it["ts"] + it["dur"]
        ]

    return [around(call) for call in calls]


def test_list_names_the_layers_of_fsdp2(bench, titan):
    rows = rows_of_the_step(bench, titan("--training.steps", "12"))
    blocks = [f"layers.{number}" for number in range(6)]
    for op in ("allgather", "reducescatter"):
        layers = [row["layers"] for row in rows if row["op"] == op]
        assert sorted(layers) == [blocks, ["norm", "output"], ["tok_embeddings"]]


def test_a_layer_selects_the_all_gathers_that_pytorchs_profiler_has_under_its_label(bench, titan):
    profiled = titan("--training.steps", "4", "--profiling.enable_profiling", "--profiling.profile_freq", "4")
    all_gathers = bench.ranges_of("--select", "op=allgather,count=all", "--marker", "none", job=profiled)
    (trace,) = bench.folder.glob("outputs/**/rank0_trace.json")
    labels = labels_of_all_gathers(trace)
    assert len(all_gathers) == 4 * len(labels)
    forward, backward = (at for at, around in enumerate(labels) if around[0] == "FSDP::all_gather (layers.1)")
    assert "forward" in labels[forward][1] and "backward" in labels[backward][1]

    job = titan("--training.steps", "4")
    ranges = bench.profile("--select", "layer=layers.1,op=allgather,count=2", *ONE_METRIC, job=job, timeout=150)[
        "ranges"
    ]
    assert [range_["sequence"] for range_ in ranges] == [all_gathers[at]["sequence"] for at in (forward, backward)]
    for range_ in ranges:
        assert range_["layers"] == ["layers.1"]
        assert_measured(range_, "ncclDevKernel_AllGather")
    assert "layer layers.1" in str(bench.read_with_ncu(ranges[0]["ncu_report"]))


def test_with_tensor_parallelism_rows_say_tp_and_dp_and_each_is_selected(bench, titan):
    job = titan("--training.steps", "8", "--parallelism.tensor_parallel_degree", "2", ranks=4)
    table = bench.rangeshim("list", "--", *job, timeout=150).stdout
    assert "tp (mesh_tp): ranks 0-1" in table and "dp (mesh_fsdp): ranks 0,2" in table
    assert "layers.0-5.attention" in table
    ranges = bench.ranges_of("--select", "group=tp,skip=9;group=dp,op=allgather,skip=9", job=job, timeout=150)
    assert sorted((range_["group_purpose"], range_["members"]) for range_ in ranges) == [("dp", "0,2"), ("tp", "0-1")]


def test_a_trainers_rows_have_different_sites_and_its_losses_keep_every_bit(bench):
    job = as_hosts(JOBS / "trainer.py")
    plain = losses(bench.run(*job).stdout)
    listed = bench.rangeshim("list", "--settle", "1h", "--format", "json", "--", *job)
    assert len(plain) >= 60 and losses(listed.stderr) == plain
    rows = [row for row in json.loads(listed.stdout)["collectives"] if row["per_step"]]
    assert {layer for row in rows for layer in row["layers"]} >= {"bucket.0", "bucket.1"}
    at_train = [site for row in rows for site in row["sites"] if site["line"] == line("trainer.py", "train")[1]]
    inside = {(site["inside"]["file"], site["inside"]["line"]) for site in at_train}
    assert len(inside) == len(at_train) >= 2 and all("/transformers/" in file for file, _ in inside)


def test_the_users_nvtx_ranges_select_under_ncu(bench):
    (range_,) = bench.profile("--select", "layer=block.1,skip=1", *ONE_METRIC, job=torchrun("labelled.py"))["ranges"]
    assert (range_["sequence"], range_["layers"]) == (4, ["block.1"])
    assert_measured(range_, "ncclDevKernel_AllReduce")
    assert "block.1:" in str(bench.read_with_ncu(range_["ncu_report"])).replace("layer block.1", "")


def test_a_mismatch_names_both_lines_with_nothing_asked(bench):
    bench.rangeshim("run", "--stall-timeout", "5s", "--", *torchrun("labelled.py", "mismatch"), status=124)
    (verdict,) = json.loads(bench.rangeshim("status", "--format", "json").stdout)["verdicts"]
    assert verdict["kind"] == "mismatch"
    assert all("at {}:{}".format(*line("labelled.py", it)) in verdict["text"] for it in ("reduces", "gathers"))
