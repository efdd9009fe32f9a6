"""End-to-end throughput of hooked_sae, SAELens and sparsify. Needs the `bench` extra.

    python experiments/benchmark.py CORPUS.jsonl.gz [--device cuda] [--contests S M ...]
        [--entrants hooked_sae limit ...]

A contest is a workload, an entrant is a library, and a contestant is a process that runs one
entrant in one setting. Each contestant trains for a window of steps and then blocks, so their
windows are interleaved on the same cores. Every setting is timed for one window, and the fastest
per entrant is then repeated. A setting that fails or times out is recorded and dropped.

On a GPU the only download is pythia-14m: the larger models have random weights. Contestants start
and compile concurrently there, as far as they fit in memory, but never while another is timed.
"""

import argparse
import json
import os
import re
import select
import statistics
import sys
import tempfile
from pathlib import Path

import torch
import workloads
from contestant_process import Contestant, warm_up_contestants
from recording import describe_environment, write_json

from hooked_sae.ops import has_fast_bfloat16

RESULTS = Path(__file__).parent / "results" / "benchmark.json"
ENTRANTS = ("hooked_sae", "SAELens", "sparsify", "limit")
OUT_OF_MEMORY = re.compile("MemoryError|out of memory|ALLOC_FAILED")
CONCURRENT_WORK_GB = 12
"""GPU memory left to other processes until `--wait-for-stdin` is satisfied."""


def create_contestants(name, arguments, directory):
    """For each entrant in the contest `name`, its contestants by label. None is started yet."""
    spec = workloads.prepare_workload(name, directory, arguments.device, arguments.rehearse)
    spec |= {key: getattr(arguments, key) for key in ("corpus", "threads", "timeout")}

    def create_contestant(entrant, label, setting):
        merged = spec | setting | {"name": f"{name}, {entrant}, {label}"}
        merged |= workloads.compute_step_counts(merged, arguments.repeats)
        return Contestant(merged | {"estimated_gb": workloads.estimate_peak_gb(merged)})

    entrants = workloads.list_settings(name, spec, has_fast_bfloat16(torch.device(spec["device"])))
    return {
        entrant: {label: create_contestant(entrant, label, s) for label, s in settings.items()}
        for entrant, settings in entrants.items()
        if entrant.split(",")[0] in arguments.entrants
    }


def sort_by_start_up(entrants):
    """List the contestants of `entrants`, starting with those that compile the most."""

    def count_compiled_parts(contestant):
        spec = contestant.spec
        is_hooked_sae = spec["runner"] == "hooked_sae"
        return 3 * is_hooked_sae + spec.get("compile_llm", 0) + spec.get("compile_sae", 0)

    contestants = [c for settings in entrants.values() for c in settings.values()]
    return sorted(contestants, key=count_compiled_parts, reverse=True)


def select_fastest(contestants):
    """Time one window of each. Return the fastest label or None, and each label's rate or error.

    Only the fastest contestant is left running.
    """
    rates_by_label, best_label = {}, None
    for label, contestant in contestants.items():
        window = contestant.run_window()
        if window is None and OUT_OF_MEMORY.search(contestant.error):
            contestant.start()  # It may have failed only because others were warming up.
            window = contestant.run_window()
        rates_by_label[label] = window["rate"] if window else f"failed: {contestant.error}"
        print(f"    {label}: {rates_by_label[label]}", flush=True)
        if window and (best_label is None or rates_by_label[label] > rates_by_label[best_label]):
            best_label, label = label, best_label
        if label:
            contestants[label].stop()
    return best_label, rates_by_label


def run_contest(entrants, repeats):
    """Return each entrant's result. One without a `rate` has an `error` instead."""
    results, finalists = {}, {}
    for entrant, contestants in entrants.items():
        print(f"  {entrant}", flush=True)
        label, rates_by_label = select_fastest(contestants)
        results[entrant] = {"setting": label, "tried": rates_by_label}
        if label:
            finalists[entrant] = contestants[label]
        else:
            results[entrant]["error"] = next(iter(rates_by_label.values())).removeprefix("failed: ")
    rounds = [{e: c.run_window() for e, c in finalists.items()} for _ in range(repeats)]
    for entrant, contestant in finalists.items():
        contestant.stop()
        if contestant.error:
            results[entrant]["error"] = contestant.error
            continue
        windows = [round_windows[entrant] for round_windows in rounds]
        parts = {p: statistics.median(w["parts"][p] for w in windows) for p in windows[0]["parts"]}
        results[entrant] |= windows[-1] | {"parts": parts, "rate": [w["rate"] for w in windows]}
    return results


def compute_ratios(result, entrant):
    """Return hooked_sae's throughput over `entrant`'s, per repeat. Empty if either failed."""
    rates = (result.get(name, {}).get("rate", []) for name in ("hooked_sae", entrant))
    return [a / b for a, b in zip(*rates, strict=False)]


def format_range(values, format_spec):
    if not values:
        return ""
    summary = (statistics.median(values), min(values), max(values))
    return "{} ({}-{})".format(*(format(value, format_spec) for value in summary))


def format_table(results, on_gpu):
    last_columns = ["GPU GB"] if on_gpu else ["Start-up, s", "Peak GB"]
    rows = [["Contest", "Entrant", "Setting", "Tokens/s", "hooked_sae speedup", *last_columns]]
    rows.append(["---"] * len(rows[0]))
    for name, result in results.items():
        for entrant, entry in result.items():
            if "error" in entry:
                rows.append(
                    [name, entrant, f"failed: {entry['error']}", *[""] * (2 + len(last_columns))]
                )
                continue
            ratios = [] if entrant == "hooked_sae" else compute_ratios(result, entrant)
            peak = f"{entry['device_gb' if on_gpu else 'peak_gb']:.1f}"
            start_up = [] if on_gpu else [f"{entry['start_up']:.0f}" if entry["start_up"] else ""]
            cells = [format_range(entry["rate"], ",.0f"), format_range(ratios, ".2f"), *start_up]
            rows.append(
                [name, entrant, entry["setting"], *cells, "" if entrant == "limit" else peak]
            )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot_ratios(results, path):
    from matplotlib.figure import Figure

    libraries = ("SAELens", "sparsify")
    comparisons = [(n, e) for n, r in results.items() for e in libraries if compute_ratios(r, e)][
        ::-1
    ]
    figure = Figure(figsize=(6.5, 0.32 * len(comparisons) + 0.9), layout="constrained")
    axes = figure.subplots()
    for row, (name, entrant) in enumerate(comparisons):
        values = compute_ratios(results[name], entrant)
        median = statistics.median(values)
        axes.barh(row, median, color="#3b6ea8" if entrant == "SAELens" else "#d9853b")
        axes.plot([min(values), max(values)], [row, row], color="black", linewidth=1)
        axes.text(max(values) + 0.1, row, f"{median:.1f}x", va="center")
    axes.set_yticks(
        range(len(comparisons)), [f"{name}, against {entrant}" for name, entrant in comparisons]
    )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlabel("speedup of hooked_sae over the library's fastest setting")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(x=0.1, y=0.02)
    figure.savefig(path, dpi=130)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", help="JSON lines with a `text` column, gzipped or not")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--contests", nargs="*", choices=workloads.WORKLOADS)
    parser.add_argument("--entrants", nargs="+", choices=ENTRANTS, default=ENTRANTS)
    parser.add_argument("--timeout", type=float, default=900, help="seconds per warm-up or window")
    parser.add_argument(
        "--rehearse", action="store_true", help="the GPU's procedure, at tiny sizes"
    )
    parser.add_argument(
        "--wait-for-stdin", action="store_true", help="time nothing until stdin is closed"
    )
    parser.add_argument("--results", type=Path, default=RESULTS)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    if arguments.rehearse and arguments.results == RESULTS:
        parser.error("--rehearse requires --results, so that it overwrites no measurement")
    return arguments


def main():
    arguments = parse_arguments()
    device = torch.device(arguments.device)
    on_gpu = device.type != "cpu"
    names = arguments.contests
    if names is None:
        names = workloads.ON_GPU if on_gpu else workloads.ON_CPU
    saved = json.loads(arguments.results.read_text()) if arguments.results.exists() else {}
    machine = saved.setdefault(arguments.device, {"contests": {}})
    environment = describe_environment(device)
    environment |= {"threads": arguments.threads, "bf16": has_fast_bfloat16(device)}
    # A rehearsal has no GPU memory to measure, so this admits a few contestants at a time.
    budget_gb = torch.cuda.mem_get_info(device)[1] / 1e9 - 3 if on_gpu else 6

    def is_machine_busy():
        return arguments.wait_for_stdin and not select.select([sys.stdin], [], [], 0)[0]

    with tempfile.TemporaryDirectory() as directory:
        pending = {name: create_contestants(name, arguments, Path(directory)) for name in names}
        for name in list(pending):
            entrants = pending.pop(name)
            if on_gpu or arguments.rehearse:
                optional = [c for other in pending.values() for c in sort_by_start_up(other)]
                reserved_gb = CONCURRENT_WORK_GB if on_gpu and is_machine_busy() else 0
                required = sort_by_start_up(entrants)
                warm_up_contestants(required, optional, budget_gb - reserved_gb, is_machine_busy)
            elif arguments.wait_for_stdin:
                sys.stdin.read()
            print(name, flush=True)
            machine["contests"][name] = run_contest(entrants, arguments.repeats)
            machine["about"] = environment
            write_json(arguments.results, saved)
    print(format_table(machine["contests"], on_gpu))
    if arguments.plot:
        plot_ratios(machine["contests"], arguments.plot)


if __name__ == "__main__":
    main()
