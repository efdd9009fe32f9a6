import numpy as np
import pytest
import support
import torch
from support import HOOK, make_random_sae, make_token_ids

import hooked_sae as hs

TOKENS, BASELINE_TOKENS = (make_token_ids(2, 7, seed=seed)[1:] for seed in (0, 1))
ACTS, ERROR = f"{HOOK}.hook_sae_acts_post", f"{HOOK}.hook_sae_error"


def compute_logit_difference(logits):
    return logits[:, -1, 7] - logits[:, -1, 9]


def test_columns_match_brute_force_splice(model):
    sae = make_random_sae(hs.TopK(4))
    result = hs.attribute(model, sae, TOKENS, (7, 9), verify=1000)
    with hs.splice(model, sae, error_term=True):
        cache = model.run_with_cache(TOKENS)[1]
        f, error = cache[ACTS], cache[ERROR]

        def compute_metric(f, error):
            hooks = [(ACTS, lambda _, hook: f), (ERROR, lambda _, hook: error)]
            return compute_logit_difference(
                model.run_with_hooks(TOKENS.expand(len(f), -1), fwd_hooks=hooks)
            )

        def compute_attributions(alphas):
            leaves = [(alphas[:, None, None] * t).requires_grad_() for t in (f, error)]
            df, de = torch.autograd.grad(compute_metric(*leaves).sum(), leaves)
            return (f * df).mean(0), (error * de).mean(0).sum(-1)

        gradient, integrated = (
            compute_attributions(torch.ones(1)),
            compute_attributions((torch.arange(400) + 0.5) / 400),
        )
        assert result.value == pytest.approx(compute_metric(f, error).item(), abs=1e-4)
        assert result.baseline == pytest.approx(compute_metric(0 * f, 0 * error).item(), abs=1e-4)
        assert len(result.table) == f.count_nonzero() + 6
        for row in result.table.itertuples():
            is_error = int(row.kind == "error")
            index = row.position if is_error else (row.position, row.latent)
            edited = [f.clone(), error.clone()]
            edited[is_error][0][index] = 0
            assert row.ablation == pytest.approx(
                result.value - compute_metric(*edited).item(), abs=1e-4
            )
            assert row.gradient == pytest.approx(gradient[is_error][index].item(), abs=1e-4)
            assert row.integrated == pytest.approx(integrated[is_error][index].item(), abs=0.01)
    assert result.table["integrated"].abs().is_monotonic_decreasing


@pytest.mark.parametrize("family", support.FAMILIES)
@pytest.mark.parametrize("baseline", [None, BASELINE_TOKENS], ids=["zero", "prompt"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"hook": "blocks.1.attn.hook_z", "head": 1, "d": 8},
        {"hook": "blocks.1.mlp.hook_in", "target_hook": "blocks.1.hook_mlp_out"},
    ],
    ids=["resid", "head", "transcoder"],
)
def test_integrated_gradients_sum_to_change(models, family, baseline, settings):
    model = models[family]
    result = hs.attribute(
        model, make_random_sae(**settings), TOKENS, compute_logit_difference, baseline=baseline
    )
    assert result.table["integrated"].sum() == pytest.approx(result.change, rel=0.02)
    assert result.value == pytest.approx(compute_logit_difference(model(TOKENS)).item(), abs=1e-4)
    assert result.table["ablation"].notna().sum() == 10


def test_baseline_at_resid_mid_equals_baseline_prompt_metric(model):
    sae = make_random_sae(hook="blocks.1.hook_resid_mid")
    result = hs.attribute(
        model, sae, TOKENS, compute_logit_difference, baseline=BASELINE_TOKENS, verify=0
    )
    assert result.baseline == pytest.approx(
        compute_logit_difference(model(BASELINE_TOKENS)).item(), abs=1e-4
    )
    assert result.table["integrated"].sum() == pytest.approx(result.change, rel=0.02)


def test_attribute_runs_pretrained_model_in_inference_mode(pythia):
    sae, prompt = (
        make_random_sae(hs.TopK(8), d=128, provenance={"data": {"bos": True}}),
        "One, two,",
    )
    with torch.inference_mode():
        result = hs.attribute(pythia, sae, prompt, " three")
    log_p = pythia(prompt, prepend_bos=True)[0, -1].log_softmax(0)
    assert result.value == pytest.approx(log_p[pythia.to_single_token(" three")].item(), abs=0.01)
    assert result.table["integrated"].sum() == pytest.approx(result.change, rel=0.02)
    assert all(p.grad is None for p in [*pythia.parameters(), *sae.parameters()])
    assert "to the error" in repr(result) and "<table" in result._repr_html_()


def test_attribute_warns_when_integral_does_not_converge(model):
    def compute_oscillating_metric(logits):
        return (50 * compute_logit_difference(logits)).sin()

    with pytest.warns(UserWarning, match="Raise max_steps"):
        assert (
            hs.attribute(
                model, make_random_sae(), TOKENS, compute_oscillating_metric, max_steps=30
            ).steps
            <= 30
        )


@pytest.mark.parametrize(
    ("metric", "options", "message"),
    [
        ("the red cat", {}, "not one token"),
        ((1, 2, 3), {}, "two tokens"),
        (lambda logits: logits[0, -1], {}, "one finite number"),
        (lambda logits: np.pi, {}, "one finite number"),
        (lambda logits: logits[0, -1].argmax(), {}, "no gradient"),
        (7, {"baseline": BASELINE_TOKENS[:, :4]}, "as long as the prompt"),
    ],
)
def test_attribute_raises_on_invalid_arguments(model, metric, options, message):
    with pytest.raises(ValueError, match=message):
        hs.attribute(model, make_random_sae(), TOKENS, metric, **options)
