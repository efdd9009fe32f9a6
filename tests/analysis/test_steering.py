import pytest
import torch
from support import HOOK, make_random_sae, make_token_ids

import hooked_sae as hs

TOKENS = make_token_ids(4, 12)
TOKEN_MASK = (TOKENS != 0)[..., None]


@pytest.fixture(scope="module")
def features(model):
    sae = make_random_sae()
    return hs.Features(model, sae.replace(W_dec=3 * sae.W_dec), make_token_ids(20))


def get_activations(model, hook=HOOK):
    return model.run_with_cache(TOKENS)[1][hook]


@pytest.mark.parametrize(
    ("mode", "strength"), [("add", [2, -0.5]), ("clamp", [2, -0.5]), ("ablate", None)]
)
def test_steer_matches_editing_spliced_latents(model, features, mode, strength):
    def edit_latents(f, hook):
        for latent, multiplier in zip((3, 8), strength or (0, 0), strict=True):
            f[..., latent] = multiplier * features[latent].max + f[..., latent] * (mode == "add")

    with hs.splice(model, features.sae, error_term=True), torch.no_grad():
        expected = model.run_with_hooks(
            TOKENS, fwd_hooks=[(f"{HOOK}.hook_sae_acts_post", edit_latents)]
        )
    with hs.steer(model, [features[3], features[8]], strength, mode=mode):
        torch.testing.assert_close(model(TOKENS), expected, atol=1e-4, rtol=0)
    assert not torch.allclose(model(TOKENS), expected, atol=1e-3)


@pytest.mark.parametrize("mode", ["add", "clamp"])
def test_control_has_equal_norm_and_random_direction(model, features, mode):
    def compute_change(**options):
        with hs.steer(model, features[3], 2, mode=mode, **options):
            steered = get_activations(model)
        return steered - get_activations(model)

    state = torch.get_rng_state()
    real, control = compute_change(), compute_change(control=True)
    torch.testing.assert_close(control.norm(dim=-1), real.norm(dim=-1))
    assert torch.cosine_similarity(real, control, dim=-1).abs().max() < 0.6
    assert not (real * ~TOKEN_MASK).any()
    assert torch.equal(compute_change(control=True), control)
    assert not torch.equal(compute_change(control=True, seed=1), control)
    assert torch.equal(torch.get_rng_state(), state)


def test_steer_reads_transcoder_input_and_edits_target(model):
    sae = make_random_sae(hook="blocks.1.mlp.hook_in", target_hook="blocks.1.hook_mlp_out")
    f = sae.encode(get_activations(model, sae.hook))[..., 3, None] * TOKEN_MASK
    expected = get_activations(model, sae.target_hook) - f * sae.W_dec[3]
    with hs.steer(model, hs.Features(model, sae, TOKENS)[3], mode="ablate"):
        torch.testing.assert_close(get_activations(model, sae.target_hook), expected)
    assert f.any()


def test_steer_applies_to_every_generated_token(model, features):
    tokens = TOKENS[:1, :4]
    with hs.steer(model, features[3], 0.5, mode="clamp"):
        generated = model.generate(tokens, 8, do_sample=False, stop_at_eos=False, verbose=False)
        for _ in range(8):
            tokens = torch.cat([tokens, model(tokens)[:, -1:].argmax(-1)], 1)
    assert torch.equal(generated, tokens)


def test_steer_raises_on_invalid_arguments(model, features):
    dead_features = hs.Features(model, make_random_sae(b_enc=torch.full((96,), -1e4)), TOKENS)
    for arguments, options, message in [
        ((3,), {}, r"features\[i\]"),
        ((features[3],), {"mode": "scale"}, "mode must be"),
        ((features[3], 2), {"mode": "ablate"}, "no strength"),
        ((features[3], [1, 2]), {}, "one for each"),
        ((features[3], float("nan")), {}, "must be a number"),
        (([features[3], features[3]],), {}, "twice"),
        ((dead_features[0],), {}, "never fired"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            hs.steer(model, *arguments, **options).__enter__()


def test_ablation_with_layer_norm_matches_across_steer_splice_and_attribute(model):
    sae, row = make_random_sae(normalize="layer_norm"), TOKENS[1:2]
    features = hs.Features(model, sae, make_token_ids(20))
    result = hs.attribute(model, sae, row, (7, 9), verify=1000)
    latent = result.table.query("kind == 'latent' and position == 11")["latent"].iloc[0]

    def compute_ablated_logits(positions):
        def edit_latents(f, hook):
            f[:, positions, latent] = 0

        with hs.splice(model, sae, error_term=True), torch.no_grad():
            return model.run_with_hooks(
                row, fwd_hooks=[(f"{HOOK}.hook_sae_acts_post", edit_latents)]
            )

    with hs.steer(model, features[latent], mode="ablate"):
        steered = model(row)
    torch.testing.assert_close(steered, compute_ablated_logits(slice(None)), atol=1e-4, rtol=0)
    logits = compute_ablated_logits(11)[0, -1]
    (effect,) = result.table.query("latent == @latent and position == 11")["ablation"]
    assert effect == pytest.approx(result.value - (logits[7] - logits[9]).item(), abs=1e-4)


@pytest.mark.filterwarnings("ignore:Th.*(SAE|tokens)")
@pytest.mark.parametrize(
    "name", ["distilgpt2", "EleutherAI/pythia-14m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_identity_interventions_preserve_string_and_chat_outputs(name):
    model = hs.load_model(name)
    prompts = ["def main():", ["The cat sat on the", "Once upon"]]
    if model.tokenizer.chat_template:
        chat = [{"role": "user", "content": "Hi"}]
        prompts += [model.tokenizer.apply_chat_template(chat, tokenize=False)]
    sae = make_random_sae(d=model.cfg.d_model, provenance={"data": {"bos": "pythia" in name}})
    feature = hs.Features(model, sae, ["The cat sat on the mat."])[0]

    def compute_logits():
        with torch.no_grad():
            return [model(prompt) for prompt in prompts]

    def generate_texts():
        return [model.generate(prompt, 2, do_sample=False, verbose=False) for prompt in prompts]

    expected_logits, expected_texts = compute_logits(), generate_texts()
    with hs.splice(model, sae, error_term=True):
        assert all(map(torch.equal, compute_logits(), expected_logits))
    with hs.steer(model, feature, 0):
        assert generate_texts() == expected_texts
