"""A run replaces only files that it wrote, and a repeated call returns the requested results."""

import errno
import gc
import os
import random
import shutil
import signal
import weakref
from contextlib import contextmanager, suppress
from unittest.mock import patch

import pytest
from filelock import FileLock
from support import FAST_SETTINGS, HOOK, has_same_weights, make_corpus, make_random_sae, randn

import hooked_sae as hs
from hooked_sae.evaluation.evaluate import SpliceEvaluator
from hooked_sae.training.run_directory import RunDirectory
from hooked_sae.training.sae_trainer import SAETrainer

pytestmark = pytest.mark.cpu
RECIPE = hs.Recipe(HOOK, 32, hs.TopK(2))


def train_toy(out, count=1, seed=0, **options):
    recipes = [hs.Recipe("x", 16, hs.TopK(2), seed=seed + index) for index in range(count)]
    options = {"tokens": 512, "batch_size": 64, "save_every": 192, **FAST_SETTINGS} | options
    return hs.train(None, randn(600, 4), recipes, out=out, **options)


@contextmanager
def interrupt_at_step(step=4):
    original = SAETrainer.step

    def step_and_interrupt(self, *arguments):
        original(self, *arguments)
        if self.completed_steps == step and not sent:
            sent.append(signal.raise_signal(signal.SIGINT))

    sent = []
    with patch.object(SAETrainer, "step", step_and_interrupt), suppress(hs.Interrupted):
        yield


def forbid_training():
    return patch.object(SAETrainer, "step", side_effect=AssertionError("trained"))


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("state", ["finished", "stopped", "saved"])
def test_sweep_raises_if_subdirectory_is_occupied(tmp_path, state):
    with interrupt_at_step(4 if state == "stopped" else None):
        make_random_sae().save(tmp_path / "2") if state == "saved" else train_toy(tmp_path / "1")
    before = read_files(tmp_path)
    with forbid_training(), pytest.raises(FileExistsError):
        train_toy(tmp_path, count=3)
    assert read_files(tmp_path) == before


@pytest.mark.parametrize(
    "name", ["weights.safetensors", "sae.json", "report.json", "history.csv", ".lock"]
)
@pytest.mark.parametrize("resuming", [False, True])
def test_user_file_at_result_path_raises_before_training(tmp_path, name, resuming):
    if resuming:
        with interrupt_at_step():
            train_toy(tmp_path)
    (tmp_path / name).write_text("mine")
    before = read_files(tmp_path)
    with forbid_training(), pytest.raises(FileExistsError):
        train_toy(tmp_path)
    assert read_files(tmp_path) == before


def test_sae_saved_during_run_is_not_replaced(tmp_path):
    original = SAETrainer.step

    def step_and_save_sae(self, *arguments):
        if self.completed_steps == 2:
            make_random_sae().save(tmp_path)
        original(self, *arguments)

    with patch.object(SAETrainer, "step", step_and_save_sae), pytest.raises(FileExistsError):
        train_toy(tmp_path)
    assert has_same_weights(hs.SAE.load(tmp_path), make_random_sae())
    assert hs.unfinished_run().tokens == 512


def test_train_raises_in_subdirectory_of_sweep(tmp_path):
    with interrupt_at_step():
        train_toy(tmp_path, count=2)
    with pytest.raises(FileExistsError, match="reserved for an SAE of the sweep"):
        train_toy(tmp_path / "1")


def test_checkpoint_with_user_file_is_not_deleted(tmp_path):
    with interrupt_at_step(2):
        train_toy(tmp_path)
    notes = RunDirectory(tmp_path).list_checkpoints()[0] / "notes.txt"
    notes.write_text("mine")
    assert train_toy(tmp_path).finished
    assert notes.read_text() == "mine"


def test_resume_raises_if_out_has_newer_run(tmp_path):
    out = tmp_path / "out"
    with interrupt_at_step():
        train_toy(out)
    shutil.rmtree(out)
    train_toy(out, seed=5)
    before = read_files(out)
    with forbid_training(), pytest.raises(FileExistsError, match="another run"):
        hs.unfinished_run().resume()
    assert read_files(out) == before
    shutil.rmtree(out)
    assert has_same_weights(hs.unfinished_run().resume().sae, train_toy(None, save_every=0).sae)
    assert hs.SAE.load(out).origin.recipe["seed"] == 0


@pytest.mark.parametrize("has_out", [True, False])
def test_repeated_call_frees_model_of_stopped_run(folders, texts, tmp_path, has_out):
    def call():
        model = hs.load_model(folders["gpt2"])
        models.append(weakref.ref(model))
        out = tmp_path if has_out else None
        return hs.train(model, texts, RECIPE, tokens=1024, out=out, **FAST_SETTINGS)

    models = []
    with interrupt_at_step():
        call()
    gc.collect()
    assert models[0]() is not None
    run = call()
    gc.collect()
    assert run.finished
    assert [model() for model in models] == [None, None]
    with pytest.raises(LookupError):
        hs.unfinished_run()


def test_finished_call_returns_requested_report(model, texts, tmp_path):
    def call(**options):
        return hs.train(model, texts, RECIPE, tokens=1024, out=tmp_path, **FAST_SETTINGS | options)

    first, other = call(), make_corpus(30, seed=7)
    with forbid_training():
        assert call(eval_tokens=1024).report.tokens > 2 * first.report.tokens
        other_data_run = call(eval_data=other)
        assert has_same_weights(other_data_run.sae, first.sae)
        assert other_data_run.report.fvu == hs.evaluate(model, first.sae, other, tokens=256).fvu
        assert call().report == first.report
        with patch.object(
            SpliceEvaluator, "compute_reports", side_effect=AssertionError("measured again")
        ):
            assert call().report == first.report


@pytest.mark.parametrize(
    "name", ["1/weights.safetensors", "1/sae.json", "0/report.json", "history.csv"]
)
@pytest.mark.parametrize("damage", ["deleted", "truncated"])
def test_finished_call_restores_results(tmp_path, name, damage):
    first, before = train_toy(tmp_path, count=2), read_files(tmp_path)
    path = tmp_path / name
    path.unlink() if damage == "deleted" else path.write_bytes(before[path][:40])
    with forbid_training():
        assert train_toy(tmp_path, count=2).reports == first.reports
    assert read_files(tmp_path) == before


def test_finished_run_retrains_if_last_checkpoint_is_corrupt(tmp_path):
    first = train_toy(tmp_path)
    (RunDirectory(tmp_path).list_checkpoints()[-1] / "run.json").write_text("")
    with pytest.warns(UserWarning, match="Falling back"):
        assert has_same_weights(train_toy(tmp_path).sae, first.sae)


def test_read_only_directory_returns_only_finished_run(tmp_path):
    first = train_toy(tmp_path / "finished")
    with interrupt_at_step():
        train_toy(tmp_path / "stopped")
    before = read_files(tmp_path)
    # Permissions alone would not stop a test that runs as root.
    no_lock = patch.object(FileLock, "acquire", side_effect=OSError(errno.EROFS, "Read-only"))
    with no_lock, patch.object(os, "access", return_value=False), forbid_training():
        assert train_toy(tmp_path / "finished").report == first.report
        assert train_toy(tmp_path / "finished", eval_tokens=20).finished
        with pytest.raises(PermissionError, match="read-only"):
            train_toy(tmp_path / "stopped")
    assert read_files(tmp_path) == before


@pytest.mark.parametrize("seed", range(3))
def test_random_calls_change_only_files_they_own(model, trained, tmp_path, seed):
    """Each file belongs to its creator. Only its owner may change or delete it."""
    rng, owners, outcomes = random.Random(seed), {}, set()
    features = hs.Features(
        model, make_random_sae(d_sae=4), make_corpus(8), tokens=64, progress=False
    )
    directories = ["", "0", "1", "a", "a/0", "a/1", "b", "b/1", "c"]
    names = ["notes.txt", "weights.safetensors", "report.json", "history.csv", "page.html"]
    stopped = []

    def train(directory):
        count, weights_seed = rng.choice([(1, 0), (1, 7), (2, 0)])
        owner = ("run", directory, count, weights_seed)

        def call():
            try:
                return train_toy(directory, count, weights_seed)
            except hs.Interrupted as stop:
                stopped.append((owner, stop.run))

        return owner, call

    def interrupt(directory):
        owner, call = train(directory)
        return owner, interrupt_at_step(rng.randint(1, 8))(call)

    def resume(directory):
        owner, run = rng.choice(stopped) if stopped else (None, trained)
        return owner, run.resume

    def save(directory):
        sae = make_random_sae(d=4, d_sae=8, seed=rng.randrange(2))
        return ("sae", directory, sae.b_dec.sum().item()), lambda: sae.save(directory)

    def dashboard(directory):
        return "pages", lambda: features.dashboard(directory / rng.choice(names))

    def write_user_file(directory):
        def write():
            directory.mkdir(parents=True, exist_ok=True)
            with (directory / rng.choice(names)).open("x") as file:
                file.write("user content")

        return "user", write

    actions = [train, train, interrupt, interrupt, resume, resume, save, dashboard, write_user_file]
    for _ in range(60):
        action = rng.choice(actions)
        owner, call = action(tmp_path / rng.choice(directories))
        before = read_files(tmp_path)
        try:
            call()
            outcomes.add((action.__name__, "done"))
        except (FileExistsError, ValueError) as error:
            assert isinstance(error, FileExistsError) or "other settings" in str(error)
            outcomes.add((action.__name__, "refused"))
            assert read_files(tmp_path) == before
        after = read_files(tmp_path)
        for path, content in before.items():
            assert after.get(path) == content or owners[path] == owner, (path, owners[path], owner)
        owners |= dict.fromkeys(after.keys() - before.keys(), owner)
    assert {outcome for _, outcome in outcomes} == {"done", "refused"}
    assert {"user", "pages"} < set(owners.values())
