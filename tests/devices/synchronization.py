"""Host syncs per batch: `pytest --device strict tests/devices/synchronization.py`."""

from collections import Counter
from functools import partial

import pytest
import torch
from devices import strict
from support import make_random_sae, make_token_ids

import hooked_sae as hs
from hooked_sae.analysis import reader
from hooked_sae.evaluation import readback
from hooked_sae.models.extractor import ActivationExtractor
from hooked_sae.ops import scores

ROWS_PER_BATCH = 3
"""Enough tokens for `SAE.latents` to take the sparse path."""
ACTIVATIONS = [hs.TopK(4), hs.BatchTopK(4), hs.ReLU()]
IGNORED_FILES = ("/models/extractor.py:", "/models/fast_model.py:", "/models/token_batches.py:")
"""The model's forward pass, and host-to-device copies that are asynchronous only on CUDA."""
CALLS = {
    "evaluate": partial(hs.evaluate, exact_baselines=True, progress=False),
    "features": partial(hs.Features, progress=False),
    "encode": partial(hs.encode, progress=False),
    "encode_pooled": partial(hs.encode, pool="mean", progress=False),
}


def build_rows(batch_count):
    return make_token_ids(batch_count * ROWS_PER_BATCH).cpu()


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(ActivationExtractor, "get_batch_size", lambda *_: ROWS_PER_BATCH)
    monkeypatch.setitem(scores.MAX_SPARSE_DENSITY, "strict", 0.5)


@pytest.fixture(scope="module")
def cpu_model(folders):
    return hs.load_model(folders["gpt2"], "cpu")


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
@pytest.mark.parametrize("call", CALLS)
def test_sync_count_does_not_grow_with_batch_count(model, call, activation):
    sae, counts = make_random_sae(activation), []
    for batch_count in (4, 24):
        rows = build_rows(batch_count)
        with strict.record_syncs() as syncs:
            CALLS[call](model, sae, rows)
        counts.append(Counter(w for w in syncs if not any(f in w for f in IGNORED_FILES)))
    assert (counts[1] - counts[0]).total() <= 2, counts[1] - counts[0]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=repr)
@pytest.mark.parametrize("capacity_factor", [0, 1, 2])
def test_overflow_loses_no_entry(model, cpu_model, activation, capacity_factor, monkeypatch):
    monkeypatch.setattr(reader, "CAPACITY_FACTOR", capacity_factor)
    monkeypatch.setattr(reader, "MAX_GROUP_TOKENS", 300)
    sae = make_random_sae(activation).cpu()
    rows = [row[: len(row) - index].tolist() for index, row in enumerate(build_rows(7))]

    def compute_results(model):
        record = CALLS["features"](model, sae, hs.Text(rows, pack=False)).record
        order = record["top.place"].argsort(dim=1, stable=True)
        latents = [document.latents.to_dense() for document in CALLS["encode"](model, sae, rows)]
        return {
            "counts": record["histogram"].sum(1),
            "total": record["total"],
            "top_indices": record["top.place"].gather(1, order),
            "top_values": record["top.values"].sum(1),
            "latents": latents,
            "pooled": CALLS["encode_pooled"](model, sae, rows),
        }

    expected = compute_results(cpu_model)
    torch.testing.assert_close(compute_results(model), expected, atol=1e-4, rtol=1e-4)


def test_rows_longer_than_an_encoder_batch_match_cpu(model, cpu_model, monkeypatch):
    monkeypatch.setattr(reader, "get_chunk_token_count", lambda _: 7)
    sae, rows = make_random_sae().cpu(), build_rows(2)
    actual, expected = (CALLS["encode_pooled"](m, sae, rows) for m in (model, cpu_model))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_report_is_independent_of_readback_buffer_size(model, monkeypatch):
    sae, rows = make_random_sae(), build_rows(4)
    expected = CALLS["evaluate"](model, sae, rows)
    monkeypatch.setattr(readback, "_BUFFER_SIZE", 200)
    actual = CALLS["evaluate"](model, sae, rows)
    for name in ("fvu", "l0", "norm_ratio", "delta_ce", "kl", "ce_mean"):
        assert getattr(actual, name) == getattr(expected, name)


@pytest.mark.parametrize("call", CALLS)
def test_non_finite_activation_in_a_later_batch_raises(model, call, monkeypatch):
    rows, read = build_rows(4), ActivationExtractor.read_activations
    last_row = rows[-1].to("strict")

    def read_with_infinity(runner, tokens, sites=None):
        activations = read(runner, tokens, sites)
        is_corrupt = (tokens.to("strict") == last_row).all(1)[:, None, None]
        return {site: x.masked_fill(is_corrupt, torch.inf) for site, x in activations.items()}

    monkeypatch.setattr(ActivationExtractor, "read_activations", read_with_infinity)
    with pytest.raises(FloatingPointError, match=r"at blocks\.1\.hook_in hold NaN or infinity"):
        CALLS[call](model, make_random_sae(), rows)
