"""A run resumes from any interruption, and reaches the same weights."""

import errno
import random
import signal
import threading
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from support import FAST_SETTINGS, HOOK, has_same_weights, make_corpus, randn, save_tiny_model

import hooked_sae as hs
from hooked_sae.data import readers, shards, windows
from hooked_sae.data.activation_streams import ActivationStream
from hooked_sae.evaluation.evaluate import SpliceEvaluator
from hooked_sae.io import serialization
from hooked_sae.training.run_directory import RunDirectory
from hooked_sae.training.sae_trainer import SAETrainer

pytestmark = pytest.mark.cpu
RECIPES = [
    hs.Recipe(HOOK, 512, hs.ReLU(l0=3), dead_after=300),
    hs.Recipe("blocks.0.hook_mlp_out", 512, hs.BatchTopK(2), hs.Resample(), dead_after=300),
]
OPTIONS = {"tokens": 19_200, "batch_size": 128, "buffer_tokens": 3072, **FAST_SETTINGS}


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_CHARS", 20_000)
    for module in (shards, readers, windows):
        monkeypatch.setattr(module, "BLOCK_BYTES", 2**9)


@pytest.fixture
def train(model, texts):
    return lambda recipes=RECIPES, **changes: hs.train(model, texts, recipes, **OPTIONS | changes)


@pytest.fixture
def reference_run(train, cache=[]):  # noqa: B006
    if not cache:
        cache.append(train())
    return cache[0]


def assert_same_run(run, reference_run):
    assert run.finished
    assert all(map(has_same_weights, run.saes, reference_run.saes))
    timings = ["seconds", "step_seconds"]
    assert run.history.drop(columns=timings).equals(reference_run.history.drop(columns=timings))
    assert run.reports == reference_run.reports
    assert run.epochs == reference_run.epochs > 1


@contextmanager
def intercept_call(owner, method, number, action):
    """Run `action` just before a method's `number`th call."""
    original, calls = getattr(owner, method), []

    def wrapper(*arguments):
        calls.append(None)
        if len(calls) == number:
            action()
        return original(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, method, wrapper)
        yield calls


def send_sigint():
    signal.raise_signal(signal.SIGINT)


def make_failing_action(error):
    def action():
        raise error

    return action


def interrupt_run(call, owner=SAETrainer, method="step", number=141):
    with (
        intercept_call(owner, method, number, send_sigint),
        pytest.raises(KeyboardInterrupt) as caught,
    ):
        call()
    return caught.value.run


@pytest.mark.parametrize(
    "location",
    [(SAETrainer, "step", 3), (SAETrainer, "step", 96), (ActivationStream, "read_chunk", 2)],
)
def test_interrupted_run_is_usable_and_resumes(train, reference_run, location):
    run = interrupt_run(train, *location)
    assert run is hs.unfinished_run()
    assert not run.finished
    assert 0 < run.tokens < 19_200
    assert "not finished" in repr(run.reports)
    assert_same_run(run.resume(), reference_run)


@pytest.mark.parametrize("number", [7, 96, 141, 250, 300])
def test_same_call_resumes(train, reference_run, tmp_path, number):
    stopped = interrupt_run(lambda: train(out=tmp_path), number=number)
    checkpoints = RunDirectory(tmp_path).list_checkpoints()
    assert len(checkpoints) <= 2
    assert has_same_weights(hs.SAE.load(checkpoints[-1] / "1"), stopped.saes[1])
    with intercept_call(ActivationStream, "read_chunk", 0, None) as chunks:
        assert_same_run(train(out=tmp_path), reference_run)
    assert (
        len(chunks) <= 2 + (19_200 - stopped.tokens) / 3600
    )  # The remaining tokens and one refill.
    assert {path.suffix for path in tmp_path.rglob("*")} == {"", ".json", ".safetensors", ".csv"}


def test_finetune_resumes(model, texts, trained, tmp_path):
    def finetune(**options):
        return hs.finetune(model, trained.sae, texts, tokens=20_000, **FAST_SETTINGS, **options)

    interrupt_run(lambda: finetune(out=tmp_path), number=19)
    assert_same_run(finetune(out=tmp_path), finetune())


def test_finished_run_is_returned_and_other_settings_raise(train, reference_run, texts, tmp_path):
    out = tmp_path / "run"
    train(out=out)
    mtimes = {p: p.stat().st_mtime_ns for p in out.rglob("*.*") if p.name != ".lock"}
    with intercept_call(
        SAETrainer, "step", 1, make_failing_action(AssertionError("trained again"))
    ):
        assert_same_run(train(out=out), reference_run)
    with pytest.raises(ValueError, match="planned_tokens was 19200 and is 25600"):
        train(out=out, tokens=25_600)
    with pytest.raises(ValueError, match=r"recipes\.1\.hook was 'blocks\.0\.hook_mlp_out' and is"):
        train([RECIPES[0], hs.Recipe(HOOK)], out=out)
    other = hs.load_model(save_tiny_model("gpt2", tmp_path / "other", seed=1))
    with pytest.raises(ValueError, match=r"data\.digest"):
        hs.train(other, make_corpus(300, seed=1), RECIPES, **OPTIONS, out=out)
    with pytest.raises(ValueError, match="the weights or the hook have changed"):
        hs.train(other, texts, RECIPES, **OPTIONS, out=out)
    assert mtimes == {p: p.stat().st_mtime_ns for p in mtimes}


def test_train_raises_if_out_has_saved_sae(train, trained, tmp_path):
    trained.sae.save(tmp_path)
    with pytest.raises(FileExistsError, match="no checkpoint"):
        train(out=tmp_path)


@pytest.mark.parametrize(
    "name", ["0/learner.safetensors", "1/weights.safetensors", "run.json", "checkpoint.json"]
)
def test_corrupt_checkpoint_falls_back_with_warning(train, reference_run, tmp_path, name):
    interrupt_run(lambda: train(out=tmp_path))
    corrupt_path = RunDirectory(tmp_path).list_checkpoints()[-1] / name
    corrupt_path.write_bytes(corrupt_path.read_bytes()[:-8] + bytes(range(1, 9)))
    with pytest.warns(UserWarning, match=rf"{name}.*Falling back"):
        assert_same_run(train(out=tmp_path), reference_run)


def test_resume_raises_if_every_checkpoint_is_corrupt(train, tmp_path):
    interrupt_run(lambda: train(out=tmp_path))
    for directory in RunDirectory(tmp_path).list_checkpoints():
        (directory / "run.json").unlink()
    with pytest.raises(ValueError, match=r"Every checkpoint .* is corrupt"):
        train(out=tmp_path)


def test_train_raises_if_out_is_locked(train, tmp_path):
    def start_second_run():
        with pytest.raises(RuntimeError, match="Another run is using"):
            train(out=tmp_path)

    with intercept_call(SAETrainer, "step", 2, start_second_run) as calls:
        train(out=tmp_path, tokens=256)
    assert len(calls) == 4


def test_stream_failure_keeps_last_valid_state(model, texts, tmp_path):
    class Flaky:
        fails_after = 280

        def __iter__(self):
            yield from texts[: self.fails_after]
            if self.fails_after:
                raise ConnectionError("lost")

    data, options = Flaky(), OPTIONS | {"buffer_tokens": 512}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "hooked_sae.models.extractor.ActivationExtractor.get_batch_size", lambda *_: 8
        )
        with pytest.raises(ConnectionError) as caught:
            hs.train(model, data, RECIPES, **options, out=tmp_path)
        assert str(RunDirectory(tmp_path).list_checkpoints()[-1]) in caught.value.__notes__[0]
        data.fails_after = None
        run = hs.unfinished_run().resume()
        assert_same_run(run, hs.train(model, data, RECIPES, **options))


def test_full_disk_keeps_last_checkpoint_and_run(train, reference_run, tmp_path):
    original, writes = serialization.write_tensors, []

    def failing_write(path, tensors):
        writes.append(path)
        if len(writes) > 10:
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, "No space left on device")
        original(path, tensors)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space") as caught:
        patch.setattr(serialization, "write_tensors", failing_write)
        train(out=tmp_path)
    assert "checkpoints/000000003840" in caught.value.__notes__[0]
    assert len(list((tmp_path / "checkpoints").iterdir())) == 2
    assert_same_run(hs.unfinished_run().resume(), reference_run)


def test_nan_activation_never_reaches_weights(tmp_path):
    items = [randn(2**16, 4, seed=seed) for seed in range(3)]
    items[2][5, 1] = torch.nan
    options = {"tokens": 10**6, "batch_size": 2**13, "buffer_tokens": 2**15, "out": tmp_path}
    with pytest.raises(FloatingPointError, match="NaN"):
        hs.train(None, items, hs.Recipe("x", 8, hs.TopK(2)), **options, **FAST_SETTINGS)
    saved = hs.SAE.load(RunDirectory(tmp_path).list_checkpoints()[-1])
    assert has_same_weights(saved, hs.unfinished_run().sae)
    assert saved.W_enc.isfinite().all()


def test_evaluation_and_checkpoints_do_not_change_weights(train, reference_run, tmp_path):
    monitored = train(out=tmp_path, save_every=1000, eval_every=1000, progress=True)
    assert all(map(has_same_weights, monitored.saes, reference_run.saes))


def test_train_works_in_thread(train, reference_run, tmp_path):
    runs = []
    thread = threading.Thread(target=lambda: runs.append(train(out=tmp_path)))
    thread.start()
    thread.join()
    assert_same_run(runs[0], reference_run)


def test_sigterm_saves_then_calls_previous_handler(train, tmp_path):
    checkpoints = []
    previous = signal.signal(
        signal.SIGTERM, lambda *_: checkpoints.extend(RunDirectory(tmp_path).list_checkpoints())
    )
    terminate = intercept_call(SAETrainer, "step", 5, lambda: signal.raise_signal(signal.SIGTERM))
    try:
        with terminate, pytest.raises(SystemExit, match="143"):
            train(out=tmp_path)
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert [int(path.name) for path in checkpoints] == [3 * 128]


@pytest.mark.parametrize("failing_call", [2, 5, 8, 11, 14, None])
def test_train_restores_model_and_global_state(folders, texts, tmp_path, failing_call):
    def take_snapshot():
        modules = list(model.modules())
        return (
            [
                (
                    m.training,
                    list(m._forward_hooks),
                    list(m._forward_pre_hooks),
                    "forward" in vars(m),
                )
                for m in modules
            ],
            [(p.requires_grad, p.grad, p.sum().item(), p.dtype) for p in model.parameters()],
            list(model.hook_dict),
            model.original_model.config.to_dict(),
            (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
            (torch.is_grad_enabled(), torch.get_num_threads(), torch.is_autocast_enabled("cpu")),
            [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        )

    def user_hook(x, hook):
        calls.append(None)
        if len(calls) == failing_call:
            raise ZeroDivisionError

    model, calls = hs.load_model(folders["gpt2"]).train(), []
    model.add_hook("blocks.0.hook_resid_pre", user_hook)
    before, failed = take_snapshot(), False
    try:
        hs.train(model, texts, RECIPES, **OPTIONS | {"eval_every": 10_000}, out=tmp_path)
    except ZeroDivisionError:
        failed = True
    assert failed == (failing_call is not None)
    assert take_snapshot() == before


def test_sweep_interrupted_between_saes_resumes_with_same_batch(train, reference_run):
    with (
        intercept_call(SAETrainer, "step", 42, lambda: [send_sigint(), send_sigint()]),
        pytest.raises(hs.Interrupted),
    ):
        train()
    assert_same_run(hs.unfinished_run().resume(), reference_run)


def test_resume_after_failure_in_last_evaluation(train, tmp_path):
    failing = intercept_call(
        SpliceEvaluator, "evaluate_subset", 1, make_failing_action(ZeroDivisionError())
    )
    with failing, pytest.raises(ZeroDivisionError):
        train(out=tmp_path, tokens=256, eval_every=256)
    run = hs.unfinished_run().resume()
    assert has_same_weights(hs.SAE.load(tmp_path / "1"), run.saes[1])
