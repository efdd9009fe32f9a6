"""Probes and search, on latents that each stand for one token."""

import numpy as np
import pandas as pd
import pytest
import support
import torch
from sklearn.metrics import roc_auc_score
from support import VOCAB_SIZE, make_random_sae

import hooked_sae as hs
from hooked_sae.analysis.duplicates import group_near_duplicates

WORDS = [" cat", " dog", " bird", " red", " green", " small", " large", " house", " tree", " river"]


@pytest.fixture(scope="module")
def sae(model):
    """Latent i fires on token i alone."""
    E = model.embed(torch.arange(VOCAB_SIZE)[None])[0].detach()
    W = E / E.square().sum(1, keepdim=True)
    nearest = (E @ W.T).fill_diagonal_(0).amax(0)
    weights = {"W_enc": W.T, "b_enc": -nearest - 0.01, "W_dec": E, "b_dec": E[0] * 0}
    return hs.SAE.from_weights(**weights, hook="embed.hook_out")


def get_latent_index(model, word):
    return model.tokenizer.encode(word, add_special_tokens=False)[0]


def generate_texts(count, seed=0, length=5):
    return ["".join(row) for row in np.random.default_rng(seed).choice(WORDS, (count, length))]


def test_probe_selects_latents_that_determine_label(model, sae):
    texts = generate_texts(200)
    table = hs.probe(
        model, sae, texts, ["cat" in t or "red" in t for t in texts], k=(1, 2), pool="max"
    )
    assert set(table.loc[2, "latents"]) == {
        get_latent_index(model, " cat"),
        get_latent_index(model, " red"),
    }
    assert table.loc[2, ["auc", "accuracy"]].tolist() == [1, 1]
    assert 0.7 < table.loc[1, "auc"] < 0.9
    means = hs.probe(model, sae, texts, ["cat" in t for t in texts], k=(1, 32))
    assert means.loc[1, "raw_auc"] < means.loc[1, "full_auc"] == means.loc[32, "raw_auc"]


def test_probe_accepts_multiple_classes_and_saes(model, sae):
    labels = pd.Series([" cat", " dog", " bird"] * 12, range(36, 0, -1))
    texts = [text + word for text, word in zip(generate_texts(36), labels, strict=True)]
    table = hs.probe(model, [sae, make_random_sae()], texts, labels, k=3, pool="last")
    assert table.loc[(0, 3), ["auc", "accuracy"]].tolist() == [1, 1]
    expected = hs.probe(model, make_random_sae(), texts, labels, k=3, pool="last")
    pd.testing.assert_frame_equal(table.loc[1], expected)


def test_shuffled_labels_score_chance_even_with_many_latents_and_repeated_texts(model):
    """Selecting on all the texts, or splitting copies over folds, would score far above it."""
    wide, scores = make_random_sae(d_sae=2000), []
    for seed in range(8):
        labels = np.random.default_rng(seed).permutation([0, 1] * 30).tolist()
        table = hs.probe(model, wide, generate_texts(60, seed) * 2, labels * 2, k=20, folds=3)
        scores.append(table.drop(columns="latents").iloc[0])
    assert np.mean(scores, 0) == pytest.approx(0.5, abs=0.08)


def test_near_duplicates_with_random_labels_score_chance(model):
    wide, scores = make_random_sae(d_sae=500), []
    for seed in range(4):
        variants = [
            variant
            for text in generate_texts(40, seed, length=12)
            for variant in (text, f"{text} ", f"{text}\n", f"{text} never.")
        ]
        labels = np.random.default_rng(seed).permutation([0, 1] * 20).repeat(4)
        table = hs.probe(model, wide, variants, labels, k=20, pool="max", folds=4)
        scores.append(table[["auc", "raw_auc", "full_auc"]].iloc[0])
    assert np.mean(scores, 0) == pytest.approx(0.5, abs=0.15)


def test_near_duplicate_groups_ignore_case_whitespace_and_templates():
    sentence = "The heron stood on the river bank until the sun went down"
    chinese = "这是一段很长的中文每个字都有三个字节"
    expected = [
        [sentence, sentence.upper(), sentence.replace(" ", "\n "), sentence.replace("sun", "moon")],
        [chinese, chinese.replace("很", "不")],
        ["Yes", " yes\t"],
        *([f"Oil rose {number} percent"] for number in range(9)),
    ]
    for template in ("", "Read the following text with care and then say what it is about. " * 2):
        texts = [template + text for group in expected for text in group]
        groups = group_near_duplicates(texts, np.zeros(len(texts), int))
        expected_groups = np.repeat(range(len(expected)), list(map(len, expected)))
        assert pd.factorize(groups)[0].tolist() == expected_groups.tolist()


def test_short_texts_that_differ_in_one_word_are_not_near_duplicates():
    texts = [
        f"They {verb} the {noun}" for verb in ("saw", "drew", "fed") for noun in ("cat", "dog")
    ]
    assert len(set(group_near_duplicates(texts, np.arange(6) % 2))) == 6


def test_probe_splits_minimal_pairs_and_raises_for_too_few_groups(model, sae):
    texts = [text + end for text in generate_texts(10, length=12) for end in (" 1", " 2")]
    assert hs.probe(model, sae, texts, [0, 1] * 10, k=1, pool="last").loc[1, "auc"] == 1
    with pytest.raises(ValueError, match="20 texts form 4 groups"):
        hs.probe(model, sae, [t + " " * n for t in texts[:8:2] for n in range(5)], [0, 1] * 10)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([0, 1] * 9, {}, "20 texts and 18 labels"),
        ([1] * 20, {}, "two or more classes"),
        (np.linspace(0, 1, 20), {}, "smallest has 1"),
        ([0, 1] * 9 + [None, 1], {}, "Label 18 is missing"),
        ("label", {}, "one class for each text"),
        ([0, 1] * 10, {"k": 0}, "k must be"),
        ([0, 1] * 10, {"folds": 1}, "two folds"),
    ],
)
def test_probe_raises_for_invalid_arguments(model, sae, labels, options, message):
    with pytest.raises(ValueError, match=message):
        hs.probe(model, sae, generate_texts(20), labels, **options)


def test_search_ranks_latents_common_to_examples(model, sae):
    features = hs.Features(model, sae, support.make_corpus(100))
    table = features.search([" red river", "the cat sings near a river", " river and tree"])
    assert table.index[0] == get_latent_index(model, " river") and table["covers"].iloc[0] == 1
    assert table["fires_on"].iloc[0] == "' river'"
    both = {get_latent_index(model, " green"), get_latent_index(model, " house")}
    assert set(features.search(" green house").index) == both
    with pytest.raises(ValueError, match="no text"):
        features.search([])


def test_search_auc_matches_random_corpus_tokens(model):
    sae, rows = make_random_sae(), support.make_token_ids(100)
    examples = support.make_token_ids(9, 4, seed=1).where(torch.arange(4) != 2, 7)
    table = hs.Features(model, sae, rows).search(examples, top=96)
    corpus = torch.cat([e.latents.to_dense()[e.counted] for e in hs.encode(model, sae, rows)])
    others = corpus[np.random.default_rng(0).integers(len(corpus), size=(20_000, 3))].amax(1)
    peaks = torch.cat([hs.encode(model, sae, examples, pool="max"), others]).numpy()
    is_example = np.arange(len(peaks)) < len(examples)
    expected = [roc_auc_score(is_example, peaks[:, index]) for index in table.index[::8]]
    assert table["auc"].iloc[::8].tolist() == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("roles", [None, ["assistant"]])
def test_search_encodes_phrases_in_training_context(models, roles, monkeypatch):
    model, corpus = models["llama"], support.make_corpus(20)
    monkeypatch.setattr(
        model.tokenizer,
        "chat_template",
        "{% for m in messages %}{{m.role[0]}}:{{m.content}}\n{% endfor %}",
    )
    chats = [
        [{"role": "user", "content": "a"}, {"role": "assistant", "content": t}] for t in corpus
    ]
    sae = make_random_sae(provenance={"data": {"roles": roles, "bos": True}})
    features, batches = hs.Features(model, sae, chats if roles else corpus), []
    with model.hooks([("embed.hook_in", lambda ids, hook: batches.append(ids.clone()))]):
        table = features.search(" red river", top=96)
    phrase = model.tokenizer.encode(" red river", add_special_tokens=False)
    header, peaks = "u:Hi\na:" if roles else "<start>", []
    for row in [row for batch in batches for row in batch]:
        assert row[-2:].tolist() == phrase
        prefix = model.tokenizer.decode(row[:-2])
        assert prefix.startswith(header) and len(row) > 10
        assert any(prefix.removeprefix(header).strip("\ufffd") in text for text in corpus)
        activations = model.run_with_cache(row[None])[1][sae.hook][0, -2:]
        peaks.append(sae.encode(activations).amax(0).detach().cpu())
    expected = torch.stack(peaks).median(0).values
    assert len(peaks) == 3 and len(table) == expected.count_nonzero()
    assert table["peak"].tolist() == pytest.approx(
        expected[table.index.tolist()].tolist(), abs=1e-4
    )


def test_search_reads_long_texts_and_file_names_as_text(model, sae, tmp_path, monkeypatch):
    features = hs.Features(model, sae, support.make_corpus(20))
    table = features.search(pd.Series([" cat" * 70 + " river", ""]))
    assert set(table.index) == {get_latent_index(model, word) for word in (" cat", " river")}
    assert table["covers"].tolist() == [1, 1]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.txt").write_text(" river river")
    assert get_latent_index(model, " river") not in features.search("a.txt").index
