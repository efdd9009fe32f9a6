"""The GPU check's profile: tokenising, extraction and the step, each timed alone."""

import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import workloads
from contestants import tokenize_corpus
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile
from workloads import BATCH

import hooked_sae as hs
from hooked_sae.training.sae_trainer import SAETrainer

TOP_KERNEL_COUNT = 15


class ProfileComplete(Exception):
    """Ends a training run that was declared longer than it needs to be."""


def read_clock(device):
    if device != "cpu":
        torch.cuda.synchronize()
    return time.perf_counter()


@contextmanager
def record_time(result, device, step_count):
    start = read_clock(device)
    yield
    seconds = read_clock(device) - start
    result["ms_per_step"] = 1000 * seconds / step_count
    result["tokens_per_second"] = step_count * BATCH / seconds


@contextmanager
def record_kernels(result, device, step_count):
    """On a CPU, operators stand in for kernels."""
    is_cpu = device == "cpu"
    with profile(activities=[ProfilerActivity.CPU if is_cpu else ProfilerActivity.CUDA]) as trace:
        yield
        read_clock(device)
    kernels = [
        {
            "name": event.key[:120],
            "calls_per_step": event.count / step_count,
            "ms_per_step": (event.self_cpu_time_total if is_cpu else event.device_time_total)
            / (1000 * step_count),
        }
        for event in trace.key_averages()
        if is_cpu or event.device_type == DeviceType.CUDA
    ]
    kernels.sort(key=lambda kernel: -kernel["ms_per_step"])
    result["kernels_per_step"] = sum(kernel["calls_per_step"] for kernel in kernels)
    result["kernel_ms_per_step"] = sum(kernel["ms_per_step"] for kernel in kernels)
    result["top_kernels"] = kernels[:TOP_KERNEL_COUNT]


def profile_tokenising(model, spec):
    from hooked_sae.data.token_loader import LoaderState, open_token_loader

    rows = open_token_loader(model, hs.Text(spec["corpus"], context=spec["context"], bos=True))
    sequence_count, result = 4 * BATCH // spec["context"], {}
    batch_count = 2 if spec["rehearse"] else 384
    _, position = rows.read_batch(LoaderState(), sequence_count)
    with record_time(result, "cpu", 4 * batch_count):
        for _ in range(batch_count):
            _, position = rows.read_batch(position, sequence_count)
    return {"tokenising": result}


def measure_training(spec, activation_name, results):
    """A coroutine that replaces `SAETrainer.step`: each `yield` receives one step, not yet run."""
    refill_steps, steps = spec["buffer"] // BATCH, []
    for _ in range(refill_steps):
        steps.append((yield))
        steps[-1]()
    if activation_name == "TopK":  # With the steps skipped, extraction and the buffer remain.
        result = results["extraction"] = {}
        for _ in range(refill_steps):
            yield
        for record, refill_count in [(record_time, 2), (record_kernels, 1)]:
            with record(result, spec["device"], refill_count * refill_steps):
                for _ in range(refill_count * refill_steps):
                    yield
    result = results[f"{activation_name} step"] = {}
    for record, repeats in [(record_time, 2), (record_kernels, 1)]:
        with record(result, spec["device"], repeats * refill_steps):
            for step in repeats * steps:
                step()
    raise ProfileComplete


def profile_training(model, spec, activation_name):
    """Profile the start of a long run on token ids, which need no tokenising."""
    results, original_step = {}, SAETrainer.step
    measurement = measure_training(spec, activation_name, results)
    next(measurement)

    def defer_step(*arguments):
        measurement.send(partial(original_step, *arguments))

    activation = getattr(hs, activation_name)(spec["k"])
    recipe = hs.Recipe(spec["hook"], spec["d_sae"], activation, anneal=1)
    options = {"batch_size": BATCH, "buffer_tokens": spec["buffer"], "reuse": 1, "eval_every": 0}
    token_ids = tokenize_corpus(spec, 2 * spec["buffer"])
    with patch.object(SAETrainer, "step", defer_step), suppress(ProfileComplete):
        tokens = workloads.LONG_RUN_TOKENS
        hs.train(model, token_ids, recipe, tokens=tokens, progress=False, **options)
    return results


def list_profile_checks(arguments):
    """Yield labelled functions, each of which returns one or more parts' measurements."""
    with tempfile.TemporaryDirectory() as directory:
        for name in arguments.contests:
            spec = workloads.prepare_workload(
                name, Path(directory), arguments.device, arguments.rehearse
            )
            spec = {"buffer": 2**14, "corpus": arguments.train} | spec
            model = hs.load_model(spec["model"], device=arguments.device)
            yield name, partial(profile_tokenising, model, spec)
            for activation_name in ("TopK", "BatchTopK"):
                yield name, partial(profile_training, model, spec, activation_name)
