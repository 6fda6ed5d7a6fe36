"""Takes NCCL's functions from a ctypes handle, as vLLM does, and works on a split communicator."""

from ctypes import byref, c_size_t, c_void_p

from sharing import UniqueId, device_for, from_rank_0, make_id, mpi_rank, open_driver, open_nccl

FLOAT32 = 7
rank, (driver, gpus), nccl = mpi_rank(), open_driver(), open_nccl()
context, buffers, world, split = c_void_p(), [c_void_p(), c_void_p()], c_void_p(), c_void_p()
assert driver.cuDevicePrimaryCtxRetain(byref(context), device_for(rank, gpus)) == 0
assert driver.cuCtxSetCurrent(context) == 0
assert all(driver.cuMemAlloc_v2(byref(buffer), c_size_t(8192)) == 0 for buffer in buffers)
unique_id = UniqueId.from_buffer_copy(from_rank_0(rank, lambda: make_id(nccl)))
assert nccl.ncclCommInitRank(byref(world), 2, unique_id, rank) == 0
assert nccl.ncclCommSplit(world, 0, rank, byref(split), None) == 0
for _ in range(3):
    assert nccl.ncclAllGather(*buffers, c_size_t(1024), FLOAT32, split, None) == 0
assert driver.cuCtxSynchronize() == 0
assert nccl.ncclCommDestroy(split) == 0 and nccl.ncclCommDestroy(world) == 0
