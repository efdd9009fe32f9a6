"""Features, cards, steering, ablation and attribution for a crosscoder, against plain hooks."""

import pytest
import torch
import torch.nn.functional as F
from support import D_MODEL, HOOK, make_random_sae, make_token_ids

import hooked_sae as hs


@pytest.fixture(scope="module")
def tokens(device):
    return make_token_ids(4).to(device)


@pytest.fixture(scope="module")
def features(pair, crossed, tokens):
    return hs.Features(pair, crossed.sae, tokens)


@pytest.fixture(scope="module")
def latents(pair, crossed, tokens):
    with torch.no_grad():
        x = torch.cat([model.run_with_cache(tokens)[1][HOOK] for model in pair], -1)
        return crossed.sae.encode(x) * (tokens != 0)[..., None]


@pytest.fixture(scope="module")
def feature(features, latents):
    return features[int(latents.sum((0, 1)).argmax())]


def run_with_offset(model, tokens, change, name=HOOK):
    return model.run_with_hooks(tokens, fwd_hooks=[(name, lambda x, hook: x + change)])


def test_features_and_encode_read_both_models(pair, features, latents, tokens):
    torch.testing.assert_close(features.record["maximum"], latents.amax((0, 1)).cpu())
    pooled = hs.encode(pair, features.sae, tokens, pool="max")
    torch.testing.assert_close(pooled.cpu(), latents.amax(1).cpu())


def test_card_shows_norm_and_logits_per_source(pair, feature, tokens):
    sae, page = feature.features.sae, feature._repr_html_()
    parts = sae.W_dec.detach().chunk(2, 1)
    for model, W_dec, source in zip(pair, parts, feature.effects.sources, strict=True):
        reference = hs.Features(model, make_random_sae(d_sae=sae.d_sae, W_dec=W_dec), tokens)
        assert source.promoted == reference[feature.index].promoted
        assert source.norm == pytest.approx(float(W_dec[feature.index].norm()))
        assert f"{source.site}<br>norm {source.norm:#.3g}" in page


@torch.no_grad()
@pytest.mark.parametrize("source", [0, 1])
def test_steering_and_ablation_change_only_selected_model(pair, feature, latents, tokens, source):
    model, other, mask = pair[source], pair[1 - source], tokens != 0
    direction = feature.features.sae.W_dec[feature.index].chunk(2)[source]
    untouched = other(tokens)
    with hs.steer(model, feature, 2.0):
        actual = model(tokens)
        assert torch.equal(other(tokens), untouched)
        model.generate(tokens[:1, :4], 3, verbose=False)
    added = 2 * feature.max * direction * mask[..., None]
    torch.testing.assert_close(actual, run_with_offset(model, tokens, added), rtol=1e-4, atol=1e-4)

    ablated = run_with_offset(model, tokens, -latents[..., feature.index, None] * direction)
    with hs.steer(model, feature, mode="ablate"):
        torch.testing.assert_close(model(tokens), ablated, rtol=1e-4, atol=1e-4)
    after, before = (
        F.cross_entropy(logits[:, :-1][mask[:, :-1]], tokens[:, 1:][mask[:, :-1]])
        for logits in (ablated, model(tokens))
    )
    measured = feature.ablation(tokens, source=source).delta_ce
    assert measured == pytest.approx(float(after - before), abs=1e-5)


@torch.no_grad()
def test_steering_between_layers_adds_at_every_site(model, tokens):
    names = ["blocks.0.hook_mlp_out", "blocks.2.hook_mlp_out"]
    features = hs.Features(model, make_random_sae(d=2 * D_MODEL, hook=names), tokens)
    feature = max(features, key=lambda item: item.max)
    changes = feature.max * feature.features.sae.W_dec[feature.index] * (tokens != 0)[..., None]
    hooks = [
        (name, lambda x, hook, change=change: x + change)
        for name, change in zip(names, changes.chunk(2, -1), strict=True)
    ]
    expected = model.run_with_hooks(tokens, fwd_hooks=hooks)
    with hs.steer(model, feature):
        torch.testing.assert_close(model(tokens), expected, rtol=1e-4, atol=1e-4)
    assert all(source.promoted for source in feature.effects.sources)


@pytest.mark.parametrize("source", [0, 1])
def test_attribution_uses_selected_source(pair, crossed, latents, tokens, source):
    row, model = tokens[1:2, :6], pair[source]
    table = hs.attribute(pair, crossed.sae, row[0], (5, 6), source=source, verify=99).table
    top = table[table["kind"] == "latent"].iloc[0]
    change = torch.zeros(1, 6, D_MODEL)
    with torch.no_grad():
        direction = crossed.sae.W_dec[top["latent"]].chunk(2)[source]
        change[0, top["position"]] = -latents[1, top["position"], top["latent"]] * direction
        logits = (model(row) - run_with_offset(model, row, change))[0, -1]
    assert top["ablation"] == pytest.approx(float(logits[5] - logits[6]), abs=1e-4)
