#!/usr/bin/env python3
"""Counts the instructions of one of PyTorch's `record_function`s, and how many of those are the library's.

Two runs of Python differ by up to 1% in their own instructions, with the addresses that they get. So the goal is judged
within one run: with nothing asked the library calls nothing, and all other instructions are the plain cost.

It needs PyTorch, valgrind and a C compiler, and no GPU. It takes about two minutes.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

LABELS = 2000
# With nothing asked, a label may cost this many times what it costs without the library.
LIMIT = 1.01

COUNTER = """
#include <valgrind/callgrind.h>
void start(void) { CALLGRIND_START_INSTRUMENTATION; CALLGRIND_ZERO_STATS; }
void stop(void) { CALLGRIND_STOP_INSTRUMENTATION; }
"""
JOB = f"""
import ctypes, gc
from torch.profiler import record_function

def label_often():
    for _ in range({LABELS}):
        with record_function("FSDP::all_gather (layers.12)"):
            pass

counter = ctypes.CDLL("./counter.so")
gc.disable()
label_often()
counter.start()
label_often()
counter.stop()
"""


def instructions_by_object(folder: str, variables: dict[str, str]) -> Counter[str]:
    """For one label, by the path of the library or program that ran them."""
    with tempfile.NamedTemporaryFile("r", dir=folder) as output:
        callgrind = ["valgrind", "--tool=callgrind", "--instr-atstart=no", f"--callgrind-out-file={output.name}"]
        callgrind += ["--compress-strings=no", "--compress-pos=no", "--skip-plt=no"]
        environment = os.environ | {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"} | variables
        subprocess.run(
            [*callgrind, sys.executable, "-c", JOB], cwd=folder, env=environment, capture_output=True, check=True
        )
        lines = Path(output.name).read_text().splitlines()
    counts: Counter[str] = Counter()
    current = ""
    for before, line in itertools.pairwise(lines):
        if line.startswith("ob="):
            current = line.removeprefix("ob=")
        # The line after `calls=` has the cost of the functions that were called, which is counted where they are.
        elif line[:1].isdigit() and not before.startswith("calls="):
            counts[current] += int(line.split()[1])
    return Counter({path: round(count / LABELS) for path, count in counts.items()})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rangeshim", nargs="?", default="rangeshim", help="the binary")
    printed = subprocess.run([parser.parse_args().rangeshim, "lib-path"], stdout=subprocess.PIPE, text=True, check=True)
    # Resolved, as callgrind names it.
    library = str(Path(printed.stdout.rstrip("\n")).resolve())
    cases = {
        "without the library": {},
        "with nothing asked": {"LD_PRELOAD": library},
        "while labels are followed": {"LD_PRELOAD": library, "RANGESHIM_SELECT": "layer=layers.12"},
    }
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        Path(folder, "counter.c").write_text(COUNTER)
        compiler = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "counter.c", "-o", "counter.so"]
        subprocess.run(compiler, cwd=folder, check=True)
        plain, idle, following = pool.map(instructions_by_object, [folder] * len(cases), cases.values())
    print(f"{'Instructions of a record_function':36}{'in all':>8}{'ratio':>8}{'in the library':>16}")
    for name, counts in zip(cases, (plain, idle, following), strict=True):
        print(f"{name:36}{counts.total():8}{counts.total() / plain.total():8.3f}{counts[library]:16}")
    is_met = idle[library] > 0 and idle.total() <= LIMIT * (idle.total() - idle[library])
    print("The goal is met." if is_met else f"MISSED: at most {LIMIT} times the plain cost, with nothing asked")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
