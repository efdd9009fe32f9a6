"""Logging with the real wandb client in offline mode."""

import json
import struct

import pytest
import wandb
from support import FAST_SETTINGS, HOOK, has_same_weights
from wandb.proto.wandb_internal_pb2 import Record

import hooked_sae as hs
from hooked_sae.data.activation_streams import ActivationStream
from hooked_sae.training.sae_trainer import SAETrainer

RECIPE = hs.Recipe(HOOK, 64, hs.ReLU(l0=4))
OPTIONS = FAST_SETTINGS | {"tokens": 5120, "eval_every": 2560}


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    for name in ("HOME", "WANDB_DIR", "WANDB_CONFIG_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    yield
    wandb.teardown()


def read_records(path):
    """Parse a LevelDB log: blocks of 32 KiB, with records split across them."""
    data, payload = path.read_bytes(), b""
    offset = 7
    while offset + 7 <= len(data):
        if (block_remainder := -offset % 32768) < 7:
            offset += block_remainder
        _, length, record_type = struct.unpack_from("<IHB", data, offset)
        payload, offset = payload + data[offset + 7 : offset + 7 + length], offset + 7 + length
        if record_type in (1, 4):  # FULL or LAST
            yield Record.FromString(payload)
            payload = b""


def read_history(path):
    rows = [record.history.item for record in read_records(path) if record.HasField("history")]
    return [{".".join(i.nested_key): json.loads(i.value_json) for i in row} for row in rows]


def test_wandb_logs_history_config_and_densities(model, texts, tmp_path):
    run = hs.train(model, texts, RECIPE, wandb="project", **OPTIONS)
    (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    rows = read_history(path)
    assert [row["fvu"] for row in rows] == pytest.approx(run.history.fvu.tolist())
    assert rows[-1]["eval_delta_ce"] == pytest.approx(run.history.eval_delta_ce.iloc[-1])
    assert sum(rows[-1]["log10_density.values"]) == 64
    run_record = next(record.run for record in read_records(path) if record.HasField("run"))
    config = {item.key: json.loads(item.value_json) for item in run_record.config.update}
    assert (run_record.project, config["recipes"][0]["hook"]) == ("project", HOOK)
    assert has_same_weights(run.sae, hs.train(model, texts, RECIPE, **OPTIONS).sae)
    assert wandb.run is None


def test_resumed_run_keeps_wandb_id(model, texts, tmp_path):
    step = SAETrainer.step

    def interrupt_step(self, *arguments):
        if self.completed_steps == 25:
            raise KeyboardInterrupt
        step(self, *arguments)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SAETrainer, "step", interrupt_step)
        hs.train(model, texts, RECIPE, wandb="project", out=tmp_path / "run", **OPTIONS)
    ids, init = [path.stem for path in tmp_path.glob("wandb/offline-run-*/*.wandb")], wandb.init
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(wandb, "init", lambda **o: ids.append(f"run-{o['id']}") or init(**o))
        hs.train(model, texts, RECIPE, wandb="project", out=tmp_path / "run", **OPTIONS)
    assert len(ids) == 2
    assert ids[0] == ids[1]


def test_wandb_failure_warns_and_training_continues(model, texts, monkeypatch):
    monkeypatch.setattr(wandb.Run, "log", lambda *_, **__: 1 / 0)
    with pytest.warns(UserWarning, match="wandb failed"):
        assert hs.train(model, texts, RECIPE, wandb="project", **OPTIONS).finished


def test_missing_login_raises_before_extraction(model, texts, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "online")
    monkeypatch.setattr(
        ActivationStream, "read_chunk", lambda *_: pytest.fail("extracted activations")
    )
    with pytest.raises(wandb.errors.UsageError, match=r"(?i)api.key|login"):
        hs.train(model, texts, RECIPE, wandb="project", **OPTIONS)
