import itertools
import json
import os
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import support
import torch
from support import HOOK, make_random_sae, make_token_ids

import hooked_sae as hs
from hooked_sae.analysis.features.statistics import TOKENS_AFTER, TOKENS_BEFORE
from hooked_sae.analysis.tokens import Vocabulary
from hooked_sae.data import open_token_loader
from hooked_sae.models.extractor import ActivationExtractor

ROWS = make_token_ids(40)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(ActivationExtractor, "get_batch_size", lambda *_: 7)


@pytest.fixture(scope="module")
def features(model):
    return hs.Features(model, make_random_sae(), ROWS)


@torch.no_grad()
def compute_latents(model, sae, rows):
    x = model.run_with_cache(rows, names_filter=sae.hook)[1][sae.hook]
    return sae.encode(x) * (rows != 0)[..., None]


@pytest.mark.parametrize("activation", [hs.ReLU(), hs.TopK(3), hs.JumpReLU()], ids=str)
def test_statistics_and_examples_match_brute_force(model, activation):
    sae = make_random_sae(activation)
    features, f = hs.Features(model, sae, ROWS, examples=5), compute_latents(model, sae, ROWS)
    table = features.table()
    assert features.tokens == (ROWS != 0).sum()
    for feature in features:
        activations = f[..., feature.index].cpu()
        peaks, positions = activations.max(1)
        top_rows = [row for row in peaks.argsort(descending=True)[:5].tolist() if peaks[row] > 0]
        assert [(e.row, e.position) for e in feature.top] == [(r, positions[r]) for r in top_rows]
        sampled = [example for _, example in feature.quantiles]
        assert len({(e.row, e.position) for e in sampled}) == min(5, activations.count_nonzero())
        for e in feature.top + sampled:
            start = e.position - e.index
            end = start + len(e.tokens)
            assert e.tokens == ROWS[e.row, start:end].tolist() and 0 not in e.tokens
            assert e.index == TOKENS_BEFORE or ROWS[e.row, start - 1] == 0
            assert end in (e.position + TOKENS_AFTER + 1, ROWS.shape[1]) or ROWS[e.row, end] == 0
            np.testing.assert_allclose(e.activations, activations[e.row, start:end], atol=1e-4)
        nonzero_values = activations[activations > 0].numpy()
        expected = [
            len(nonzero_values) / features.tokens,
            activations.max(),
            nonzero_values.sum() / max(len(nonzero_values), 1),
        ]
        row = table.loc[feature.index, ["density", "max", "mean"]]
        np.testing.assert_allclose(row.tolist(), expected, atol=1e-4)
        counts, edges = feature.histogram
        assert counts.sum() == len(nonzero_values) and (
            len(counts) >= 24 or not len(nonzero_values)
        )
        for edge, cumulative_count in zip(edges[1:], counts.cumsum(), strict=True):
            assert (
                (nonzero_values < edge - 1e-4).sum()
                <= cumulative_count
                <= (nonzero_values < edge + 1e-4).sum()
            )


def test_sampled_examples_are_uniform_with_accurate_quantiles(model):
    features, f = (
        hs.Features(model, make_random_sae(), ROWS),
        compute_latents(model, make_random_sae(), ROWS),
    )
    expected, estimated, rows = [], [], []
    for feature in (feature for feature in features if feature.firings > 100):
        activations = f[..., feature.index].cpu()
        for quantile, example in feature.quantiles:
            expected.append(
                float((activations[activations > 0] < example.activation).float().mean())
            )
            estimated.append(quantile)
            rows.append(example.row / len(ROWS))
    np.testing.assert_allclose(estimated, expected, atol=0.05)
    for fractions in (expected, rows):
        assert np.quantile(fractions, [0.25, 0.5, 0.75]) == pytest.approx(
            [0.25, 0.5, 0.75], abs=0.07
        )


@pytest.mark.parametrize("count", [0, 1, 2, 30])
@pytest.mark.parametrize("tokens", [300, 10**6])
def test_features_reads_each_text_once(model, count, tokens):
    texts, sae = ["the cat", *support.make_corpus(count)], make_random_sae()
    rows = (
        open_token_loader(model, texts)
        .read_first_epoch(tokens)
        .build_batch(0)
        .ids.to(support.DEVICE)
    )
    features = hs.Features(model, sae, iter(texts), tokens=tokens)
    assert features.tokens == (rows != 0).sum()
    counts = compute_latents(model, sae, rows).count_nonzero((0, 1))
    assert [feature.firings for feature in features] == counts.tolist()


def test_record_size_is_independent_of_token_count(model, features):
    small_features = hs.Features(model, features.sae, ROWS, tokens=64)
    assert 60 <= small_features.tokens <= 62
    assert [t.shape for t in small_features.record.values()] == [
        t.shape for t in features.record.values()
    ]


def test_features_handles_masked_sequences_and_dead_latents(model):
    rows = torch.cat([torch.zeros(7, 32, dtype=torch.long), ROWS[:2]])
    dead_features = hs.Features(model, make_random_sae(b_enc=torch.full((96,), -1e4)), rows)
    assert (
        "96 never fired" in repr(dead_features)
        and dead_features[3].top == dead_features[3].quantiles == []
    )
    assert (
        "never fired" in repr(dead_features[3]) and "never fired" in dead_features[3]._repr_html_()
    )
    assert dead_features.on_prompt("the cat").empty and dead_features.on_token(5).empty
    with pytest.raises(ValueError, match="no usable tokens"):
        hs.Features(model, make_random_sae(), rows[:7])


@pytest.mark.parametrize("family", support.FAMILIES)
@pytest.mark.parametrize("site", ["resid", "head", "neurons"])
def test_logit_effects_apply_projection_and_final_norm(models, family, site):
    model = models[family]
    hook, head, projection = {
        "resid": (HOOK, None, torch.eye(32)),
        "head": ("blocks.1.attn.hook_z", 2, model.W_O[1, 2]),
        "neurons": ("blocks.1.mlp.hook_post", None, model.W_out[1]),
    }[site]
    sae = make_random_sae(d=len(projection), hook=hook, head=head)
    feature = hs.Features(model, sae, ROWS[:2])[4]
    d = sae.W_dec[4] @ projection
    d = d if family == "llama" else d - d.mean()
    logits = (d / d.square().mean().sqrt() * model.ln_final.weight) @ model.W_U
    logits = (logits := logits[: len(model.tokenizer)].detach()) - logits.mean()
    for actual, largest in ((feature.promoted, True), (feature.suppressed, False)):
        values, ids = logits.topk(8, largest=largest)
        assert [name for name, _ in actual] == [
            Vocabulary(model).get_label(i) for i in ids.tolist()
        ]
        assert [value for _, value in actual] == pytest.approx(values.tolist(), abs=1e-3)


def test_logit_effects_are_empty_without_direct_path(model):
    feature = hs.Features(model, make_random_sae(hook="blocks.1.mlp.hook_in"), ROWS[:2])[0]
    assert feature.promoted == [] and ">Promotes</div>" not in feature._repr_html_()


def test_neighbours_match_cosine_similarity(features):
    W = features.sae.W_dec.detach()
    values, ids = torch.cosine_similarity(W, W[9:10]).topk(9)
    assert [i for i, _ in features[9].neighbours] == ids[1:].tolist()
    assert [c for _, c in features[9].neighbours] == pytest.approx(values[1:].tolist(), abs=1e-5)


def test_ablation_matches_subtraction_hook(model, features):
    sae, loss_mask = features.sae, ROWS[:, :-1] != 0
    f = compute_latents(model, sae, ROWS)[..., 7, None]
    options = {"return_type": "loss", "loss_per_token": True}
    hooks = [(HOOK, lambda x, hook: x - f * sae.W_dec[7])]
    ce_increase = (model.run_with_hooks(ROWS, fwd_hooks=hooks, **options) - model(ROWS, **options))[
        loss_mask
    ]
    actual = features[7].ablation(ROWS)
    assert (actual.firings, actual.tokens) == (f[:, :-1].count_nonzero(), loss_mask.sum())
    assert (
        actual.delta_ce == pytest.approx(ce_increase.mean().item(), abs=1e-6)
        and actual.delta_ce != 0
    )
    assert actual.per_firing == pytest.approx(ce_increase.sum().item() / actual.firings, abs=1e-5)


def test_on_prompt_and_on_token_match_activations(model, features):
    f = compute_latents(model, features.sae, model.to_tokens("the red cat"))[0].cpu()
    result = features.on_prompt("the red cat", top=2)
    assert result["latent"].tolist() == f[1:].topk(2).indices.flatten().tolist()
    assert result["token"].iloc[-1] == "' cat'"
    maxima = np.array([features[i].max for i in result["latent"]])
    np.testing.assert_allclose(result["of_max"] * maxima, f[1:].topk(2).values.flatten(), atol=1e-4)

    example = features[3].top[0]
    token = example.tokens[example.index]
    counts = {f.index: sum(e.tokens[e.index] == token for e in f.top) for f in features}
    table = features.on_token(token).query("top_examples > 0")
    assert table["top_examples"].to_dict() == {i: n for i, n in counts.items() if n}
    assert table["top_examples"].is_monotonic_decreasing


def test_load_round_trips_and_validates_files_and_sae(model, tmp_path):
    sae = make_random_sae()
    features = hs.Features(model, sae, ROWS[:9])
    features.save(tmp_path)
    features.labels[np.int64(2)] = "猫\x1b[2J"
    features.save(tmp_path)
    loaded = hs.Features.load(tmp_path, model, sae)
    assert loaded.table().equals(features.table()) and loaded.labels == features.labels
    assert loaded[2]._repr_html_() == features[2]._repr_html_()
    assert "\x1b" not in repr(loaded[2]) + loaded.table().to_string()
    with pytest.raises(FileExistsError, match="overwrite"):
        hs.Features(model, sae, ROWS[:2]).save(tmp_path)
    with pytest.raises(ValueError, match="another SAE"):
        hs.Features.load(tmp_path, model, make_random_sae(seed=1))
    (tmp_path / "features.safetensors").write_bytes(b"corrupt")
    with pytest.raises(ValueError, match="truncated"):
        hs.Features.load(tmp_path, model, sae)
    (tmp_path / "features.json").write_text(json.dumps({"format_version": 1}))
    with pytest.raises(ValueError, match="wrong fields"):
        hs.Features.load(tmp_path, model, sae)


def test_vocabulary_merges_multi_token_characters(model):
    text = "a 🙂👩‍🔬 שלום 猫猫\n"
    tokens = model.tokenizer.encode(text, add_special_tokens=False)
    pieces = Vocabulary(model).decode_pieces(tokens)
    assert "".join(pieces) == text and len(pieces) == len(tokens) and "🙂" in pieces


def test_invalid_arguments_raise_descriptive_errors(model, features, tmp_path):
    for call, message in [
        (lambda: features[96], "0 to 95"),
        (lambda: features.on_token("the red cat"), "not one token"),
        (lambda: features.on_token(10**6), "vocabulary"),
        (lambda: features.on_prompt(""), "empty"),
        (lambda: features.on_prompt("cat " * 99), "Shorten"),
        (lambda: features.on_prompt([["a", "b"]]), "one string"),
        (lambda: features.on_prompt([ROWS]), "one prompt at a time"),
        (lambda: features.dashboard(tmp_path), "Name a file"),
        (lambda: hs.Features(model, features.sae, ROWS, tokens=0), "tokens must be"),
        (lambda: hs.Features.load(tmp_path, model, features.sae), "No features"),
    ]:
        with pytest.raises((ValueError, TypeError, IndexError, OSError), match=message):
            call()


def test_features_preserves_global_rng_state(model):
    state = torch.get_rng_state()
    hs.Features(model, make_random_sae(), ROWS[:3])[0]._repr_html_()
    assert torch.equal(torch.get_rng_state(), state)


def test_save_raises_if_labels_would_be_lost(model, tmp_path):
    first, second = (hs.Features(model, make_random_sae(), make_token_ids()) for _ in range(2))
    for label in ("cats", "pets"):
        first.labels[3] = label
        first.save(tmp_path)
    with pytest.raises(FileExistsError, match="labels"):
        second.save(tmp_path)
    assert hs.Features.load(tmp_path, model, first.sae).labels == {3: "pets"}


def test_features_checks_memory_before_reading_data(model):
    with pytest.raises(
        MemoryError, match=r"GB for 500,000,000 examples per latent.*Lower examples"
    ):
        hs.Features(model, make_random_sae(), "missing.jsonl", examples=500_000_000)


def test_interrupted_save_is_atomic(model, features, tmp_path):
    other, loaded = hs.Features(model, features.sae, ROWS[:9]), set()
    for failure_index in range(4):
        features.save(tmp_path, overwrite=True)
        calls = itertools.count()

        def replace_or_interrupt(source, target, calls=calls, failure_index=failure_index):
            if next(calls) == failure_index:
                raise KeyboardInterrupt
            os.replace(source, target)

        with (
            patch.multiple(Path, rename=replace_or_interrupt, replace=replace_or_interrupt),
            suppress(KeyboardInterrupt),
        ):
            other.save(tmp_path, overwrite=True)
        loaded.add(hs.Features.load(tmp_path, model, features.sae).tokens)
    assert loaded == {features.tokens, other.tokens}


def test_save_never_overwrites_unrelated_file(features, tmp_path):
    (tmp_path / "features.json").write_text('{"unrelated": 1}')
    with pytest.raises(FileExistsError, match="never replaced"):
        features.save(tmp_path, overwrite=True)
