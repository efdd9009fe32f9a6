"""Training on each extracted activation several times."""

from collections import Counter

import pytest
import torch
from support import FAST_SETTINGS, HOOK, has_same_weights, randn

import hooked_sae as hs
from hooked_sae.data.activation_streams import ActivationStream
from hooked_sae.training.sae_trainer import SAETrainer
from hooked_sae.training.settings import Settings

RECIPE = hs.Recipe(HOOK, 128, hs.TopK(4))
OPTIONS = FAST_SETTINGS | {"tokens": 2560, "batch_size": 128, "buffer_tokens": 1024}


def test_each_fill_is_yielded_reuse_times_in_new_orders(monkeypatch):
    batches, step = [], SAETrainer.step
    monkeypatch.setattr(
        SAETrainer, "step", lambda s, x, *a: batches.append(x[:, 0]) or step(s, x, *a)
    )
    run = hs.train(None, randn(9000, 8), hs.Recipe("x", 32, hs.TopK(2)), **OPTIONS | {"reuse": 3})
    inputs = torch.cat(batches)
    assert list(Counter(inputs.tolist()).values()) == [3] * 2560
    first, second = inputs[:1024], inputs[1024:2048]
    assert torch.equal(first.sort().values, second.sort().values) and not torch.equal(first, second)
    assert (run.tokens, run.history.tokens.iloc[-1], run.history.step.iloc[-1]) == (2560, 2560, 60)


def test_reuse_lowers_fvu_without_more_extraction(model, texts, monkeypatch):
    chunks, chunk, runs = [], ActivationStream.read_chunk, []
    monkeypatch.setattr(
        ActivationStream, "read_chunk", lambda s, p: chunks[-1].append(p) or chunk(s, p)
    )
    for reuse in (1, 4):
        chunks.append([])
        runs.append(hs.train(model, texts, RECIPE, **OPTIONS | {"reuse": reuse}))
    assert chunks[0] == chunks[1]
    assert runs[1].report.fvu < 0.9 * runs[0].report.fvu


@pytest.mark.cpu
@pytest.mark.parametrize("stop_step", [5, 24, 29, 50])
def test_resume_within_fill_is_exact(model, texts, tmp_path, monkeypatch, stop_step):
    def train(**options):
        return hs.train(model, texts, RECIPE, **OPTIONS | {"reuse": 3} | options)

    def failing_step(self, *batch, step=SAETrainer.step):
        if self.completed_steps == stop_step:
            raise ZeroDivisionError
        step(self, *batch)

    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(SAETrainer, "step", failing_step)
        train(out=tmp_path, save_every=1)
    with pytest.raises(ValueError, match="reuse was 3 and is 2"):
        train(out=tmp_path, reuse=2)
    assert has_same_weights(train(out=tmp_path).sae, train().sae)


def test_default_reuse_follows_extraction_cost(model, texts):
    def get_reuse(model, data, *recipes):
        run = hs.train(model, data, recipes, **FAST_SETTINGS | {"tokens": 128, "reuse": None})
        return run.saes[0].provenance["training"]["reuse"]

    # A block of the tiny model counts as 12,288 weights, and an encoder of 512 latents 16,384.
    wide = hs.Recipe(HOOK, 512)
    assert get_reuse(model, texts, wide) == 2
    assert get_reuse(model, texts, wide, wide) == 1
    assert get_reuse(model, texts, hs.Recipe("blocks.2.hook_resid_post", 512)) == 4
    assert get_reuse(model, texts, hs.Recipe("blocks.0.hook_resid_pre", 512)) == 1
    assert get_reuse(None, randn(500, 8), hs.Recipe("x", 256)) == 1


@pytest.mark.parametrize(("reuse", "batch_size"), [(1, 128), (2, 256), (4, 512), (16, 512)])
def test_reuse_raises_batch_size_of_short_run(reuse, batch_size):
    assert Settings(tokens=50_000).resolve_batch_size(1, reuse) == batch_size
