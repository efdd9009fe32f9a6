"""The reference is autograd through plain transformers, with its norms and branches frozen."""

import pytest
import torch
import transformers
from support import ALL_FAMILIES, make_random_sae, make_token_ids

import hooked_sae as hs
from hooked_sae.analysis.features.weights import DecoderProjector
from hooked_sae.models.linearization import freeze_norm_scales
from hooked_sae.models.sites import edit_site, find_site, get_hook_points

TOKENS = make_token_ids(1, 6)
SITES = ["hook_resid_post", "hook_resid_mid", "hook_attn_out", "hook_mlp_out", "attn.hook_out"]
SITES += ["attn.hook_z", "mlp.hook_out", "mlp.hook_post", "ln1_post.hook_in"]
SITES += ["ln2_post.hook_normalized"]


def freeze_scale(norm, args, out):
    """The norm's equation, with its scale a constant."""
    x, is_layer_norm = args[0], isinstance(norm, torch.nn.LayerNorm)
    x = x - x.mean(-1, keepdim=True) if is_layer_norm else x
    gain = 1 + norm.weight if "Gemma" in type(norm).__name__ else norm.weight
    linear = x / x.square().mean(-1, keepdim=True).sqrt().detach() * gain
    return out.detach() + linear - linear.detach()


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_frozen_norm_gradients_match_constant_scales(models, folders, family):
    model = models[family]
    plain = transformers.AutoModelForCausalLM.from_pretrained(folders[family]).to(TOKENS.device)
    for module in plain.modules():
        if "Norm" in type(module).__name__:
            module.register_forward_hook(freeze_scale)

    def compute_gradient(logits, weight):
        return torch.autograd.grad(logits[0, -1, 7], weight)[0]

    expected = compute_gradient(plain(TOKENS).logits, plain.get_input_embeddings().weight)
    weight, clean = model.embed.original_component.weight, model(TOKENS)
    with freeze_norm_scales(model):
        logits = model(TOKENS)
    torch.testing.assert_close(logits, clean, atol=1e-4, rtol=0)
    assert (compute_gradient(logits, weight) - expected).norm() < 1e-3 * expected.norm()
    assert (compute_gradient(clean, weight) - expected).norm() > 0.01 * expected.norm()


def compute_autograd_logits(model, site, direction):
    """The derivative of the last logits along a direction, with no other branch responding."""
    branch = "attn" if "attn" in site.name or "ln1" in site.name else "mlp"
    fixed = [f"blocks.{i}.hook_{b}_out" for i in (1, 2) for b in ("attn", "mlp")]
    if not site.is_resid_mid and site.name != "blocks.1.hook_out":
        fixed.remove(f"blocks.1.hook_{branch}_out")
    elif site.is_resid_mid:  # Its edit is made through the attention's output.
        fixed.remove("blocks.1.hook_attn_out")
    amount, outputs = torch.zeros((), requires_grad=True), []
    hooks = [(name, lambda x, hook: x.detach()) for name in fixed]
    hooks.append(("unembed.hook_out", lambda x, hook: outputs.append(x[0, -1])))
    with freeze_norm_scales(model), model.hooks(hooks):  # noqa: SIM117
        with edit_site(get_hook_points(model), site, lambda x: x + amount * direction):
            model(TOKENS)
    weights = torch.zeros(len(outputs[0]), requires_grad=True)
    (slope,) = torch.autograd.grad(outputs[0] @ weights, amount, create_graph=True)
    logits = torch.autograd.grad(slope, weights)[0][: len(model.tokenizer)]
    return logits - logits.mean()


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_feature_logits_match_autograd_up_to_scale(models, family):
    model = models[family]
    hooks = [(f"blocks.1.{name}", None) for name in SITES if f"blocks.1.{name}" in model.hook_dict]
    for hook, head in [*hooks, ("blocks.1.attn.hook_z", 2)]:
        site = find_site(model, hook, head)
        sae = make_random_sae(d=site.width, hook=hook, head=head)
        expected = compute_autograd_logits(model, site, sae.W_dec[4].detach())
        promoted, suppressed = DecoderProjector(model, sae, site).rank_logits(torch.tensor([4]))
        ids, values = (torch.tensor(c) for c in zip(*promoted[0], *suppressed[0], strict=True))
        ranked = torch.cat([expected.topk(8).indices, expected.topk(8, largest=False).indices])
        assert ids.tolist() == ranked.tolist(), hook
        torch.testing.assert_close(
            values / values[0], expected[ids] / expected.max(), atol=1e-4, rtol=0, msg=hook
        )


def test_olmo_mlp_input_has_no_direct_path(models):
    sae = make_random_sae(hook="blocks.1.mlp.hook_in")
    assert hs.Features(models["olmo2"], sae, make_token_ids(2))[0].promoted == []
