import json
import random

import pandas as pd
import psutil
import pytest
import support
import torch
import transformers
from support import CONTEXT, FAMILIES, make_random_sae, make_token_ids

import hooked_sae as hs
from hooked_sae.analysis import encode, reader, texts
from hooked_sae.models import extractor
from hooked_sae.models.extractor import ActivationExtractor
from hooked_sae.models.sites import probe_sites

CHAT = [{"role": "user", "content": "the cat"}, {"role": "assistant", "content": "a dog sings"}]
WORDS = " ".join(support.make_corpus(9)).replace("猫", "").split()


def generate_sentences(count, max_words=14, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(3, max_words))) for _ in range(count)]


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(reader, "_VALIDATION_TOKENS", 40)
    monkeypatch.setattr(ActivationExtractor, "get_batch_size", lambda *_: 3)
    monkeypatch.setattr(texts, "_MAX_GROUP_CHARACTERS", 400)


@pytest.fixture(scope="module")
def encode_reference(folders, device):
    """A function that encodes one sequence with activations from `transformers`."""
    loaded = {}

    @torch.no_grad()
    def compute_latents(sae, ids, family="gpt2"):
        if family not in loaded:
            loaded[family] = transformers.AutoModel.from_pretrained(folders[family]).to(device)
        x = loaded[family](ids[None].to(device), output_hidden_states=True).hidden_states[1][0]
        return sae.encode(x).cpu()

    return compute_latents


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("activation", [hs.ReLU(), hs.TopK(3)], ids=str)
def test_encode_matches_transformers_per_text(models, encode_reference, family, activation):
    model, sae, documents = models[family], make_random_sae(activation), generate_sentences(30)
    actual = hs.encode(model, sae, documents)
    assert len({len(encoded.tokens) for encoded in actual}) > 5
    for text, encoded in zip(documents, actual, strict=True):
        assert encoded.tokens.tolist() == model.to_tokens(text)[0].tolist()
        assert "".join(encoded.pieces).endswith(text) and encoded.latents.is_sparse
        assert encoded.counted.tolist() == [False] + [True] * (len(encoded.tokens) - 1)
        expected = encode_reference(sae, encoded.tokens, family) * encoded.counted[:, None]
        torch.testing.assert_close(encoded.latents.to_dense(), expected, atol=1e-4, rtol=0)


@pytest.mark.filterwarnings("ignore:.*no token that counts")
@pytest.mark.parametrize("latents", [None, [70, 3, 41], []])
def test_pool_and_latents_match_per_token_results(model, latents, monkeypatch):
    monkeypatch.setattr(encode, "_MAX_POOLED_ELEMENTS", 900)
    sae, documents = (
        make_random_sae(),
        [*generate_sentences(6), "", *generate_sentences(6, 60), "the cat<end>", None],
    )
    columns = slice(None) if latents is None else latents
    full, selected = (
        hs.encode(model, sae, documents, latents=indices) for indices in (None, latents)
    )
    for encoded, other in zip(full, selected, strict=True):
        assert torch.equal(other.latents.to_dense(), encoded.latents.to_dense()[:, columns])
    counted = [encoded.latents.to_dense()[encoded.counted] for encoded in selected]
    pools = {"mean": lambda f: f.mean(0), "max": lambda f: f.amax(0), "last": lambda f: f[-1]}
    for name, pool in pools.items():
        expected = torch.stack([pool(f) if len(f) else f.sum(0) for f in counted])
        actual = hs.encode(model, sae, documents, latents=latents, pool=name)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert set(selected[0].table()["latent"]) <= set(latents or range(96))


@pytest.mark.parametrize("context", [None, 10])
def test_encode_splits_long_text_into_sequences(model, encode_reference, context, monkeypatch):
    monkeypatch.setattr(reader, "get_chunk_token_count", lambda _: 7)
    sae, text = make_random_sae(), " ".join(generate_sentences(12))
    (encoded,) = hs.encode(model, sae, hs.Text([text], context=context))
    assert encoded.tokens.tolist() == model.to_tokens(text, truncate=False)[0].tolist()
    assert len(encoded.tokens) > 2 * CONTEXT and encoded.counted[1:].all()
    (from_ids,) = hs.encode(model, sae, hs.Text([encoded.tokens], context=context))
    assert torch.equal(from_ids.latents.to_dense(), encoded.latents.to_dense())
    rows = encoded.tokens[1:].split((context or CONTEXT) - 1)
    expected = torch.cat(
        [encode_reference(sae, torch.cat([encoded.tokens[:1], row]))[1:] for row in rows]
    )
    torch.testing.assert_close(encoded.latents.to_dense()[1:], expected, atol=1e-4, rtol=0)


def test_long_sequence_does_not_pass_through_bridge(model, monkeypatch):
    monkeypatch.setattr(extractor, "_MAX_SAMPLE_LENGTH", 8)
    lengths = []
    monkeypatch.setattr(
        extractor,
        "probe_sites",
        lambda model, ids, sites: lengths.append(ids.shape[1]) or probe_sites(model, ids, sites),
    )
    (encoded,) = hs.encode(model, make_random_sae(), [" ".join(generate_sentences(12))])
    assert len(encoded.tokens) > CONTEXT and lengths == [8]


@pytest.mark.cpu
def test_bridge_attention_over_free_memory_raises(model, monkeypatch):
    memory = psutil.virtual_memory()._replace(available=4 * 4 * CONTEXT**2)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    sae, documents = make_random_sae(), [" ".join(generate_sentences(12))]
    with model.hooks(fwd_hooks=[("blocks.0.hook_mlp_out", lambda x, hook: 2 * x)]):
        with pytest.raises(MemoryError, match=r"attention on 32 tokens.*context="):
            hs.encode(model, sae, documents)
        assert len(hs.encode(model, sae, hs.Text(documents, context=8))) == 1


def test_encode_warns_beyond_training_context(model):
    sae = make_random_sae(provenance={"data": {"context": 8}})
    with pytest.warns(UserWarning, match="context=8"):
        hs.encode(model, sae, [" ".join(WORDS[:12])])


def test_fully_masked_text_keeps_index_and_tokens(model):
    documents = hs.Text([" cat", "the red cat", " ", "a dog"], bos=False)
    with pytest.warns(UserWarning, match="2 of the 4 texts, first at index 0.*bos=True"):
        actual = hs.encode(model, make_random_sae(), documents)
    assert ["".join(encoded.pieces) for encoded in actual] == [" cat", "the red cat", "", "a dog"]
    assert [len(encoded.table()) > 0 for encoded in actual] == [False, True, False, True]
    assert hs.encode(model, make_random_sae(), []) == []
    assert hs.encode(model, make_random_sae(), [], pool="max").shape == (0, 96)


def test_encode_is_equal_across_input_formats(model, tmp_path):
    sae, documents = make_random_sae(), generate_sentences(20)
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in documents))
    pd.DataFrame({"text": documents}).to_csv(tmp_path / "a.csv")
    ids = [model.to_tokens(text)[0] for text in documents]
    padded = model.tokenizer(documents, padding=True, return_tensors="pt")
    mixed = [*documents[:5], *ids[5:]]
    expected = hs.encode(model, sae, documents, pool="mean")
    files = [str(tmp_path / "a.jsonl"), tmp_path / "a.csv"]
    for form in [
        iter(documents),
        pd.Series(documents, range(20, 0, -1)),
        ids,
        padded,
        mixed,
        *files,
    ]:
        torch.testing.assert_close(hs.encode(model, sae, form, pool="mean"), expected)


@pytest.mark.parametrize("suffix", ["\n", "  \r\n\n", ",\n,\n"])
def test_blank_csv_lines_are_not_results(model, tmp_path, suffix):
    (tmp_path / "a.csv").write_text(f"id,text\n1,a cat\n\n2,\n3,a dog\n{suffix}")
    with pytest.warns(UserWarning, match="1 of the 3 texts"):
        actual = hs.encode(model, make_random_sae(), tmp_path / "a.csv")
    assert ["".join(encoded.pieces[1:]) for encoded in actual] == ["a cat", "", "a dog"]


def test_strings_in_list_are_never_paths(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "a.txt").write_text("the red river")
    sae = make_random_sae()

    def decode_results(source):
        return ["".join(encoded.pieces[1:]) for encoded in hs.encode(model, sae, source)]

    features = hs.Features(model, sae, make_token_ids())
    for phrase in (".", "data", "Node.js", "data/", "~"):
        assert decode_results([phrase]) == decode_results(hs.Text((phrase,))) == [phrase]
        assert features.search(phrase).equals(features.search(iter([phrase])))
    with pytest.warns(UserWarning, match="list of pathlib.Path"):
        assert decode_results(["data/a.txt"]) == ["data/a.txt"]
    assert decode_results([tmp_path / "data"]) == decode_results("data") == ["the red river"]


def test_chats_follow_their_template_and_roles(models, encode_reference):
    model, sae = models["llama"], make_random_sae()
    chat, text = hs.encode(model, sae, hs.Text([CHAT, "the cat"], roles=["assistant"]))
    assert "".join(chat.pieces) == "user: the cat\nassistant: a dog sings\n"
    assert "".join(pd.Series(chat.pieces)[chat.counted.numpy()]) == " a dog sings"
    expected = encode_reference(sae, chat.tokens, "llama") * chat.counted[:, None]
    torch.testing.assert_close(chat.latents.to_dense(), expected, atol=1e-4, rtol=0)
    assert text.counted[1:].all()


@pytest.mark.parametrize(
    ("documents", "options", "message"),
    [
        ("the cat", {}, "in a list"),
        ("cat " * 999, {}, "in a list"),
        (CHAT, {}, "one chat"),
        (hs.Text(["a cat"], pack=True), {}, "read alone"),
        (hs.Text(["a cat"], context=99), {}, "limit of 32"),
        (["a cat", 7], {}, "row 1"),
        (["a cat"], {"pool": "sum"}, "pool must be"),
        (["a cat"], {"latents": [96]}, "no latent 96"),
        (["a cat"], {"latents": [1, 1]}, "twice"),
        (["a cat"], {"latents": [True, False]}, "integer indices"),
    ],
    ids=range(10),
)
def test_encode_raises_for_invalid_arguments(model, documents, options, message):
    with pytest.raises((ValueError, TypeError, IndexError, OSError), match=message):
        hs.encode(model, make_random_sae(), documents, **options)


def test_on_prompt_takes_a_list(model):
    features, prompts = (
        hs.Features(model, make_random_sae(), make_token_ids()),
        [*generate_sentences(3), [0, 5, 9]],
    )
    actual = features.on_prompt(prompts)
    for index, prompt in enumerate(prompts):
        subset = actual[actual["prompt"] == index].drop(columns="prompt").reset_index(drop=True)
        pd.testing.assert_frame_equal(subset, features.on_prompt(prompt), atol=1e-4)
    assert set(features.on_prompt(make_token_ids(2))["prompt"]) == {0, 1}


def test_sae_list_matches_individual_results(model):
    saes, rows = (
        [make_random_sae(), make_random_sae(hook="blocks.2.hook_mlp_out", d_sae=40)],
        make_token_ids(),
    )
    for sae, features in zip(saes, hs.Features(model, saes, rows, examples=3), strict=True):
        torch.testing.assert_close(
            features.record, hs.Features(model, sae, rows, examples=3).record
        )
    together = hs.attribute(model, saes, "the red cat", " dog")
    assert together.table["integrated"].abs().is_monotonic_decreasing
    for index, sae in enumerate(saes):
        subset = together.table.query(f"sae == {index}").drop(columns="sae").reset_index(drop=True)
        assert subset.equals(hs.attribute(model, sae, "the red cat", " dog").table)
    assert "integrated" in repr(together) and "<table" in together._repr_html_()
