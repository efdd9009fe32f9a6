"""Runs one of gpu_check.py's stages in this process: determinism, quality or profile.

A stage is a series of labelled checks. Its results file is rewritten after each, and a check that
raises does not stop the next.
"""

import json
import signal
import statistics
import sys
import tempfile
import traceback
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import quality
import torch
from gpu_profile import list_profile_checks
from recording import collect_warnings, describe_exception, write_json

import hooked_sae as hs
from hooked_sae.training.monitor import Monitor


def list_differing_tensors(expected, actual):
    """The names of the tensors whose bits differ between two SAEs."""
    expected, actual = (
        {name: tensor.cpu().numpy().tobytes() for name, tensor in sae.state_dict().items()}
        for sae in (expected, actual)
    )
    return [name for name in expected if expected[name] != actual[name]]


def interrupt_run(train, step):
    """Call `train`, and send it SIGINT after `step` steps. Return how many tokens it reached."""
    original, steps = Monitor.advance_progress, count(1)

    def advance(*arguments):
        original(*arguments)
        if next(steps) == step:
            signal.raise_signal(signal.SIGINT)

    with patch.object(Monitor, "advance_progress", advance), suppress(hs.Interrupted):
        train()
        raise RuntimeError(f"The run finished although it was interrupted at step {step}.")
    return hs.unfinished_run().tokens


def check_determinism(model, arguments, activation):
    batch_size, step_count, d_sae = (64, 40, 1024) if arguments.rehearse else (1024, 160, 4096)
    # A latent that misses one batch is dead, so ghost grads are active for most of the run.
    recipe = hs.Recipe(quality.BASE_RECIPE.hook, d_sae, activation, dead_after=batch_size)
    options = {"batch_size": batch_size, "buffer_tokens": 32 * batch_size, "reuse": 1}
    options |= {"tokens": step_count * batch_size, **quality.MINIMAL_EVALUATION}
    train = partial(hs.train, model, arguments.valid, recipe, **options)
    first, second = train(), train()
    with tempfile.TemporaryDirectory() as directory:
        # In the middle of a buffer, and between two host synchronizations.
        interrupted_at = interrupt_run(partial(train, out=directory), step_count // 2 + 5)
        resumed = train(out=directory)
    repeat_differs = list_differing_tensors(first.sae, second.sae)
    resume_differs = list_differing_tensors(first.sae, resumed.sae)
    dead_fraction = float(first.history["dead_fraction"].median())
    l0_fraction = float(first.history["l0"].median()) / d_sae
    return {
        "passed": not (repeat_differs or resume_differs)
        and dead_fraction > 0
        and l0_fraction < 0.02,
        "repeat_differs": repeat_differs,
        "resume_differs": resume_differs,
        "interrupted_at_tokens": interrupted_at,
        "dead_fraction": dead_fraction,
        "l0_fraction": l0_fraction,
    }


def list_determinism_checks(arguments):
    model = hs.load_model(quality.MODEL, device=arguments.device)
    for activation_type in quality.ACTIVATION_TYPES:
        activation = activation_type(8 if arguments.rehearse else 16)
        yield activation_type.__name__, partial(check_determinism, model, arguments, activation)


def measure_quality(arguments):
    """The measurement of `quality.py TRAIN VALID default`."""
    sizes = (1, 4096, 1024, 256) if arguments.rehearse else (3, 2_000_000, 140_000, 32_768)
    seed_count, tokens, evaluation_tokens, ce_tokens = sizes
    model = hs.load_model(quality.MODEL, device=arguments.device)
    trained = quality.train_sweep(
        model, arguments.train, seed_count, {"default": quality.BASE_RECIPE}, tokens
    )
    saes = [sae for _, sae in trained]
    reports = hs.evaluate(
        model, saes, arguments.valid, tokens=evaluation_tokens, ce_tokens=ce_tokens, progress=False
    )
    means = {key: statistics.mean(getattr(r, key) for r in reports) for key in quality.COLUMNS}
    return means | {"delta_ce_by_seed": [report.delta_ce for report in reports]}


def list_quality_checks(arguments):
    yield "default", partial(measure_quality, arguments)


STAGES = {
    "determinism": list_determinism_checks,
    "quality": list_quality_checks,
    "profile": list_profile_checks,
}


def main():
    stage, results_path, arguments = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    results = {"checks": {}, "warnings": collect_warnings()}
    for label, check in STAGES[stage](SimpleNamespace(**json.loads(arguments))):
        result = results["checks"].setdefault(label, {})
        try:
            result |= check()
        except Exception as error:
            traceback.print_exc()
            result["error"] = describe_exception(error)
        write_json(Path(results_path), results)
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
