#!/usr/bin/env python3
"""Sets what `--time` adds to an all-reduce beside what two bare event records add, on a GPU.

The job is tests/gpu/jobs/overlapping.c, built with `cc -O2 -pthread`, libnccl.so.2 and libcuda.so.1. In one process
it makes bursts of 4 KiB all-reduces plain, between bare records, and timed, in turn.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile

BURST = 200


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", help="the program built from tests/gpu/jobs/overlapping.c")
    job = os.path.abspath(parser.parse_args().job)
    print(f"{'Host time of a call, µs':24}{'plain':>8}{'records':>10}{'--time':>10}{'added over records':>20}")
    for form in ("group", "threads"):
        with tempfile.TemporaryDirectory() as folder:
            line = ["rangeshim", "run", "--time", "--", job, form, "4096", str(BURST), "costs"]
            printed = subprocess.run(line, cwd=folder, capture_output=True, check=True, timeout=60).stdout
        rounds = json.loads(printed)
        plain, records, timed = (
            statistics.median(each["host_us"] for each in rounds[way]) for way in ("plain", "events", "timed")
        )
        print(f"{form:24}{plain:8.1f}{records:10.1f}{timed:10.1f}{(timed - plain) / (records - plain):20.2f}")


if __name__ == "__main__":
    main()
