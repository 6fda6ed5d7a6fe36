"""Two ranks as threads on one GPU, whose all-gathers NCCL runs on copy engines. Rank 1 comes 30 ms late to each.

It needs NCCL 2.30 or later. Its one argument is the number of steps.
"""

import ctypes as c
import os
import sys
import threading
import time

import sharing

os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_CTA_POLICY="2", CUDA_DEVICE_MAX_CONNECTIONS="32")
SHARE, UINT8, SYMMETRIC = 64 << 20, 1, 1
driver, _ = sharing.open_driver()
nccl = sharing.open_nccl()
unique_id = sharing.UniqueId.from_buffer_copy(sharing.make_id(nccl))
meeting = threading.Barrier(2)


def made(function, *before, after=()):
    out = c.c_void_p()
    assert function(*before, c.byref(out), *after) == 0, function.__name__
    return out


def window(comm, size):
    memory = made(nccl.ncclMemAlloc, after=[c.c_size_t(size)])
    meeting.wait()
    made(nccl.ncclCommWindowRegister, comm, memory, c.c_size_t(size), after=[SYMMETRIC])
    return memory


def work(rank):
    driver.cuCtxSetCurrent(made(driver.cuDevicePrimaryCtxRetain, after=[0]))
    stream = made(driver.cuStreamCreate, after=[1])
    comm = made(nccl.ncclCommInitRank, after=[2, unique_id, rank])
    share, whole = window(comm, SHARE), window(comm, 2 * SHARE)
    for _ in range(int(sys.argv[1])):
        time.sleep(0.03 * rank)
        assert nccl.ncclAllGather(share, whole, c.c_size_t(SHARE), UINT8, comm, stream) == 0
        assert driver.cuStreamSynchronize(stream) == 0


threading.excepthook = lambda failure: (print(failure, file=sys.stderr), os._exit(1))
threads = [threading.Thread(target=work, args=[rank]) for rank in range(2)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
time.sleep(1)
os._exit(0)
