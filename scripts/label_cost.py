#!/usr/bin/env python3
"""Counts the instructions of one of PyTorch's `record_function`s, without the library and with it.

It needs PyTorch, valgrind and a C compiler, and no GPU. It takes about two minutes.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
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


def instructions(folder: str, variables: dict[str, str]) -> float:
    callgrind = ["valgrind", "--tool=callgrind", "--instr-atstart=no", "--callgrind-out-file=callgrind.%p"]
    environment = os.environ | {"PYTHONHASHSEED": "0", "OMP_NUM_THREADS": "1"} | variables
    line = [*callgrind, sys.executable, "-c", JOB]
    said = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True, check=True).stderr
    return int(re.findall(r"Collected : (\d+)", said)[0]) / LABELS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rangeshim", nargs="?", default="rangeshim", help="the binary")
    lib_path = [parser.parse_args().rangeshim, "lib-path"]
    preload = {"LD_PRELOAD": subprocess.run(lib_path, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()}
    cases = {
        "without the library": {},
        "with nothing asked": preload,
        "while labels are followed": preload | {"RANGESHIM_SELECT": "layer=layers.12"},
    }
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        Path(folder, "counter.c").write_text(COUNTER)
        subprocess.run(
            [os.environ.get("CC", "cc"), "-shared", "-fPIC", "counter.c", "-o", "counter.so"], cwd=folder, check=True
        )
        counts = list(pool.map(instructions, [folder] * len(cases), cases.values()))
    for name, count in zip(cases, counts, strict=True):
        print(f"A record_function {name:28}{count:8.0f} instructions{count / counts[0]:8.4f}")
    is_met = counts[1] <= LIMIT * counts[0]
    print("The goal is met." if is_met else f"MISSED at most {LIMIT} times with nothing asked")
    return 0 if is_met else 1


if __name__ == "__main__":
    sys.exit(main())
