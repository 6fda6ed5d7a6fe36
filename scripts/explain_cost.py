#!/usr/bin/env python3
"""What `explain` costs a job that is bound by its host, as ratios of step times.

    explain_cost.py RANGESHIM [ROUNDS]

It needs a GPU, PyTorch, and NCCL 2.30 or later in RANGESHIM_TEST_NCCL.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

JOB = [sys.executable, str(Path(__file__).parent.parent / "tests/gpu/jobs/host_bound.py")]


def starts_of(command: list[str], ask: str = "") -> dict[str, list[int]]:
    # Preloaded, it takes the place of PyTorch's own NCCL.
    variables = os.environ | {"ASK": ask, "NCCL_SOCKET_IFNAME": "lo", "LD_PRELOAD": os.environ["RANGESHIM_TEST_NCCL"]}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True, timeout=90)
    (line,) = (line for line in (done.stdout + done.stderr).splitlines() if line.startswith("starts "))
    starts: dict[str, list[int]] = json.loads(line.removeprefix("starts "))
    return starts


def step_ns(starts: list[int], after: int = 0, before: int = sys.maxsize) -> float:
    """The median, over the steps between two times of day."""
    return statistics.median(
        end - start for start, end in itertools.pairwise(starts) if after <= start and end <= before
    )


def last_window(run: Path) -> tuple[int, int]:
    trace = json.loads(max(run.glob("traces/*.trace")).read_text())
    return trace["from"], trace["to"]


def in_one_process(rangeshim: str, folder: Path) -> dict[str, float]:
    """Through a policy file. Plain is then with the library loaded, and nothing selected."""
    policy, run = str(folder / "policy"), folder / "asked"
    subprocess.run([rangeshim, "policy", "set", policy, "--select", "op=gather"], check=True)
    subprocess.run([rangeshim, "policy", "clear", policy], check=True)
    phases = ["warm:0.5", "plain:2", "asked:8.5", "profiled:0.3"]
    command = [rangeshim, "run", "--policy", policy, "--out", str(run), "--", *JOB, *phases]
    starts = starts_of(command, ask=f"{rangeshim} policy set {policy} --explain")
    (opened, closed), plain = last_window(run), step_ns(starts["plain"])
    return {
        "before": step_ns(starts["asked"], before=opened) / plain,
        "inside": step_ns(starts["asked"], opened, closed) / plain,
        "after": step_ns(starts["asked"], after=closed) / plain,
        "torch.profiler": step_ns(starts["profiled"]) / plain,
    }


def in_two_processes(rangeshim: str, folder: Path) -> dict[str, float]:
    """The command, against the job without the library."""
    run, plain = folder / "explained", step_ns(starts_of([*JOB, "warm:0.5", "plain:2"])["plain"])
    starts = starts_of([rangeshim, "explain", "--out", str(run), "--", *JOB, "warm:0.5", "all:8"])["all"]
    opened, closed = last_window(run)
    spans = {"before": (0, opened), "inside": (opened, closed), "after": (closed, sys.maxsize)}
    return {name: step_ns(starts, *span) / plain for name, span in spans.items()} | {"plain, in us": plain / 1000}


def main() -> None:
    rangeshim, rounds = os.path.abspath(sys.argv[1]), int([*sys.argv, "3"][2])
    for measure in (in_one_process, in_two_processes):
        results = []
        for _ in range(rounds):
            with tempfile.TemporaryDirectory() as folder:
                results.append(measure(rangeshim, Path(folder)))
        print(measure.__name__.replace("_", " "))
        for name in results[0]:
            print(f"  {name:16}", *(f"{result[name]:8.3f}" for result in results), flush=True)


if __name__ == "__main__":
    main()
