"""Every source format yields the same tokens as a plain list, or raises a specific error."""

import bz2
import csv
import gzip
import io
import json
import lzma

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from support import FAST_SETTINGS, HOOK, make_corpus

import hooked_sae as hs
from hooked_sae.cli import main
from hooked_sae.data import open_token_loader
from hooked_sae.data.text import open_shards

DOCS = ["NA", "007", "null", 'She said "no", twice; café 猫', "one\n\n  two\ttabs", "2020-01-01"]
LINES = "# Title\n\nfirst line\n    indented 猫\n\n\nlast\n"
BOM = b"\xef\xbb\xbf"


@pytest.fixture
def read_ids(models):
    def read_source(data, **options):
        sequences = open_token_loader(
            models["llama"], hs.Text(data, context=32, **options)
        ).read_first_epoch(10**6)
        return sequences.build_batch(pad=0).ids

    return read_source


def encode_jsonl(key="text", docs=DOCS, end="\n"):
    return "".join(json.dumps({"id": n, key: d}) + end for n, d in enumerate(docs)).encode()


def encode_csv(header=("id", "text"), docs=DOCS, **dialect):
    stream = io.StringIO()
    rows = [header, *([n, d][-len(header) :] for n, d in enumerate(docs))]
    csv.writer(stream, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return stream.getvalue().encode()


def encode_table(write_table):
    sink = io.BytesIO()
    write_table(pa.table({"text": [*DOCS, None]}), sink)
    return sink.getvalue()


def encode_arrow(open_writer):
    def write_table(data, sink):
        with open_writer(sink, data.schema) as writer:
            writer.write_table(data)

    return encode_table(write_table)


FILES = {
    "a.jsonl": encode_jsonl(),
    "A.JSONL": encode_jsonl(),
    "no extension": encode_jsonl(),
    "my data [v1] (copy).jsonl": encode_jsonl(),
    "bom.jsonl": BOM + encode_jsonl(),
    "crlf.jsonl": encode_jsonl(end="\r\n\r\n"),
    "mac.jsonl": encode_jsonl(end="\r"),
    "nulls.jsonl": encode_jsonl(docs=[None, "", *DOCS, "  "]) + b'{"id": 9}',
    "case.jsonl": encode_jsonl("Text"),
    "other.ndjson": encode_jsonl("story"),
    "a.jsonl.gz": gzip.compress(encode_jsonl()),
    "A.JSONL.GZ": gzip.compress(encode_jsonl()),
    "b [1].jsonl.bz2": bz2.compress(encode_jsonl()),
    "a.jsonl.zst": pa.compress(encode_jsonl(), "zstd", asbytes=True),
    "a.jsonl.lz4": pa.compress(encode_jsonl(), "lz4", asbytes=True),
    "joined.jsonl.gz": gzip.compress(encode_jsonl(docs=DOCS[:2]))
    + gzip.compress(encode_jsonl(docs=DOCS[2:])),
    "renamed key.jsonl": encode_jsonl(docs=DOCS[:3]) + encode_jsonl("content", DOCS[3:]),
    "mac.csv": encode_csv(lineterminator="\r", quoting=csv.QUOTE_ALL),
    "a.jsonl.xz": lzma.compress(encode_jsonl()),
    "records.json": json.dumps([{"text": d} for d in DOCS], indent=2).encode(),
    "strings.json": BOM + json.dumps(DOCS).encode(),
    "a.csv": encode_csv(),
    "a [2].csv.gz": gzip.compress(encode_csv()),
    "excel.csv": BOM + encode_csv(("text",), lineterminator="\r\n"),
    "semicolons.csv": encode_csv(delimiter=";"),
    "one column.csv": encode_csv(("Text ",), delimiter=";"),
    "quoted.csv": encode_csv(("id", "story"), ["", *DOCS], quoting=csv.QUOTE_ALL) + b"\n,\n",
    "hint.csv": BOM + b"sep=;\r\n" + encode_csv(("id, first", "text"), delimiter=";"),
    "title.csv": b"Monthly report,\n,\n" + encode_csv(),
    "comments.csv": b"# Exported: 1, 2\n# Source: x\n\n" + encode_csv(delimiter=";"),
    "trailing separator.csv": encode_csv(("story",), lineterminator="\r").replace(b"\r", b",\n"),
    "index.csv": encode_csv(("", "story")),
    "a.tsv": encode_csv(delimiter="\t"),
    "a.parquet": encode_table(pq.write_table),
    "a [3].parquet.gz": gzip.compress(encode_table(pq.write_table)),
    "part-0": encode_table(pq.write_table),
    "stream.arrow": encode_arrow(pa.ipc.new_stream),
    "file.arrow.gz": gzip.compress(encode_arrow(pa.ipc.new_file)),
}


@pytest.mark.parametrize("name", FILES)
def test_table_file_matches_list_of_strings(read_ids, tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert torch.equal(read_ids(str(tmp_path / name)), read_ids(DOCS))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", LINES.encode()),
        ("A [1].MD", BOM + LINES.replace("\n", "\r\n").encode()),
        ("a.txt.gz", gzip.compress(BOM + LINES.encode())),
    ],
)
def test_text_file_preserves_lines(read_ids, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert torch.equal(read_ids(tmp_path / name), read_ids([LINES]))


@pytest.mark.parametrize(
    "docs", [["007", "1.50", "1e3"], ["True", "False"], ["x" * 300_000]], ids=len
)
def test_csv_cells_are_not_converted(read_ids, tmp_path, docs):
    (tmp_path / "a.csv").write_bytes(encode_csv(docs=docs))
    limit = csv.field_size_limit()
    assert torch.equal(read_ids(tmp_path / "a.csv"), read_ids(docs))
    assert csv.field_size_limit() == limit


def test_jsonl_accepts_key_first_seen_in_last_row(read_ids, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(encode_jsonl(docs=DOCS[:5]) + b'{"text": "x", "new": 1}\n')
    assert torch.equal(read_ids(tmp_path / "a.jsonl"), read_ids([*DOCS[:5], "x"]))


def test_unknown_options_are_passed_to_datasets(read_ids, tmp_path):
    (tmp_path / "a.json").write_text(json.dumps({"data": [{"text": d} for d in DOCS[3:5]]}))
    assert torch.equal(
        read_ids(tmp_path / "a.json", options={"field": "data"}), read_ids(DOCS[3:5])
    )


def test_jsonl_line_longer_than_block_is_read_completely(model, tmp_path):
    book = "the cat runs " * 100_000
    (tmp_path / "a.jsonl").write_bytes(encode_jsonl(docs=["first", book, "last"]))
    assert (
        "".join(open_token_loader(model, tmp_path / "a.jsonl").corpus.first_window.documents)
        == f"first{book}last"
    )


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.csv.gz"])
def test_line_over_length_limit_raises(read_ids, tmp_path, name):
    member = gzip.compress(b"a" * 2**22)
    (tmp_path / name).write_bytes(gzip.compress(b"\n\n") + member * 1000)
    with pytest.raises(ValueError, match=f"{name}, line 3: .* limit of 64 MB per line"):
        read_ids(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.jsonl", encode_jsonl() + b"{oops}\n" + encode_jsonl(), {}, "line 7: Expecting"),
        ("a.jsonl.gz", gzip.compress(encode_jsonl() * 900 + b"{oops}"), {}, "line 5401: Expecting"),
        (
            "a.jsonl",
            encode_jsonl() + encode_jsonl("body", ["two words"]),
            {},
            "line 7: it has no 'text'",
        ),
        (
            "a.jsonl",
            encode_jsonl() + encode_jsonl("content"),
            {"column": "text"},
            "line 7: it has no 'text'",
        ),
        ("a.jsonl", encode_jsonl() + b'{"text": "\\ud800"}', {}, "line 7: .*surrogate"),
        ("a.jsonl", encode_jsonl() + b'{"text": "caf\xe9"}', {}, "line 7: .*UTF-8"),
        ("a.jsonl", b'{"id": "chat_7", "n": 3}', {}, "line 1: cannot infer which column"),
        ("a.txt", b"one\ntwo\ncaf\xe9", {}, "line 3: .*UTF-8"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,one, two\n', {}, "line 4: it has more cells"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_row_error_includes_line_number(
    read_ids, tmp_path, name, content, options, message
):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}, {message}"):
        read_ids(tmp_path / name, **options)


def test_list_of_paths_is_not_read_as_text(read_ids, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory, docs in [("a", DOCS[:2]), ("b", DOCS[2:])]:
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "x.jsonl").write_bytes(encode_jsonl(docs=docs))
    (tmp_path / "one.py").write_text(LINES)
    for paths in (["a/", "b/"], ["a", "b"], ["a/*.jsonl", "b/x.jsonl"], ["*/x.jsonl"]):
        assert torch.equal(read_ids(paths), read_ids(DOCS)), paths
    assert torch.equal(read_ids(["one.py"]), read_ids([LINES]))
    for paths in (["typo.jsonl", "b/x.jsonl"], ["typo.jsonl"], ["a/", "typo/"], ["typo/*.txt"]):
        with pytest.raises(FileNotFoundError, match="typo"):
            read_ids(paths)
    assert torch.equal(read_ids(["a", "see b.txt"]), read_ids(iter(["a", "see b.txt"])))


def test_directory_source_skips_run_outputs(read_ids, model, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(encode_jsonl(docs=make_corpus(40)))
    first = hs.train(model, tmp_path, HOOK, tokens=512, out=tmp_path / "run", **FAST_SETTINGS)
    second = hs.train(model, tmp_path, HOOK, tokens=512, out=tmp_path / "run", **FAST_SETTINGS)
    assert second.report == first.report
    for data in (tmp_path, f"{tmp_path}/**/*.json*", f"{tmp_path}/*"):
        assert torch.equal(read_ids(data), read_ids(make_corpus(40)))
    with pytest.raises(ValueError, match="both the data and out"):
        hs.train(model, tmp_path, HOOK, tokens=512, out=tmp_path, **FAST_SETTINGS)


def test_directories_and_globs_expand_to_data_files(read_ids, tmp_path):
    root = tmp_path / "corpus [all]"
    (root / "deep").mkdir(parents=True)
    (root / "a.jsonl").write_bytes(encode_jsonl(docs=DOCS[:2]))
    (root / "deep" / "b.csv").write_bytes(encode_csv(docs=DOCS[2:]))
    (root / "empty.jsonl").touch()
    for name in (".DS_Store", "README.md"):
        (root / name).write_text("not data")
    assert torch.equal(read_ids(root), read_ids(DOCS))
    assert torch.equal(read_ids(f"{root}/**/[ab].*".replace("[all]", "*")), read_ids(DOCS))
    assert torch.equal(read_ids(f"{root}/*.jsonl"), read_ids(DOCS[:2]))
    assert torch.equal(read_ids([root / "a.jsonl", root / "deep"]), read_ids(DOCS))
    assert torch.equal(read_ids([str(root / "a.jsonl"), str(root / "deep/b.csv")]), read_ids(DOCS))


def test_in_memory_source_matches_list_of_strings(read_ids, tmp_path):
    data = datasets.Dataset.from_dict({"text": DOCS, "title": DOCS[::-1][:1] * 6})
    splits = datasets.DatasetDict(train=data, test=data.select([0]))
    data.save_to_disk(tmp_path / "one")
    splits.save_to_disk(tmp_path / "both")
    sources = [
        tuple(DOCS),
        set(DOCS),
        (text for text in DOCS),
        np.array(DOCS),
        pd.Series([*DOCS, None]),
        pd.DataFrame({"text": DOCS}),
        pd.DataFrame([{"text" if n < 3 else "content": text} for n, text in enumerate(DOCS)]),
        [{"text": text} for text in DOCS],
        data,
        data["text"],
        data.with_format("torch"),
        data.to_iterable_dataset(num_shards=2).shuffle(seed=1),
        splits,
        tmp_path / "one",
        tmp_path / "both",
    ]
    for source in sources:
        assert torch.equal(read_ids(source), read_ids(DOCS)), source
    assert torch.equal(read_ids(splits, split="test"), read_ids(DOCS[:1]))
    assert torch.equal(read_ids(data, column="TITLE"), read_ids(DOCS[-1:] * 6))


def test_token_id_column_matches_text(read_ids, models):
    def decode_documents(data):
        return sorted(tokenizer.decode(read_ids(data)[:, 1:].flatten()).split("<end>"))

    tokenizer = models["llama"].tokenizer
    ids = tokenizer(DOCS, add_special_tokens=False)["input_ids"]
    assert decode_documents(datasets.Dataset.from_dict({"input_ids": ids})) == decode_documents(
        DOCS
    )
    assert decode_documents([{"tokens": [1, *row, 0]} for row in ids]) == decode_documents(DOCS)


@pytest.mark.parametrize("is_stream", [False, True])
def test_dataset_dict_accepts_split_slices(read_ids, is_stream):
    data = datasets.Dataset.from_dict({"text": DOCS})
    splits = datasets.DatasetDict(train=data, test=data.select([0]))
    if is_stream:
        splits = datasets.IterableDatasetDict(
            {k: v.to_iterable_dataset() for k, v in splits.items()}
        )
    assert torch.equal(read_ids(splits, split="train[2:4]+test"), read_ids([*DOCS[2:4], DOCS[0]]))
    assert torch.equal(read_ids(splits, split="train[:50%]"), read_ids(DOCS[:3]))
    with pytest.raises(ValueError, match=r"no split 'dev'.*\['train', 'test'\]"):
        read_ids(splits, split="dev")


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_json_feature_is_decoded(tmp_path, name):
    rows = [{"messages": [{"role": "user", "content": "a", key: 1}]} for key in "xy"]
    features = datasets.Features({"messages": datasets.List(datasets.Json())})
    table = datasets.Dataset.from_list(rows, features=features).data.table
    writer_class = pq.ParquetWriter if name == "a.parquet" else pa.ipc.new_file
    with writer_class(tmp_path / name, table.schema) as writer:
        writer.write_table(table)
    (shard,), _ = open_shards(hs.Text(tmp_path / name), None)
    assert [row for _, row in next(shard.read_blocks([0]))] == rows


def test_eval_data_inherits_column_and_reader_options(model, folders, tmp_path):
    def write_csv(name, seed):
        frame = pd.DataFrame({"text": "the cat", "body": make_corpus(40, seed)})
        frame.to_csv(tmp_path / name, sep=":", index=False)
        return str(tmp_path / name)

    data, eval_data = write_csv("a.csv", 0), write_csv("v.csv", 1)
    text = hs.Text(data, column="body", options={"sep": ":"})
    (tmp_path / "v.jsonl").write_bytes(encode_jsonl("body", make_corpus(40, 1)))
    expected, *reports = (
        hs.train(model, text, HOOK, tokens=512, eval_data=source, **FAST_SETTINGS).report
        for source in (make_corpus(40, 1), eval_data, [tmp_path / "v.jsonl"])
    )
    assert reports == [expected] * 2
    command = ["train", "--model", str(folders["gpt2"]), "--hook", HOOK, "--tokens", "512"]
    command += ["--data", data, "--column", "body", "--options", "{'sep': ':'}", "--reuse", "1"]
    command += ["--eval-data", eval_data, "--eval-tokens", "256", "--out", str(tmp_path / "out")]
    assert main([*command, "--no-progress"]) == 0
    actual = json.loads((tmp_path / "out" / "report.json").read_text())
    assert actual["fvu"] == pytest.approx(expected.fvu, rel=1e-3)


@pytest.mark.parametrize(
    ("name", "content", "message", "arguments", "docs"),
    [
        ("a.jsonl", b'{"q": "a b", "r": "b c"}', "column=", {"column": "r"}, ["b c"]),
        ("a.log", b"words", "format=", {"format": "text"}, ["words"]),
        (
            "a.txt",
            "café".encode("cp1252"),
            "encoding",
            {"options": {"encoding": "cp1252"}},
            ["café"],
        ),
        (
            "a.txt",
            "hi".encode("utf-16-le"),
            "encoding",
            {"options": {"encoding": "utf-16-le"}},
            ["hi"],
        ),
        ("a.csv", b"a,b;text\n1;x\n", "'sep'", {"options": {"sep": ";"}}, ["x"]),
        (
            "a.csv",
            b"Once upon a time\nx\n",
            "'names'",
            {"options": {"names": ["text"]}},
            ["Once upon a time", "x"],
        ),
        *(
            (
                "a.csv",
                "\n".join(rows).encode(),
                "may be data",
                {"options": {"names": ["text"]}},
                rows,
            )
            for rows in (["Great film", "Too long"], ["Thanks", "No, sorry"], ["cat", "dog"])
        ),
        ("a.csv", b"Story\nOnce upon\n", "column=", {"column": "story"}, ["Once upon"]),
        ("a.csv", b"Export\n\ntext\nx\n", "'skiprows': 2", {"options": {"skiprows": 2}}, ["x"]),
        ("a.csv", b"A,B\nid,text\n1,x\n", "'skiprows': 1", {"options": {"skiprows": 1}}, ["x"]),
        (
            "a.csv",
            b"text,text\nx,y\n",
            "repeats",
            {"options": {"names": ["a", "text"], "skiprows": 1}},
            ["y"],
        ),
        (
            "a.tsv",
            b'id\ttext\n1\t"Go" now\n',
            "'quoting'",
            {"options": {"quoting": 3}},
            ['"Go" now'],
        ),
    ],
)
def test_ambiguous_file_error_names_file_and_argument(
    read_ids, tmp_path, name, content, message, arguments, docs
):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"(?s){name}.*{message}"):
        read_ids(tmp_path / name)
    assert torch.equal(read_ids(tmp_path / name, **arguments), read_ids(docs))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", b"id,text\n1,one, two\n"),
        ("a.csv", b"id,text\n1,fine\n2,one, two\n"),
        ("a.csv", b"text,\nHello, there\n"),
        ("a.csv", b"```csv\nid,text\n1,x\n```\n"),
        ("a.csv", b"1,Hello there\n2,More text\n"),
        ("a.csv", b'id,text\n1,"never closed\n2,x\n'),
        ("a.jsonl", encode_jsonl()[:-9]),
        ("a.jsonl.gz", gzip.compress(encode_jsonl())[:-20]),
        ("a.jsonl", b'{"text": "a"}\n{"text": {"b": 1}}\n'),
    ],
)
def test_corrupt_file_raises(read_ids, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises((ValueError, OSError), match=name):
        read_ids(tmp_path / name)


@pytest.mark.parametrize("path", ["corpus.jsonl", "./corpus", "data/corpus", "a/b/c", "data/*.txt"])
def test_mistyped_path_raises_file_not_found(read_ids, tmp_path, monkeypatch, path):
    (tmp_path / "data").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        datasets, "load_dataset_builder", lambda *_, **__: pytest.fail("requested the Hub")
    )
    with pytest.raises(FileNotFoundError, match="No file at"):
        read_ids(path)


@pytest.mark.parametrize(
    ("content", "expected"),
    [('id, text\n1, a\n2, "b, c"\n', "a"), ('id,text\n1, a\n2,"b, c"\n', " a")],
)
def test_csv_strips_space_after_separator_only_if_header_has_it(model, tmp_path, content, expected):
    (tmp_path / "a.csv").write_text(content)
    assert open_token_loader(model, tmp_path / "a.csv").corpus.first_window.documents == [
        expected,
        "b, c",
    ]
