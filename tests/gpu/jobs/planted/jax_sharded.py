"""A jitted step of JAX, with its batch sharded over two processes. Fault: `loader`, on rank 1."""

import itertools
import os
import time

import jax
import numpy
import plant
from jax.sharding import Mesh, NamedSharding, PartitionSpec

BATCH, WIDTH = 2048, 256


def load():
    if plant.has("loader", rank=1):
        time.sleep(0.05)  # loader
    return rows


def loss_of(weights, batch):
    values = batch
    for weight in weights:
        values = jax.numpy.tanh(values @ weight)
    return jax.numpy.mean((values - batch) ** 2)


@jax.jit
def train(weights, batch):
    loss, gradients = jax.value_and_grad(loss_of)(weights, batch)
    return loss, [weight - 0.01 * gradient for weight, gradient in zip(weights, gradients, strict=True)]


os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
plant.await_turn()
address = f"127.0.0.1:{int(os.environ['MASTER_PORT']) % 20_000 + 10_000}"
jax.distributed.initialize(address, 2, plant.RANK, local_device_ids=[0], coordinator_bind_address=address)
mesh = Mesh(numpy.array(jax.devices()), ("data",))
draw = numpy.random.default_rng(0)
rows = draw.standard_normal((BATCH, WIDTH), "float32")
whole, split = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in [(), ("data",)])
weights = [jax.make_array_from_process_local_data(whole, rows[:WIDTH] / 16) for _ in range(4)]
for _ in itertools.count():
    loss, weights = train(weights, jax.make_array_from_process_local_data(split, load()))
    assert float(loss) > 0
    plant.note_step()
