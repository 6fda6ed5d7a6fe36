#!/usr/bin/env python3
"""Shows where the time goes that the journal adds to an ncclAllReduce: which code runs, and what cold caches cost.

Like hook_cost.py, it needs only valgrind and a C compiler.
"""

import argparse
import statistics
import tempfile
from collections import Counter
from pathlib import Path

from hook_cost import ALLREDUCE, Case, Loop

IDLE, JOURNAL = Case("idle", None), Case("journal", None, journal=True)
CALLS = 200_000
LINE, PAGE = 64, 4096
WRITTEN_KIB = [0, 256, 1024, 4096]
ROUNDS = 7


def show_code(loop: Loop) -> None:
    callgrind = ["valgrind", "--tool=callgrind", "--callgrind-out-file=profile", "--collect-bus=yes"]
    by_address = ["--dump-instr=yes", "--dump-line=no", "--compress-pos=no", "--compress-strings=no"]
    loop.run(JOURNAL, *callgrind, *by_address, "./loop", ALLREDUCE.argument, "repeat", CALLS)
    instructions: Counter[str] = Counter()
    atomics: Counter[str] = Counter()
    addresses, file, function = set(), "", ""
    rows = iter((loop.folder / "profile").read_text().splitlines())
    for row in rows:
        key, _, value = row.partition("=")
        file, function = value if key == "ob" else file, value if key == "fn" else function
        if key == "calls":
            # The next row is the callee's cost, which it also has under its own name.
            next(rows)
        elif row.startswith("0x") and file == loop.library:
            address, runs, locked = [*(int(word, 0) for word in row.split()), 0][:3]
            # The rest is start-up.
            if runs >= CALLS // 2:
                instructions[function] += runs
                atomics[function] += locked
                addresses.add(address)
    print(f"{'instructions':>12}{'atomic':>8}  function")
    for function, runs in instructions.most_common():
        print(f"{runs / CALLS:12.0f}{atomics[function] / CALLS:8.0f}  {function}")
    lines, pages = (len({address // size for address in addresses}) for size in (LINE, PAGE))
    print(f"That code lies in {lines} cache lines on {pages} pages.")


def show_times(loop: Loop) -> None:
    def time(case: Case | None, kibibytes: int) -> float:
        return float(loop.run(case, "./loop", ALLREDUCE.argument, "after", kibibytes).stdout)

    print(f"\nAdded nanoseconds, as the median of {ROUNDS} rounds")
    print(f"{'KiB written between calls':>26}{IDLE.name:>10}{JOURNAL.name:>10}")
    for size in WRITTEN_KIB:
        added = ([time(case, size) - time(None, size) for _ in range(ROUNDS)] for case in (IDLE, JOURNAL))
        print(f"{size:26}", *(f"{statistics.median(rounds):10.0f}" for rounds in added), sep="")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rangeshim", nargs="?", default="rangeshim", help="the binary")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        loop = Loop(Path(folder), options.rangeshim)
        show_code(loop)
        show_times(loop)


if __name__ == "__main__":
    main()
