"""All-reduces through CuPy's NCCL module."""

import importlib
import pickle

import cupy
from sharing import device_for, from_rank_0, mpi_rank, open_nccl

open_nccl()
nccl, rank = importlib.import_module("cupy.cuda.nccl"), mpi_rank()
cupy.cuda.Device(device_for(rank, cupy.cuda.runtime.getDeviceCount())).use()
comm = nccl.NcclCommunicator(2, pickle.loads(from_rank_0(rank, lambda: pickle.dumps(nccl.get_unique_id()))), rank)
data = cupy.ones(1024, dtype="float32")
for _ in range(3):
    comm.allReduce(data.data.ptr, data.data.ptr, data.size, nccl.NCCL_FLOAT32, nccl.NCCL_SUM, cupy.cuda.Stream.null.ptr)
assert data[0] == 8
comm.destroy()
