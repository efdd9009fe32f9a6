import logging

import pytest
import torch
from support import FAMILIES, HOOK, make_corpus, make_token_ids, randn
from torch.utils.flop_counter import FlopCounterMode

import hooked_sae as hs
from hooked_sae.data import open_token_loader
from hooked_sae.models import extractor as extractor_module
from hooked_sae.models.extractor import ActivationExtractor
from hooked_sae.models.fast_model import FastModel, _compute_causal_attention
from hooked_sae.models.sites import find_site

NAMES = [
    "hook_resid_pre",
    "hook_resid_post",
    "hook_attn_out",
    "hook_mlp_out",
    "mlp.hook_post",
    "attn.hook_z",
    "mlp.hook_in",
]


def get_cached_activations(model, tokens, name):
    return model.run_with_cache(tokens, names_filter=name)[1][name].flatten(2)


@pytest.mark.parametrize("family", FAMILIES)
def test_fast_model_is_used_and_matches_run_with_cache(models, family):
    model, tokens = models[family], make_token_ids(seed=1)
    sites = {f"blocks.1.{name}": find_site(model, f"blocks.1.{name}") for name in NAMES}
    extractor = ActivationExtractor(model, list(sites.values()), make_token_ids())
    assert extractor.fast_model is not None
    actual = extractor.read_activations(tokens)
    for name, site in sites.items():
        assert find_site(model, site.name) == site
        assert not actual[site].requires_grad
        torch.testing.assert_close(
            actual[site], get_cached_activations(model, tokens, name), atol=1e-4, rtol=1e-4
        )
    head = find_site(model, "blocks.1.attn.hook_z", head=2)
    assert torch.equal(
        extractor.read_activations(tokens, [head])[head],
        actual[sites["blocks.1.attn.hook_z"]][..., 16:24],
    )


@pytest.mark.parametrize(
    "change",
    [
        "processed",
        "edited",
        "hooked",
        "training",
        pytest.param("device_map", marks=pytest.mark.cpu),
        "pre_gelu",
    ],
)
def test_extractor_reflects_model_changes(folders, change):
    model = hs.load_model(
        folders["gpt2"], **{"device_map": "cpu"} if change == "device_map" else {}
    )
    name = "blocks.1.mlp.hook_pre" if change == "pre_gelu" else HOOK
    if change == "processed":
        model.enable_compatibility_mode(disable_warnings=True)
    if change == "edited":
        model.blocks[0].attn.q.weight.data = 2 * model.blocks[0].attn.q.weight.data
    site, tokens = find_site(model, name), make_token_ids(seed=1)
    if change == "hooked":
        model.add_hook("blocks.0.attn.hook_pattern", lambda x, hook: x * 0)
    extractor = ActivationExtractor(model.train(change == "training"), [site], make_token_ids())
    actual = extractor.read_activations(tokens)[site]
    torch.testing.assert_close(
        actual, get_cached_activations(model.eval(), tokens, name), atol=1e-4, rtol=1e-4
    )


def test_extraction_stops_at_the_hook(model):
    site, tokens = find_site(model, HOOK), make_token_ids()
    extractor = ActivationExtractor(model, [site], tokens)
    extractor.fast_model = None  # The counter cannot see oneDNN's matmuls.
    flops = []
    for call in (
        lambda: extractor.read_activations(tokens),
        lambda: model(tokens, stop_at_layer=1),
    ):
        with FlopCounterMode(display=False) as counter:
            call()
        flops.append(counter.get_total_flops())
    assert flops[0] == flops[1] > 0


def select_dtype(model, hook, precision="auto"):
    extractor = ActivationExtractor(
        model,
        [find_site(model, hook)],
        open_token_loader(model, make_corpus(50)).sample_probe_ids(),
    )
    extractor.choose_precision(precision)
    return extractor.dtype


def test_auto_precision_requires_fast_and_accurate_bfloat16(pythia, monkeypatch):
    gpt2 = hs.load_model("gpt2", device="cpu")
    monkeypatch.setattr(extractor_module, "has_fast_bfloat16", lambda device: True)
    assert select_dtype(gpt2, "blocks.6.hook_resid_pre") == torch.bfloat16
    assert select_dtype(pythia, "blocks.5.hook_resid_post") == torch.float32
    assert select_dtype(pythia, "blocks.5.hook_resid_post", "bfloat16") == torch.bfloat16
    monkeypatch.setattr(extractor_module, "has_fast_bfloat16", lambda device: False)
    assert select_dtype(gpt2, "blocks.6.hook_resid_pre") == torch.float32


@pytest.mark.parametrize(
    ("family", "hook", "head", "message"),
    [
        ("pythia", "blocks.1.hook_resid_mid", None, r"no hook.*blocks\.1\.hook_resid_pre"),
        ("gpt2", "blocks.9.hook_mlp_out", None, r"blocks\.2\.hook_mlp_out.*3 blocks"),
        ("gpt2", "blocks.1.hook_mlp_in", None, "does not fire"),
        ("gpt2", "blocks.1.attn.hook_pattern", None, "one vector per token"),
        ("gpt2", HOOK, 1, "hook_z"),
        ("llama", "blocks.1.attn.hook_z", 4, "out of range for 4 heads"),
    ],
)
def test_find_site_raises_for_unusable_hook(models, family, hook, head, message):
    with pytest.raises(ValueError, match=message):
        find_site(models[family], hook, head)


@pytest.mark.parametrize("family", FAMILIES)
def test_matmul_attention_matches_fused_attention(models, family):
    site, tokens = find_site(models[family], "blocks.1.attn.hook_z"), make_token_ids()
    extractor = ActivationExtractor(models[family], [site], tokens)
    exact = extractor.read_activations(tokens)[site]
    extractor.choose_precision("bfloat16")
    extractor.fast_model.use_matmul_attention = True
    with torch.profiler.profile() as profile:
        actual = extractor.read_activations(tokens)[site]
    assert not any("scaled_dot" in event.key for event in profile.key_averages())
    assert (actual - exact).norm() < 0.04 * exact.norm()


@pytest.mark.parametrize("length", [1, 128, 129, 1000])
def test_blockwise_attention_matches_sdpa(length):
    q, k, v = randn(3, 2, 3, length, 8).double()
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.3)
    torch.testing.assert_close(_compute_causal_attention(q, k, v, 0.3), expected)


def get_log(caplog, level):
    records = [record for record in caplog.records if record.name == extractor_module.__name__]
    return "\n".join(record.getMessage() for record in records if record.levelno == level)


def test_extractor_logs_route_and_dtype(model, caplog):
    caplog.set_level(logging.INFO, extractor_module.__name__)
    select_dtype(model, HOOK, "bfloat16")
    assert "torch.bfloat16 through the fast model" in get_log(caplog, logging.INFO)
    with model.hooks([(HOOK, lambda x, hook: x)]):
        select_dtype(model, HOOK, "float32")
        model(make_token_ids())  # TransformerLens warns about a hook that never fires.
    assert "float32 through the bridge because the model has hooks" in get_log(caplog, logging.INFO)
    select_dtype(model, "blocks.1.ln2.hook_normalized")
    assert "Only the bridge computes" in get_log(caplog, logging.INFO)
    assert not get_log(caplog, logging.WARNING)


def test_unexpected_fast_model_failure_warns_and_uses_the_bridge(model, caplog, monkeypatch):
    monkeypatch.setattr(FastModel, "__call__", lambda *_: 1 / 0)
    site, tokens = find_site(model, HOOK), make_token_ids()
    actual = ActivationExtractor(model, [site], tokens).read_activations(tokens)[site]
    torch.testing.assert_close(actual, get_cached_activations(model, tokens, HOOK))
    assert get_log(caplog, logging.WARNING).count("ZeroDivisionError") == 1
