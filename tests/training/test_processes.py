"""Subprocess tests: SIGKILL at random times, and distributed training on gloo."""

import multiprocessing
import os
import random
import resource
import signal
import time

import psutil
import pytest
import torch
import torch.distributed as dist
from support import FAST_SETTINGS, HOOK, has_same_weights, make_corpus, make_random_sae, randn

import hooked_sae as hs
from hooked_sae.data import token_loader
from hooked_sae.data.activation_streams import ActivationStream
from hooked_sae.io import serialization
from hooked_sae.models.extractor import ActivationExtractor
from hooked_sae.ops import EncoderMode
from hooked_sae.training import trainer
from hooked_sae.training.distributed import DistributedContext
from hooked_sae.training.gradient import GradientComputer
from hooked_sae.training.run_directory import RunDirectory
from hooked_sae.training.sae_trainer import SAETrainer

pytestmark = pytest.mark.cpu
KILL_COUNT = int(os.environ.get("KILLS", 5))
RECIPES = [
    hs.Recipe(HOOK, 256, hs.ReLU(l0=3), dead_after=300),
    hs.Recipe("blocks.0.hook_mlp_out", 256, hs.BatchTopK(2), hs.Resample(), dead_after=300),
]
OPTIONS = {"batch_size": 128, "buffer_tokens": 3072, "save_every": 640, **FAST_SETTINGS}


@pytest.fixture(scope="module")
def start():
    """Return a function that forks a process from a server with the slow imports preloaded."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["hooked_sae.training.train"])

    def start_process(function, *arguments):
        process = context.Process(
            target=exec, args=(_CHILD_SCRIPT, {"call": (__file__, function.__name__, arguments)})
        )
        process.start()
        processes.append(process)
        return process

    processes = []
    yield start_process
    for process in processes:
        process.kill()


_CHILD_SCRIPT = """
import runpy, torch
torch.set_num_threads(1)
runpy.run_path(call[0])[call[1]](*call[2])
"""


def wait_for_exit_codes(*processes):
    for process in processes:
        process.join(120)
    return [process.exitcode for process in processes]


def train_saes(model_directory, output_directory, recipe_count, tokens):
    return hs.train(
        hs.load_model(model_directory),
        make_corpus(150),
        RECIPES[:recipe_count],
        tokens=tokens,
        out=output_directory,
        **OPTIONS,
    )


def train_until_killed(model_directory, output_directory, recipe_count, tokens, seed):
    """Train until a SIGKILL: during a save if `seed` is odd, otherwise at a random time."""
    rng = random.Random(seed)
    owner, name = (serialization, "compute_checksum") if seed % 2 else (SAETrainer, "step")
    original, countdown = getattr(owner, name), iter(range(rng.randint(3, 20), -(10**9), -1))

    def call_and_arm_timer(*arguments):
        if next(countdown) == 0:
            signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 1e-3 if seed % 2 else 0.03))
        return original(*arguments)

    setattr(owner, name, call_and_arm_timer)
    train_saes(model_directory, output_directory, recipe_count, tokens)


@pytest.mark.parametrize("recipe_count", [1, 2], ids=["one", "sweep"])
def test_resume_after_sigkill_is_exact(start, folders, tmp_path, recipe_count):
    tokens, latest_checkpoints = 8000 + 3200 * KILL_COUNT, []
    for seed in range(KILL_COUNT):
        process = start(
            train_until_killed, folders["gpt2"], tmp_path / "killed", recipe_count, tokens, seed
        )
        assert wait_for_exit_codes(process) == [-signal.SIGKILL]
        latest_checkpoints += RunDirectory(tmp_path / "killed").list_checkpoints()[-1:]
    assert len(set(latest_checkpoints)) > 1
    resumed, uninterrupted = (
        train_saes(folders["gpt2"], tmp_path / n, recipe_count, tokens)
        for n in ("killed", "uninterrupted")
    )
    assert uninterrupted.epochs > 1
    assert all(map(has_same_weights, resumed.saes, uninterrupted.saes))


def test_sigterm_saves_and_exits(start, folders, tmp_path):
    process = start(train_saes, folders["gpt2"], tmp_path, 1, 10**8)
    while process.is_alive() and not RunDirectory(tmp_path).list_checkpoints():
        time.sleep(0.02)
    with pytest.raises(RuntimeError, match="Another run"):
        train_saes(folders["gpt2"], tmp_path, 1, 10**8)
    before = RunDirectory(tmp_path).list_checkpoints()[-1]
    process.terminate()
    assert wait_for_exit_codes(process) == [-signal.SIGTERM]
    after = RunDirectory(tmp_path).list_checkpoints()[-1]
    assert hs.SAE.load(after).provenance["training"]["tokens"] >= int(before.name)


def train_under_address_space_limit():
    limit = psutil.Process().memory_info().vms + 10**9
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    options = FAST_SETTINGS | {"tokens": 1024, "batch_size": 64}
    with pytest.raises(MemoryError, match=r"1\.5 GB for 64,000,000 weights"):
        hs.train(None, randn(2048, 32), hs.Recipe("x", 10**6, hs.TopK(2)), **options)
    with pytest.raises(MemoryError, match=r"16\.4 GB for the shuffled order at reuse=1,000,000"):
        hs.train(None, randn(2048, 32), hs.Recipe("x", 8, hs.TopK(2)), **options | {"reuse": 10**6})


@pytest.mark.skipif(not psutil.LINUX, reason="only Linux enforces RLIMIT_AS")
def test_train_raises_memory_error_under_ulimit(start):
    assert wait_for_exit_codes(start(train_under_address_space_limit)) == [0]


def join_process_group(rank, rendezvous_path):
    dist.init_process_group(
        "gloo", init_method=f"file://{rendezvous_path}", rank=rank, world_size=2
    )


def compute_gradients(x, activation, distributed):
    sae = make_random_sae(activation, dtype=torch.float64, subtract_b_dec=False)
    dead = torch.arange(96) % 3 == 0
    backward = GradientComputer(sae, hs.GhostGrads(), distributed=distributed)
    gradient = backward(
        x, x, EncoderMode(torch.float64), x.new_tensor(0.5), dead.nonzero()[:, 0], dead
    )
    metrics = {name: gradient.metrics[name] for name in ("loss", "revival")}
    return gradient.grads | metrics | {"density": gradient.density}


def check_distributed_gradients(rank, rendezvous_path):
    join_process_group(rank, rendezvous_path)
    x = randn(64, 32).double()
    for activation in (hs.ReLU(l1=1), hs.TopK(4), hs.JumpReLU(4), hs.Gated(4)):
        actual = compute_gradients(
            x.chunk(2)[rank], activation, DistributedContext.from_environment(x.device)
        )
        torch.testing.assert_close(
            actual, compute_gradients(x, activation, DistributedContext()), rtol=1e-10, atol=1e-12
        )


def test_two_rank_gradients_match_single_process(start, tmp_path):
    assert wait_for_exit_codes(
        *(start(check_distributed_gradients, rank, tmp_path / "rendezvous") for rank in range(2))
    ) == [0, 0]


def train_rank(rank, rendezvous_path, model_directory, output_directory, kill_step):
    join_process_group(rank, rendezvous_path)
    original_function, step, document_indices = (
        token_loader._build_training_sequences,
        SAETrainer.step,
        [],
    )

    def record_documents(layout, group, seed):
        if seed[1] == 0:  # The first epoch.
            document_indices.extend(document_index for document_index, _ in group)
        return original_function(layout, group, seed)

    def step_or_kill(self, *arguments):
        if rank == 1 and self.completed_steps == kill_step:
            os.kill(os.getpid(), signal.SIGKILL)
        step(self, *arguments)

    token_loader._build_training_sequences, SAETrainer.step = record_documents, step_or_kill
    # The shards are unequal: one document is as long as all the others together.
    texts = [*make_corpus(41), "the cat " * 500]
    recipes = [*RECIPES, hs.Recipe([recipe.hook for recipe in RECIPES], 64, hs.TopK(4))]
    run = hs.train(
        hs.load_model(model_directory),
        texts,
        recipes,
        tokens=12_800,
        out=output_directory,
        **OPTIONS,
    )
    torch.save(
        ([sae.tensors() for sae in run.saes], document_indices), f"{rendezvous_path}-{rank}.pt"
    )


def test_ranks_have_equal_weights_disjoint_data_and_exact_resume(start, folders, tmp_path):
    def run_two_ranks(name, output_directory, kill_step=None):
        rendezvous_path = tmp_path / name
        return wait_for_exit_codes(
            *(
                start(
                    train_rank,
                    r,
                    rendezvous_path,
                    folders["gpt2"],
                    tmp_path / output_directory,
                    kill_step,
                )
                for r in range(2)
            )
        )

    assert run_two_ranks("uninterrupted", "a") == [0, 0]
    assert run_two_ranks("killed", "b", kill_step=47) == [1, -signal.SIGKILL]
    assert int(RunDirectory(tmp_path / "b").list_checkpoints()[-1].name) == 45 * 128
    assert run_two_ranks("resumed", "b") == [0, 0]
    names = ["uninterrupted-0", "uninterrupted-1", "resumed-0", "resumed-1"]
    (expected_weights, document_indices), *other_results = (
        torch.load(tmp_path / f"{name}.pt") for name in names
    )
    for weights, _ in other_results:
        torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    assert len(document_indices) > 15
    assert not set(document_indices) & set(other_results[0][1])
    assert hs.SAE.load(tmp_path / "b" / "0").provenance["training"]["processes"] == 2


def stop_and_resume_rank(rank, rendezvous_path, model_directory, output_directory):
    """Send SIGTERM to rank 1 during a step, then during a refill, and finish the run."""
    join_process_group(rank, rendezvous_path)
    trainer._SECONDS_BETWEEN_STOP_CHECKS = 1e-6  # Every step is slow in comparison.
    signal.signal(signal.SIGTERM, lambda *_: None)
    model, step, read_chunk = (
        hs.load_model(model_directory),
        SAETrainer.step,
        ActivationStream.read_chunk,
    )
    completed_steps = [0]

    def run_step(self, *arguments):
        step(self, *arguments)
        completed_steps.append(self.completed_steps)
        if rank == 1 and self.completed_steps == 3:
            signal.raise_signal(signal.SIGTERM)

    def read_chunk_and_signal(self, state):
        if rank == 1 and completed_steps[-1] == 8:
            completed_steps.append(0)
            signal.raise_signal(signal.SIGTERM)
        return read_chunk(self, state)

    def train_sae(out):
        options = OPTIONS | {"tokens": 3072, "buffer_tokens": 512, "save_every": 0}
        return hs.train(model, make_corpus(150), RECIPES[0], out=out, **options)

    ActivationExtractor.get_batch_size = lambda *_: 4  # A refill has several chunks.
    expected = train_sae(None).sae
    SAETrainer.step, ActivationStream.read_chunk = run_step, read_chunk_and_signal
    for stop_step in (3, 8):
        with pytest.raises(SystemExit):
            hs.unfinished_run().resume() if stop_step == 8 else train_sae(output_directory)
        assert int(RunDirectory(output_directory).list_checkpoints()[-1].name) == stop_step * 128
    assert has_same_weights(hs.unfinished_run().resume().sae, expected)


def test_sigterm_on_one_rank_saves_before_next_step_or_refill(start, folders, tmp_path):
    arguments = tmp_path / "rendezvous", folders["gpt2"], tmp_path / "run"
    processes = [start(stop_and_resume_rank, rank, *arguments) for rank in range(2)]
    assert wait_for_exit_codes(*processes) == [0, 0]
