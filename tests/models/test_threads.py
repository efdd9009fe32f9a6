"""Threads that share a model. Events, not timing, determine how they interleave."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import support
import torch
from support import HOOK, make_random_sae, make_token_ids

import hooked_sae as hs
from hooked_sae.models import bridge
from hooked_sae.models.sites import capture_sites, find_site, get_hook_points, probe_sites

TOKENS = make_token_ids(4)
BRIDGE_ONLY_HOOK = "blocks.1.ln2.hook_normalized"


def run_in_thread(function, *args, **options):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args, **options).result()


@contextmanager
def enter_in_thread(context):
    """Keep another thread inside `context` for the duration of this block."""
    entered, done = threading.Event(), threading.Event()

    def hold_context():
        with context:
            entered.set()
            done.wait()

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(hold_context)
        future.add_done_callback(lambda _: entered.set())
        entered.wait()
        try:
            yield
        finally:
            done.set()
            future.result()


def test_capture_ignores_other_threads(model):
    site, clean = find_site(model, HOOK), model(TOKENS[:1])

    def forward():
        assert torch.equal(run_in_thread(model, TOKENS[:1]), clean)
        model(TOKENS)

    assert capture_sites(get_hook_points(model), forward, [site])[site].shape[0] == len(TOKENS)


def test_concurrent_passes_have_independent_batch_sizes(model):
    expected, is_first_call = model(TOKENS[:2]), iter([True])

    def pause_and_set_batch_size(x, hook):
        if next(is_first_call, False):
            # What another thread's forward pass does before it reaches its position embedding.
            run_in_thread(setattr, model.pos_embed, "_current_batch_size", 4)

    assert torch.equal(
        model.run_with_hooks(TOKENS[:2], fwd_hooks=[("embed.hook_out", pause_and_set_batch_size)]),
        expected,
    )


def test_probe_keeps_user_hooks_active_in_other_threads(model):
    site, batch_sizes = find_site(model, HOOK), []
    with (
        model.hooks([(HOOK, lambda x, hook: batch_sizes.append(len(x)))]),
        bridge.disable_hooks(model),
    ):
        run_in_thread(model, TOKENS[:1])
        probe_sites(model, TOKENS, [site])
        assert not bridge.get_active_hook_ids(model)
    assert batch_sizes == [1]


@pytest.mark.parametrize("hook", [HOOK, BRIDGE_ONLY_HOOK])
@pytest.mark.filterwarnings("ignore:A forward hook edited hook_scale")
def test_evaluate_ignores_other_threads_splice_and_cache(model, hook):
    sae, spliced = make_random_sae(hook=hook), make_random_sae(hook="blocks.0.hook_resid_post")
    serial = hs.evaluate(model, sae, TOKENS)
    with enter_in_thread(hs.splice(model, spliced)):
        assert hs.evaluate(model, sae, TOKENS) == serial
    cache, hooks, _ = model.get_caching_hooks()
    with model.hooks(hooks):
        assert run_in_thread(hs.evaluate, model, sae, TOKENS) == serial
    assert not cache


def test_splice_applies_in_every_thread(model):
    """As when a streamer's thread runs `generate`."""
    with hs.splice(model, make_random_sae(hook="blocks.1.hook_resid_mid")):
        assert torch.equal(run_in_thread(model, TOKENS), spliced := model(TOKENS))
    assert not torch.equal(spliced, model(TOKENS))


def test_lock_interventions_excludes_other_threads(model):
    with enter_in_thread(bridge.lock_interventions(model)):
        assert not bridge.is_intervened(model)
        with pytest.raises(RuntimeError, match="Another thread"), bridge.lock_interventions(model):
            pass
    with bridge.lock_interventions(model), bridge.lock_interventions(model):
        assert bridge.is_intervened(model)
    assert not bridge.is_intervened(model)


def test_overlapping_isolated_passes_restore_the_model(folders):
    model = hs.load_model(folders["gpt2"]).train()
    before = [set(vars(point)) for point in model.hook_dict.values()]
    first = enter_in_thread(bridge.isolate_hooks(model))
    first.__enter__()
    with bridge.isolate_hooks(model):
        first.__exit__(None, None, None)
        assert torch.equal(model(TOKENS), model(TOKENS))
    assert all(module.training for module in model.original_model.modules())
    assert [set(vars(point)) for point in model.hook_dict.values()] == before


@pytest.mark.cpu
@pytest.mark.filterwarnings("ignore:A forward hook edited hook_scale")
def test_concurrent_training_matches_serial_training(model, texts):
    def train_sae(hook):
        recipe = hs.Recipe(hook, 64, hs.TopK(4))
        return hs.train(model, texts, recipe, tokens=4000, **support.FAST_SETTINGS).sae

    def run_steered():
        with hs.steer(model, feature, 5.0):
            return model.run_with_cache(TOKENS)[1][hooks[0]]

    hooks = ["blocks.2.hook_resid_pre", BRIDGE_ONLY_HOOK]
    feature = hs.Features(model, make_random_sae(), TOKENS)[3]
    serial, expected = [train_sae(hook) for hook in hooks], run_steered()
    with ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(train_sae, hook) for hook in hooks]
        while not all(future.done() for future in runs):
            assert torch.equal(run_steered(), expected)
    assert all(support.has_same_weights(a, b.result()) for a, b in zip(serial, runs, strict=True))
