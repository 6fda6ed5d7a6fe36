"""All-reduces through XLA, which takes NCCL's functions from a handle."""

import os
import socket

import jax
import numpy
from sharing import device_for, from_rank_0, mpi_rank, open_driver


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}".encode()


os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
rank = mpi_rank()
address, device = from_rank_0(rank, free_address).decode(), device_for(rank, open_driver()[1])
jax.distributed.initialize(address, 2, rank, local_device_ids=[device], coordinator_bind_address=address)
total = jax.pmap(lambda part: jax.lax.psum(part, "ranks"), axis_name="ranks")
for _ in range(3):
    assert numpy.asarray(total(numpy.ones((1, 1024), "float32")).addressable_shards[0].data).flat[0] == 2
