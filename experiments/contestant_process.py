"""The benchmark's handle on a process that runs contestants.py, and how they share GPU memory."""

import json
import queue
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

SCRIPT = Path(__file__).with_name("contestants.py")


class Contestant:
    """One entrant in one setting. A failure or a timeout stops the process and sets `error`."""

    def __init__(self, spec):
        self.spec, self.state, self.error = spec, "new", None
        self.memory_gb = 0.0
        """GPU memory: the estimated peak while warming up, and then the measured idle size."""

    def start(self):
        self.state, self.error, self.memory_gb = "warming", None, self.spec.get("estimated_gb", 0)
        self.deadline = time.monotonic() + self.spec["timeout"]
        self.log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115 (closed by stop)
        self.process = subprocess.Popen(
            [sys.executable, SCRIPT, json.dumps(self.spec)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            text=True,
        )
        self.lines = queue.SimpleQueue()
        arguments = (self.process.stdout, self.lines)
        threading.Thread(target=forward_lines, args=arguments, daemon=True).start()

    def poll(self):
        """Update `state` if the warm-up has ended or timed out."""
        if self.state == "warming" and (self.lines.qsize() or time.monotonic() > self.deadline):
            self.receive()

    def receive(self):
        """Return the next measurement, or None after a failure."""
        try:
            line = self.lines.get(timeout=max(0, self.deadline - time.monotonic()))
        except queue.Empty:
            return self.fail(f"timeout after {self.spec['timeout']:g} s")
        if line is None:
            return self.fail(f"exit code {self.process.wait()}")
        message = json.loads(line)
        if "error" in message:
            return self.fail(message["error"])
        self.state, self.memory_gb = "idle", message.pop("idle_gb", 0)
        return message

    def run_window(self):
        """Return the measurement of one window, or None after a failure."""
        if self.state == "new":
            self.start()
        if self.state == "warming":
            self.receive()
        if self.state != "idle":
            return None
        self.deadline = time.monotonic() + self.spec["timeout"]
        with suppress(BrokenPipeError):  # `receive` reports the exit code.
            print(file=self.process.stdin, flush=True)
        return self.receive()

    def fail(self, error):
        self.error = error
        self.log.seek(0)
        print(f"{self.spec['name']} failed: {error}\n{self.log.read()[-4000:]}", file=sys.stderr)
        self.stop()

    def stop(self):
        if self.state in ("warming", "idle"):
            self.process.kill()
            self.process.wait()
            self.log.close()
        self.state, self.memory_gb = "stopped", 0.0


def forward_lines(stream, lines):
    for line in stream:
        lines.put(line)
    lines.put(None)


def warm_up_contestants(required, optional, budget_gb, is_machine_busy):
    """Warm up `required` concurrently, in order, as far as they fit in `budget_gb` together.

    `optional` belong to later contests, and start only while there is something else to wait for.
    On return, no contestant is running and `is_machine_busy()` is false.
    """
    contestants = required + optional
    while True:
        for contestant in contestants:
            contestant.poll()
        is_warming = any(c.state == "warming" for c in contestants)
        is_ready = not is_machine_busy() and all(c.state in ("idle", "stopped") for c in required)
        if is_ready and not is_warming:
            return
        candidate = next((c for c in contestants if c.state == "new"), None)
        if candidate and not is_ready:
            needed_gb = sum(c.memory_gb for c in contestants) + candidate.spec["estimated_gb"]
            if needed_gb <= budget_gb or (candidate in required and not is_warming):
                candidate.start()
        time.sleep(0.05)
