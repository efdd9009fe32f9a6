import warnings

import pytest
import support
import torch
from support import D_MODEL, HOOK, make_identity_sae, make_random_sae, make_token_ids

import hooked_sae as hs
from hooked_sae.models.splice import SAE_HOOK_SUFFIXES

TOKENS = make_token_ids(3, 12)
ORDINARY = (TOKENS != 0)[..., None]
MID, Z = "blocks.1.hook_resid_mid", "blocks.1.attn.hook_z"
TRANSCODER = {"hook": "blocks.1.mlp.hook_in", "target_hook": "blocks.1.hook_mlp_out"}
SAES = {
    "resid": lambda: make_random_sae(),
    "topk": lambda: make_random_sae(hs.TopK(4)),
    "jump": lambda: make_random_sae(hs.JumpReLU()),
    "mid": lambda: make_random_sae(hook=MID),
    "head": lambda: make_random_sae(d=8, hook=Z, head=2),
    "heads": lambda: make_random_sae(hook=Z),
    "transcoder": lambda: make_random_sae(
        **TRANSCODER, W_skip=0.1 * support.randn(D_MODEL, D_MODEL)
    ),
}


def get_hook_name(name, hook=HOOK):
    return f"{hook}.hook_sae_{name}"


def build_sae_hook(sae):
    return lambda x, hook: torch.where(ORDINARY, sae(x), x)


def count_hooks(model):
    modules = [*model.original_model.modules(), *model.hook_dict.values()]
    return [(len(m._forward_hooks), len(m._forward_pre_hooks)) for m in modules]


@pytest.mark.parametrize("family", support.FAMILIES)
def test_splice_replaces_activations_with_reconstruction(models, family):
    model, sae = models[family], make_random_sae()
    expected = model.run_with_hooks(TOKENS, fwd_hooks=[(HOOK, build_sae_hook(sae))])
    with hs.splice(model, sae):
        torch.testing.assert_close(model(TOKENS), expected)
    assert not torch.allclose(model(TOKENS), expected, atol=0.01)


@pytest.mark.parametrize("variant", SAES)
def test_error_term_preserves_logits_and_gradients(model, variant):
    def compute_logits_and_gradient():
        logits, weight = model(TOKENS), next(model.original_model.parameters())
        return logits, torch.autograd.grad(logits.square().mean(), weight)[0]

    logits, gradient = compute_logits_and_gradient()
    with hs.splice(model, SAES[variant](), error_term=True):
        spliced_logits, spliced_gradient = compute_logits_and_gradient()
    assert torch.equal(spliced_logits, logits)
    torch.testing.assert_close(spliced_gradient, gradient)


@pytest.mark.parametrize("error_term", [False, True])
def test_run_with_cache_includes_every_sae_hook(model, error_term):
    sae, x = make_random_sae(), model.run_with_cache(TOKENS)[1][HOOK]
    with hs.splice(model, sae, error_term):
        cache = model.run_with_cache(TOKENS)[1]
        filtered = model.run_with_cache(TOKENS, names_filter=get_hook_name("acts_post"))[1]
    f = sae.encode(x) * ORDINARY
    output = x if error_term else torch.where(ORDINARY, sae(x), x)
    expected = [x, sae.pre_activations(x), f, sae.decode(f), x - sae.decode(f), output]
    for name, tensor in zip(SAE_HOOK_SUFFIXES, expected, strict=True):
        torch.testing.assert_close(cache[get_hook_name(name)], tensor)
    assert list(filtered) == [get_hook_name("acts_post")]


@pytest.mark.parametrize("in_place", [False, True])
def test_latent_edit_adds_decoder_row(model, in_place):
    sae = make_random_sae()

    def edit_latent(f, hook):
        f = f if in_place else f.clone()
        f[..., 5] += 3
        return None if in_place else f

    added = [(HOOK, lambda x, hook: x + 3 * sae.W_dec[5] * ORDINARY)]
    expected = model.run_with_hooks(TOKENS, fwd_hooks=added)
    with hs.splice(model, sae, error_term=True):
        actual = model.run_with_hooks(TOKENS, fwd_hooks=[(get_hook_name("acts_post"), edit_latent)])
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_zeroed_error_matches_splice_without_error_term(model):
    with hs.splice(model, make_random_sae()):
        expected = model(TOKENS)
    with hs.splice(model, make_random_sae(), error_term=True):
        actual = model.run_with_hooks(
            TOKENS, fwd_hooks=[(get_hook_name("error"), lambda e, hook: 0 * e)]
        )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_backward_hooks_receive_latent_and_error_gradients(model):
    sae, gradients = make_random_sae(), {}

    def run_backward(*names):
        hooks = [(n, lambda g, hook, n=n: gradients.update({n: g})) for n in names]
        with model.hooks(bwd_hooks=hooks):
            weight = next(model.original_model.parameters())
            torch.autograd.grad(model(TOKENS)[:, -1, 7].sum(), weight)

    run_backward(HOOK)
    with hs.splice(model, sae, error_term=True):
        run_backward(get_hook_name("acts_post"), get_hook_name("error"))
    torch.testing.assert_close(gradients[get_hook_name("error")], gradients[HOOK] * ORDINARY)
    torch.testing.assert_close(
        gradients[get_hook_name("acts_post")], gradients[HOOK] * ORDINARY @ sae.W_dec.T
    )


@pytest.mark.parametrize("family", support.FAMILIES)
@pytest.mark.parametrize("variant", ["resid", "head", "transcoder"])
def test_cached_generation_matches_uncached(models, family, variant):
    model, tokens = models[family], TOKENS[:2, :5]
    with hs.splice(model, SAES[variant]()):
        actual = model.generate(tokens, 6, do_sample=False, stop_at_eos=False, verbose=False)
        for _ in range(6):
            tokens = torch.cat([tokens, model(tokens)[:, -1:].argmax(-1)], 1)
    assert torch.equal(actual, tokens)


def test_multiple_saes_compose(model):
    saes = [make_random_sae(hook=f"blocks.{i}.hook_resid_post", seed=i) for i in (2, 0)]
    expected = model.run_with_hooks(TOKENS, fwd_hooks=[(s.hook, build_sae_hook(s)) for s in saes])
    with hs.splice(model, saes):
        torch.testing.assert_close(model(TOKENS), expected)
    with hs.splice(model, saes[0]), hs.splice(model, saes[1]):
        torch.testing.assert_close(model(TOKENS), expected)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_resid_mid_reaches_the_skip_connection(models, family):
    model, sae = models[family], make_random_sae(hook=MID)
    mid = model.run_with_cache(TOKENS)[1][MID]
    with hs.splice(model, sae):
        cache = model.run_with_cache(TOKENS)[1]
    skipped = cache["blocks.1.hook_resid_post"] - cache["blocks.1.hook_mlp_out"]
    for actual in (cache[MID], skipped):
        torch.testing.assert_close(actual, build_sae_hook(sae)(mid, None), atol=1e-4, rtol=0)


def test_heads_are_spliced_independently(model):
    saes = [make_identity_sae(8, Z, gain=gain, head=head) for head, gain in [(1, 0.0), (3, 2.0)]]
    gains = torch.tensor([1.0, 0, 1, 2])[:, None]
    scaled = [(Z, lambda z, hook: torch.where(ORDINARY[..., None], z * gains, z))]
    expected = model.run_with_hooks(TOKENS, fwd_hooks=scaled)
    with hs.splice(model, saes):
        logits, cache = model.run_with_cache(TOKENS)
    torch.testing.assert_close(logits, expected)
    assert cache[get_hook_name("acts_post", f"{Z}.3")].shape == (3, 12, 16)


def test_transcoder_replaces_target(model):
    sae = SAES["transcoder"]()
    x = model.run_with_cache(TOKENS)[1][sae.hook]
    hooks = [(sae.target_hook, lambda y, hook: torch.where(ORDINARY, sae(x), y))]
    expected = model.run_with_hooks(TOKENS, fwd_hooks=hooks)
    with hs.splice(model, sae):
        torch.testing.assert_close(model(TOKENS), expected)


@pytest.mark.parametrize("variant", SAES)
def test_float32_sae_splices_into_bfloat16_model(folders, variant):
    model = hs.load_model(folders["llama"], dtype=torch.bfloat16)
    clean = model(TOKENS)
    with hs.splice(model, SAES[variant](), error_term=True):
        assert torch.equal(model(TOKENS), clean)
    with hs.splice(model, SAES[variant]()):
        logits = model(TOKENS)
    assert logits.dtype == torch.bfloat16 and logits.isfinite().all()
    assert not torch.equal(logits, clean)


def test_splice_applies_with_start_at_layer(model):
    tokens = TOKENS[1:2]
    resid = model(tokens, stop_at_layer=1)
    with hs.splice(model, make_random_sae(hook="blocks.2.hook_resid_pre")):
        torch.testing.assert_close(model(resid, start_at_layer=1), model(tokens))


@pytest.mark.parametrize(
    ("family", "tokenization", "text", "options", "message"),
    [
        ("pythia", {"bos": True}, "the cat", {"prepend_bos": True}, "prepend_bos=True"),
        ("llama", {"bos": False}, "the cat", {"prepend_bos": False}, "prepend_bos=False"),
        ("llama", {"bos": True}, "<start>the cat", {"prepend_bos": False}, "BOS twice"),
        ("gpt2", {"context": 4}, "the cat runs and sings", None, "rows of 4 tokens"),
    ],
)
def test_tokenization_mismatch_warns_once(models, family, tokenization, text, options, message):
    model, sae = models[family], make_random_sae(provenance={"data": tokenization})
    clean = model(text)
    with (
        pytest.warns(UserWarning, match=message) as records,
        hs.splice(model, sae, error_term=True),
    ):
        assert torch.equal(model(text), clean) and torch.equal(model(text), clean)
    assert len(records) == 1
    with warnings.catch_warnings(action="error"), hs.splice(model, sae):
        model(text, **options) if options else model("the cat")


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("family", support.FAMILIES)
def test_padded_batch_matches_individual_strings(models, family, side):
    model, texts = models[family], ["the cat runs over a tree", "a dog sings"]
    with hs.splice(model, make_random_sae()):
        individual = [
            model.run_with_cache(text)[1][get_hook_name("acts_post")][0] for text in texts
        ]
        batched = model.run_with_cache(texts, padding_side=side)[1][get_hook_name("acts_post")]
    for f, padded in zip(individual, batched, strict=True):
        assert not f[0].any() and f[1:].any(1).all()
        unpadded = padded[-len(f) :] if side == "left" else padded[: len(f)]
        torch.testing.assert_close(unpadded, f, atol=1e-4, rtol=1e-4)
        assert unpadded.count_nonzero() == padded.count_nonzero()


def test_metrics_raise_inside_intervention(model):
    features = hs.Features(model, make_random_sae(), TOKENS)
    for block in (hs.splice(model, make_random_sae()), hs.steer(model, features[0], 0)):
        with block:
            with pytest.raises(RuntimeError, match="outside the block"):
                hs.evaluate(model, make_random_sae(), TOKENS)
            with pytest.raises(RuntimeError, match="outside the block"):
                features[0].ablation(TOKENS)


def test_exception_removes_only_splice_hooks(model):
    with model.hooks(fwd_hooks=[(HOOK, lambda x, hook: 2 * x)]):
        before, names, logits = count_hooks(model), set(model.hook_dict), model(TOKENS)
        saes = [SAES[variant]() for variant in ("resid", "mid", "transcoder")]
        with pytest.raises(ZeroDivisionError), hs.splice(model, saes):
            model.run_with_hooks(
                TOKENS, fwd_hooks=[(get_hook_name("recons", MID), lambda x, hook: 1 / 0)]
            )
        assert (count_hooks(model), set(model.hook_dict)) == (before, names)
        assert torch.equal(model(TOKENS), logits)


@pytest.mark.parametrize(
    ("saes", "message"),
    [
        (lambda: [], "empty"),
        (lambda: [make_random_sae(), make_random_sae(seed=1)], "already spliced"),
        (lambda: make_random_sae(d=16), "maps 16 to 16"),
        (lambda: "my-sae", "SAE.load"),
    ],
)
def test_failed_splice_leaves_no_hooks(model, saes, message):
    before = count_hooks(model)
    with pytest.raises((ValueError, TypeError), match=message), hs.splice(model, saes()):
        pass
    assert count_hooks(model) == before
