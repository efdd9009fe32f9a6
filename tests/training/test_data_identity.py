"""A run trains on none of its evaluation files, and resumes only with all of its data unchanged."""

import json
from pathlib import Path

import pytest
from support import FAST_SETTINGS, HOOK, has_same_weights, make_corpus, randn

import hooked_sae as hs
from hooked_sae.data import readers, shards, windows

pytestmark = pytest.mark.cpu
RECIPE, OPTIONS = hs.Recipe(HOOK, 32, hs.TopK(4)), {"tokens": 256, **FAST_SETTINGS}


def write_texts(path, texts):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def test_eval_file_inside_data_is_not_trained_on(model, texts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_path = write_texts(tmp_path / "data/train.jsonl", texts)
    valid_path = write_texts(tmp_path / "data/valid.jsonl", make_corpus(50, seed=1))

    def train(data, eval_data, **options):
        return hs.train(model, data, RECIPE, eval_data=eval_data, **OPTIONS, **options)

    expected = train(train_path, valid_path)
    for data, eval_data in [("data/", valid_path), (Path("data/*.jsonl"), hs.Text("data/v*"))]:
        run = train(data, eval_data, out="run")
        assert has_same_weights(run.sae, expected.sae) and run.report.fvu == expected.report.fvu
    assert has_same_weights(train("data/", make_corpus(9), out="run").sae, expected.sae)
    with pytest.warns(UserWarning, match=r"train\.jsonl.*which this run trained on"):
        train("data/", train_path, out="run")


def test_other_system_prompt_or_chat_template_raises(models, texts, tmp_path, monkeypatch):
    def train(prompt):
        system = {"role": "system", "content": prompt}
        chats = [[system, {"role": "user", "content": text}] for text in texts]
        return hs.train(model, chats, RECIPE, out=tmp_path, **OPTIONS)

    model = models["llama"]
    assert train("the cat").report == train("the cat").report
    with pytest.raises(ValueError, match="digest"):
        train("the dog")
    monkeypatch.setattr(model.tokenizer, "chat_template", model.tokenizer.chat_template + "!")
    with pytest.raises(ValueError, match=r"data\.chat_template_digest"):
        train("the cat")


@pytest.mark.parametrize("is_file", [False, True])
def test_edit_outside_first_window_raises(model, texts, tmp_path, monkeypatch, is_file):
    monkeypatch.setattr(windows, "WINDOW_CHARS", 10_000)
    for module in (shards, readers, windows):
        monkeypatch.setattr(module, "BLOCK_BYTES", 2**9)

    def prepare_data(texts):
        return write_texts(tmp_path / "a.jsonl", texts) if is_file else texts

    options = OPTIONS | {"out": tmp_path / "run"}
    first = hs.data.open_token_loader(model, prepare_data(texts)).corpus.first_window.documents
    index = next(i for i, text in enumerate(texts) if text not in first and "cat" in text)
    hs.train(model, prepare_data(texts), RECIPE, **options)
    edited = [*texts[:index], texts[index].replace("cat", "dog"), *texts[index + 1 :]]
    with pytest.raises(ValueError, match=r"settings: data\.content_digest"):
        hs.train(model, prepare_data(edited), RECIPE, **options)


def test_edited_activation_raises(tmp_path):
    activations = {HOOK: randn(1000, 8)}
    hs.train(None, activations, RECIPE, out=tmp_path, **OPTIONS)
    activations[HOOK][5, 0] += 1
    with pytest.raises(ValueError, match=r"data\.content_digest"):
        hs.train(None, activations, RECIPE, out=tmp_path, **OPTIONS)
