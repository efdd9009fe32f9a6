"""Batched encoding of token sequences into sparse latents, shared by all analyses."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from scipy import sparse
from torch import Tensor

from hooked_sae.data import RaggedSequences, TokenBatch, TokenLoader
from hooked_sae.data.activation_streams import extract_unmasked_activations
from hooked_sae.data.shuffle_buffer import check_memory
from hooked_sae.evaluation.readback import ReadbackQueue
from hooked_sae.evaluation.reconstruction import get_chunk_token_count
from hooked_sae.io.progress import create_progress_bar
from hooked_sae.models.bridge import get_model_device
from hooked_sae.models.extractor import ActivationExtractor
from hooked_sae.models.fingerprint import resolve_sites
from hooked_sae.models.multi_model import Models, build_extractor, capture_prompt, get_last_model
from hooked_sae.models.sites import ActivationBatch
from hooked_sae.models.special_tokens import get_special_token_ids
from hooked_sae.models.splice import copy_sae_to_device
from hooked_sae.models.token_batches import MaskIndices
from hooked_sae.ops import keep_heap_mapped
from hooked_sae.sae.module import SAE

_VALIDATION_TOKENS = 256
"""The token count that validates an `ActivationExtractor`. Fewer are read faster without one."""
MAX_GROUP_TOKENS, MAX_GROUP_ENTRIES, _MAX_GROUP_INPUT_ELEMENTS = 2**19, 2**24, 2**27
CAPACITY_FACTOR = 2
"""A batch's entry capacity, relative to its expected entry count."""
_UNGROUPED_DEVICE_TYPES = ("cpu", "mps")
"""The CPU never synchronizes, and on MPS the copy of each batch's tokens always does."""


class SparseActivations(NamedTuple):
    """The positive entries of a [tokens, latents] matrix, by latent and then by token."""

    token: Int[Tensor, " firings"]
    latent: Int[Tensor, " firings"]
    value: Float[Tensor, " firings"]

    def to_csc(self, tokens: int, latents: int) -> sparse.csc_array:
        token, latent, value = (tensor.cpu().numpy() for tensor in self)
        return sparse.csc_array((value, (token, latent)), (tokens, latents), np.float64)


class BatchEncoding(NamedTuple):
    """One SAE's inputs and latents for a batch's unmasked tokens."""

    input: Float[Tensor, "tokens d_in"]
    """Has no columns without `keep_inputs`."""
    entries: SparseActivations


class _PendingBatch(NamedTuple):
    batch: TokenBatch
    readings: list[BatchEncoding]
    """With padded, unsorted entries."""
    counts: Int[Tensor, "saes 2"]
    """How many entries are positive, and how many of those were stored."""


class LatentReader:
    """Several SAEs share each pass of the model. With `exact`, it never runs in TF32.

    On an accelerator, a group of batches is encoded with a fixed entry capacity, without
    synchronizing, and is yielded as one batch. A batch that overflowed is encoded again alone.
    """

    def __init__(
        self, model: Models, saes: Sequence[SAE], transfer: bool, exact: bool = False
    ) -> None:
        self.model, self._exact = get_last_model(model), exact
        self.placements = [resolve_sites(model, sae, transfer) for sae in saes]
        with torch.no_grad():
            self.saes = [copy_sae_to_device(sae, get_model_device(self.model)) for sae in saes]
        self._sites = [site for placement in self.placements for site in placement.reads]
        self._pad = get_special_token_ids(self.model).pad or 0
        self._extractor: ActivationExtractor | None = None
        self._queue = ReadbackQueue()
        self._capacities: list[int] = []
        """Entries per token for each SAE. Empty until a first batch has been counted."""

    def encode_rows(
        self, rows: RaggedSequences, keep_inputs: bool = False
    ) -> Iterator[tuple[TokenBatch, list[BatchEncoding]]]:
        """Yield every sequence once, in any order. `batch.index` identifies them."""
        return self._read_batches(self._split_rows(rows), keep_inputs)

    def encode_corpus(
        self,
        text: TokenLoader,
        tokens: int,
        progress: bool,
        keep_inputs: bool = False,
        on_sequences: Callable[[RaggedSequences], None] = lambda rows: None,
    ) -> Iterator[tuple[TokenBatch, list[BatchEncoding]]]:
        """Yield about `tokens` tokens. `batch.index` counts sequences, or documents if unpacked."""

        def iterate_batches() -> Iterator[TokenBatch]:
            row_count = 0
            for rows in text.iterate_first_epoch(tokens):
                row_ids = (
                    row_count + np.arange(len(rows)) if text.tokenization.pack else rows.document
                )
                row_count += len(rows)
                on_sequences(rows)
                for batch in self._split_rows(rows):
                    yield replace(batch, index=row_ids[batch.index])
                    bar.update(min(batch.token_count, tokens - bar.n))

        with keep_heap_mapped(), create_progress_bar(tokens, "tok", progress) as bar:
            yield from self._read_batches(iterate_batches(), keep_inputs)

    def _split_rows(self, rows: RaggedSequences) -> Iterator[TokenBatch]:
        if self._extractor is None and len(rows.ids) > _VALIDATION_TOKENS:
            sample = rows.take_prefix(_VALIDATION_TOKENS).build_batch(self._pad).ids
            self._extractor = build_extractor(self.model, self._sites, sample)
            if self._exact:
                self._extractor.choose_precision("float32")
        longest = int(rows.lengths.max())
        if self._extractor and (required := self._extractor.estimate_attention_bytes(longest)):
            hint = "Use shorter sequences: Text(..., context=...)."
            check_memory({f"attention on {longest} tokens": required}, self._extractor.device, hint)
        tokens = (
            self._extractor.get_batch_size(longest) * longest
            if self._extractor
            else _VALIDATION_TOKENS
        )
        return rows.iter_batches(min(tokens, *map(get_chunk_token_count, self.saes)), self._pad)

    def _read_batches(
        self, batches: Iterable[TokenBatch], keep_inputs: bool
    ) -> Iterator[tuple[TokenBatch, list[BatchEncoding]]]:
        group: list[_PendingBatch] = []
        row_count = width = 0
        input_width = sum(sae.d_in for sae in self.saes) if keep_inputs else 1
        for batch in batches:
            if not self._capacities or not len(batch.counted):
                yield batch, self._encode_exactly(batch, keep_inputs)
                continue
            row_count, width = row_count + len(batch.ids), max(width, batch.ids.shape[1])
            limits = (
                MAX_GROUP_ENTRIES // sum(self._capacities),
                _MAX_GROUP_INPUT_ELEMENTS // input_width,
            )
            if group and row_count * width > min(MAX_GROUP_TOKENS, *limits):
                yield from self._resolve_group(group, keep_inputs)
                group, (row_count, width) = [], batch.ids.shape
            results = map(_encode_padded, self.saes, self._read_inputs(batch), self._capacities)
            readings, counts = zip(*results, strict=True)
            stored = [_drop_input(reading, keep_inputs) for reading in readings]
            group.append(_PendingBatch(batch, stored, torch.stack(counts)))
        if group:
            yield from self._resolve_group(group, keep_inputs)

    def _resolve_group(
        self, group: list[_PendingBatch], keep_inputs: bool
    ) -> Iterator[tuple[TokenBatch, list[BatchEncoding]]]:
        self._queue.flush()
        required, stored = torch.stack([pending.counts for pending in group]).cpu().unbind(2)
        self._set_capacities(required.sum(0).tolist(), sum(len(p.batch.counted) for p in group))
        complete = []
        for pending, has_overflowed in zip(group, (required > stored).any(1), strict=True):
            if has_overflowed:
                yield pending.batch, self._encode_exactly(pending.batch, keep_inputs)
            else:
                complete.append(pending)
        if complete:
            by_sae = zip(*(pending.readings for pending in complete), strict=True)
            readings = [_sort_entries(_concatenate_readings(parts)) for parts in by_sae]
            yield _concatenate_batches([pending.batch for pending in complete]), readings

    def _encode_exactly(self, batch: TokenBatch, keep_inputs: bool) -> list[BatchEncoding]:
        inputs = self._read_inputs(batch)
        self._queue.flush()
        readings = [_drop_input(r, keep_inputs) for r in map(_encode, self.saes, inputs)]
        is_grouped = inputs[0].device.type not in _UNGROUPED_DEVICE_TYPES
        if is_grouped and not self._capacities and len(batch.counted):
            self._set_capacities([len(r.entries.value) for r in readings], len(batch.counted))
        return readings

    def _set_capacities(self, entry_counts: list[int], token_count: int) -> None:
        self._capacities = [
            1 + int(CAPACITY_FACTOR * max(count / token_count, sae.activation.target_l0 or 0))
            for sae, count in zip(self.saes, entry_counts, strict=True)
        ]

    def _read_inputs(self, batch: TokenBatch) -> list[Tensor]:
        activations = self._read_activations(batch)
        self._queue.check_finite(activations)
        pairs = zip(self.saes, self.placements, strict=True)
        return [
            placement.concat_inputs(activations).to(sae.W_enc.device) for sae, placement in pairs
        ]

    @torch.no_grad()
    def _read_activations(self, batch: TokenBatch) -> ActivationBatch:
        if self._extractor:
            return extract_unmasked_activations(self._extractor, batch)
        activations = capture_prompt(self.model, batch.ids, self._sites)
        return {site: batch.counted.gather_values(x) for site, x in activations.items()}


def _encode(sae: SAE, x: Float[Tensor, "tokens d_in"]) -> BatchEncoding:
    """Encode in chunks, since one long sequence can exceed the memory limit for a wide SAE."""
    parts = []
    for part in x.split(get_chunk_token_count(sae)):
        token, latent, value = sae.compute_latents(part).to_entries()
        parts.append(BatchEncoding(part, SparseActivations(token, latent, value.float())))
    return _sort_entries(_concatenate_readings(parts)) if len(parts) > 1 else parts[0]


def _encode_padded(sae: SAE, x: Tensor, capacity: int) -> tuple[BatchEncoding, Int[Tensor, "2"]]:
    """Store `capacity` entries per token on average. See `_PendingBatch` for the results."""
    parts, counts = [], []
    for part in x.split(get_chunk_token_count(sae)):
        (token, latent, value), count = sae.compute_latents(part).to_padded_entries(
            capacity * len(part)
        )
        parts.append(BatchEncoding(part, SparseActivations(token, latent, value.float())))
        counts.append(torch.stack([count, (value > 0).sum()]))
    return _concatenate_readings(parts), torch.stack(counts).sum(0)


def _drop_input(reading: BatchEncoding, keep_inputs: bool) -> BatchEncoding:
    x = reading.input
    return reading if keep_inputs else reading._replace(input=x.new_empty(len(x), 0))


def _concatenate_readings(parts: Sequence[BatchEncoding]) -> BatchEncoding:
    if len(parts) == 1:
        return parts[0]
    starts = accumulate((len(part.input) for part in parts), initial=0)
    shifted = [f._replace(token=f.token + n) for (_, f), n in zip(parts, starts, strict=False)]
    firings = SparseActivations(*map(torch.cat, zip(*shifted, strict=True)))
    return BatchEncoding(torch.cat([part.input for part in parts]), firings)


def _sort_entries(reading: BatchEncoding) -> BatchEncoding:
    """Remove the padding, and sort stably by latent."""
    index = (reading.entries.value > 0).nonzero()[:, 0]
    index = index[reading.entries.latent[index].argsort(stable=True)]
    return BatchEncoding(
        reading.input, SparseActivations(*(tensor[index] for tensor in reading.entries))
    )


def _concatenate_batches(batches: Sequence[TokenBatch]) -> TokenBatch:
    width = max(batch.ids.shape[1] for batch in batches)
    ids, attention_mask, counted = (
        torch.cat([F.pad(tensor, (0, width - tensor.shape[1])) for tensor in field])
        for field in zip(*((b.ids, b.attention_mask, b.counted.mask) for b in batches), strict=True)
    )
    index = np.concatenate([batch.index for batch in batches])
    return TokenBatch(ids, attention_mask, MaskIndices(counted), index)
