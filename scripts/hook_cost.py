#!/usr/bin/env python3
"""Counts the instructions that the library adds to a call which is not selected, and times threads against each other.

The calls go to an NCCL and a driver that do nothing, so no GPU is needed: only valgrind and a C compiler. It takes
about two minutes.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CALLS = 6400
THREADS = 8
ROUNDS = 7
# Timing noise between runs of the same thing is of this order.
SLOWDOWN = 1.15


@dataclass(frozen=True)
class Case:
    name: str
    limit: int | None
    select: str = ""
    journal: bool = False
    group_limit: int | None = None

    @property
    def launch_limit(self) -> int:
        """A launch is looked up by its handle if there is a journal, and otherwise only forwarded."""
        return 60 if self.journal else 20


@dataclass(frozen=True)
class Kind:
    argument: str
    name: str


OTHER_SIZE = "op=allreduce,size=1GiB.."
CASES = [
    Case("no policy", 20),
    Case("a selector for another op", 100, "op=allgather"),
    Case("a selector for another size", 200, OTHER_SIZE),
    Case("that and the journal", 350, OTHER_SIZE, journal=True, group_limit=450),
    Case("the journal alone", 350, journal=True, group_limit=450),
    Case("another kernel, and the journal", None, "kernel=gemm*", journal=True),
    Case("a match that is skipped, and the journal", None, "op=allreduce,skip=1000000000", journal=True),
]
ALLREDUCE = Kind("allreduce", "ncclAllReduce")
LAUNCHES = [
    Kind("resolved", "cuLaunchKernel"),
    Kind("resolved_ex", "cuLaunchKernelEx"),
    Kind("linked", "linked launch"),
]
GROUP = Kind("grouped", "group of one")
KINDS = [ALLREDUCE, *LAUNCHES, GROUP]


class Loop:
    """tests/fixtures/hot_loop.c, built in a folder, and the library of a rangeshim binary."""

    def __init__(self, folder: Path, rangeshim: str) -> None:
        printed = subprocess.run([rangeshim, "lib-path"], stdout=subprocess.PIPE, text=True, check=True).stdout
        # Resolved, as callgrind names it.
        self.folder, self.library = folder, str(Path(printed.rstrip("\n")).resolve())
        self.compile("empty_driver.c", "libcuda.so.1", "-shared", "-Wl,-soname,libcuda.so.1,-Bsymbolic")
        self.compile("empty_nccl.c", "libnccl.so.2", "-shared", "-Wl,-soname,libnccl.so.2")
        self.compile("hot_loop.c", "loop", "libnccl.so.2", "libcuda.so.1", "-ldl", "-Wl,-rpath,$ORIGIN")

    def compile(self, source: str, product: str, *flags: str) -> None:
        compiler = [os.environ.get("CC", "cc"), "-O2", "-fPIC", "-pthread", f"-I{ROOT}/ctl/standin"]
        line = [*compiler, f"{ROOT}/tests/fixtures/{source}", "-o", product, *flags]
        subprocess.run(line, cwd=self.folder, check=True)

    def run(self, case: Case | None, *line: object) -> subprocess.CompletedProcess[str]:
        variables = {"PATH": os.environ["PATH"]}
        if case is not None:
            journals = tempfile.mkdtemp(dir=self.folder) if case.journal else ""
            variables |= {"LD_PRELOAD": self.library, "RANGESHIM_SELECT": case.select, "RANGESHIM_DIR": journals}
        words = [str(word) for word in line]
        return subprocess.run(words, cwd=self.folder, env=variables, capture_output=True, text=True, check=True)

    def instructions(self, case: Case | None, kind: Kind) -> float:
        """For each call. Two runs of different length leave out start-up."""

        def total(calls: int) -> int:
            callgrind = ["valgrind", "--tool=callgrind", "--callgrind-out-file=callgrind.%p"]
            said = self.run(case, *callgrind, "./loop", kind.argument, "repeat", calls).stderr
            return int(re.findall(r"Collected : (\d+)", said)[0])

        return (total(11 * CALLS) - total(CALLS)) / (10 * CALLS)

    def nanoseconds(self, case: Case, kind: Kind, threads: int, gpus: int) -> float:
        calls = 8_000_000 // threads
        return float(self.run(case, "./loop", kind.argument, "race", calls, threads, gpus).stdout)


def count(loop: Loop) -> list[str]:
    print(f"{'Added instructions':42}{'limit':>6}", *(f"{kind.name:>17}" for kind in KINDS), sep="")
    missed = []
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        direct = list(pool.map(loop.instructions, [None] * len(KINDS), KINDS))
        for case in CASES:
            totals = pool.map(loop.instructions, [case] * len(KINDS), KINDS)
            added = {kind: round(total - base) for kind, total, base in zip(KINDS, totals, direct, strict=True)}
            print(f"{case.name:42}{case.limit or '':>6}", *(f"{figure:17}" for figure in added.values()), sep="")
            limits: dict[Kind, int | None] = {ALLREDUCE: case.limit, GROUP: case.group_limit}
            limits |= dict.fromkeys(LAUNCHES, case.launch_limit)
            over = (kind for kind, limit in limits.items() if limit and added[kind] > limit)
            missed += [f"{kind.name} with {case.name}" for kind in over]
    return missed


def race(loop: Loop) -> list[str]:
    """Against as many processes with a thread each, which share the cores in the same way and no memory."""
    print(f"\nCPU time of a call on {len(os.sched_getaffinity(0))} cores, as the median of {ROUNDS} rounds")
    print(f"{'':60}{f'{THREADS} processes':>14}{f'{THREADS} threads':>12}{'ratio':>8}{'on one GPU':>12}")
    missed = []
    for kind, case in [*((KINDS[0], case) for case in CASES[:4]), (KINDS[1], CASES[0]), (KINDS[1], CASES[5])]:
        rounds = []
        for _ in range(ROUNDS):
            with ThreadPoolExecutor(THREADS) as pool:
                apart = statistics.mean(pool.map(loop.nanoseconds, *([it] * THREADS for it in (case, kind, 1, 1))))
            together, one_gpu = (loop.nanoseconds(case, kind, THREADS, gpus) for gpus in (THREADS, 1))
            rounds.append((apart, together, together / apart, one_gpu / apart))
        apart, together, ratio, one_gpu = (statistics.median(column) for column in zip(*rounds, strict=True))
        name = f"{kind.name} with {case.name}"
        print(f"{name:60}{apart:11.1f} ns{together:9.1f} ns{ratio:8.2f}{one_gpu:12.2f}")
        missed += [f"{THREADS} threads: {name}"] * (ratio > SLOWDOWN)
    return missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rangeshim", nargs="?", default="rangeshim", help="the binary")
    parser.add_argument("--no-threads", action="store_true", help="only count, which gives the same result every time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        loop = Loop(Path(folder), options.rangeshim)
        missed = count(loop) + ([] if options.no_threads else race(loop))
    print("", *(f"MISSED {goal}" for goal in missed) if missed else ["Every goal is met."], sep="\n")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
