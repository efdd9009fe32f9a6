"""Everything that needs a GPU, in one command of under nine minutes. Needs the `bench` extra.

    python experiments/gpu_check.py TRAIN VALID [--device cuda] [--stages ...] [--results FILE]
    python experiments/gpu_check.py TRAIN VALID --rehearse

The only download is pythia-14m. Each stage is a subprocess with a timeout, and logs beside the
results file. The suite, determinism, quality and the benchmark's start-up run concurrently. The
benchmark and the profile are then timed alone. The exit code is 1 if any stage failed.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import benchmark
import workloads
from recording import describe_environment, write_json

EXPERIMENTS = Path(__file__).resolve().parent
UNTIMED_STAGES = ("suite", "determinism", "quality")
STAGES = (*UNTIMED_STAGES, "benchmark", "profile")
REHEARSAL_TESTS = ["tests/test_layers.py"]


class Stage:
    """A subprocess in its own process group, so that a timeout ends its descendants too."""

    def __init__(self, name, arguments, directory, deadline):
        self.name, self.deadline, self.started = name, deadline, time.monotonic()
        self.log_path = arguments.results.with_suffix(f".{name}.log")
        self.output_path = directory / f"{name}.json"
        environment = {"PYTHONUNBUFFERED": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        if name in UNTIMED_STAGES:
            environment["OMP_NUM_THREADS"] = "1"
        if arguments.rehearse and name == "benchmark":  # Compiling for a CPU takes minutes.
            environment["TORCHDYNAMO_DISABLE"] = "1"
        with self.log_path.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, *map(str, build_command(name, arguments, self.output_path))],
                cwd=EXPERIMENTS.parent,
                env=environment | os.environ,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def is_running(self):
        return self.process.poll() is None and time.monotonic() < self.deadline

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def collect_result(self):
        """End the stage, and return whatever it has written."""
        exit_code = self.process.poll()
        if exit_code is None and self.name == "suite":  # So that it prints its tracebacks.
            self.process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
        self.kill()
        result = {"seconds": round(time.monotonic() - self.started)}
        log = self.log_path.read_text(errors="replace")
        if self.name == "suite":
            result |= parse_pytest_log(log)
        elif self.output_path.exists():
            output = json.loads(self.output_path.read_text())
            result |= next(iter(output.values())) if self.name == "benchmark" else output
        if exit_code is None:
            return {"status": "timeout"} | result
        if exit_code and self.name != "suite":
            exceptions = re.findall(r"^[\w.]+(?:Error|Exception)\b.*", log, re.MULTILINE)
            result["error"] = exceptions[-1] if exceptions else f"exit code {exit_code}"
        return {"status": "failed" if exit_code or has_failure(result) else "passed"} | result


def build_command(name, arguments, output_path):
    device = ["--device", arguments.device]
    if name == "suite":
        tests = REHEARSAL_TESTS if arguments.rehearse else []
        return ["-m", "pytest", *device, "-n", arguments.workers, "-v", "--tb=short", *tests]
    if name == "benchmark":
        return [
            *(EXPERIMENTS / "benchmark.py", arguments.train, *device, "--wait-for-stdin"),
            *("--contests", *arguments.contests, "--entrants", *arguments.entrants),
            *("--repeats", 3, "--timeout", arguments.time_limit / 3, "--results", output_path),
            *(("--rehearse", "--threads", 1) if arguments.rehearse else ()),
        ]
    options = json.dumps(vars(arguments), default=str)
    return [EXPERIMENTS / "gpu_stages.py", name, output_path, options]


def parse_pytest_log(log):
    """Read pytest-xdist's verbose lines, which exist even if the run was killed."""
    outcomes = re.findall(r"^\[gw\d+\] \[ *\d+%\] ([A-Z]+) (.+?) *$", log, re.MULTILINE)
    collected = re.search(r"workers? \[(\d+) items?\]", log)
    failures = [test for outcome, test in outcomes if outcome in ("FAILED", "ERROR")]
    return {
        "collected": int(collected[1]) if collected else None,
        "counts": Counter(outcome.lower() for outcome, _ in outcomes),
        "failures": failures + re.findall(r"ERROR collecting (\S+)", log),
    }


def has_failure(result):
    """Whether any nested dict of `result` has an `error` or a false `passed`."""
    if not isinstance(result, dict):
        return False
    is_failure = "error" in result or result.get("passed") is False
    return is_failure or any(map(has_failure, result.values()))


def format_values(values):
    return ", ".join(
        f"{key} {value:,.{0 if abs(value) >= 100 else 3}f}"
        if isinstance(value, float)
        else f"{key} {value}"
        for key, value in values.items()
        if key != "top_kernels" and value != []
    )


def summarize_stage(name, result, on_gpu):
    """Yield the lines of one stage's summary."""
    yield f"{name}: {result['status']} in {result['seconds']} s {result.get('error', '')}"
    warnings = list(result.get("warnings", []))
    if name == "suite":
        yield f"  {format_values(result['counts'])}, of {result['collected']}"
        yield from (f"  {test}" for test in result["failures"][:15])
    for label, check in result.get("checks", {}).items():
        if name != "profile":
            yield f"  {label}: {format_values(check)}"
            continue
        for part, values in check.items():
            yield f"  {label} {part}: {values if part == 'error' else format_values(values)}"
    if contests := result.get("contests"):
        yield benchmark.format_table(contests, on_gpu)
        for label, entrants in contests.items():
            for entrant, entry in entrants.items():
                warnings += entry.get("warnings", [])
                for setting, rate in entry["tried"].items():
                    if isinstance(rate, str):
                        yield f"  {label}, {entrant}, {setting}: {rate[:150]}"
    yield from (f"  warning: {message[:300]}" for message in dict.fromkeys(warnings))


def run_stages(arguments, directory):
    """Yield each stage's name and result as it ends."""
    limit, names = arguments.time_limit, arguments.stages
    end = time.monotonic() + limit
    # Each stage leaves time for the selected stages after it.
    deadlines = {"profile": end, "benchmark": end - 0.12 * limit * ("profile" in names)}
    untimed_deadline = deadlines["benchmark"] - 0.4 * limit * ("benchmark" in names)
    running = {}

    def start_stage(name):
        if name in names:
            running[name] = Stage(name, arguments, directory, deadlines.get(name, untimed_deadline))

    def wait_for_stages(*awaited):
        while remaining := [name for name in awaited if name in running]:
            for name in remaining:
                if not running[name].is_running():
                    yield name, running.pop(name).collect_result()
            time.sleep(0.2)

    try:
        for name in (*UNTIMED_STAGES, "benchmark"):
            start_stage(name)
        yield from wait_for_stages(*UNTIMED_STAGES)
        if "benchmark" in running:
            running["benchmark"].process.stdin.close()
        yield from wait_for_stages("benchmark")
        start_stage("profile")  # Last, so that it reuses the benchmark's compilation cache.
        yield from wait_for_stages("profile")
    finally:
        for stage in running.values():
            stage.kill()


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=os.path.abspath)
    parser.add_argument("valid", type=os.path.abspath)
    parser.add_argument("--device", help="default: cuda, or cpu with --rehearse")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--contests", nargs="+", choices=workloads.ON_GPU, default=["M", "L"])
    parser.add_argument(
        "--entrants", nargs="+", choices=benchmark.ENTRANTS, default=benchmark.ENTRANTS
    )
    parser.add_argument("--workers", type=int, default=max(1, min(10, os.cpu_count() * 5 // 8)))
    parser.add_argument("--time-limit", type=float, help="seconds; 520, or 1,800 with --rehearse")
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, for a CPU")
    parser.add_argument("--results", type=Path, help="default: results/gpu_check.json")
    arguments = parser.parse_args()
    arguments.device = arguments.device or ("cpu" if arguments.rehearse else "cuda")
    arguments.time_limit = arguments.time_limit or (1800 if arguments.rehearse else 520)
    if arguments.results is None:
        directory = tempfile.mkdtemp() if arguments.rehearse else EXPERIMENTS / "results"
        arguments.results = Path(directory, "gpu_check.json")
    return arguments


def main():
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ends the stages, as Ctrl-C does.
    about = describe_environment(arguments.device) | {"rehearsal": arguments.rehearse}
    results = {"about": about, "stages": {}}
    write_json(arguments.results, results)
    with tempfile.TemporaryDirectory() as directory:
        for name, result in run_stages(arguments, Path(directory)):
            results["stages"][name] = result
            write_json(arguments.results, results)
            print(f"{name}: {result['status']}", flush=True)
    print(f"\n{format_values(about)}\nResults: {arguments.results}")
    for name, result in results["stages"].items():
        print(*summarize_stage(name, result, arguments.device != "cpu"), sep="\n")
    return int(any(result["status"] != "passed" for result in results["stages"].values()))


if __name__ == "__main__":
    sys.exit(main())
