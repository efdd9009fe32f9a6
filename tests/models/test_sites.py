"""Every site of every family, against TransformerLens's own hooks and plain transformers."""

import logging

import pytest
import support
import torch
import transformers
from support import ALL_FAMILIES, make_identity_sae, make_random_sae, make_token_ids

import hooked_sae as hs
from hooked_sae.models.extractor import ActivationExtractor
from hooked_sae.models.sites import (
    edit_site,
    find_site,
    find_site_mapping,
    get_hook_points,
    probe_sites,
)
from hooked_sae.sae.hook import Hook

pytestmark = pytest.mark.filterwarnings("ignore:A forward hook edited hook_scale")
TOKENS = make_token_ids(2, 12)
ORDINARY = (TOKENS != 0)[..., None]
COMMON_HOOKS = ["hook_resid_pre", "hook_resid_post", "hook_attn_out", "hook_mlp_out", "attn.hook_z"]
COMMON_HOOKS += ["mlp.hook_in", "mlp.hook_post"]
MID = "blocks.1.hook_resid_mid"


def resolve_block_hooks(model):
    """Return the middle block's valid sites, and the error message for each other hook."""
    sites, errors = {}, {}
    for name in {point.name for name, point in model.hook_dict.items() if "blocks.1." in name}:
        try:
            sites[name] = find_site(model, name)
        except ValueError as error:
            errors[name] = str(error)
    return sites, errors


def compute_logits_and_gradient(model):
    logits = model(TOKENS)
    weight = model.embed.original_component.weight
    return logits, torch.autograd.grad(logits.square().mean(), weight)[0]


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_activations_edits_and_gradients_match_transformer_lens(models, family):
    model = models[family]
    sites, errors = resolve_block_hooks(model)
    assert {model.hook_dict[f"blocks.1.{name}"].name for name in COMMON_HOOKS} <= set(sites)
    assert all(
        "does not fire" in message or "one vector per token" in message
        for message in errors.values()
    )
    cache = model.run_with_cache(TOKENS)[1]
    for site, activations in probe_sites(model, TOKENS, list(sites.values())).items():
        torch.testing.assert_close(activations, cache[site.name].flatten(2), msg=site.name)
    for name, site in sites.items():
        if not site.is_resid_mid:
            with edit_site(get_hook_points(model), site, torch.tanh):
                actual = compute_logits_and_gradient(model)
            with model.hooks([(name, lambda x, hook: x.tanh())]):
                torch.testing.assert_close(actual, compute_logits_and_gradient(model), msg=name)


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_error_term_preserves_gradients_inside_norm(models, family):
    model = models[family]
    norm = "ln2_post" if family == "olmo2" else "ln2"
    clean = compute_logits_and_gradient(model)
    with hs.splice(
        model, make_random_sae(hook=f"blocks.1.{norm}.hook_normalized"), error_term=True
    ):
        torch.testing.assert_close(compute_logits_and_gradient(model), clean, atol=1e-4, rtol=1e-4)


def test_attribute_supports_site_inside_norm(models):
    sae = make_random_sae(hook="blocks.1.ln2.hook_normalized")
    result = hs.attribute(models["llama"], sae, "the red cat", 5, verify=0)
    assert result.table["integrated"].sum() == pytest.approx(result.change, rel=0.02)


@pytest.mark.parametrize("family", ALL_FAMILIES[3:])
def test_evaluate_matches_splice_at_common_sites(models, family):
    model = models[family]
    hooks = [MID, *(f"blocks.1.{name}" for name in COMMON_HOOKS)]
    sites = [find_site(model, hook) for hook in hooks]
    assert ActivationExtractor(model, sites, TOKENS).fast_model is not None
    saes = [make_random_sae(d=site.width, hook=h) for site, h in zip(sites, hooks, strict=True)]
    for sae, report in zip(saes, hs.evaluate(model, saes, TOKENS), strict=True):
        with hs.splice(model, sae), torch.no_grad():
            losses = model(TOKENS, return_type="loss", loss_per_token=True)
        expected = losses[ORDINARY[:, :-1, 0]].mean().item()
        assert report.ce_spliced == pytest.approx(expected, abs=1e-4), sae.hook
        assert report.kl > 1e-3


@pytest.mark.parametrize("hook", [MID, "blocks.1.mlp.hook_in"])
@pytest.mark.parametrize("family", ALL_FAMILIES[2:])
def test_mid_block_splice_matches_transformers(models, folders, family, hook):
    """resid_mid changes the skip connection too; the MLP's input does not, even on OLMo-2."""
    plain = transformers.AutoModelForCausalLM.from_pretrained(folders[family]).to(TOKENS.device)
    block, sae, activations = plain.model.layers[1], make_random_sae(hook=hook), []

    def apply_sae(x):
        return torch.where(ORDINARY, sae(x), x)

    if hook == MID:
        after = hasattr(block, "post_feedforward_layernorm")
        before = getattr(block, "pre_feedforward_layernorm", None)
        steps = [before, block.mlp, block.post_feedforward_layernorm] if after else []
        steps = [step for step in steps if step] or [block.post_attention_layernorm, block.mlp]
        branch = torch.nn.Sequential(*steps)
        steps[0].register_forward_pre_hook(lambda _, args: activations.append(args[0]))
        block.register_forward_hook(lambda *_: (mid := apply_sae(activations[0])) + branch(mid))
    else:
        block.mlp.register_forward_pre_hook(lambda _, args: apply_sae(args[0]))
    with hs.splice(models[family], sae):
        torch.testing.assert_close(models[family](TOKENS), plain(TOKENS).logits, atol=2e-4, rtol=0)


@pytest.mark.parametrize("heads", [9, 7])
def test_find_site_distinguishes_head_and_position_axes(heads, folders, tmp_path):
    sizes = {"hidden_size": 4 * heads, "num_attention_heads": heads, "head_dim": 4}
    config = transformers.AutoConfig.from_pretrained(
        folders["qwen3"], num_key_value_heads=heads, **sizes
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model = hs.load_model(tmp_path)
    for name in ("q_norm.hook_out", "hook_pattern", "hook_cos"):
        with pytest.raises(ValueError, match="one vector per token"):
            find_site(model, f"blocks.1.attn.{name}")
    report = hs.evaluate(model, make_identity_sae(4 * heads, "blocks.1.attn.hook_rot_q"), TOKENS)
    assert (report.fvu, report.kl) == pytest.approx((0, 0), abs=1e-6)


def test_site_mapping_requires_input_before_target(model):
    reads = [Hook(support.HOOK), Hook("blocks.2.hook_resid_pre")]
    writes = [Hook("blocks.2.mlp.hook_post")]
    mapping = find_site_mapping([model], reads, writes)
    assert (mapping.d_in, mapping.d_out) == (64, 128)
    assert [site.layer for site in mapping.sites] == [1, 2, 2]
    with pytest.raises(ValueError, match=r"target blocks\.1\.hook_resid_pre is computed before"):
        find_site_mapping([model], writes, reads)


def test_splice_survives_reset_hooks_and_leaves_no_hook(model):
    with hs.splice(model, make_random_sae()):
        expected = model(TOKENS)
        model.reset_hooks()
        assert torch.equal(model(TOKENS), expected)
    assert not any(point.fwd_hooks for point in model.hook_dict.values())


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_no_valid_site_logs_a_warning(models, family, caplog):
    for site in resolve_block_hooks(models[family])[0].values():
        ActivationExtractor(models[family], [site], TOKENS)
    records = [record for record in caplog.records if record.name.startswith("hooked_sae")]
    assert not [record.getMessage() for record in records if record.levelno >= logging.WARNING]
