"""Which text is read, in what order, and which is held out."""

import csv
import gzip
import json
import lzma
import random
import re
import threading
import tracemalloc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from support import FAST_SETTINGS, HOOK, has_same_weights, make_corpus, make_token_ids

import hooked_sae as hs
from hooked_sae.data import (
    RaggedSequences,
    TokenLoader,
    documents,
    open_token_loader,
    readers,
    shards,
    token_loader,
    windows,
)
from hooked_sae.data.token_loader import LoaderState
from hooked_sae.data.windows import DataShard

NUMBERED_TEXTS = [f"doc {n} ends" for n in range(2000)]


@pytest.fixture
def small_blocks(monkeypatch):
    """Scale the size constants by 1/256, so that 400 kB simulate 100 MB."""
    for module in (shards, readers, windows):
        monkeypatch.setattr(module, "BLOCK_BYTES", 2**9)
    monkeypatch.setattr(windows, "WINDOW_CHARS", 2**17)
    monkeypatch.setattr(token_loader, "_STRATUM_CHARS", 2**11)
    monkeypatch.setattr(token_loader, "_PACKED_GROUP_CHARS", 2**12)


def decode_documents(model, *batches):
    ids = torch.cat([batch.ids[:, 1:][batch.attention_mask[:, 1:]] for batch in batches])
    return model.tokenizer.decode(ids).removesuffix("<end>").split("<end>")


def read_held_out(loader, token_count):
    chunks = [chunk for _, _, chunk in loader.iterate_sample(token_count, is_held_out=True)]
    return RaggedSequences.concat_chunks(chunks)


def decode_first_epoch(model, loader):
    return [
        text
        for part in loader.iterate_first_epoch(10**9)
        for text in decode_documents(model, part.build_batch(0))
    ]


def decode_epochs(model, loader, count):
    batches, state = [[] for _ in range(count + 1)], LoaderState()
    while state.epoch < count:
        epoch = loader._find_next_sequences(state)[1].epoch
        batch, state = loader.read_batch(state, 1)
        batches[epoch].append(batch)
    return [decode_documents(model, *epoch_batches) for epoch_batches in batches[:count]]


def write_corpus(format, texts, directory):
    lines = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    path = directory / f"corpus.{format}"
    if format == "list":
        return texts
    if format == "directory":
        path.mkdir()
        for index, start in enumerate(range(0, len(texts), len(texts) // 7)):
            part = pd.DataFrame({"text": texts[start : start + len(texts) // 7]})
            part.to_json(path / f"{index}.jsonl{'.gz' * (index % 2)}", orient="records", lines=True)
    elif format.startswith("csv"):
        pd.DataFrame({"text": texts}).to_csv(path, quoting=csv.QUOTE_NONNUMERIC)
    elif format.endswith("parquet"):
        size = 500 if format == "groups.parquet" else None
        pd.DataFrame({"text": texts}).to_parquet(path, row_group_size=size)
    else:
        compress = {"jsonl": bytes, "jsonl.gz": gzip.compress, "jsonl.xz": lzma.compress}[format]
        path.write_bytes(compress(lines.encode()))
    return path


FORMATS = [
    *("list", "jsonl", "jsonl.gz", "jsonl.xz", "csv", "csv.gz"),
    *("parquet", "groups.parquet", "directory"),
]


def make_sorted_corpus(count):
    rng = random.Random(0)
    return [
        f'{topic} "{n}",\n猫 {rng.randbytes(rng.randint(5, 60)).hex()}'
        for topic in ("news", "code")
        for n in range(count // 2)
    ]


@pytest.mark.parametrize("format", FORMATS)
def test_every_sample_covers_sorted_corpus_evenly(model, small_blocks, tmp_path, format):
    data = write_corpus(format, make_sorted_corpus(5000), tmp_path)
    loader = open_token_loader(model, data)
    loader.hold_out()
    samples = [
        read_held_out(loader, 8000).build_batch(0),
        open_token_loader(model, data).read_first_epoch(8000).build_batch(0),
    ]
    state = LoaderState()
    for _ in range(3):
        batch, state = loader.read_batch(state, 250)
        samples.append(batch)
        _, state = loader.read_batch(state, 1200)
    assert state.cursor != windows.START_CURSOR
    # A hash selects the 130 held-out documents, so their tolerance is three binomial sigmas.
    for batch, tolerance in zip(samples, [0.13, *[0.1] * 4], strict=True):
        topics = Counter(text[:4] for text in decode_documents(model, batch)[1:])
        assert topics["code"] / topics.total() == pytest.approx(0.5, abs=tolerance)


@pytest.mark.parametrize("format", FORMATS)
def test_each_epoch_reads_every_document_once(model, small_blocks, tmp_path, format):
    texts = make_sorted_corpus(4000)
    source_corpus = open_token_loader(model, write_corpus(format, texts, tmp_path), seed=3).corpus
    for epoch in range(2):
        window_contents, cursor = [], windows.START_CURSOR
        while cursor is not None:
            window = source_corpus.read_window(epoch, cursor, DataShard())
            window_contents, cursor = [*window_contents, window.documents], window.next_cursor
        assert len(window_contents) > 2
        assert sorted(text for part in window_contents for text in part) == sorted(texts)


@pytest.mark.parametrize("line", ["a line 猫\r\n", "words 猫猫 and no lines ", "猫"])
@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_text_file_blocks_preserve_every_character(model, small_blocks, tmp_path, line, name):
    text = line * (300_000 // len(line.encode()))
    (tmp_path / name).write_bytes((gzip.compress if "gz" in name else bytes)(text.encode()))
    data = open_token_loader(model, tmp_path / name).corpus
    cursor, character_counts = windows.START_CURSOR, Counter()
    while cursor is not None:
        window = data.read_window(0, cursor, DataShard())
        character_counts.update("".join(window.documents))
        cursor = window.next_cursor
    assert character_counts == Counter(text.replace("\r", ""))


def test_large_compressed_file_warns_and_is_read_in_order(
    model, small_blocks, tmp_path, monkeypatch
):
    monkeypatch.setattr(windows, "_MAX_SCAN_BYTES", 1000)
    texts = make_sorted_corpus(3000)
    with pytest.warns(UserWarning, match="read in order"):
        loader = open_token_loader(model, write_corpus("jsonl.gz", texts, tmp_path))
    assert (
        loader.corpus.first_window.documents == texts[: len(loader.corpus.first_window.documents)]
    )
    assert sorted(decode_first_epoch(model, loader)) == sorted(texts)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_sequences_start_with_bos_and_truncate_no_document(models, family):
    model, texts = models[family], [*make_corpus(20), "the cat " * 200]
    model.tokenizer("truncation is left on by this call", truncation=True, max_length=4)
    loader = open_token_loader(model, texts)
    assert (
        loader.read_first_epoch(10**6).build_batch(0).ids[:, 0] == model.tokenizer.bos_token_id
    ).all()
    assert sorted(decode_first_epoch(model, loader)) == sorted(texts)


@pytest.mark.parametrize("seed", range(20))
def test_split_text_preserves_text_and_respects_limit(seed):
    rng = random.Random(seed)
    weights = [50, 50, rng.randint(0, 9), rng.randint(0, 2), 9]
    text, limit = "".join(rng.choices("ab \n猫", weights, k=3000)), rng.randint(1, 400)
    pieces = list(documents.split_text(text, limit))
    assert "".join(pieces) == text
    assert all(0 < len(piece) <= limit for piece in pieces)


@pytest.mark.parametrize("is_multi_window", [False, True])
def test_epochs_are_reshuffled_and_exclude_held_out_documents(model, request, is_multi_window):
    if is_multi_window:
        request.getfixturevalue("small_blocks")
    texts = NUMBERED_TEXTS + NUMBERED_TEXTS[:500]
    loader = open_token_loader(model, texts)
    assert loader.corpus.is_single_window != is_multi_window
    loader.hold_out()
    reported = set(decode_documents(model, read_held_out(loader, 10**9).build_batch(0)))
    first, second = decode_epochs(model, loader, 2)
    held_out_texts = set(texts) - set(first)
    assert len(reported) > 30 and reported <= held_out_texts
    assert 0.07 < len(held_out_texts) / len(NUMBERED_TEXTS) < 0.13
    expected = Counter(text for text in texts if text not in held_out_texts)
    assert Counter(first) == Counter(second) == expected
    assert first != second
    indices = torch.tensor([int(text.split()[1]) for text in first])
    assert (indices.diff() == 1).float().mean() < 0.02


@pytest.mark.parametrize(
    "texts", [NUMBERED_TEXTS, ["\n".join(NUMBERED_TEXTS)]], ids=["many", "one"]
)
def test_held_out_text_is_disjoint_from_training_text(model, texts):
    loader = open_token_loader(model, texts)
    loader.hold_out()
    parts = (
        decode_documents(model, read_held_out(loader, 10**6).build_batch(0)),
        decode_epochs(model, loader, 1)[0],
    )
    held_out_texts, training_texts = (
        set(re.findall(r"doc \d+ ends", " ".join(part))) for part in parts
    )
    assert 140 < len(held_out_texts) <= 260
    assert len(training_texts) > 1700
    assert not held_out_texts & training_texts


@pytest.mark.parametrize("template", ["{}", "{} (copy {})", "Copy {1}: {0}"])
def test_near_duplicates_are_held_out_together_and_reported(model, template):
    originals = [" ".join(make_corpus(4, seed)) for seed in range(100)]
    texts = [template.format(text, n) for text in originals for n in range(30)]
    loader = open_token_loader(model, texts)
    passages = loader.hold_out().select_passages(loader.corpus.first_window, is_held_out=True)
    held_out_counts = np.bincount([index // 30 for index, _ in passages], minlength=100)
    assert set(held_out_counts) == {0, 30}
    assert 5 <= (held_out_counts > 0).sum() <= 15
    report = hs.train(model, texts, HOOK, tokens=256, **FAST_SETTINGS).report
    assert any("Only 3% of the training text is distinct" in line for line in report.warnings)


def test_shared_header_does_not_make_documents_duplicates(model):
    header = " ".join(make_corpus(1, seed=999))[:100]
    texts = [header + " ".join(make_corpus(8, seed)) for seed in range(200)]
    assert open_token_loader(model, texts).hold_out().distinct_fraction > 0.9


@pytest.mark.cpu
@pytest.mark.parametrize("source_type", ["text", "rows", "activations"])
def test_eval_tokens_does_not_change_weights(model, texts, source_type):
    source = {
        "text": (model, texts),
        "rows": (model, make_token_ids(300)),
        "activations": (None, torch.randn(9000, 32)),
    }[source_type]
    runs = [
        hs.train(*source, HOOK, tokens=1024, **FAST_SETTINGS | {"eval_tokens": n})
        for n in (64, 640)
    ]
    assert has_same_weights(runs[0].sae, runs[1].sae)
    assert runs[0].report.tokens < runs[1].report.tokens


def test_token_tensor_rows_are_shuffled_but_not_modified(model):
    tokens = make_token_ids(50, context=9)
    loader = open_token_loader(model, tokens.int())
    (batch,) = loader.read_first_epoch(10**6).iter_batches(10**6, 0)
    assert batch.ids.tolist() == tokens.tolist()
    loader.hold_out()
    held_out_ids = read_held_out(loader, 10**6).build_batch(0).ids
    assert 3 <= len(held_out_ids) <= 7
    batch, state = loader.read_batch(LoaderState(), 50 - len(held_out_ids))
    assert sorted(held_out_ids.tolist() + batch.ids.tolist()) == sorted(tokens.tolist())
    assert batch.ids.tolist() != [row for row in tokens.tolist() if row in batch.ids.tolist()]
    assert loader.read_batch(state, 1)[1].epoch == 1


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.parametrize("container", [list, iter])
def test_serialized_state_resumes_loader(model, small_blocks, container, pack):
    def open_loader(texts):
        return open_token_loader(model, hs.Text(container(texts * 2), pack=pack))

    loader, state = open_loader(NUMBERED_TEXTS), LoaderState()
    while state.cursor == windows.START_CURSOR:
        _, state = loader.read_batch(state, 20)
    restored = LoaderState.from_json(json.loads(json.dumps(state)))
    assert torch.equal(
        open_loader(NUMBERED_TEXTS).read_batch(restored, 99)[0].ids,
        loader.read_batch(state, 99)[0].ids,
    )
    with pytest.raises(ValueError, match="has changed"):
        open_loader([text + "!" for text in NUMBERED_TEXTS]).read_batch(restored, 1)


def test_document_is_tokenized_once_per_epoch(model, monkeypatch):
    monkeypatch.setattr(token_loader, "_UNPACKED_GROUP_CHARS", 2**11)
    loader = open_token_loader(model, hs.Text(make_corpus(200), pack=False))
    state, document_indices = LoaderState(), []
    build_sequences = loader.sequence_builder.build_sequences
    monkeypatch.setattr(
        loader.sequence_builder,
        build_sequences.__name__,
        lambda g, n: document_indices.extend(n) or build_sequences(g, n),
    )
    while state.group < 10:
        _, state = loader.read_batch(state, 8)
    assert len(document_indices) == len(set(document_indices)) > 50


def test_generator_is_reused_only_if_it_fits_in_one_window(model, monkeypatch):
    assert (
        open_token_loader(model, iter(NUMBERED_TEXTS)).read_batch(LoaderState(), 2000)[1].epoch > 1
    )
    monkeypatch.setattr(windows, "WINDOW_CHARS", 30_000)
    with pytest.raises(ValueError, match="only once"):
        open_token_loader(model, iter(NUMBERED_TEXTS)).read_batch(LoaderState(), 2000)


@pytest.mark.parametrize("is_multi_window", [False, True])
def test_data_shards_are_disjoint_and_complete(model, request, is_multi_window):
    if is_multi_window:
        request.getfixturevalue("small_blocks")
    texts = make_sorted_corpus(3000)
    loaders = [open_token_loader(model, texts, share=DataShard(index, 3)) for index in range(3)]
    decoded = [text for loader in loaders for text in decode_first_epoch(model, loader)]
    assert sorted(decoded) == sorted(texts)
    document_counts = [
        len(loader.corpus.read_window(0, windows.START_CURSOR, loader.data_shard).documents)
        for loader in loaders
    ]
    assert (
        sum(document_counts) == len(loaders[0].corpus.first_window.documents)
    ) == is_multi_window


def test_prefetching_yields_same_batches_from_worker_threads(
    model, small_blocks, tmp_path, monkeypatch
):
    path = write_corpus("jsonl.gz", make_sorted_corpus(3000), tmp_path)
    serial, loader, threads = open_token_loader(model, path), open_token_loader(model, path), set()
    prefetching = TokenLoader(loader.corpus, loader.sequence_builder, DataShard(), prefetch=True)
    for method in (loader.corpus.read_window, loader.sequence_builder.build_sequences):
        target, name = method.__self__, method.__name__
        monkeypatch.setattr(
            target, name, lambda *a, f=method: threads.add(threading.get_ident()) or f(*a)
        )
    state = LoaderState()
    while state.epoch == 0:
        batch, next_state = prefetching.read_batch(state, 200)
        expected, expected_state = serial.read_batch(state, 200)
        assert torch.equal(batch.ids, expected.ids) and next_state == expected_state
        state = next_state
    assert threads and threading.get_ident() not in threads


@pytest.mark.parametrize("prefetch", [False, True])
def test_job_retries_after_error_and_caches_result(prefetch):
    load = mock.Mock(side_effect=[OSError("transient"), "window"])
    with ThreadPoolExecutor(1) as pool:
        job = token_loader._Job(lambda: load(), pool if prefetch else None)
        with pytest.raises(OSError, match="transient"):
            job.result()
    assert not job.has_result
    assert job.result() == job.result() == "window"
    assert job.has_result and load.call_count == 2


@pytest.mark.parametrize("format", ["jsonl", "csv.gz"])
def test_peak_memory_does_not_grow_with_corpus(model, small_blocks, monkeypatch, tmp_path, format):
    monkeypatch.setattr(windows, "WINDOW_CHARS", 2**15)
    peaks = []
    for count in (1000, 10_000):
        path = write_corpus(format, make_sorted_corpus(count), tmp_path)
        tracemalloc.start()
        source_corpus = windows.Corpus(hs.Text(path), None, documents.TokenIds(1), 0)
        source_corpus.read_window(0, source_corpus.first_window.next_cursor, DataShard())
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 2 * peaks[0] + 3 * 2**20  # Up to 64 of zlib's states.


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (torch.tensor([[1, 384]]), "from 1 to 384.*0 to 383"),
        ([[5, -1]], "from -1 to 5"),
        (make_token_ids(2, context=33), "33 tokens is over .* 32"),
        (hs.Text(["a"], context=64), "64 tokens is over .* 32"),
        (hs.Text(["a"], roles="user"), "roles needs chat messages"),
        (torch.zeros(4, 8), "integers shaped"),
        (torch.arange(9), "integers shaped"),
        ({"input_ids": [[4, 5]], "attention_mask": [[1]]}, "1 entries for 2"),
        (["a", 7], "row 1: it contains 7"),
        ("Some text.\nMore.", "Pass text in a list"),
        (5, "not int"),
    ],
)
def test_invalid_data_error_includes_offending_values(model, data, message):
    with pytest.raises((ValueError, TypeError), match=message):
        open_token_loader(model, data)
