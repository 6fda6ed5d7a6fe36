"""Lets two real NCCL ranks run on a machine with a single GPU."""

import os


def device_for(rank, gpus):
    """The GPU of a rank. NCCL refuses two ranks on one GPU, unless it takes them for two hosts."""
    if gpus == 1:
        os.environ["NCCL_HOSTID"] = f"host-{rank}"
    return rank % gpus
