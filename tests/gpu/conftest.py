"""Fixtures for the tests that need a real GPU. docs/internals/testing.md says how to run them."""

import contextlib
import csv
import ctypes
import functools
import io
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

JOBS = Path(__file__).parent / "jobs"

# A libnccl.so.2 to use in place of PyTorch's own.
CHOSEN_NCCL = os.environ.get("RANGESHIM_TEST_NCCL")


def from_wheels(pattern):
    return next(str(path) for folder in sys.path for path in Path(folder).glob(f"nvidia/{pattern}"))


def nccl_path():
    return os.path.abspath(CHOSEN_NCCL or from_wheels("nccl/lib/libnccl.so.2"))


@functools.cache
def nccl_version():
    version = ctypes.c_int()
    assert ctypes.CDLL(nccl_path()).ncclGetVersion(ctypes.byref(version)) == 0
    return version.value // 10_000, version.value // 100 % 100


def nccl_variables():
    """PyTorch opens its own NCCL by path, so another must be loaded before it."""
    if not CHOSEN_NCCL:
        return {}
    search = [os.path.dirname(nccl_path()), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
    return {"LD_PRELOAD": nccl_path(), "LD_LIBRARY_PATH": ":".join(search)}


class Bench:
    """Runs commands in a scratch folder. Every command has a timeout."""

    def __init__(self, folder):
        self.folder = folder
        self.binary = shutil.which(os.environ.get("RANGESHIM", "rangeshim"))
        assert self.binary, "put rangeshim on PATH, or name it in the variable RANGESHIM"
        self.binary = os.path.abspath(self.binary)
        self.builtin_job = [self.binary, "demo-job"]
        self.endless_job = [*self.builtin_job, "--steps", "1000000"]

    def start(self, *argv, env=None):
        loopback = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        return subprocess.Popen(
            [str(word) for word in argv],
            cwd=self.folder,
            env={**os.environ, **loopback, **nccl_variables(), "OMP_NUM_THREADS": "1", **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run(self, *argv, env=None, timeout=80, status=0):
        process = self.start(*argv, env=env)
        try:
            out, err = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            pytest.fail(f"no end after {timeout} s:\n{end(process)}")
        print(out, err[-6000:], sep="\n")
        assert process.returncode == status
        return subprocess.CompletedProcess(argv, status, out, err)

    def rangeshim(self, *argv, **options):
        return self.run(self.binary, *argv, **options)

    def profile(self, *flags, job=None, **options):
        """The JSON result of `rangeshim ncu`."""
        done = self.rangeshim("ncu", "--format", "json", *flags, "--", *(job or self.builtin_job), **options)
        return json.loads(done.stdout)

    def ranges_of(self, *flags, job, **options):
        """The ranges in the journals of `rangeshim run`."""
        self.rangeshim("run", *flags, "--", *job, **options)
        return self.report()["ranges"]

    def report(self, *run):
        return json.loads(self.rangeshim("report", "--format", "json", *run).stdout)

    def read_with_ncu(self, report):
        """The rows of a report as ncu prints them, with none of rangeshim's code in between."""
        text = self.run("ncu", "--import", report, "--csv", "--print-units", "base", env={"LC_ALL": "C"}).stdout
        return list(csv.DictReader(io.StringIO(text[text.index('"ID"') :])))


def end(process):
    """Politely first, so that rangeshim can clear away its job. Returns the end of the output."""
    for how, patience in ((signal.SIGINT, 16), (signal.SIGKILL, 3)):
        os.killpg(process.pid, how)
        try:
            return "\n".join(process.communicate(timeout=patience))[-6000:]
        except subprocess.TimeoutExpired:
            continue
    return "its output is still held open"


def torchrun(script, *arguments, ranks=2):
    rendezvous = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    return ["torchrun", "--nproc-per-node", str(ranks), *rendezvous, JOBS / script, *arguments]


def mpirun(script):
    as_root = ["OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1"]
    return ["env", *as_root, "mpirun", "-np", "2", sys.executable, JOBS / script]


def line(script, comment):
    """The line of a job that ends with this comment."""
    lines = (JOBS / script).read_text().splitlines()
    return script, 1 + next(at for at, text in enumerate(lines) if text.endswith(f"# {comment}"))


def processes_in(folder):
    """The pids of the processes that work in a folder."""
    found = []
    for link in (entry / "cwd" for entry in Path("/proc").glob("[0-9]*")):
        with contextlib.suppress(OSError):
            if link.readlink() == folder:
                found.append(link.parent.name)
    return found


def losses(output):
    return sorted(line for line in output.splitlines() if line.startswith("loss "))


def metric(range_, name):
    (value,) = [each["value"] for each in range_["metrics"] if each["name"] == name]
    return value


def assert_holds(range_, kernel):
    names = [each["name"] for each in range_["kernels"]]
    assert any(kernel.lower() in name.lower() for name in names), names


def assert_measured(range_, kernel):
    assert_holds(range_, kernel)
    assert metric(range_, "smsp__inst_executed.sum") > 0


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


@pytest.fixture(scope="session")
def overlapping(tmp_path_factory):
    """The program of jobs/overlapping.c."""
    if nccl_version() < (2, 30):
        found = ".".join(map(str, nccl_version()))
        pytest.skip(f"ranks can overlap from NCCL 2.30 on, and this is {found}; name one in RANGESHIM_TEST_NCCL")
    program = tmp_path_factory.mktemp("jobs") / "overlapping"
    ctypes.CDLL("libcuda.so.1")
    driver = next(word for word in Path("/proc/self/maps").read_text().split() if "/libcuda.so" in word)
    libraries = [nccl_path(), driver, "-ldl", f"-Wl,-rpath,{os.path.dirname(nccl_path())}"]
    subprocess.run(["cc", "-O2", "-pthread", JOBS / "overlapping.c", *libraries, "-o", program], check=True, timeout=60)
    return program
