"""Training throughput of several checkouts of this package on a CPU, interleaved.

python experiments/compare_checkouts.py CORPUS BASELINE_DIRECTORY OTHER_DIRECTORY... [--workload M]

Each checkout trains in its own process through the public API, one window of steps at a time.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from itertools import count

from workloads import BATCH, WORKLOADS


def train_in_windows(corpus, workload):
    """Print the tokens per second of each window, and wait for a line of input between windows."""
    import hooked_sae as hs

    step_counter, start_times = count(1), [time.perf_counter()]

    @dataclass(frozen=True)
    class TimedTopK(hs.TopK):
        def after_step(self, sae, weakest):
            if next(step_counter) % workload["window"] == 0:
                seconds = time.perf_counter() - start_times[-1]
                print(workload["window"] * BATCH / seconds, flush=True)
                input()
                start_times.append(time.perf_counter())

    hs.train(
        hs.load_model(workload["model"], "cpu"),
        hs.Text(corpus, context=workload["context"], bos=True),
        hs.Recipe(workload["hook"], workload["d_sae"], TimedTopK(workload["k"])),
        tokens=10**8,
        batch_size=BATCH,
        buffer_tokens=4 * BATCH,
        reuse=1,
        eval_every=0,
        progress=False,
    )


def measure_window(process):
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("checkouts", nargs="*")
    parser.add_argument("--workload", choices=WORKLOADS, default="S")
    parser.add_argument("--repeats", type=int, default=15)
    arguments = parser.parse_args()
    if not arguments.checkouts:
        train_in_windows(arguments.corpus, WORKLOADS[arguments.workload])
    command = [sys.executable, __file__, arguments.corpus, "--workload", arguments.workload]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen(command, env=os.environ | {"PYTHONPATH": checkout}, **pipes)
        for checkout in arguments.checkouts
    ]
    try:
        for process in processes:
            process.stdout.readline()  # The first window includes the start-up.
        rates = [list(map(measure_window, processes)) for _ in range(arguments.repeats)]
    finally:
        for process in processes:
            process.kill()
    for index, checkout in enumerate(arguments.checkouts):
        low, median, high = statistics.quantiles(row[index] / row[0] for row in rates)
        rate = statistics.median(row[index] for row in rates)
        print(f"{checkout}: {rate:,.0f} tokens/s, ratio {median:.3f} ({low:.3f}-{high:.3f})")
