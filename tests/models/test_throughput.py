"""Extraction avoids host synchronization and prefetches tokens."""

import os

import pytest
import torch
from support import ALL_FAMILIES, HOOK, make_token_ids

from hooked_sae.data import open_token_loader
from hooked_sae.data.token_loader import LoaderState, TokenLoader, count_workers
from hooked_sae.data.windows import UNSHARDED
from hooked_sae.models.extractor import FINAL_SITE, ActivationExtractor
from hooked_sae.models.fast_model import NullCache
from hooked_sae.models.sites import find_site
from hooked_sae.models.torch_internals import PackedLinearGelu


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_forward_pass_reads_no_scalar_from_the_device(models, family):
    tokens = make_token_ids(seed=1)
    extractor = ActivationExtractor(models[family], [FINAL_SITE], make_token_ids())
    assert extractor.fast_model.use_null_cache
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        extractor.read_activations(tokens)
    operations = {event.key for event in profile.key_averages()}
    assert "aten::embedding" in operations
    assert "aten::is_nonzero" not in operations


def test_fast_model_runs_without_the_null_cache_if_that_fails(model, monkeypatch):
    monkeypatch.setattr(NullCache, "update", None)
    extractor = ActivationExtractor(model, [find_site(model, HOOK)], make_token_ids())
    assert extractor.fast_model is not None and not extractor.fast_model.use_null_cache


def test_fused_gelu_matches_linear_then_gelu():
    x, weight, bias = (torch.randn(shape).bfloat16() for shape in ((3, 8, 32), (64, 32), (64,)))
    linear = torch.nn.functional.linear(x.float(), weight.float(), bias.float())
    expected = torch.nn.functional.gelu(linear, approximate="tanh")
    actual = PackedLinearGelu(weight, bias, torch.bfloat16, "tanh")(x)
    torch.testing.assert_close(actual.float(), expected, atol=0.03, rtol=0.02)


@pytest.mark.parametrize(
    ("core_count", "process_count", "expected"), [(16, 1, 16), (16, 4, 4), (4, 8, 2), (256, 1, 32)]
)
def test_worker_count_follows_core_count(core_count, process_count, expected, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(core_count), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(process_count))
    assert count_workers() == expected


def test_prefetch_crosses_epochs_and_keeps_the_order(model, texts):
    source = open_token_loader(model, texts)
    serial, prefetching = (
        TokenLoader(source.corpus, source.sequence_builder, UNSHARDED, reads_ahead)
        for reads_ahead in (False, True)
    )
    position = LoaderState()
    prefetching.read_batch(position, 8)
    prefetching._window_jobs[1, position.cursor].result()
    prefetching.read_batch(position, 8)
    assert (1, position.cursor, 0) in prefetching._group_jobs
    while position.epoch < 3:
        expected, next_position = serial.read_batch(position, 64)
        actual, actual_position = prefetching.read_batch(position, 64)
        assert torch.equal(actual.ids, expected.ids) and actual_position == next_position
        position = next_position
