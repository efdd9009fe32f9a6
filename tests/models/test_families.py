"""Architectures on which a shortcut could be wrong. The reference is plain transformers."""

import numpy as np
import pytest
import torch
import transformers
from support import (
    D_MODEL,
    FAST_SETTINGS,
    NONSTANDARD_FAMILIES,
    make_identity_sae,
    make_random_sae,
    make_token_ids,
)

import hooked_sae as hs
from hooked_sae.models import bridge
from hooked_sae.models.direct_path import project_to_unembedding
from hooked_sae.models.extractor import FINAL_SITE, ActivationExtractor
from hooked_sae.models.sites import find_site

TOKENS = make_token_ids(4, 12)[1::2]
PROMPT = TOKENS[:1, 1:7]
for_each_family = pytest.mark.parametrize("family", NONSTANDARD_FAMILIES)


def load_reference(directory):
    model = transformers.AutoModelForCausalLM.from_pretrained(directory).to(TOKENS.device)
    return model.requires_grad_(False), model.get_decoder().layers


def halve_output(_, __, output):
    """Leaves the first token unchanged, as a splice does."""
    return torch.cat([output[:, :1], output[:, 1:] / 2], 1)


def assert_report_matches_reference(model, reference, blocks, layer):
    sae = make_identity_sae(D_MODEL, f"blocks.{layer}.hook_resid_pre", gain=0.5)
    report = hs.evaluate(model, sae, TOKENS, progress=False)
    clean = reference(TOKENS).logits
    with blocks[layer - 1].register_forward_hook(halve_output):
        spliced = reference(TOKENS).logits
    for actual, logits in ((report.ce_clean, clean), (report.ce_spliced, spliced)):
        expected = torch.nn.functional.cross_entropy(logits[:, 1:-1].mT, TOKENS[:, 2:])
        assert actual == pytest.approx(expected.item(), abs=1e-4)


def make_transcoders(model, target_hook="hook_mlp_out"):
    return [
        make_random_sae(
            hs.TopK(2),
            seed=layer,
            hook=f"blocks.{layer}.mlp.hook_in",
            target_hook=f"blocks.{layer}.{target_hook}",
            b_dec=torch.zeros(D_MODEL),
        )
        for layer in range(model.cfg.n_layers)
    ]


@for_each_family
def test_train_learns_at_residual_and_mlp_sites(models, texts, family):
    recipes = [
        hs.Recipe("blocks.2.hook_resid_mid", 64, hs.TopK(8)),
        hs.Recipe("blocks.1.mlp.hook_in", 64, hs.TopK(8), target_hook="blocks.1.hook_mlp_out"),
    ]
    run = hs.train(models[family], texts, recipes, tokens=2048, batch_size=128, **FAST_SETTINGS)
    assert all(report.fvu < 1 and report.kl > 0 for report in run.reports)


@for_each_family
def test_evaluate_matches_transformers(models, folders, family):
    assert_report_matches_reference(models[family], *load_reference(folders[family]), layer=2)


def test_blocks_that_share_keys_are_not_skipped(models):
    for family, expected in (("gemma4", 0), ("granite", 2), ("opt", 2)):
        extractor = ActivationExtractor(models[family], [FINAL_SITE], TOKENS)
        assert len(extractor.get_skippable_blocks(2)) == expected


@for_each_family
def test_card_logits_match_transformers(models, folders, family):
    model, (reference, _) = models[family], load_reference(folders[family])
    decoder = reference.get_decoder()
    norm = decoder.final_layer_norm if family == "opt" else decoder.norm
    sae = make_random_sae(hook="blocks.1.hook_mlp_out")
    inputs = torch.stack([100 * sae.W_dec[4], 0 * sae.W_dec[4]]).detach()
    logits = reference.lm_head(norm(inputs)) / getattr(reference.config, "logits_scaling", 1)
    expected = (logits[0] - logits[1])[: len(model.tokenizer)]
    expected = (expected - expected.mean()).topk(8).values
    promoted = hs.Features(model, sae, TOKENS, progress=False)[4].promoted
    np.testing.assert_allclose([value for _, value in promoted], expected.cpu(), atol=1e-3)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("family", "target_hook"),
    [*((family, "hook_mlp_out") for family in NONSTANDARD_FAMILIES), ("granite", "mlp.hook_out")],
)
def test_trace_edges_sum_to_real_values(folders, device, family, target_hook):
    """Without biases and position embeddings, the edges alone must account for each value."""
    model, (reference, _) = hs.load_model(folders[family], device), load_reference(folders[family])
    for name, weight in [*model.original_model.named_parameters(), *reference.named_parameters()]:
        if name.endswith(".bias") or "embed_positions" in name:
            weight.data.zero_()
    saes = make_transcoders(model, target_hook)
    graph = hs.trace(model, saes, PROMPT, 5, progress=False)
    probability = reference(PROMPT).logits[0, -1].softmax(0)[5].item()
    reference.config.final_logit_softcapping = None
    logits, logit_node = reference(PROMPT).logits[0, -1], graph.nodes.iloc[-1]
    totals = graph.edges.groupby("target")["weight"].sum()
    assert totals[logit_node.name] == pytest.approx((logits[5] - logits.mean()).item(), abs=1e-4)
    assert logit_node["probability"] == pytest.approx(probability, rel=1e-3)
    latents = graph.nodes.query("kind == 'latent'")
    expected = [n.activation - saes[n.layer].b_enc[n.latent].item() for n in latents.itertuples()]
    np.testing.assert_allclose(totals[latents.index], expected, atol=1e-4)
    # No MLP follows the last layer's, so in the frozen model the edge is the total effect.
    table = graph.check(latents.index[-2:])
    np.testing.assert_allclose(table["frozen"], table["predicted"], atol=1e-4)


def test_undeclared_logit_transform_is_detected(folders, device, monkeypatch):
    model = hs.load_model(folders["granite"], device)
    monkeypatch.setattr(model.adapter, "output_logits_scale", lambda: 1.0)
    assert_report_matches_reference(model, *load_reference(folders["granite"]), layer=1)
    with pytest.raises(ValueError, match="changes its logits after the unembedding"):
        hs.trace(model, make_transcoders(model), PROMPT)


def test_trace_raises_if_frozen_norm_differs_from_model(folders, device):
    model = hs.load_model(folders["granite"], device)
    bridge.get_wrapped_module(model.ln_final).register_forward_hook(lambda _, __, y: 2 * y)
    with pytest.raises(ValueError, match="Freezing the norm scales"):
        hs.trace(model, make_transcoders(model), PROMPT)


@pytest.mark.cpu
@pytest.mark.parametrize("on_cpu", [["model"], ["model.layers.0"]], ids=["unembedding", "most"])
def test_disk_offloaded_model_matches_model_in_memory(models, folders, tmp_path, on_cpu):
    names = ["embed_tokens", "rotary_emb", "norm", "layers.1", "layers.2"]
    on_disk = ["lm_head"] + ([] if on_cpu == ["model"] else [f"model.{name}" for name in names])
    device_map = dict.fromkeys(on_cpu, "cpu") | dict.fromkeys(on_disk, "disk")
    model = hs.load_model(folders["llama"], device_map=device_map, offload_folder=str(tmp_path))
    assert bridge.get_wrapped_module(model.unembed).weight.is_meta
    assert_report_matches_reference(model, *load_reference(folders["llama"]), layer=2)
    saes, pair = make_transcoders(model), (model, models["llama"])
    np.testing.assert_allclose(*(hs.trace(m, saes, PROMPT).edges for m in pair), atol=1e-5)
    site = find_site(model, "blocks.1.attn.hook_z")
    torch.testing.assert_close(*(project_to_unembedding(m, site, saes[0].W_dec) for m in pair))
    actual, expected = (hs.Features(m, saes[0], TOKENS)[4].promoted for m in pair)
    assert actual == expected
