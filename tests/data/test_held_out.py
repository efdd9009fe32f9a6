"""The held-out split depends on content alone, and a report scores no trained token."""

import json
import random
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from support import FAST_SETTINGS, HOOK, make_corpus

import hooked_sae as hs
from hooked_sae.data import open_token_loader, readers, shards, windows
from hooked_sae.evaluation.samples import read_sample
from hooked_sae.training.data_source import ModelDataSource
from hooked_sae.training.settings import Settings


def make_document(rng, source, size, separator="\n"):
    """Return about `size` characters, as unique 40-character lines that name their `source`."""
    lines = (f"{source}{rng.randbytes(19).hex()}" for _ in range(max(1, size // 40)))
    return separator.join(lines)


def write_random_corpus(seed, directory):
    """Write three sources, each with its own document size, file count and format."""
    rng = random.Random(seed)
    source_size, lines = int(10 ** rng.uniform(4.5, 6)), []
    for source in "xyz":
        size = min(source_size, int(10 ** rng.uniform(2, 6.5)))
        texts = [
            make_document(rng, source, int(size * rng.uniform(0.5, 1.5)), rng.choice("\n "))
            for _ in range(source_size // size)
        ]
        lines += " ".join(texts).split()
        if len(texts) < 50 and rng.random() < 0.5:
            for index, text in enumerate(texts):
                (directory / f"{source}{index}.txt").write_text(text)
            continue
        for index in range(file_count := rng.randint(1, 5)):
            rows = (json.dumps({"text": text}) + "\n" for text in texts[index::file_count])
            (directory / f"{source}{index}.jsonl").write_text("".join(rows))
    return lines


def list_split_lines(model, data, seed=0):
    """Return the lines of an epoch of training, and those that a report may use."""
    loader = open_token_loader(model, data, seed=seed)
    passages = loader.hold_out().select_passages(loader.corpus.first_window, is_held_out=True)
    training, cursor = [], windows.START_CURSOR
    while cursor is not None:
        window, groups = loader._load_window(0, cursor)
        training += [line for group in groups for _, text in group for line in text.split()]
        cursor = window.next_cursor
    return training, [line for _, text in passages for line in text.split()]


def use_small_windows(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_CHARS", 2**17)
    for module in (shards, readers, windows):
        monkeypatch.setattr(module, "BLOCK_BYTES", 2**12)


@pytest.mark.parametrize("seed", range(20))
def test_tenth_of_every_source_is_held_out_and_disjoint(model, tmp_path, seed):
    lines = write_random_corpus(seed, tmp_path)
    training, held_out = list_split_lines(model, tmp_path)
    assert sorted(training + held_out) == sorted(lines)
    assert 0.05 <= len(held_out) / len(lines) <= 0.15
    counts, totals = (Counter(line[0] for line in part) for part in (held_out, lines))
    assert all(0.05 <= counts[source] / totals[source] <= 0.15 for source in "xyz")


@pytest.mark.parametrize("size", [3_000, 262_000, 1_050_000])
def test_tenth_of_one_text_file_is_held_out(model, tmp_path, size):
    (tmp_path / "a.txt").write_text(make_document(random.Random(0), "x", size))
    training, held_out = list_split_lines(model, tmp_path / "a.txt")
    assert 0.05 <= len(held_out) / len(training + held_out) <= 0.15
    assert not set(held_out) & set(training)


@pytest.mark.parametrize("container", [list, iter])
def test_split_is_independent_of_seed_and_order(model, monkeypatch, container):
    use_small_windows(monkeypatch)
    rng = random.Random(0)
    texts = [make_document(rng, "x", rng.randint(40, 400)) for _ in range(2500)]
    training, held_out = list_split_lines(model, container(texts))
    assert 0.85 < len(training) / len(" ".join(texts).split()) < 0.95
    for other_texts, seed in [(texts, 1), (texts[::-1], 0)]:
        other_training, other_held_out = list_split_lines(model, container(other_texts), seed)
        assert sorted(other_training) == sorted(training)
        assert (other_held_out == held_out) == (other_texts is texts)
        assert not set(other_held_out) & set(training)


def test_shifted_copy_of_long_document_is_held_out_with_it(model):
    rng = random.Random(0)
    text = make_document(rng, "x", 1_000_000)
    training, held_out = list_split_lines(
        model, [text, make_document(rng, "y", 3000) + "\n" + text]
    )
    assert len(set(held_out) & set(training)) < 0.02 * len(held_out)


def test_token_document_is_partitioned(model):
    ids = np.random.default_rng(0).integers(3, 384, 50_000)
    loader = open_token_loader(model, hs.Text([ids], context=16))
    split, window = loader.hold_out(), loader.corpus.first_window
    training, held_out = (
        np.concatenate([piece.ids for _, piece in split.select_passages(window, side)])
        for side in (False, True)
    )
    assert 0.05 <= len(held_out) / len(ids) <= 0.15
    assert sorted([*training, *held_out]) == sorted(ids)


@pytest.mark.parametrize("form", ["messages", "packed"])
def test_shared_prefix_is_not_scored(models, form):
    model, rng = models["llama"], random.Random(0)
    prefix = " ".join(make_corpus(9, seed=9))[:300].upper()
    texts = [" ".join(make_corpus(3, seed=rng.random())) for _ in range(100)]
    data = [f"{prefix}\n{text}" for text in texts]
    if form == "messages":
        system = {"role": "system", "content": prefix}
        data = [[system, {"role": "user", "content": text}] for text in texts]
    loader = open_token_loader(model, data)
    loader.hold_out()
    sample = read_sample(loader, 10**6, is_held_out=True)
    scored = model.tokenizer.decode(sample.ids[sample.counted])
    assert sum(map(str.isupper, scored)) < 0.02 * len(scored)
    assert len(scored) > 0.04 * sum(map(len, texts))


def test_identical_held_out_tokens_raise(models):
    system = {"role": "system", "content": "the cat"}
    chats = [[system, {"role": "user", "content": text}] for text in make_corpus(50)]
    with pytest.raises(ValueError, match="Every held-out token also occurs"):
        hs.train(models["llama"], hs.Text(chats, roles="system"), HOOK, tokens=256, **FAST_SETTINGS)


def test_warm_start_with_eval_data_keeps_split(model, texts, trained):
    def open_source(recipe, data):
        settings = Settings(tokens=256, eval_data=make_corpus(9, seed=1))
        return ModelDataSource(model, data, [recipe], settings, windows.UNSHARDED)

    recipe = hs.Recipe(HOOK, start_from=trained.sae)
    assert open_source(recipe, texts).token_loader.held_out is not None
    assert open_source(replace(recipe, start_from=None), texts).token_loader.held_out is None
