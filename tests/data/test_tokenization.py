"""BOS, context, padding and chat handling, checked against plain transformers."""

import json
import random
import shutil

import datasets
import pytest
import support
import torch
import torch.nn.functional as F
import transformers
from support import (
    FAST_SETTINGS,
    HOOK,
    make_corpus,
    make_identity_sae,
    make_random_sae,
    make_token_ids,
)
from tokenizers import processors

import hooked_sae as hs
from hooked_sae.analysis.tokens import build_prompt_batch
from hooked_sae.data import open_loader_for_saes, open_token_loader
from hooked_sae.data.token_loader import LoaderState
from hooked_sae.sae.tokenization_config import TokenizationConfig

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "<start>{{ m.role[0] }}\n{{ m.content | trim }}<end>\n{% endfor %}"
)
CHAT = [{"role": "user", "content": " the cat "}, {"role": "assistant", "content": "a dog sings"}]


@pytest.fixture(scope="module")
def chat_model(folders):
    model = hs.load_model(folders["llama"])
    model.tokenizer.chat_template = TEMPLATE
    return model


def make_short_texts(count, rng):
    words = " ".join(make_corpus(20)).split()
    return [" ".join(rng.choices(words, k=rng.randint(2, 8))) for _ in range(count)]


def make_chats(count):
    texts = iter(
        " ".join(text.split()[:3]) for text in make_short_texts(2 * count, random.Random(0))
    )
    return [[m | {"content": next(texts)} for m in CHAT] for _ in range(count)]


def encode_chat(model, chat):
    return model.tokenizer.apply_chat_template(chat)["input_ids"]


def to_sorted_lists(sequences):
    batch = sequences.build_batch(0)
    return sorted(ids[:n] for ids, n in zip(batch.ids.tolist(), sequences.lengths, strict=True))


@torch.no_grad()
def compute_reference(directory, sequences, sae):
    """Return CE, spliced CE and latents from plain transformers, masking each first token."""
    model = transformers.AutoModelForCausalLM.from_pretrained(directory).eval().to(support.DEVICE)
    block = (getattr(model.base_model, "h", None) or model.base_model.layers)[1]
    latents, losses = [], {False: [], True: []}

    def splice_sae(_, args):
        latents.append(sae.encode(args[0][0, 1:]))
        return (torch.cat([args[0][:, :1], sae(args[0][:, 1:])], 1), *args[1:])

    for spliced in losses:
        if spliced:
            block.register_forward_pre_hook(splice_sae)
        for ids in (torch.tensor(row, device=support.DEVICE) for row in sequences):
            logits = model(ids[None]).logits[0, 1:-1]
            losses[spliced].append(F.cross_entropy(logits, ids[2:], reduction="none"))
    return *(torch.cat(values).mean().item() for values in losses.values()), torch.cat(latents)


@pytest.mark.parametrize("seed", range(6))
def test_results_are_independent_of_padding_batching_and_order(models, folders, monkeypatch, seed):
    rng, family, sae = random.Random(seed), support.FAMILIES[seed % 3], make_random_sae(seed=seed)
    model, texts = models[family], make_short_texts(rng.randint(3, 12), rng)
    ids = {text: model.to_tokens(text)[0].tolist() for text in texts}
    clean, spliced, f = compute_reference(folders[family], [ids[text] for text in texts], sae)

    def pad_batch(side):
        width = max(map(len, ids.values())) + rng.choice([0, 3])
        options = {"padding": "max_length", "max_length": width, "padding_side": side}
        encoding = {"input_ids": [ids[text] for text in rng.sample(texts, len(texts))]}
        return model.tokenizer.pad(encoding, return_tensors="pt", **options)

    sources = [
        hs.Text(rng.sample(texts, len(texts)), pack=False),
        hs.Text([ids[text] for text in texts], pack=False),
        # Without a mask, only a dedicated token is padding.
        *(pad_batch(side)["input_ids"] for side in ("left", "right") if family == "llama"),
        pad_batch(rng.choice(["left", "right"])),
        datasets.Dataset.from_dict(dict(pad_batch(rng.choice(["left", "right"])))),
    ]
    for source in sources:
        batch_size = rng.randint(1, 5)
        monkeypatch.setattr(
            "hooked_sae.models.extractor.ActivationExtractor.get_batch_size",
            lambda *_, n=batch_size: n,
        )
        report, features = hs.evaluate(model, sae, source), hs.Features(model, sae, source)
        assert (report.ce_clean, report.ce_spliced) == pytest.approx((clean, spliced), abs=1e-4)
        assert report.tokens == features.tokens == len(f)
        assert [feature.firings for feature in features] == f.count_nonzero(0).tolist()
        assert [feature.max for feature in features] == pytest.approx(f.amax(0).tolist(), abs=1e-4)


@pytest.mark.parametrize("family", ["gpt2", "pythia", "llama", "qwen3"])
def test_sequences_start_like_model_prompts(models, family):
    model, text = models[family], "the cat runs"
    (row,) = to_sorted_lists(
        open_token_loader(model, hs.Text([text], pack=False)).read_first_epoch(99)
    )
    assert row == model.to_tokens(text)[0].tolist()
    assert to_sorted_lists(open_token_loader(model, [text]).read_first_epoch(99))[0][:-1] == row
    sae = hs.train(model, make_corpus(30), HOOK, tokens=256, **FAST_SETTINGS).sae
    assert sae.origin.rule == TokenizationConfig(
        bos=family in ("gpt2", "llama"), context=32, pack=True
    )
    assert build_prompt_batch(model, sae, text).ids.tolist() == [row]


def test_long_document_keeps_index_and_offsets(model):
    texts = ["the cat", " ".join(make_corpus(3))]
    builder, ids = open_token_loader(model, hs.Text(texts, pack=False)).sequence_builder, []
    sequences = builder.build_sequences(texts)
    for row in (sequences[[index]] for index in range(1, len(sequences))):
        assert (row.document, row.ids[0], row.offset + 1) == (1, 0, len(ids) + 1)
        ids += row.ids[row.counted].tolist()
    assert ids == model.to_tokens(texts[1], truncate=False)[0, 1:].tolist()


def test_context_defaults_to_sae_context(model, texts):
    short, long = (
        make_random_sae(provenance={"data": {"context": n, "bos": True}}) for n in (8, 32)
    )
    report = hs.evaluate(model, short, hs.Text(texts, column="text"), tokens=500)
    assert report == hs.evaluate(model, make_random_sae(), hs.Text(texts, context=8), tokens=500)
    assert "context 8, BOS, packed" in repr(report)
    assert type(report).from_dict(json.loads(json.dumps(report.to_dict()))).rule == report.rule
    with pytest.raises(ValueError, match=r"context is 32 and 8.*Text\(..., context="):
        hs.evaluate(model, [short, long], texts)
    both = hs.evaluate(model, [short, long], hs.Text(texts, context=16), tokens=500)
    assert "context 16" in repr(both)


@pytest.mark.parametrize("adds_bos", [False, True])
def test_imported_sae_without_config_follows_tokenizer(folders, tmp_path, adds_bos):
    shutil.copytree(folders["llama"], tmp_path / "model")
    if adds_bos:
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
        processor = processors.TemplateProcessing("<start> $A", special_tokens=[("<start>", 1)])
        tokenizer.backend_tokenizer.post_processor = processor
        tokenizer.save_pretrained(tmp_path / "model")
    model = hs.load_model(tmp_path / "model")
    sae = make_random_sae(provenance={"imported_from": "sparsify"})
    assert open_loader_for_saes(model, [sae], make_corpus(3)).tokenization.bos == adds_bos
    assert (build_prompt_batch(model, sae, "the cat").ids[0, 0] == 1) == adds_bos


def test_pretokenized_rows_are_preserved_and_tokenizer_is_checked(models, folders, tmp_path):
    model, ids, directory = models["gpt2"], make_token_ids(20, context=16), tmp_path / "rows"
    ids[3, -1] = 0
    datasets.Dataset.from_dict({"input_ids": ids.tolist()}).save_to_disk(directory)
    other = transformers.AutoTokenizer.from_pretrained(folders["gpt2"])
    other.train_new_from_iterator(["other words entirely"], 300).save_pretrained(tmp_path / "other")

    def record_tokenizer(name):
        (directory / "sae_lens.json").write_text(json.dumps({"tokenizer_name": str(name)}))
        return directory

    loader = open_token_loader(model, record_tokenizer(folders["pythia"]))
    assert to_sorted_lists(loader.read_first_epoch(999)) == sorted(ids.tolist())
    assert hs.evaluate(model, make_random_sae(), directory) == hs.evaluate(
        model, make_random_sae(), ids
    )
    assert open_token_loader(model, hs.Text(directory, context=8)).tokenization.pack
    with pytest.raises(ValueError, match=r"tokenized by '.*other', whose ids mean other"):
        open_token_loader(model, record_tokenizer(tmp_path / "other"))
    with pytest.raises(ValueError, match="cannot be loaded"):
        open_token_loader(model, record_tokenizer(tmp_path))


def test_model_without_tokenizer_masks_no_token_and_displays_ids(folders, tmp_path):
    shutil.copytree(folders["gpt2"], tmp_path / "m", ignore=shutil.ignore_patterns("tokenizer*"))
    model, ids, sae = (
        hs.load_model(tmp_path / "m"),
        make_token_ids(8) % 20,
        make_identity_sae(32, HOOK, 0.5),
    )
    features = hs.Features(model, sae, ids)
    assert features.tokens == hs.evaluate(model, sae, ids).tokens == ids.numel()
    assert features[0].top[0].text.split() == list(map(str, features[0].top[0].tokens))
    assert "<" in features[0]._repr_html_()
    assert set(features.on_prompt([0, 0, 5]).position) == {0, 1, 2}
    with hs.splice(model, sae):
        assert model.run_with_cache(ids)[1][f"{HOOK}.hook_sae_acts_post"].any(2).all()
    with pytest.raises(ValueError, match="no tokenizer"):
        hs.evaluate(model, sae, ["the cat"])


def rename_keys(chat, role, content, names=None):
    return [{role: (names or {}).get(m["role"], m["role"]), content: m["content"]} for m in chat]


SCHEMAS = {
    "bare": lambda chat: chat,
    "messages": lambda chat: {"prompt": "a b", "messages": chat},
    "conversation": lambda chat: {"id": "chat_7", "conversation": chat},
    "custom column": lambda chat: {"id": "chat_7", "title": "two words", "turns": chat},
    "sharegpt": lambda chat: {
        "conversations": rename_keys(chat, "from", "value", {"user": "human", "assistant": "gpt"})
    },
    "parts": lambda chat: {
        "chat": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat]
    },
    "json string": lambda chat: {"messages": json.dumps(chat)},
}


@pytest.mark.parametrize("schema", SCHEMAS)
def test_each_chat_is_one_sequence_of_template_ids(chat_model, tmp_path, schema):
    lines = (json.dumps(SCHEMAS[schema](chat)) + "\n" for chat in make_chats(20))
    (tmp_path / "a.jsonl").write_text("".join(lines))
    loader = open_token_loader(
        chat_model, tmp_path / "a.jsonl", like=TokenizationConfig(context=8, pack=True)
    )
    assert to_sorted_lists(loader.read_first_epoch(9999)) == sorted(
        encode_chat(chat_model, chat) for chat in make_chats(20)
    )


def test_rendered_chat_matches_chat_messages(chat_model):
    rendered = [chat_model.tokenizer.apply_chat_template(c, tokenize=False) for c in make_chats(9)]
    sae = make_random_sae(provenance={"data": {"bos": True}})
    features = hs.Features(chat_model, sae, rendered)
    assert features.table().equals(hs.Features(chat_model, sae, make_chats(9)).table())
    prompts = [make_chats(9)[0], rendered[0], encode_chat(chat_model, make_chats(9)[0])]
    assert all(build_prompt_batch(chat_model, sae, p).ids.tolist() == prompts[2:] for p in prompts)
    assert features.on_prompt(prompts[0]).equals(features.on_prompt(prompts[1]))
    tables = [hs.attribute(chat_model, sae, p, 7, verify=0).table for p in prompts[:2]]
    assert tables[0].equals(tables[1])


def test_long_chat_repeats_prefix_in_each_sequence(chat_model):
    chat = [m | {"content": " ".join(make_corpus(2))} for m in CHAT]
    sequences, ids = (
        open_token_loader(chat_model, [chat]).read_first_epoch(9999),
        encode_chat(chat_model, chat),
    )
    assert len(sequences) > 3 and all(row[:8] == ids[:8] for row in to_sorted_lists(sequences))
    assert sequences.ids[sequences.counted].tolist() == [token for token in ids if token > 2]


def test_roles_mask_training_evaluation_and_features(chat_model):
    chats = make_chats(60)
    data, replies = hs.Text(chats, roles=["assistant"]), [chat[1]["content"] for chat in chats]
    sequences = open_token_loader(chat_model, data).read_first_epoch(9999)
    assert to_sorted_lists(sequences) == sorted(encode_chat(chat_model, chat) for chat in chats)
    singletons = (sequences[[index]] for index in range(len(sequences)))
    assert sorted(chat_model.tokenizer.decode(r.ids[r.counted]) for r in singletons) == sorted(
        replies
    )

    run = hs.train(chat_model, data, HOOK, tokens=512, **FAST_SETTINGS)
    assert "unpacked, roles assistant" in repr(run.report)
    features = hs.Features(chat_model, run.sae, chats)
    assert (
        features.tokens == hs.evaluate(chat_model, run.sae, chats).tokens == sequences.counted.sum()
    )
    assert all(example.text in replies for feature in features for example in feature.top)
    assert set(features.on_prompt(CHAT).token) == {"'a'", "' dog'", "' sings'"}
    assert hs.finetune(chat_model, run.sae, chats, tokens=512, **FAST_SETTINGS).report.rule.roles
    with pytest.raises(ValueError, match=r"roles \['assistant', 'user'\], not all of \['ai'\]"):
        open_token_loader(chat_model, hs.Text(make_chats(2), roles="ai"))


def test_chat_template_error_includes_line_number(chat_model, model, tmp_path):
    invalid_chats = [*make_chats(2), [{"role": "tool", "content": "x"}]]
    (tmp_path / "a.jsonl").write_text(
        "".join(json.dumps({"messages": c}) + "\n" for c in invalid_chats)
    )
    with pytest.raises(ValueError, match=r"a\.jsonl, line 3.*no tools"):
        open_token_loader(chat_model, tmp_path / "a.jsonl").read_first_epoch(999)
    with pytest.raises(ValueError, match=r"a\.jsonl.*no chat template"):
        open_token_loader(model, tmp_path / "a.jsonl").read_first_epoch(999)


def test_mixed_length_batches_have_at_most_ten_percent_padding(model):
    loader, state = open_token_loader(model, hs.Text(make_corpus(400), pack=False)), LoaderState()
    masks = []
    while state.epoch == 0:
        batch, state = loader.read_batch(state, 16)
        masks.append(batch.attention_mask)
    assert all(0.9 * mask.numel() <= mask.sum() and mask.numel() <= 16 * 32 for mask in masks)
    assert sum(mask.numel() for mask in masks) / len(masks) > 0.7 * 16 * 32
