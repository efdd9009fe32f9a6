"""Reading and editing a crosscoder's sites, against plain TransformerLens hooks."""

import copy

import pytest
import torch
from support import D_MODEL, FAST_SETTINGS, HOOK, make_random_sae, make_token_ids

import hooked_sae as hs
from hooked_sae.models.fingerprint import resolve_sites
from hooked_sae.models.multi_model import build_extractor

LAYERS = ["blocks.0.hook_mlp_out", "blocks.1.hook_resid_mid", "blocks.2.hook_attn_out"]


@pytest.fixture
def tokens(device):
    return make_token_ids(3).to(device)


def test_train_raises_for_different_tokenizers(pair, texts, monkeypatch):
    other = copy.deepcopy(pair[1].tokenizer).train_new_from_iterator(["zzz qqq"] * 9, 300)
    monkeypatch.setitem(vars(pair[1]), "_tokenizer", other)
    monkeypatch.setitem(vars(pair[1]), "tokenizer", other)
    names = " and ".join(model.cfg.model_name for model in pair)
    with pytest.raises(ValueError, match=f"{names} cannot receive the same tokens.*has the id"):
        hs.train(pair, texts, HOOK, tokens=100)


@torch.no_grad()
def test_models_may_differ_in_device_and_dtype(folders, pair, texts, tokens):
    mixed = [hs.load_model(folders["gpt2"], "cpu", torch.bfloat16), pair[1]]
    run = hs.train(
        mixed, texts, hs.Recipe(HOOK, 64), tokens=2000, precision="float32", **FAST_SETTINGS
    )
    assert run.sae.provenance["training"]["harvest_precision"] == "float32"
    sites = resolve_sites(mixed, run.sae).reads
    activations = build_extractor(pair[1], sites, tokens).read_activations(tokens)
    for model, site in zip(pair, sites, strict=True):
        expected = model.run_with_cache(tokens)[1][HOOK]
        assert (activations[site] - expected).norm() < 0.05 * expected.norm()
    with hs.splice(mixed, run.sae):
        assert mixed[0](tokens.cpu()).isfinite().all() and mixed[1](tokens).isfinite().all()


@torch.no_grad()
def test_cross_model_splice_reads_both_and_writes_each(pair, crossed, tokens):
    sae, mask = crossed.sae, (tokens != 0)[..., None]
    xs = [model.run_with_cache(tokens)[1][HOOK] for model in pair]
    outputs = [torch.where(mask, *both) for both in zip(sae(torch.cat(xs, -1)).chunk(2, -1), xs)]  # noqa: B905
    expected = [
        model.run_with_hooks(tokens, fwd_hooks=[(HOOK, lambda _, hook, new=new: new)])
        for model, new in zip(pair, outputs, strict=True)
    ]
    with hs.splice(pair, sae):
        for model, logits in zip(pair, expected, strict=True):
            actual, cache = model.run_with_cache(tokens)
            torch.testing.assert_close(actual, logits, rtol=1e-4, atol=1e-4)
            latents = sae.encode(torch.cat(xs, -1)) * mask
            torch.testing.assert_close(cache[f"{HOOK}.hook_sae_acts_post"], latents)
        with pytest.raises(ValueError, match="use_past_kv_cache=False"):
            pair[1].generate(tokens[:1, :5], 3, verbose=False)
        options = {"use_past_kv_cache": False, "do_sample": False, "verbose": False}
        assert pair[1].generate(tokens[:1, :5], 3, **options)[0, 5] == expected[1][0, 4].argmax()


@torch.no_grad()
def test_cross_layer_splice_reads_later_sites(model, tokens):
    sae, mask = make_random_sae(d=3 * D_MODEL, hook=LAYERS), (tokens != 0)[..., None]
    clean, cache = model.run_with_cache(tokens)
    outputs = sae(torch.cat([cache[name] for name in LAYERS], -1)).chunk(3, -1)
    halve = [("blocks.0.hook_attn_out", lambda x, hook: x / 2)]
    halved = model.run_with_hooks(tokens, fwd_hooks=halve)
    with hs.splice(model, sae):
        _, spliced = model.run_with_cache(tokens)
        with pytest.raises(ValueError, match="stop_at_layer"):
            model(tokens, stop_at_layer=1)
    stream = spliced["blocks.1.hook_resid_post"] - spliced["blocks.1.hook_mlp_out"]
    for actual, output in zip(
        [spliced[LAYERS[0]], stream, spliced[LAYERS[2]]], outputs, strict=True
    ):
        torch.testing.assert_close(actual * mask, output * mask, rtol=1e-4, atol=1e-4)
    with hs.splice(model, sae, error_term=True):
        torch.testing.assert_close(model(tokens), clean)
        torch.testing.assert_close(model.run_with_hooks(tokens, fwd_hooks=halve), halved)
