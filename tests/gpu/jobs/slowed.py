"""Runs another of these jobs, in which one rank takes so much longer over each step.

slowed.py host|slow_kernels|more_work RANK MILLISECONDS JOB [ARGUMENT...]

With `host` it sleeps. With `slow_kernels`, one that all ranks run is slower on it.
With `more_work` it runs more of them.
"""

import os
import runpy
import sys
import time
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

CYCLES_IN_A_MILLISECOND = 1_980_000

_, cause, culprit, milliseconds, job, *arguments = sys.argv
extra = int(milliseconds) if os.environ["RANK"] == culprit else 0


def slow_down(*_):
    if cause == "host":
        time.sleep(extra / 1000)
    elif cause == "slow_kernels":
        torch.cuda._sleep(1000 + extra * CYCLES_IN_A_MILLISECOND)
    else:
        for _ in range(1 + extra):
            torch.cuda._sleep(CYCLES_IN_A_MILLISECOND)


register_optimizer_step_pre_hook(slow_down)
sys.argv = [job, *arguments]
runpy.run_path(str(Path(__file__).with_name(job)), run_name="__main__")
