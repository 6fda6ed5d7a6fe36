#!/usr/bin/env python3
"""Measures what rangeshim costs a real two-rank job, beside torch.profiler and NCCL's own log.

It needs a GPU and PyTorch. Each round launches tests/gpu/jobs/costs.py once in every mode, and starts at another mode,
so that a drift of the machine does not favour one. A round takes about two minutes. After an interruption or a
failure, the tables are of the rounds that have ended.
"""

import argparse
import json
import signal
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

JOB = Path(__file__).resolve().parent.parent / "tests/gpu/jobs/costs.py"
DIRECT = ", direct"
GOAL = 1.01
PEERS = ["torch.profiler", "NCCL_DEBUG=INFO"]

Figures = dict[str, float]


class LaunchError(Exception):
    """A launch that gave no figures."""


def modes(binary: str) -> dict[str, list[str]]:
    library = subprocess.run([binary, "lib-path"], stdout=subprocess.PIPE, text=True, check=True).stdout.rstrip("\n")
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    job = ["torchrun", "--nproc-per-node", "2", *rendezvous, str(JOB)]
    return {
        "plain": job,
        "idle": ["env", f"LD_PRELOAD={library}", *job],
        "journal": [binary, "run", "--", *job],
        "--time": [binary, "run", "--time", "--", *job],
        PEERS[0]: [*job, "profiler"],
        PEERS[1]: ["env", "NCCL_DEBUG=INFO", "NCCL_DEBUG_SUBSYS=COLL", "NCCL_DEBUG_FILE=nccl.%p.log", *job],
    }


def launch(line: list[str]) -> Figures:
    loopback = ["NCCL_SOCKET_IFNAME=lo", "GLOO_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1", "OMP_NUM_THREADS=1"]
    with tempfile.TemporaryDirectory() as folder:
        guarded = ["timeout", "--kill-after", "20", "180", "env", *loopback, *line]
        with subprocess.Popen(guarded, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
            try:
                out, err = job.communicate()
            except KeyboardInterrupt:
                # `timeout` passes this on to the job, and would leave it running if it were killed.
                job.terminate()
                job.communicate()
                raise
    printed = [text.removeprefix("costs ") for text in out.splitlines() if text.startswith("costs ")]
    if job.returncode != 0 or not printed:
        raise LaunchError(f"{' '.join(line)} failed with {job.returncode}:\n{err[-4000:]}")
    figures: Figures = json.loads(printed[0])
    return figures


def spread(values: list[float], decimals: int) -> str:
    return f"{statistics.median(values):.{decimals}f} ({min(values):.{decimals}f} to {max(values):.{decimals}f})"


def show(rounds: dict[str, list[Figures]], what: str) -> dict[str, bool]:
    """Prints one table, and returns the goals with whether each was met."""
    times = {mode: [figures[what] / 1000 for figures in launches] for mode, launches in rounds.items()}
    ratios = {mode: statistics.median(values) / statistics.median(times["plain"]) for mode, values in times.items()}
    paired = {
        mode: [figures[what] / figures[what + DIRECT] for figures in launches if what + DIRECT in figures]
        for mode, launches in rounds.items()
    }
    print(f"\n{what:18}{'µs, median (least to most)':>34}{'over plain':>12}{'over a direct call':>26}")
    for mode, values in times.items():
        over_direct = spread(paired[mode], 3) if paired[mode] else "-"
        print(f"{mode:18}{spread(values, 2):>34}{ratios[mode]:12.3f}{over_direct:>26}")
    ratio = statistics.median(paired["journal"]) if paired["journal"] else ratios["journal"]
    goals = {f"at most {GOAL} times {'a direct call' if paired['journal'] else 'plain'}": ratio <= GOAL}
    goals |= {f"cheaper than under {peer}": ratios["journal"] < ratios[peer] for peer in PEERS}
    return {f"{what} with the journal: {goal}": met for goal, met in goals.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rangeshim", nargs="?", default="rangeshim", help="the binary")
    parser.add_argument("--rounds", type=int, default=4, choices=range(2, 100), metavar="N", help="at least 2")
    options = parser.parse_args()
    lines = modes(str(Path(options.rangeshim).resolve()) if "/" in options.rangeshim else options.rangeshim)
    names = list(lines)
    rounds: dict[str, list[Figures]] = {mode: [] for mode in names}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        for turn in range(options.rounds):
            first = turn % len(names)
            for mode in names[first:] + names[:first]:
                rounds[mode].append(launch(lines[mode]))
                print(f"round {turn + 1}, {mode}: {rounds[mode][-1]}", file=sys.stderr)
    except (KeyboardInterrupt, LaunchError) as cause:
        print(str(cause) or "Interrupted.", file=sys.stderr)
    whole = min(len(launches) for launches in rounds.values())
    print(f"{whole} of {options.rounds} rounds have ended.")
    if whole == 0:
        return 1
    rounds = {mode: launches[:whole] for mode, launches in rounds.items()}

    goals: dict[str, bool] = {}
    for what in rounds["plain"][0]:
        goals |= {} if what.endswith(DIRECT) else show(rounds, what)
    print("\nA difference within the spread of the plain launches says nothing.")
    print(*(f"{'met   ' if met else 'MISSED'} {goal}" for goal, met in goals.items()), sep="\n")
    return 0 if all(goals.values()) and whole == options.rounds else 1


if __name__ == "__main__":
    sys.exit(main())
