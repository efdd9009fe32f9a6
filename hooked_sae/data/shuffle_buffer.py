"""The shuffle buffer. Its contents depend only on the seed and the loader's state."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from hooked_sae.data.activation_streams import ActivationSource, ActivationStream
from hooked_sae.data.token_loader import LoaderState, open_token_loader
from hooked_sae.models.bridge import NO_USABLE_TOKENS, Model
from hooked_sae.models.devices import get_free_host_bytes
from hooked_sae.models.extractor import ActivationExtractor
from hooked_sae.models.sites import ActivationBatch, find_site
from hooked_sae.models.token_batches import copy_to_device_async
from hooked_sae.sae.options import check_number

# Sequences arrive shuffled, so 2,048 of them mix well; a larger buffer only delays the first step.
_DEFAULT_MAX_TOKENS = 2**18


def check_memory(required_bytes: dict[str, int], device: torch.device, hint: str) -> None:
    """Raise `MemoryError` unless `device` can fit `required_bytes`, which is keyed by purpose."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free = torch.cuda.mem_get_info(device)[0] + cached
    else:
        free = get_free_host_bytes()
    if sum(required_bytes.values()) > free:
        usage = " and ".join(f"{n / 1e9:,.1f} GB for {name}" for name, n in required_bytes.items())
        raise MemoryError(f"This needs {usage}, but {device} has {free / 1e9:.1f} GB free. {hint}")


def get_bytes_per_token(stream: ActivationSource) -> int:
    return sum(stream.widths.values()) * stream.dtype.itemsize


def compute_buffer_size(
    stream: ActivationSource, batch_size: int, buffer_gb: float, tokens: int | None
) -> int:
    """Return `tokens` or else the count that fits in `buffer_gb`, rounded down to whole batches."""
    if tokens is None:
        capacity = int(check_number("buffer_gb", buffer_gb) * 1e9 / get_bytes_per_token(stream))
        tokens = min(max(_DEFAULT_MAX_TOKENS, batch_size), capacity)
    if check_number("buffer_tokens", tokens, whole=True) < batch_size:
        raise ValueError(
            f"A buffer of {tokens:,} tokens cannot hold a batch of {batch_size:,}. Raise buffer_gb "
            "or buffer_tokens, or lower batch_size."
        )
    return int(tokens) // batch_size * batch_size


class ShuffleBuffer:
    """Yields `reuse` permutations of `size` activations in batches, then refills from `stream`.

    No activation outlives a refill, so resuming only has to repeat the last refill.
    """

    def __init__(
        self,
        stream: ActivationSource,
        size: int,
        batch_size: int,
        device: torch.device,
        seed: int,
        total_tokens: int | None = None,
        reuse: int = 1,
    ) -> None:
        self.stream, self.size, self.batch_size = stream, size, batch_size
        self.device, self.seed, self.total_tokens, self.reuse = device, seed, total_tokens, reuse
        self.storage = {
            site: torch.empty(size, width, dtype=stream.dtype, device=device)
            for site, width in stream.widths.items()
        }
        self.consumed_token_count, self.epochs = 0, 1
        self._seek_stream(LoaderState(), 0)

    def state_dict(self) -> dict[str, Any]:
        progress = {"consumed_token_count": self.consumed_token_count, "epochs": self.epochs}
        return progress | self._refill_origin

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.consumed_token_count, self.epochs = state["consumed_token_count"], state["epochs"]
        self._seek_stream(LoaderState.from_json(state["start"]), state["skip"])

    def _seek_stream(self, state: LoaderState, chunk_offset: int) -> None:
        self._state, self._chunk_offset = state, chunk_offset
        self._chunk: tuple[ActivationBatch, LoaderState] | None = None
        self._start_refill()

    def _start_refill(self) -> None:
        self._refill_origin: dict[str, Any] = {"start": self._state, "skip": self._chunk_offset}
        self._filled_count = 0
        self._order: Tensor | None = None

    def peek(self, token_count: int) -> ActivationBatch:
        """Return up to `token_count` of the activations before the next refill, unconsumed."""
        for _ in self.fill():
            pass
        assert self._order is not None
        indices = self._order[self.consumed_token_count % (self.size * self.reuse) :][:token_count]
        return {site: x.index_select(0, indices) for site, x in self.storage.items()}

    def __next__(self) -> ActivationBatch:
        batch = self.peek(self.batch_size)
        self.consumed_token_count += self.batch_size
        if self.consumed_token_count % (self.size * self.reuse) == 0:
            self._start_refill()
        return batch

    def fill(self) -> Iterator[float]:
        """Refill, yielding the fraction done per chunk. A new call resumes an abandoned one."""
        if self._order is not None:
            return
        refill_index, size = self.consumed_token_count // (self.size * self.reuse), self.size
        if self.total_tokens is not None:
            size = min(size, self.total_tokens - refill_index * size)
        empty_epochs = 0
        while (start := self._filled_count) < size:
            yield start / size
            self._chunk = self._chunk or self.stream.read_chunk(self._state)
            (chunk, next_state), offset = self._chunk, self._chunk_offset
            length = len(next(iter(chunk.values())))
            # A run saved on a device with larger chunks can have an offset beyond this chunk.
            count = max(0, min(length - offset, size - start))
            for site, x in chunk.items():
                self.storage[site][start : start + count] = x[offset : offset + count]
            self._filled_count, self._chunk_offset = start + count, offset + count
            self.epochs = next_state.epoch + 1
            if self._chunk_offset >= length:
                empty_epochs = 0 if length else empty_epochs + next_state.epoch - self._state.epoch
                self._state, self._chunk = next_state, None
                self._chunk_offset -= length
            if empty_epochs > 1:
                raise ValueError(NO_USABLE_TOKENS)
        # The host permutes while the device is still extracting; `check_finite` synchronizes.
        rng = np.random.default_rng([self.seed, refill_index])
        order = np.concatenate([rng.permutation(size) for _ in range(self.reuse)])
        device_order = copy_to_device_async(torch.from_numpy(order), self.device)
        for site, x in self.storage.items():
            check_finite(x[:size], str(getattr(site, "name", site)))
        self._order = device_order


def check_finite(x: Tensor, name: str) -> None:
    if x.numel() and not torch.stack(x.aminmax()).isfinite().all():
        raise FloatingPointError(
            f"Activations at {name} hold NaN or infinity. Float16 often overflows: load the model "
            "in float32 or bfloat16, and check any hooks on it."
        )


class ActivationBuffer:
    """An infinite iterator of shuffled float32 [batch_size, d_in] activations, for custom loops.

    Args:
        model: The model to extract activations from.
        data: A `Text`, or any source that `Text` accepts. It is reshuffled when exhausted.
        hook: The name of the hook point to read.
        batch_size: Tokens per batch.
        head: The attention head to read, if `hook` is a `hook_z`.
        precision: Of the model's forward pass: "auto", "bfloat16" or "float32".
        buffer_gb: The buffer's memory budget, in GB.
        buffer_tokens: The buffer's size in tokens, which overrides `buffer_gb`.
        seed: Determines the order of the data.

    Raises:
        ValueError: `data` has no usable text, or the buffer is smaller than `batch_size`.
        MemoryError: The buffer does not fit on the model's device.
        FloatingPointError: During iteration, an activation is NaN or infinite.
    """

    def __init__(
        self,
        model: Model,
        data: Any,
        hook: str,
        batch_size: int = 4096,
        *,
        head: int | None = None,
        precision: str = "auto",
        buffer_gb: float = 2.0,
        buffer_tokens: int | None = None,
        seed: int = 0,
    ) -> None:
        batch_size = check_number("batch_size", batch_size, whole=True)
        self._site = find_site(model, hook, head)
        self.hook, self.d_in = hook, self._site.width
        loader = open_token_loader(model, data, seed=seed)
        extractor = ActivationExtractor(model, [self._site], loader.sample_probe_ids())
        extractor.choose_precision(precision)
        stream, device = ActivationStream(extractor, loader), extractor.device
        size = compute_buffer_size(stream, batch_size, buffer_gb, buffer_tokens)
        check_memory(
            {"the buffer": size * get_bytes_per_token(stream)}, device, "Use a smaller one."
        )
        self._buffer = ShuffleBuffer(stream, size, batch_size, device, seed)

    @property
    def epochs(self) -> int:
        """The number of passes over the data that have started."""
        return self._buffer.epochs

    def __iter__(self) -> Iterator[Float[Tensor, "batch d_in"]]:
        return self

    def __next__(self) -> Float[Tensor, "batch d_in"]:
        return next(self._buffer)[self._site].float()

    def __repr__(self) -> str:
        shape = f"[{self._buffer.batch_size}, {self.d_in}]"
        return f"ActivationBuffer({self.hook}, batches of {shape}, {self._buffer.size:,} tokens)"
