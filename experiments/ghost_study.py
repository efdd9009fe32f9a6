"""Compares ghost grads with no revival, AuxK, resampling and a known implementation bug.

    python experiments/ghost_study.py TRAIN VALID    # runs the arms missing from the results file
    python experiments/ghost_study.py --show         # tables and plot from the results file

A cell is a (model, activation, seed), and its arms share one activation stream. An interrupted
cell resumes. Several copies of this script can run concurrently: each skips the locked cells.
"""

import argparse
import json
import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
from filelock import FileLock, Timeout

import hooked_sae as hs

RESULTS = Path(__file__).parent / "results" / "ghost_study.jsonl"


@dataclass(frozen=True)
class GhostWithBias(hs.GhostGrads):
    """The bug: b_dec is added to the ghost output, which should fit only the residual."""

    def error(self, dead, x, residual):
        u = dead.decode(dead.scores(x).clamp(max=30).exp()) + dead.b_dec
        gain = (residual.norm(dim=-1) / (2 * u.norm(dim=-1))).detach()
        return (u * gain[:, None] - residual).square().sum(-1).mean()


ARMS = {
    "no revival": None,
    "ghost, default": hs.GhostGrads(),
    "ghost, published": hs.GhostGrads.published(),
    "ghost, no lift": hs.GhostGrads(lift=0),
    "ghost, published with lift": hs.GhostGrads.published(lift=0.1),
    "ghost, b_dec added": GhostWithBias.published(),
    "AuxK": hs.AuxK(),
    "resampling": hs.Resample(),
}
MAIN_ARMS = list(ARMS)[:3]
ACTIVATIONS = {"ReLU": hs.ReLU(l0=16), "TopK": hs.TopK(16)}
PYTHIA = {"model": "EleutherAI/pythia-14m", "hook": "blocks.3.hook_resid_pre", "d_sae": 4096}
GPT2 = {"model": "gpt2", "hook": "blocks.3.hook_resid_pre", "d_sae": 2048}


def iter_cells(seeds):
    """Yield (key, setting, `Recipe` keyword arguments by arm) for each cell."""
    for seed in range(seeds):
        for activation_name, activation in ACTIVATIONS.items():
            base_options = {"activation": activation, "lr": 0.025}
            arms = {arm: base_options | {"revival": revival} for arm, revival in ARMS.items()}
            yield ("pythia-14m", activation_name, seed), PYTHIA | {"tokens": 1_000_000}, arms
    arms = {arm: {"activation": hs.TopK(16), "revival": ARMS[arm], "lr": 0.01} for arm in MAIN_ARMS}
    yield ("GPT-2", "TopK", 0), GPT2 | {"tokens": 300_000}, arms


def run_cell(key, setting, arms, train, valid, run_directory):
    model = hs.load_model(setting["model"])
    recipes = [
        hs.Recipe(setting["hook"], setting["d_sae"], seed=key[2], **a) for a in arms.values()
    ]
    run_settings = {"eval_tokens": 256, "eval_every": 0, "progress": False, "reuse": 1}
    run = hs.train(
        model,
        train,
        recipes,
        tokens=setting["tokens"],
        data_seed=key[2],
        out=run_directory,
        save_every=setting["tokens"] // 2,
        **run_settings,
    )
    is_gpt2 = setting["model"] == "gpt2"
    eval_sizes = (
        {"tokens": 40_000, "ce_tokens": 6000}
        if is_gpt2
        else {"tokens": 140_000, "ce_tokens": 16_384}
    )
    reports = hs.evaluate(model, run.saes, valid, **eval_sizes)
    for index, (arm, report) in enumerate(zip(arms, reports, strict=True)):
        history = run.history.query(f"sae == {index}")
        mean_density, late_history = report.density.mean(), history.iloc[len(history) // 10 :]
        yield dict(zip(("model", "activation", "seed"), key, strict=True)) | {
            "arm": arm,
            "dead": report.dead_fraction,
            "useful": (report.density >= mean_density / 10).double().mean().item(),
            "fvu": report.fvu_without_outliers,
            "delta_ce": report.delta_ce,
            "l0": report.l0,
            "spikes": int(
                (late_history.mse > 1.25 * late_history.mse.rolling(5).median().shift()).sum()
            ),
        }


def load_results():
    lines = RESULTS.read_text().splitlines() if RESULTS.exists() else []
    return pd.DataFrame(map(json.loads, lines))


def print_results(plot_path):
    frame = load_results()
    format_specs = {
        "dead": ".1%",
        "useful": ".0%",
        "fvu": ".3f",
        "delta_ce": ".3f",
        "spikes": ".0f",
    }
    print("| Model | Activation | Revival | Dead | Useful | FVU | delta CE | Spikes |")
    for key, rows in frame.groupby(["model", "activation", "arm"], sort=False):
        cells = [f"{rows[name].mean():{format_spec}}" for name, format_spec in format_specs.items()]
        if len(rows) > 1:
            cells[3] += f" ± {rows.delta_ce.std():.3f}"
        print("| " + " | ".join([*key, *cells]) + " |")
    if plot_path:
        plot_results(frame[frame.model == "pythia-14m"], plot_path)


def plot_results(frame, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3), layout="constrained")
    panels = [
        (activation_name, name) for activation_name in ACTIVATIONS for name in ("dead", "delta_ce")
    ]
    for axes, (activation_name, name) in zip(
        figure.subplots(1, 4, sharey=True), panels, strict=True
    ):
        cell = frame[frame.activation == activation_name]
        colors = ["#c0392b" if arm == "ghost, default" else "#3b6ea8" for arm in cell.arm]
        values = cell[name] * (100 if name == "dead" else 1)
        axes.scatter(values, [-list(ARMS).index(arm) for arm in cell.arm], 22, colors, alpha=0.7)
        axes.set_yticks([-i for i in range(len(ARMS))], list(ARMS))
        axes.set_title(activation_name, fontsize=10)
        axes.set_xlabel("dead latents, %" if name == "dead" else "delta CE, nats")
        axes.locator_params(axis="x", nbins=3)
        axes.grid(axis="y", alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", nargs="*", help="the training text, then the held-out text")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--show", action="store_true")
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--scratch", type=Path, default=Path(tempfile.gettempdir(), "ghost-study"))
    arguments = parser.parse_args()
    if arguments.show:
        return print_results(arguments.plot)
    arguments.scratch.mkdir(exist_ok=True)
    for key, setting, all_arms in iter_cells(arguments.seeds):
        run_directory = arguments.scratch / "-".join(map(str, key))
        try:
            with FileLock(f"{run_directory}.lock", timeout=0):
                completed = {tuple(row[:4]) for row in load_results().itertuples(index=False)}
                arms = {
                    arm: options
                    for arm, options in all_arms.items()
                    if (*key, arm) not in completed
                }
                if not arms:
                    continue
                start_time = time.time()
                rows = list(run_cell(key, setting, arms, *arguments.corpora, run_directory))
                with RESULTS.open("a") as file:
                    file.write("".join(json.dumps(row) + "\n" for row in rows))
                shutil.rmtree(run_directory)
                print(key, f"{time.time() - start_time:.0f} s on {torch.get_num_threads()} threads")
        except Timeout:
            continue


if __name__ == "__main__":
    main()
