#!/usr/bin/env python3
"""Collects the same metrics of the built-in job, or of an FSDP job, with `rangeshim counters` and with `rangeshim ncu`.

It prints how long each took from start to result, and their values side by side. It needs a GPU, and
takes about a minute, or three with --fsdp.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

# `full`, and the instruction mix, as ncu's own larger sets have it.
PIPES = ["adu", "alu", "cbu", "fma", "fp64", "lsu", "tex", "uniform", "xu"]
METRICS = [
    "full",
    *(f"smsp__inst_executed_pipe_{pipe}.sum" for pipe in PIPES),
    *(f"smsp__inst_executed_op_{op}.sum" for op in ("branch", "global_ld", "global_st", "shared_ld", "shared_st")),
    *(f"smsp__thread_inst_executed_pipe_{pipe}_pred_on.sum" for pipe in ("alu", "fma", "fp64", "lsu", "xu")),
    *(f"smsp__inst_executed_op_{op}.sum" for op in ("local_ld", "local_st", "global_red", "shared_atom")),
    *(f"lts__t_sectors_op_{op}_lookup_{end}.sum" for op in ("read", "write") for end in ("hit", "miss")),
]

# A rank can send all of its part of this one without waiting, which is not so for the all-reduce.
QUICK = "op=reduce_scatter,skip=2"
WAITING = "op=allreduce,skip=2"

# These count what the kernel does, whatever the clocks and caches are.
MUST_AGREE = ["smsp__inst_executed.sum", "l1tex__t_bytes.sum"]
TOLERANCE = 0.02
# How much sooner the result must come, for each launch that ncu needs.
SPEED_UP = 0.8

TRAIN = Path(__file__).parent.parent / "tests/gpu/jobs/train.py"


@dataclass
class Result:
    seconds: float
    passes: int
    values: dict[str, float | None]
    flags: list[str]
    notes: list[str]

    def summary(self) -> str:
        return f"{len(self.values)} metrics, {self.passes} passes, {self.seconds:.1f} s, flags {self.flags}"


def measure(options: argparse.Namespace, command: str, select: str, metrics: list[str]) -> Result:
    flags = ["--select", select, "--metrics", ",".join(metrics), "--stop-after", "--format", "json"]
    if command == "ncu":
        flags.append(f"--ncu-arg=--cache-control={options.ncu_cache}")
    binary = options.rangeshim
    job = [binary, "demo-job", "--steps", "100000", "--elements", str(options.elements)]
    if options.fsdp:
        job = ["env", "NCCL_SOCKET_IFNAME=lo", "GLOO_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1", "torchrun", "--standalone"]
        job += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2", str(TRAIN), "100000"]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as said:
        line = [binary, command, *flags, "--stall-timeout", "60", "--out", folder, "--", *job]
        start = time.monotonic()
        with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=said, text=True) as process:
            assert process.stdout is not None
            printed = process.stdout.readline()
            seconds = time.monotonic() - start
            printed += process.stdout.read()
        if process.returncode != 0:
            said.seek(0)
            sys.exit(f"rangeshim {command} failed:\n{said.read()}")
    (found,) = json.loads(printed)["ranges"]
    values = {metric["name"]: metric["value"] for metric in found["metrics"]}
    return Result(seconds, found["passes"], values, found["flags"], found["notes"])


def ratio(ours: float | None, theirs: float | None) -> float | None:
    if ours is None or theirs is None:
        return None
    return ours / theirs if theirs else (1.0 if ours == 0 else None)


def shown(value: float | None, decimals: int = 2) -> str:
    return "n/a" if value is None else f"{value:,.{decimals}f}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rangeshim", nargs="?", default="rangeshim", help="the binary")
    parser.add_argument("--elements", type=int, default=384 << 10, help="float32 elements of each rank")
    parser.add_argument("--ncu-cache", choices=["all", "none"], default="all", help="the caches that ncu flushes")
    parser.add_argument("--fsdp", action="store_true", help="take the preset `full` of a small FSDP2 job")
    options = parser.parse_args()
    ours = measure(options, "counters", QUICK, ["full"] if options.fsdp else METRICS)
    print(f"counters: {ours.summary()}")
    # By name, because `full` means something else to ncu, and this GPU may lack part of it.
    theirs = measure(options, "ncu", QUICK, list(ours.values))
    print(f"ncu:      {theirs.summary()}\n")

    ratios = {name: ratio(value, theirs.values.get(name)) for name, value in ours.values.items()}
    print(f"{'':66}{'counters':>16}{'ncu':>16}{'ratio':>8}")
    for name, value in ours.values.items():
        print(f"{name:66}{shown(value):>16}{shown(theirs.values.get(name)):>16}{shown(ratios[name], 3):>8}")

    speed_up = theirs.seconds / ours.seconds
    print(f"\ncounters is {speed_up:.1f} times as fast: {speed_up / theirs.passes:.2f} for each of ncu's launches")
    if options.fsdp:
        return 0 if speed_up >= SPEED_UP * theirs.passes else 1

    options.elements = 4096
    waiting = measure(options, "counters", WAITING, MUST_AGREE[:1])
    print(f"\nThe all-reduce: {shown(waiting.values[MUST_AGREE[0]], 0)} instructions", *waiting.notes, sep="\n  ")
    goals = {f"{name} agrees within {TOLERANCE:.0%}": abs((ratios[name] or 0) - 1) <= TOLERANCE for name in MUST_AGREE}
    goals["the all-reduce is flagged, as it should be where ranks share a GPU"] = "waited" in waiting.flags
    print("", *(f"{'met   ' if met else 'MISSED'} {goal}" for goal, met in goals.items()), sep="\n")
    return 0 if all(goals.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
