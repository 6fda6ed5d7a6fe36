"""Runs another of these jobs, in which one rank goes wrong after its fifth step.

faulty.py sleeps|dies|calls RANK JOB [ARGUMENT...]
"""

import itertools
import os
import runpy
import signal
import sys
import time
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

_, fault, culprit, job, *arguments = sys.argv
steps = itertools.count(1)


def go_wrong(*_):
    if next(steps) != 5 or os.environ["RANK"] != culprit:
        return
    if fault == "sleeps":
        time.sleep(600)  # sleeps
    elif fault == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    else:
        extra = torch.ones(300, device="cuda")
        torch.distributed.all_reduce(extra), extra.cpu()  # calls


register_optimizer_step_post_hook(go_wrong)
sys.argv = [job, *arguments]
runpy.run_path(str(Path(__file__).with_name(job)), run_name="__main__")
