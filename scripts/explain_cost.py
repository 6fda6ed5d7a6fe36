#!/usr/bin/env python3
"""What `explain` costs a job that is bound by its host, as ratios of step times in one process.

    explain_cost.py RANGESHIM [PAIRS]

It starts PAIRS processes that are explained, and as many controls that make the same steps and are not. Before and
after, they take turns on one core at short bursts of steps. Each burst is divided by the median of its round's
controls, which takes out the drift of the host.

It needs a GPU, PyTorch, and NCCL 2.30 or later in RANGESHIM_TEST_NCCL.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

JOB = [sys.executable, str(Path(__file__).parent.parent / "tests/gpu/jobs/host_bound.py")]
ROUNDS, BURST_SECONDS = 60, 0.02
# Longer than `explain` watches and traces the job.
ASKED_SECONDS = 6.0


def step_ns(starts: list[int], after: int = 0, before: int = sys.maxsize) -> float:
    """The median, over the steps between two times of day."""
    return statistics.median(
        end - start for start, end in itertools.pairwise(starts) if after <= start and end <= before
    )


class Job:
    """One process under the library, with a policy file that asks for nothing. It makes steps only when told to."""

    def __init__(self, rangeshim: str, folder: Path, flags: list[str]) -> None:
        folder.mkdir()
        self.rangeshim, self.policy, self.run = rangeshim, folder / "policy", folder / "run"
        self.policy.touch()
        library = subprocess.run([rangeshim, "lib-path"], capture_output=True, text=True, check=True).stdout.strip()
        variables = {
            # Preloaded, that NCCL takes the place of PyTorch's own.
            "LD_PRELOAD": f"{library}:{os.environ['RANGESHIM_TEST_NCCL']}",
            "NCCL_SOCKET_IFNAME": "lo",
            "RANGESHIM_POLICY": str(self.policy),
            "RANGESHIM_DIR": str(self.run),
        }
        self.process = subprocess.Popen(
            [*JOB, *flags], env=os.environ | variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def starts(self, phase: str, seconds: float) -> list[int]:
        """Runs steps for so many seconds, and returns when each began."""
        assert self.process.stdin and self.process.stdout
        print(f"{phase}:{seconds}", file=self.process.stdin, flush=True)
        line = next(line for line in self.process.stdout if line.startswith("starts "))
        starts: list[int] = json.loads(line.removeprefix("starts "))[phase]
        # A hiccup of the host can leave a short burst with a single step, which has no time.
        return starts if len(starts) > 1 else self.starts(phase, seconds)

    def explain(self) -> float:
        """Runs steps until they have been traced, and returns their time inside the window."""
        flags = ["--explain", "--steps", "1", "--for", "1s"]
        subprocess.run([self.rangeshim, "policy", "set", self.policy, *flags], check=True)
        starts = self.starts("asked", ASKED_SECONDS)
        while not (files := list(self.run.glob("traces/*.trace"))):
            starts += self.starts("asked", 1)
        trace = json.loads(files[0].read_text())
        assert trace["work_records"], trace["unavailable"]
        return step_ns(starts, trace["from"], trace["to"])


def take_turns(jobs: list[Job]) -> list[list[float]]:
    """For each round, the step time of each job."""
    cores = os.sched_getaffinity(0)
    for job in jobs:
        os.sched_setaffinity(job.process.pid, {max(cores)})
    rounds = [[step_ns(job.starts("plain", BURST_SECONDS)) for job in jobs] for _ in range(ROUNDS)]
    for job in jobs:
        os.sched_setaffinity(job.process.pid, cores)
    return rounds


def against_controls(rounds: list[list[float]], place: int) -> float:
    """One job's step time over that of the other controls, which are at the odd places."""
    controls = [other for other in range(1, len(rounds[0]), 2) if other != place]
    return statistics.median(times[place] / statistics.median(times[it] for it in controls) for times in rounds)


def measure(rangeshim: str, folder: Path, pairs: int, flags: list[str]) -> None:
    jobs = [Job(rangeshim, folder / str(place), flags) for place in range(2 * pairs)]
    try:
        for job in jobs:
            job.starts("warm", 0.3)
        before = take_turns(jobs)
        # The first is explained alone, for the time inside its window. The rest need not wait for each other.
        inside = jobs[0].explain()
        with ThreadPoolExecutor(len(jobs)) as pool:
            explained = [pool.submit(job.explain) for job in jobs[2::2]]
            controls = [pool.submit(job.starts, "asked", ASKED_SECONDS) for job in jobs[1::2]]
        for window in explained:
            window.result()
        for control in controls:
            control.result()
        after = take_turns(jobs)
        profiled = step_ns(jobs[1].starts("profiled", 0.2))
    finally:
        for job in jobs:
            job.process.kill()
            job.process.wait()

    places = range(len(jobs))
    plain, later = (
        [statistics.median(times[place] for times in rounds) for place in places] for rounds in (before, after)
    )
    corrected = [against_controls(after, place) / against_controls(before, place) for place in places]
    uncorrected = [later[place] / plain[place] for place in places]
    rows = {
        "step before, in ms": [time / 1e6 for time in plain],
        "inside the window": [inside / plain[0]],
        "under torch.profiler": [profiled / plain[1]],
        "after": corrected[::2],
        "control": corrected[1::2],
        "after, with the drift": uncorrected[::2],
        "control, with the drift": uncorrected[1::2],
    }
    for name, values in rows.items():
        print(f"  {name:24} median {statistics.median(values):6.3f} of", *(f"{it:.3f}" for it in values), flush=True)


def main() -> None:
    rangeshim, pairs = os.path.abspath(sys.argv[1]), int([*sys.argv, "4"][2])
    for title, flags in {"kernels launched one by one": [], "graphs of 600 kernels": ["--graphs"]}.items():
        print(title, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            measure(rangeshim, Path(folder), pairs, flags)


if __name__ == "__main__":
    main()
