"""`explain` on six frameworks, with a planted fault or none. Run this file alone: it needs the GPU to itself.

Each job is explained once. Its fault is then mended while it runs, and its own clock tells what that gains.
"""

import json
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
from conftest import Bench, line, torchrun
from windows import Job

# A job imports its framework while this many before it have the GPU.
STARTED_AHEAD = 2
MENDED_SECONDS, ANSWER_SECONDS, START_SECONDS = 5, 30, 150
BLAMING = {"straggler", "imbalance", "pause"}


@dataclass(frozen=True)
class Case:
    script: str
    fault: str = "none"
    kind: str | None = None
    ranks: tuple[int, ...] = ()
    world_size: int = 2

    def __str__(self):
        return f"{Path(self.script).stem}-{self.fault}"


FAULTY = [
    Case("hf_trainer.py", "loader", "straggler", (1,)),
    Case("hf_trainer.py", "lengths", "imbalance", (0, 1, 2, 3), world_size=4),
    Case("trl_grpo.py", "pause", "pause", (1,)),
    Case("lightning_ddp.py", "item", "host", (0, 1)),
    Case("titan.py", "loader", "host", (0, 1)),
    Case("megatron_core.py", "pause", "pause", (1,)),
    Case("megatron_core.py", "kernel", "straggler", (1,)),
    Case("jax_sharded.py", "loader", "straggler", (1,)),
]
HEALTHY = [Case(script) for script in dict.fromkeys(case.script for case in FAULTY)]


@pytest.fixture(scope="module")
def start(request, tmp_path_factory):
    """Gives the job of a case, and starts those of the next few."""
    cases = [item.callspec.params["case"] for item in request.session.items if item.module is request.module]
    started = {}

    def job_of(case):
        for later in cases[cases.index(case) :][: 1 + STARTED_AHEAD]:
            if later not in started:
                bench = Bench(tmp_path_factory.mktemp(str(later), numbered=False))
                job = torchrun(f"planted/{later.script}", later.fault, ranks=later.world_size)
                started[later] = bench, Job(bench, "job", [bench.binary, "explain", "--out", "run", "--", *job])
        return started[case]

    yield job_of
    for _, job in started.values():
        job.__exit__()


def step_times(bench):
    file = bench.folder / "steps-0"
    return [float(word) for word in file.read_text().split()] if file.exists() else []


def mean_step(times, first, last):
    """Over whole cycles of eight steps, so that each cycle has one planted pause."""
    within = [it for it in times if first <= it <= last]
    steps = (len(within) - 1) // 8 * 8
    return (within[steps] - within[0]) / steps


def explain(bench, job):
    """Lets the job run until it has been explained. Returns the report, and when the answer came."""
    (bench.folder / "go").touch()
    job.wait_until(lambda: "the job runs on" in job.output(), "the answer", START_SECONDS)
    answered = time.time()
    bench.rangeshim("report", "run")
    report = bench.report("run")
    print(f"the answer came {answered - step_times(bench)[0]:.1f} s after the first step")
    assert answered - step_times(bench)[0] < ANSWER_SECONDS
    assert sum(cause["share"] for cause in report["causes"]) == pytest.approx(1)
    return report, answered


@pytest.mark.parametrize("case", FAULTY, ids=str)
def test_the_first_cause_is_the_planted_fault_with_its_ranks_line_and_gain(start, case):
    bench, job = start(case)
    with job:
        report, answered = explain(bench, job)
        (bench.folder / "mended").touch()
        settled = time.time() + 1.5
        time.sleep(1.5 + MENDED_SECONDS)
    times = step_times(bench)
    gain = 1 - mean_step(times, settled, times[-1]) / mean_step(times, answered - 15, answered)
    (bench.folder / "gain.json").write_text(json.dumps(gain))
    first = report["causes"][0]
    print(f"{case}: {first['kind']} has {first['share']:.1%}, and mending it gains {gain:.1%}")
    assert (first["kind"], tuple(first["ranks"])) == (case.kind, case.ranks)
    assert first["share"] == pytest.approx(gain, abs=0.1)
    if case.fault in {"kernel", "lengths"}:
        assert first["next"].startswith("rangeshim counters --select") and "kernel=" in first["next"]
    else:
        site = first["sites"][0]
        assert (f"planted/{Path(site['file']).name}", site["line"]) == line(f"planted/{case.script}", case.fault)


@pytest.mark.parametrize("case", HEALTHY, ids=str)
def test_nobody_is_blamed_without_a_fault(start, case):
    bench, job = start(case)
    with job:
        report, _ = explain(bench, job)
    assert not BLAMING & {cause["kind"] for cause in report["causes"]}
    assert (report["stragglers"], report["pauses"], report["phases"][0]["name"]) == ([], [], "training")
