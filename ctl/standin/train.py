"""The job of `rangeshim demo` where there is no GPU: two ranks train, and one of them is slow to load its batches.

    python3 train.py [STEPS]

CUDA and NCCL are CPU stand-ins here, from the folder that RANGESHIM_STAND_INS names. `. ./stand-ins.sh` sets that.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time

ELEMENTS = 4096


def load_batch(rank):
    if rank == 1:
        time.sleep(0.1)  # The planted fault.


def train(rank, gpu, steps):
    for _ in range(steps):
        load_batch(rank)
        for layer in ["layers.0", "layers.1"]:
            with nvtx_range(layer):
                gpu.all_gather(ELEMENTS)
                gpu.compute(milliseconds=15)
        gpu.reduce_scatter(ELEMENTS)
        gpu.broadcast_from_each_rank(ELEMENTS)
        gpu.all_reduce(2 * ELEMENTS)
        gpu.synchronize()


# The rest of this file does what PyTorch and torchrun do for a real job.

RANKS = 2
FLOAT32, SUM = 7, 0
PR_SET_PDEATHSIG = 1
# The only grid, block and size of shared memory that the stand-in driver accepts.
LAUNCH_SHAPE = (1, 2, 3, 4, 5, 6, 7)

libc = ctypes.CDLL(None)
cuda = ctypes.CDLL(os.path.join(os.environ["RANGESHIM_STAND_INS"], "libcuda.so.1"), ctypes.RTLD_GLOBAL)
nccl = ctypes.CDLL(os.path.join(os.environ["RANGESHIM_STAND_INS"], "libnccl.so.2"), ctypes.RTLD_GLOBAL)


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_char * 128)]


class Kernel(ctypes.Structure):
    """A kernel of the stand-in driver is a C function, which a stream's thread runs on the first argument."""

    _fields_ = [("name", ctypes.c_char_p), ("body", ctypes.c_void_p), ("is_in_library", ctypes.c_int)]


def check(result):
    if result != 0:
        raise RuntimeError(f"a stand-in has failed with the code {result}")


@contextlib.contextmanager
def nvtx_range(label):
    nccl.standin_push_label(label.encode())
    yield
    nccl.standin_pop_label()


class Gpu:
    """One rank's GPU, with its stream and its communicator. No data moves, so all buffers are null."""

    def __init__(self, rank, unique_id):
        context = ctypes.c_void_p()
        self.stream = ctypes.c_void_p()
        self.comm = ctypes.c_void_p()
        self.gemm = Kernel(b"gemm", ctypes.cast(libc.usleep, ctypes.c_void_p), 0)
        check(cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), rank))
        check(cuda.cuCtxSetCurrent(context))
        check(cuda.cuStreamCreate(ctypes.byref(self.stream), 0))
        check(nccl.ncclCommInitRank(ctypes.byref(self.comm), RANKS, unique_id, rank))

    def compute(self, milliseconds):
        arguments = (ctypes.c_void_p * 1)(1000 * milliseconds)
        check(cuda.cuLaunchKernel(ctypes.byref(self.gemm), *LAUNCH_SHAPE, self.stream, arguments, None))

    def all_gather(self, count):
        check(nccl.ncclAllGather(None, None, ctypes.c_size_t(count), FLOAT32, self.comm, self.stream))

    def reduce_scatter(self, count):
        check(nccl.ncclReduceScatter(None, None, ctypes.c_size_t(count), FLOAT32, SUM, self.comm, self.stream))

    def all_reduce(self, count):
        check(nccl.ncclAllReduce(None, None, ctypes.c_size_t(count), FLOAT32, SUM, self.comm, self.stream))

    def broadcast_from_each_rank(self, count):
        check(nccl.ncclGroupStart())
        for root in range(RANKS):
            check(nccl.ncclBroadcast(None, None, ctypes.c_size_t(count), FLOAT32, root, self.comm, self.stream))
        check(nccl.ncclGroupEnd())

    def synchronize(self):
        check(cuda.cuCtxSynchronize())


def main():
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    # Ctrl-C ends the ranks at once, and without tracebacks.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    unique_id = UniqueId()
    check(nccl.ncclGetUniqueId(ctypes.byref(unique_id)))
    for rank in range(RANKS):
        if os.fork() == 0:
            libc.prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
            train(rank, Gpu(rank, unique_id), steps)
            return
    for _ in range(RANKS):
        if os.wait()[1] != 0:
            sys.exit("a rank has failed")


main()
