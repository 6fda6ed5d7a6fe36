#!/usr/bin/env python3
"""What the watch of `explain` costs a job while it is not traced, as the ratio of step times in one run.

    watch_cost.py RANGESHIM [ROUNDS]

Each job runs without a break, and its policy file switches the watch on and off. Each watched burst of steps is divided
by the mean of the plain bursts before and after it, which takes out the drift of the host.

It needs a GPU, PyTorch, and NCCL 2.30 or later in RANGESHIM_TEST_NCCL.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

JOBS = Path(__file__).parent.parent / "tests/gpu/jobs"
# A job notices a new policy within the first of these times.
SETTLING_SECONDS, BURST_SECONDS = 0.9, 0.6

Process = subprocess.Popen[str]


def host_bound_step(process: Process, seconds: float) -> float:
    """Has host_bound.py make steps for so many seconds, and returns their mean time."""
    assert process.stdin and process.stdout
    print(f"steps:{seconds}", file=process.stdin, flush=True)
    line = next(line for line in process.stdout if line.startswith("starts "))
    starts: list[int] = json.loads(line.removeprefix("starts "))["steps"]
    return (starts[-1] - starts[0]) / (len(starts) - 1) / 1e9


def printed_step(process: Process, seconds: float) -> float:
    """The mean time between the losses that rank 0 prints in the next so many seconds."""
    assert process.stdout
    times: list[float] = []
    while len(times) < 2 or times[-1] - times[0] < seconds:
        if process.stdout.readline().startswith("loss rank=0"):
            times.append(time.monotonic())
        assert process.poll() is None, "the job has ended"
    return (times[-1] - times[0]) / (len(times) - 1)


def measure(rangeshim: str, rounds: int, job: list[str], nccl: str, step: Callable[[Process, float], float]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        policy = Path(folder, "policy")
        policy.touch()
        library = subprocess.run([rangeshim, "lib-path"], capture_output=True, text=True, check=True).stdout.strip()
        variables = {"LD_PRELOAD": f"{library} {nccl}", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        variables |= {"RANGESHIM_POLICY": str(policy), "RANGESHIM_DIR": f"{folder}/run"}
        pipe = subprocess.PIPE
        process = subprocess.Popen(job, env=os.environ | variables, stdin=pipe, stdout=pipe, text=True)

        def burst(*action: str) -> float:
            subprocess.run([rangeshim, "policy", action[0], policy, *action[1:]], check=True)
            step(process, SETTLING_SECONDS)
            return step(process, BURST_SECONDS)

        try:
            step(process, 1)
            plain, ratios = [burst("clear")], []
            for _ in range(rounds):
                # A watch of an hour begins its trace only after minutes.
                watched = burst("set", "--explain", "--for", "1h")
                plain.append(burst("clear"))
                ratios.append(watched / statistics.mean(plain[-2:]))
            assert len(list(Path(folder).glob("run/times/*"))) > 2, "the job was not watched"
        finally:
            process.terminate()
            process.wait()
    low, _, high = statistics.quantiles(ratios)
    print(f"  a plain step takes {statistics.median(plain) * 1e3:.2f} ms")
    # Where calls are timed in bursts, some watched steps cost more than others, so only the mean is fair.
    mean = statistics.mean(ratios)
    print(f"  a watched one {mean:.3f} times that, with quartiles of {low:.3f} and {high:.3f}", flush=True)


def main() -> None:
    rangeshim, rounds = os.path.abspath(sys.argv[1]), int([*sys.argv, "15"][2])
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    print("FSDP2", flush=True)
    fsdp = ["torchrun", "--nproc-per-node", "2", *rendezvous, str(JOBS / "train.py"), "1000000"]
    measure(rangeshim, rounds, fsdp, "", printed_step)
    print("host_bound.py", flush=True)
    host_bound = [sys.executable, str(JOBS / "host_bound.py")]
    measure(rangeshim, rounds, host_bound, os.environ["RANGESHIM_TEST_NCCL"], host_bound_step)


if __name__ == "__main__":
    main()
