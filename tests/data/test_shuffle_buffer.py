import json
import random

import pytest
import torch
from support import HOOK, make_corpus, make_token_ids

import hooked_sae as hs
from hooked_sae.data.shuffle_buffer import ShuffleBuffer
from hooked_sae.data.token_loader import LoaderState


class CountingStream:
    """Activation n is [n, -n], in chunks of uneven and sometimes zero length."""

    dtype = torch.float32

    def __init__(self):
        self.widths = {"a": 1, "b": 1}

    def read_chunk(self, state):
        end = state.offset + random.Random(state.group).choice([0, 1, 37, 500])
        values = torch.arange(state.offset, end).float()[:, None]
        return {"a": values, "b": -values}, LoaderState(0, end, state.group + 1)


def make_buffer(size=400, batch_size=50):
    return ShuffleBuffer(CountingStream(), size, batch_size, torch.device("cpu"), seed=0)


@pytest.mark.cpu
def test_buffer_yields_each_activation_once_shuffled_and_aligned():
    buffer = make_buffer()
    storage = buffer.storage["a"].data_ptr()
    batches = [next(buffer) for _ in range(24)]
    yielded = torch.cat([batch["a"] for batch in batches]).flatten()
    assert torch.equal(yielded.sort().values, torch.arange(1200.0))
    assert all(torch.equal(batch["a"], -batch["b"]) for batch in batches)
    assert all(batch["a"].std() > 90 for batch in batches)
    assert buffer.storage["a"].data_ptr() == storage


@pytest.mark.parametrize("seed", range(12))
def test_load_state_dict_resumes_at_any_step(seed):
    rng = random.Random(seed)
    shape = {"size": 20 * rng.randint(1, 9), "batch_size": 20}
    original, restored = make_buffer(**shape), make_buffer(**shape)
    for _ in range(rng.randint(0, 40)):
        next(original)
    restored.load_state_dict(json.loads(json.dumps(original.state_dict())))
    assert all(torch.equal(next(original)["a"], next(restored)["a"]) for _ in range(20))


def test_activation_buffer_yields_only_unmasked_tokens(model):
    ids = make_token_ids(10)
    expected = model.run_with_cache(ids, names_filter=HOOK)[1][HOOK][ids != 0]
    options = {"batch_size": len(expected), "buffer_tokens": len(expected), "precision": "float32"}
    batch = next(iter(hs.ActivationBuffer(model, ids, HOOK, **options)))
    torch.testing.assert_close(batch.sort(0).values, expected.sort(0).values, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(batch, expected, atol=0.1)


def test_buffer_gb_determines_buffer_size(model):
    buffer = hs.ActivationBuffer(
        model, make_corpus(9), HOOK, 100, buffer_gb=1e-4, precision="float32"
    )
    assert "700 tokens" in repr(buffer)


@pytest.mark.parametrize("text", ["a cat sleeps near the river", "the cat runs " * 30])
def test_activation_buffer_repeats_data_smaller_than_buffer(model, text):
    buffer = hs.ActivationBuffer(model, [text], HOOK, 64, buffer_tokens=256)
    assert next(buffer).shape == (64, 32)
    assert buffer.epochs > 1


@pytest.mark.parametrize(
    "data", [[], ["", " \n", None], ["<end>"], torch.zeros(4, 8, dtype=torch.long)]
)
def test_activation_buffer_raises_without_usable_tokens(model, data):
    with pytest.raises(ValueError, match="no usable"):
        next(hs.ActivationBuffer(model, data, HOOK, 64))


def test_load_state_dict_accepts_state_saved_with_larger_chunks():
    class SmallChunkStream(CountingStream):
        def read_chunk(self, state):
            values = torch.arange(state.offset, state.offset + 7).float()[:, None]
            return {"a": values, "b": -values}, LoaderState(0, state.offset + 7)

    original, restored = (
        make_buffer(),
        ShuffleBuffer(SmallChunkStream(), 400, 50, torch.device("cpu"), seed=0),
    )
    for _ in range(9):
        next(original)
    assert original.state_dict()["skip"] > 7
    restored.load_state_dict(original.state_dict())
    assert all(torch.equal(next(original)["a"], next(restored)["a"]) for _ in range(20))
