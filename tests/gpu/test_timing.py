"""`rangeshim run --time` against torch.profiler."""

import json

from conftest import losses, torchrun

WARM_UP = 6


def test_times_agree_with_torch_profiler_and_the_late_rank_is_named(bench):
    bench.rangeshim("run", "--time", "--out", "run", "--", *torchrun("timed.py"))
    bench.rangeshim("report", "run")
    pairs = []
    for file in (bench.folder / "run/times").iterdir():
        header, *lines = map(json.loads, file.read_text().splitlines())
        ours = [line[3] for line in sorted((line for line in lines if isinstance(line, list)), key=lambda it: it[1])]
        theirs = json.loads((bench.folder / f"kernels-{header['rank']}.json").read_text())
        pairs += list(zip(ours, theirs, strict=True))[WARM_UP:]
    apart = [(ours, theirs) for ours, theirs in pairs if abs(ours - theirs) > max(0.05 * theirs, 10_000)]
    print("ours and torch.profiler's, in ns:", pairs, "too far apart:", apart, sep="\n")
    timings = bench.report("run")["timings"]
    assert [row["late_rank"] for row in timings if row["size"] == 64 << 10] == [1]
    # On a shared GPU, the other sizes wait only for their turns, which is nobody's fault.
    assert not [
        row for row in timings if row["size"] != 64 << 10 and "shared_gpu" in row["flags"] and row["late_ranks"]
    ]
    assert len(pairs) == 60 and apart == []


def test_with_one_queue_a_receive_that_needs_a_later_send_does_not_hang(bench):
    job = ["env", "CUDA_DEVICE_MAX_CONNECTIONS=1", *torchrun("posts_ahead.py", 50)]
    assert len(losses(bench.rangeshim("run", "--time", "--", *job, timeout=25).stdout)) == 100
    assert [(row["op"], row["members"]) for row in bench.report()["timings"]] == [("allreduce", "0-1")]
