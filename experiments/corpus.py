"""Writes train.jsonl.gz and valid.jsonl.gz: a corpus like the one used for the docs' results.

    python -m nltk.downloader gutenberg reuters abc inaugural state_union
    python experiments/corpus.py OUTPUT_DIRECTORY [--packages 200]

Needs the `bench` extra, which installs NLTK. Each source's terms of use apply.
"""

import argparse
import gzip
import json
import random
import re
import sysconfig
from pathlib import Path

from nltk import corpus as nltk_data

MIN_CHUNK_CHARACTERS, HELD_OUT_FRACTION = 3500, 0.025
CHARACTERS_BY_SOURCE = {
    "gutenberg": 7_100_000,
    "reuters": 6_600_000,
    "abc": 3_900_000,
    "cpython": 2_400_000,
    "state_union": 2_000_000,
    "inaugural": 800_000,
}


def split_paragraphs(text):
    return [
        paragraph
        for paragraph in re.split(r"\n\s*\n", text.replace("\r\n", "\n"))
        if paragraph.strip()
    ]


def join_into_chunks(paragraphs, separator):
    """Yield consecutive `paragraphs`, joined until they reach `MIN_CHUNK_CHARACTERS`."""
    chunk = []
    for paragraph in paragraphs:
        chunk.append(paragraph)
        if sum(map(len, chunk)) >= MIN_CHUNK_CHARACTERS:
            yield separator.join(chunk)
            chunk = []
    if chunk:
        yield separator.join(chunk)


def iter_code_chunks(files):
    for file in sorted(files):
        yield from join_into_chunks(split_paragraphs(file.read_text("utf-8", "replace")), "\n\n")


def iter_documents(source):
    if source == "cpython":
        yield from iter_code_chunks(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        return
    reader = getattr(nltk_data, source)
    for text in map(reader.raw, reader.fileids()):
        if source == "reuters":
            story = "\n".join(" ".join(p.split()) for p in re.split(r"\n {4,}", text))
            if len(story) > 500:
                yield story.replace("&lt;", "<")
        elif source == "abc":
            yield from (story.strip() for story in split_paragraphs(text) if len(story) > 200)
        elif source == "gutenberg":
            yield from join_into_chunks((" ".join(p.split()) for p in split_paragraphs(text)), "\n")
        else:
            yield from join_into_chunks(filter(str.strip, text.splitlines()), "\n")


def sample_documents(source, texts, remaining_characters, rng):
    texts = list(dict.fromkeys(texts))
    rng.shuffle(texts)
    for text in texts:
        if (remaining_characters := remaining_characters - len(text)) < 0:
            return
        yield {"text": text, "source": source}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument(
        "--packages", type=int, default=0, help="MB of installed packages' source, for long runs"
    )
    arguments, rng = parser.parse_args(), random.Random(0)
    rows = [
        r
        for name, size in CHARACTERS_BY_SOURCE.items()
        for r in sample_documents(name, iter_documents(name), size, rng)
    ]
    if arguments.packages:
        installed = iter_code_chunks(Path(sysconfig.get_path("purelib")).rglob("*.py"))
        rows += sample_documents("packages", installed, arguments.packages * 10**6, rng)
    rng.shuffle(rows)
    held_out_count = round(HELD_OUT_FRACTION * len(rows))
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    for name, split_rows in {
        "valid": rows[:held_out_count],
        "train": rows[held_out_count:],
    }.items():
        with gzip.open(
            arguments.output_directory / f"{name}.jsonl.gz", "wt", 1, encoding="utf-8"
        ) as file:
            file.writelines(json.dumps(row) + "\n" for row in split_rows)
        print(
            f"{name}: {len(split_rows):,} documents, "
            f"{sum(len(row['text']) for row in split_rows):,} characters"
        )
