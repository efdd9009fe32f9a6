"""Hub datasets, streamed by the real `datasets` and `huggingface_hub` from a loopback server."""

import io
import json
import random
import time
from itertools import count
from types import SimpleNamespace

import datasets
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.fake_hub import REPOSITORY, FakeHub
from support import FAST_SETTINGS, HOOK, has_same_weights, make_corpus

import hooked_sae as hs
from hooked_sae.data import hub_datasets, windows
from hooked_sae.data.text import open_shards
from hooked_sae.training.sae_trainer import SAETrainer

TEXTS = [text[:30] for text in make_corpus(900)]
FORMATS = ("parquet", "jsonl")


@pytest.fixture
def clock(monkeypatch):
    """Simulated time: `time.sleep` returns immediately, and advances `clock.now`."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(time, "sleep", clock.sleep)
    monkeypatch.setattr(hub_datasets, "time", clock)
    return clock


@pytest.fixture
def hub(monkeypatch, tmp_path, clock):
    server, constants = FakeHub(), huggingface_hub.constants
    settings = {
        constants: {"ENDPOINT": server.endpoint, "HF_HUB_CACHE": str(tmp_path / "hub")},
        datasets.config: {
            "HF_ENDPOINT": server.endpoint,
            "HF_DATASETS_CACHE": tmp_path / "datasets",
            "DOWNLOADED_DATASETS_PATH": tmp_path / "downloads",
            "USE_PARQUET_EXPORT": False,  # The dataset viewer is on another host.
        },
    }
    settings[constants] |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_ETAG_TIMEOUT": 10}
    settings[constants]["HUGGINGFACE_CO_URL_TEMPLATE"] = (
        server.endpoint + "/{repo_id}/resolve/{revision}/{filename}"
    )
    for module, values in settings.items():
        for name, value in (values | {"HF_HUB_OFFLINE": False}).items():
            monkeypatch.setattr(module, name, value)
    yield server
    server.shutdown()
    server.server_close()
    huggingface_hub.HfFileSystem.clear_instance_cache()


def encode_file(texts, format, row_group_size=100):
    if format == "jsonl":
        return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    pq.write_table(pa.table({"text": texts}), sink := io.BytesIO(), row_group_size)
    return sink.getvalue()


def build_files(format, texts=TEXTS):
    """Return a dataset with the configs `en`, of three train files and a test file, and `fr`."""
    files = {f"en-train-{i}": texts[300 * i : 300 * (i + 1)] for i in range(3)}
    files |= {"en-test": ["the test"], "fr-train": ["le chat"]}
    paths = {"en": {"train": "en-train-*", "test": "en-test*"}, "fr": {"train": "fr-*"}}
    configs = [
        {"config_name": name, "data_files": [{"split": k, "path": v} for k, v in splits.items()]}
        for name, splits in paths.items()
    ]
    card = {"README.md": f"---\nconfigs: {json.dumps(configs)}\n---\n".encode()}
    return card | {f"{name}.{format}": encode_file(rows, format) for name, rows in files.items()}


def read_texts(source=REPOSITORY, first_block=0, **arguments):
    shards, _ = open_shards(hs.Text(source, **arguments), None)
    blocks = (block for shard in shards for block in shard.read_blocks(count(first_block)))
    return [row["text"] for block in blocks for _, row in block]


def train_on_hub(model, out=None, **options):
    text = hs.Text(REPOSITORY, options=options)
    settings = FAST_SETTINGS | {"batch_size": 256, "buffer_tokens": 512}
    return hs.train(model, text, hs.Recipe(HOOK, 64), tokens=4096, out=out, **settings)


@pytest.mark.parametrize("format", FORMATS)
def test_config_split_and_slices_select_rows(hub, format):
    hub.add_commit(build_files(format))
    assert read_texts(f"hf://datasets/{REPOSITORY}", options={"name": "fr"}) == ["le chat"]
    for split, expected in {
        None: TEXTS,
        "train[:1%]": TEXTS[:9],
        "train[250:610]+test": [*TEXTS[250:610], "the test"],
        "train[-5:]": TEXTS[-5:],
    }.items():
        assert read_texts(split=split, options={"name": "en"}) == expected, split
    expected = [text for index, text in enumerate(TEXTS) if index % 300 >= 256]
    assert read_texts(first_block=2, options={"name": "en"}) == expected


def test_invalid_name_config_or_split_raises_without_retry(hub, clock):
    hub.add_commit(build_files("parquet"))
    for options in ({}, {"name": "de"}, {"batch_size": 9}):
        with pytest.raises(ValueError, match=r"\['en', 'fr'\].*options=\{'name'"):
            read_texts(options=options)
    with pytest.raises(ValueError, match=r"no split 'dev'.*\['train', 'test'\]"):
        read_texts(split="dev", options={"name": "en"})
    with pytest.raises(FileNotFoundError, match="no dataset 'someone/typo' on the Hub"):
        read_texts("someone/typo")
    assert clock.now == 0


def test_parquet_filters_are_applied(hub):
    hub.add_commit(build_files("parquet"))
    expected = [text for text in TEXTS if text < "b"]
    assert read_texts(options={"name": "en", "filters": [("text", "<", "b")]}) == expected


@pytest.mark.parametrize("row_group_size", [100, None])
def test_parquet_shard_is_not_read_ahead(hub, row_group_size):
    rng = random.Random(0)
    data = encode_file([rng.randbytes(500).hex() for _ in range(40_000)], "parquet", row_group_size)
    hub.add_commit({"train.parquet": data})
    (shard,), _ = open_shards(hs.Text(REPOSITORY), None)
    hub.sent_bytes, allocated_bytes = 0, pa.total_allocated_bytes()
    blocks = shard.read_blocks(count())
    assert len(next(blocks)) == 128
    assert max(hub.sent_bytes, pa.total_allocated_bytes() - allocated_bytes) < len(data) / 4


def test_long_rows_get_smaller_blocks(hub, monkeypatch):
    monkeypatch.setattr(hub_datasets, "_MAX_BLOCK_BYTES", 5000)
    hub.add_commit({"train.parquet": encode_file(["a" * 1000] * 12, "parquet")})
    (shard,), _ = open_shards(hs.Text(REPOSITORY), None)
    assert list(map(len, shard.read_blocks(count()))) == [5, 5, 2]


def test_run_has_same_weights_after_outage(hub, clock, model, monkeypatch, caplog):
    monkeypatch.setattr(windows, "WINDOW_CHARS", 5000)
    monkeypatch.setitem(hub_datasets._FILE_CACHE, "block_size", 2**10)
    hub.add_commit(build_files("parquet"))
    expected, original_step = train_on_hub(model, name="en"), SAETrainer.step

    def step_during_outage(self, *arguments):
        hub.get_failure = lambda path: 503 if clock.now < 300 else None
        original_step(self, *arguments)

    monkeypatch.setattr(SAETrainer, "step", step_during_outage)
    assert has_same_weights(train_on_hub(model, name="en").sae, expected.sae)
    assert 300 <= clock.now < 400
    assert any("Retrying in" in r.message for r in caplog.records if "hooked_sae" in r.name)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("status", [0, 502])
def test_shard_continues_after_outage(hub, clock, format, status):
    hub.add_commit(build_files(format))
    shards, _ = open_shards(hs.Text(REPOSITORY, options={"name": "en"}), None)
    hub.get_failure = lambda path: status if clock.now < 300 else None
    blocks = shards[1].read_blocks(count(1))
    assert [row["text"] for block in blocks for _, row in block] == TEXTS[428:600]
    assert clock.now >= 300


def test_user_stream_is_retried(hub, clock):
    hub.add_commit(build_files("parquet"))
    stream = datasets.load_dataset(REPOSITORY, "en", split="train", streaming=True)
    hub.get_failure = lambda path: 502 if "train-1" in path and clock.now < 300 else None
    assert read_texts(stream) == TEXTS
    assert clock.now >= 300


def test_opening_retries_until_timeout(hub, clock):
    hub.add_commit(build_files("parquet"))
    hub.get_failure = lambda path: 503 if clock.now < 300 else None
    assert read_texts(options={"name": "fr"}) == ["le chat"]
    hub.get_failure = lambda path: 503 if path.endswith(".parquet") else None
    start = clock.now
    with pytest.raises(TimeoutError, match=r"unavailable for 600 s.*503"):
        read_texts(options={"name": "fr"})
    assert 600 <= clock.now - start < 750


def test_resumed_run_reads_recorded_config_and_commit(hub, model, tmp_path):
    commit = hub.add_commit(build_files("parquet"))
    expected, original_step = train_on_hub(model, name="en"), SAETrainer.step
    assert expected.sae.provenance["data"]["hub"] == {"name": "en", "revision": commit}

    def interrupt_step(self, *arguments):
        if self.completed_steps == 4:
            raise KeyboardInterrupt
        original_step(self, *arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SAETrainer, "step", interrupt_step)
        train_on_hub(model, tmp_path / "out", name="en")
    hub.add_commit(build_files("parquet", make_corpus(900, seed=1)))
    with pytest.raises(ValueError, match=f"hub.revision was '{commit}'"):
        train_on_hub(model, tmp_path / "out", revision="main")
    assert has_same_weights(train_on_hub(model, tmp_path / "out").sae, expected.sae)
    assert hs.SAE.load(tmp_path / "out").provenance["data"]["hub"]["revision"] == commit
