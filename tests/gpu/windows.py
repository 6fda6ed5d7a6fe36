"""Opens and closes the windows of `explain` by hand, far more often than the command would."""

import json
import subprocess
import time

from conftest import losses

# How long the job may take to start, and to show any progress after that.
START_SECONDS, HANG_SECONDS = 90, 45


class Job:
    """A job that runs until it is ended. Its output goes to a file, so that it can be read meanwhile."""

    def __init__(self, bench, name, command, env=None):
        self.log = bench.folder / f"{name}.log"
        self.process = bench.start("sh", "-c", f'exec "$@" >{self.log.name} 2>&1', "sh", *command, env=env)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            # At this signal torchrun ends its workers at once. At an interrupt they can stay stuck in CUDA.
            self.process.terminate()
            self.process.wait(HANG_SECONDS)

    def output(self):
        text = self.log.read_text(errors="replace") if self.log.exists() else ""
        return text[: text.rfind("\n") + 1]

    def losses(self):
        return set(losses(self.output()))

    def wait_until(self, holds, what, seconds=HANG_SECONDS):
        deadline = time.monotonic() + seconds
        while not (result := holds()):
            assert self.process.poll() is None, f"the job ended before {what}:\n{self.output()[-6000:]}"
            assert time.monotonic() < deadline, f"gave up waiting for {what}:\n{self.output()[-3000:]}"
            time.sleep(0.02)
        return result


class OrderedJob(Job):
    """A job under `explain` that waits for orders, and gets them from the test."""

    def __init__(self, bench, name, command, ranks, env=None):
        library = subprocess.run([bench.binary, "lib-path"], capture_output=True, text=True, check=True).stdout.strip()
        self.traces, self.ranks, self.number = bench.folder / name / "traces", ranks, 0
        self.traces.mkdir(parents=True)
        ours = {"LD_PRELOAD": library, "RANGESHIM_EXPLAIN": "3", "RANGESHIM_DIR": name, "RANGESHIM_FOR": "ordered"}
        super().__init__(bench, name, command, ours | (env or {}))

    def _write(self, state):
        window = {"format": 3, "request": 0, "ordinal": 1, "id": 0, "number": self.number, "host": "", "pid": 0}
        window |= {"state": state, "wanted": 3, "step_ns": 10**8}
        (self.traces / "next").write_text(json.dumps(window))
        (self.traces / "next").rename(self.traces / "current")

    def open_window(self):
        self.number += 1
        self._write("open")

    def await_tracing(self):
        """A process keeps a file of its own from when it sees the window until it traces, or has given up."""
        time.sleep(0.1)
        self.wait_until(lambda: not list(self.traces.glob("*.behind")), f"window {self.number} to begin")

    def close_window(self):
        """Returns the traces that the processes save, and removes their files."""
        self._write("closed")
        pattern = f"*-{self.number:03}-*.trace"
        self.wait_until(lambda: len(list(self.traces.glob(pattern))) == self.ranks, f"the traces of {self.number}")
        files = list(self.traces.glob(pattern))
        traces = [json.loads(file.read_text()) for file in files]
        for file in files:
            file.unlink()
        return traces

    def await_start(self):
        self.wait_until(self.losses, "its first step", START_SECONDS)
