"""Delta CE and time to equal quality for TopK, against SAELens. Needs the `bench` extra.

    python experiments/time_to_quality.py TRAIN VALID S [--seeds 3] [--rates 1e-3 3e-3]

SAELens trains at each learning rate with the first seed, and at its best one with the other seeds.
Times run from loading the model to a trained SAE. hooked_sae uses its defaults, and its time
includes tokenization and evaluation. SAELens gets pretokenized text and does not evaluate.
"""

import argparse
import statistics
import tempfile
import time

import torch
from contestants import build_saelens_runner, build_token_dataset
from workloads import WORKLOADS

import hooked_sae as hs
from hooked_sae.ops import has_fast_bfloat16

BATCH_SIZE = 1024
TOKENS = {"S": 1_000_000, "M": 500_000}
LEARNING_RATES = {"S": [3e-3], "M": [1e-3, 3e-3, 1e-2]}
CE_TOKENS = {"S": 32_768, "M": 8192}
TOKEN_BUDGETS = {"S": range(45_000, 200_000, 5000), "M": range(70_000, 200_000, 15_000)}
"""Token counts that hooked_sae tries in order, until its delta CE reaches SAELens's mean."""
MINIMAL_EVALUATION = {"eval_every": 0, "eval_tokens": 256}


def train_saelens(spec, lr, seed):
    use_bfloat16 = has_fast_bfloat16(torch.device("cpu"))
    spec = spec | {"device": "cpu", "buffer": 1024 * 128, "prompts": 1024, "compile_sae": True}
    spec |= {"autocast": use_bfloat16, "bf16_model": use_bfloat16 and spec["bf16_is_sound"]}
    data = build_token_dataset(spec, spec["tokens"] + 3 * spec["buffer"])
    start = time.perf_counter()
    trained = build_saelens_runner(
        spec,
        data,
        {"normalize_activations": "expected_average_only_in"},
        seed=seed,
        train_batch_size_tokens=BATCH_SIZE,
        lr=lr,
        dead_feature_window=25,  # At the default of 1,000 steps, AuxK never starts in these runs.
        lr_decay_steps=round(0.3 * spec["tokens"] / BATCH_SIZE),
        exclude_special_tokens=True,
        n_batches_for_norm_estimate=8,
    ).run()
    seconds = time.perf_counter() - start
    with tempfile.TemporaryDirectory() as directory:
        trained.save_inference_model(directory)
        return hs.SAE.load(directory), seconds


def make_text(spec, path):
    return hs.Text(path, context=spec["context"], bos=True)


def train_hooked_sae(spec, tokens, seeds, **options):
    start = time.perf_counter()
    recipes = [hs.Recipe(spec["hook"], spec["d_sae"], hs.TopK(spec["k"]), seed=s) for s in seeds]
    model = hs.load_model(spec["model"], device="cpu")
    options |= {"tokens": tokens, "data_seed": seeds[0], "progress": False}
    run = hs.train(model, make_text(spec, spec["corpus"]), recipes, **options)
    return run.saes, time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("valid")
    parser.add_argument("workload", choices=TOKENS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-seeds", type=int, default=3)
    parser.add_argument("--rates", type=float, nargs="+")
    arguments = parser.parse_args()
    name = arguments.workload
    spec = WORKLOADS[name] | {"corpus": arguments.train, "tokens": TOKENS[name]}
    model = hs.load_model(spec["model"], device="cpu")

    def evaluate_sae(label, sae, seconds):
        eval_sizes = {"tokens": 2 * CE_TOKENS[name], "ce_tokens": CE_TOKENS[name]}
        report = hs.evaluate(
            model, sae, make_text(spec, arguments.valid), **eval_sizes, progress=False
        )
        cells = f"{seconds:.1f} | {report.delta_ce:.3f} | {report.dead_fraction:.1%}"
        print(f"| {label} | {cells} |", flush=True)
        return report.delta_ce, seconds

    def measure_saelens(lr, seed):
        return evaluate_sae(f"SAELens, {lr=}, {seed=}", *train_saelens(spec, lr, seed))

    print("| Run | Seconds | delta CE | Dead |")
    results_by_lr = {lr: measure_saelens(lr, 0) for lr in arguments.rates or LEARNING_RATES[name]}
    best_lr = min(results_by_lr, key=results_by_lr.get)
    saelens_results = [
        results_by_lr[best_lr],
        *(measure_saelens(best_lr, seed) for seed in range(1, arguments.peer_seeds)),
    ]
    target_delta_ce, saelens_seconds = (
        statistics.mean(ce for ce, _ in saelens_results),
        min(s for _, s in saelens_results),
    )
    budgets = iter(TOKEN_BUDGETS[name])
    tokens = next(budgets)
    for seed in range(arguments.seeds):
        while True:
            (sae,), seconds = train_hooked_sae(spec, tokens, [seed])
            if (
                evaluate_sae(f"hooked_sae, {tokens:,} tokens, {seed=}", sae, seconds)[0]
                <= target_delta_ce
            ):
                break
            tokens = next(budgets)
        _, minimal_eval_seconds = train_hooked_sae(spec, tokens, [seed], **MINIMAL_EVALUATION)
        speedups = saelens_seconds / seconds, saelens_seconds / minimal_eval_seconds
        print("{:.1f} times faster, or {:.1f} with minimal evaluation".format(*speedups))
    # The seeds share one activation stream, with the default `reuse` of a single SAE.
    reuse = sae.provenance["training"]["reuse"]
    saes, seconds = train_hooked_sae(
        spec, TOKENS[name], range(arguments.seeds), reuse=reuse, **MINIMAL_EVALUATION
    )
    for seed, sae in enumerate(saes):
        evaluate_sae(f"hooked_sae, {TOKENS[name]:,} tokens, {seed=}", sae, seconds)
