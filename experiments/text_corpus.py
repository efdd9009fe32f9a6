"""Sampling bias, time to first token and memory use when reading a corpus sorted by topic.

    python experiments/text_corpus.py CORPUS MEGABYTES

The first half is CORPUS in upper case and the second is Python code in lower case, each repeated
to reach MEGABYTES, so a letter's case identifies its topic. Times are CPU times.
"""

import gzip
import json
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import transformers

import hooked_sae as hs
from hooked_sae.data import open_token_loader
from hooked_sae.data.token_loader import LoaderState
from hooked_sae.data.windows import UNSHARDED
from hooked_sae.evaluation.samples import read_sample

TOPIC_CHARACTERS, TOKENS = 10**7, 100_000


def iter_topic_tables(corpus):
    with gzip.open(corpus, "rt") as lines:
        news = [json.loads(line)["text"].upper() for line in lines]
    files = sorted(Path(transformers.__file__).parent.rglob("*.py"))
    for texts in (pd.Series(news), pd.Series(file.read_text().lower() for file in files)):
        yield pd.DataFrame({"text": texts[texts.str.len().cumsum() < TOPIC_CHARACTERS]})


def write_corpus(file_format, tables, copy_count, directory):
    path = Path(directory, "corpus" if file_format == "directory" else f"corpus.{file_format}")
    if file_format == "parquet":
        pq.write_table(
            pa.concat_tables(pa.table(p) for p in tables for _ in range(copy_count)), path
        )
        return path
    if file_format == "csv":
        chunks = [table.to_csv(index=False, header=False).encode() for table in tables]
    else:
        chunks = [table.to_json(orient="records", lines=True).encode() for table in tables]
    chunks = [gzip.compress(chunk, 1) if file_format.endswith("gz") else chunk for chunk in chunks]
    chunks = [chunk for chunk in chunks for _ in range(copy_count)]
    if file_format == "directory":
        path.mkdir()
        for index, chunk in enumerate(chunks):
            (path / f"{index:04}.jsonl").write_bytes(chunk)
    else:
        with path.open("wb") as file:
            file.writelines([b"text\n", *chunks] if file_format == "csv" else chunks)
    return path


def read_full_corpus(file_format, path):
    """Read `path` once with the usual library for `file_format`, and discard the text."""
    if file_format == "parquet":
        return sum(len(b.to_pylist()) for b in pq.ParquetFile(path).iter_batches(1024))
    if file_format == "csv":
        return sum(map(len, pd.read_csv(path, chunksize=1024)))
    opener = gzip.open if file_format.endswith("gz") else open
    files = sorted(path.iterdir()) if file_format == "directory" else [path]
    return sum(len(json.loads(line)) for file in files for line in opener(file, "rb"))


def get_uppercase_fraction(text):
    upper, lower = sum(map(str.isupper, text)), sum(map(str.islower, text))
    return upper / (upper + lower)


def measure_loader(model, file_format, path, expected_fraction):
    initial_rss, start = resource.getrusage(0).ru_maxrss, time.process_time()
    loader = open_token_loader(model, path)
    loader.hold_out()
    _, first_state = loader.read_batch(LoaderState(), 1)
    first_token_seconds = time.process_time() - start
    later_state = LoaderState(cursor=loader.corpus.first_window.next_cursor)
    samples = [
        loader.read_batch(state, TOKENS // loader.context)[0].ids.flatten()
        for state in (first_state, later_state)
    ]
    samples += [
        read_sample(loader, TOKENS, is_held_out=True).ids,
        loader.read_first_epoch(TOKENS).ids,
    ]
    errors = [
        get_uppercase_fraction(model.tokenizer.decode(ids.tolist())) - expected_fraction
        for ids in samples
    ]
    start = time.process_time()
    loader.corpus.read_window(0, (2,), UNSHARDED)
    window_seconds, rss_increase = (
        time.process_time() - start,
        resource.getrusage(0).ru_maxrss - initial_rss,
    )
    start = time.process_time()
    read_full_corpus(file_format, path)
    cells = [" ".join(f"{100 * error:+.1f}" for error in errors), f"{rss_increase / 1024:.0f}"]
    cells += [
        f"{seconds:.1f}"
        for seconds in (first_token_seconds, time.process_time() - start, window_seconds)
    ]
    print(f"| {file_format} | " + " | ".join(cells) + " |", flush=True)


def run_in_subprocess(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()


if __name__ == "__main__":
    model, tables = (
        hs.load_model("EleutherAI/pythia-14m", "cpu"),
        list(iter_topic_tables(sys.argv[1])),
    )
    uppercase_fraction = get_uppercase_fraction(
        "".join(text for table in tables for text in table["text"])
    )
    print(
        "| Format | Bias in points: first, later, held out, evaluate | MiB "
        "| First token, s | Full read, s | Window, s |"
    )
    for file_format in ("jsonl", "jsonl.gz", "csv", "parquet", "directory"):
        with tempfile.TemporaryDirectory() as directory:
            run_in_subprocess(
                write_corpus,
                file_format,
                tables,
                int(sys.argv[2]) * 10**6 // (2 * TOPIC_CHARACTERS),
                directory,
            )
            run_in_subprocess(
                measure_loader,
                model,
                file_format,
                next(Path(directory).iterdir()),
                uppercase_fraction,
            )
