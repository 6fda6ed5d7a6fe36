"""`counters --each`, and the figures and findings of real counters."""

import json
import statistics

import pytest
from conftest import losses, metric, torchrun

# Each rank contributes 512 KiB, which it can send over sockets without a turn of its peer's.
LARGE = ["--elements", 131072]
SCATTER = ["--select", "op=reduce_scatter,skip=2"]
COUNTS = ["smsp__inst_executed.sum", "l1tex__t_bytes.sum"]


def counters(bench, *flags, job, env=None):
    done = bench.rangeshim("counters", "--format", "json", *flags, "--", *job, env=env, timeout=150)
    bench.rangeshim("report")
    return json.loads(done.stdout)["ranges"], done.stderr


def rules(range_):
    return {finding["rule"] for finding in range_["findings"]}


def figure(range_, name):
    (value,) = [each["value"] for each in range_["figures"] if each["name"] == name]
    return value


def test_each_series_of_a_llama_with_varying_lengths_gets_a_row_and_the_losses_stay(bench):
    passes = 15
    job = torchrun("llama.py", passes + 5, "tp", ranks=4)
    listed = bench.rangeshim("list", "--format", "json", "--", *job)
    rows, output = counters(bench, "--each", "--metrics", "full", job=job)
    rows = [row for row in rows if row["counters"]["per_step"]]
    assert losses(output) == losses(listed.stderr) and len(losses(output)) == 4 * (passes + 5)
    assert max(row["passes"] for row in rows) == passes

    def key(series, per_step):
        return series["op"], series["comm"], series["size"] * (series["size_min"] == series["size_max"]), per_step

    series = [each for each in json.loads(listed.stdout)["collectives"] if each["per_step"] and 0 in each["ranks"]]
    expected = sorted(key(each, each["per_step"]) for each in series)
    assert sorted(key(row, row["counters"]["per_step"]) for row in rows) == expected
    assert any(row["counters"]["varies"] for row in rows) and all(metric(row, "lts__t_bytes.sum") > 0 for row in rows)
    for row in rows:
        # The other ranks' traffic is in the count of PCIe, since they share the GPU.
        assert figure(row, "pcie_in_bytes_per_byte") is None
        payloads = row["counters"]["pass_bytes"]
        if {"waited", "passes_disagree"} & set(row["flags"]) or max(payloads) < 1024:
            assert figure(row, "l2_bytes_per_byte") is None
        elif min(payloads) >= 1024:
            assert figure(row, "l2_bytes_per_byte") > 0


def test_a_row_has_the_counts_of_its_series_alone_and_of_ncu(bench):
    job = [*bench.builtin_job, "--steps", 20, *LARGE]
    rows, _ = counters(bench, "--each", "--metrics", "full", job=job)
    (row,) = [each for each in rows if each["op"] == "reducescatter"]
    (alone,), _ = counters(bench, *SCATTER, "--metrics", "full", job=job)
    # In some of ncu's launches the kernel spins for its peer's data, which only adds to its counts.
    launches = [bench.profile(*SCATTER, "--metrics", ",".join(COUNTS), job=job)["ranges"][0] for _ in range(4)]
    assert all({"waited", "waiting_unknown"} & set(each["flags"]) for each in launches)
    print("ncu's launches:", [metric(each, COUNTS[0]) for each in launches])
    by_ncu = min(launches, key=lambda each: metric(each, COUNTS[0]))
    for name in COUNTS:
        print("each, alone and by ncu:", name, [metric(each, name) for each in (row, alone, by_ncu)])
        assert [metric(each, name) for each in (alone, by_ncu)] == [pytest.approx(metric(row, name), rel=0.02)] * 2


def test_over_sockets_data_goes_through_host_memory_and_ll_doubles_it(bench):
    job, found = [*bench.builtin_job, "--steps", 12, "--elements", 32768], {}
    for protocol in ["Simple", "LL"]:
        (found[protocol],), _ = counters(bench, *SCATTER, "--metrics", "paths", job=job, env={"NCCL_PROTO": protocol})
    assert rules(found["Simple"]) - {"mostly_waited"} == {"through_host_memory"}
    assert rules(found["LL"]) - {"mostly_waited"} == {"through_host_memory", "ll_flags"}
    written = {protocol: figure(range_, "host_writes_bytes_per_byte") for protocol, range_ in found.items()}
    assert written["LL"] == pytest.approx(2 * written["Simple"], rel=0.1)


def test_paths_takes_two_passes_and_warns_of_nothing_with_or_without_nvlink(bench):
    job = [*bench.builtin_job, "--steps", 12, *LARGE]
    done = bench.rangeshim("counters", "--format", "json", *SCATTER, "--metrics", "paths", "--", *job, timeout=150)
    by_counters = json.loads(done.stdout)
    assert by_counters["ranges"][0]["counters"]["passes_needed"] == 2
    for report in [by_counters, bench.profile(*SCATTER, "--metrics", "paths", job=job, timeout=180)]:
        assert not [warning for warning in report["warnings"] if "does not give" in warning]
        assert rules(report["ranges"][0]) - {"mostly_waited", "ll_flags"} == {"through_host_memory"}


@pytest.mark.parametrize("late_us", [0, 200])
def test_between_overlapping_ranks_data_stays_on_the_gpu_and_a_late_peer_is_noticed(bench, overlapping, late_us):
    job = [overlapping, "threads", 64 << 20, 30, "paced", f"late={late_us}"]
    (range_,), _ = counters(bench, "--select", "op=allreduce,skip=8", "--metrics", "full", job=job)
    print("pauses:", statistics.median(range_["counters"]["pass_pauses_ns"]), "late:", range_["counters"]["late_peer"])
    assert rules(range_) - {"near_peak"} == {"stayed_on_gpu"} | ({"late_peer"} if late_us else set())
    # No data leaves the GPU here. What is counted all the same must stay under the least that is taken for a route.
    host_writes = 32 * metric(range_, "lts__t_sectors_aperture_sysmem_op_write.sum")
    print("bytes to the host and over PCIe:", host_writes, metric(range_, "pcie__write_bytes.sum"))
    assert max(host_writes, metric(range_, "pcie__write_bytes.sum")) < 1 << 20
    if late_us:
        assert range_["counters"]["late_peer"] == {"rank": 1, "late_ns": pytest.approx(1000 * late_us, rel=0.5)}
