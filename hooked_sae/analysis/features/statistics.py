"""Streaming collection of a fixed-size record of statistics and examples per latent."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from hooked_sae.analysis.reader import SparseActivations
from hooked_sae.data.shuffle_buffer import check_memory
from hooked_sae.models.token_batches import TokenBatch, copy_to_device_async
from hooked_sae.sae.module import SAE

TOKENS_BEFORE, TOKENS_AFTER = 16, 7
"""Context on each side of an example's target token."""
WINDOW_SIZE = TOKENS_BEFORE + 1 + TOKENS_AFTER
BIN_COUNT = 48
EXAMPLE_SETS = ("top", "sampled")
NO_TOKEN = -1
_MIN_EXPONENT = -126


def check_record_memory(saes: Sequence[SAE], examples: int) -> None:
    """Raise `MemoryError` unless the records fit on each SAE's device, and then on the host."""
    latent_bytes = sum(tensor.nbytes for tensor in allocate_record(1, examples, "meta").values())
    name, advice = f"{examples:,} examples per latent", "Lower examples."
    for device in {sae.W_enc.device for sae in saes}:
        sizes = [sae.d_sae * latent_bytes for sae in saes if sae.W_enc.device == device]
        # A batch can replace every example of a record, with temporaries of up to twice its size.
        check_memory({name: sum(sizes), "temporaries": 2 * max(sizes)}, device, advice)
    check_memory({name: sum(sae.d_sae for sae in saes) * latent_bytes}, torch.device("cpu"), advice)


def allocate_record(d_sae: int, examples: int, device: torch.device | str) -> dict[str, Tensor]:
    """Allocate the tensors that are collected and saved. A slot whose `key` is zero is empty."""
    with torch.device(device):
        shape = (d_sae, examples)
        record = {
            "maximum": torch.zeros(d_sae, dtype=torch.float32),
            "total": torch.zeros(d_sae, dtype=torch.float32),
            "histogram": torch.zeros(d_sae, BIN_COUNT, dtype=torch.int64),
            "log2_bin_width": torch.full((d_sae,), _MIN_EXPONENT, dtype=torch.int32),
        }
        for name in EXAMPLE_SETS:
            record |= {
                f"{name}.key": torch.zeros(shape, dtype=torch.float32),
                f"{name}.place": torch.zeros(shape, dtype=torch.int64),  # row * context + position
                f"{name}.tokens": torch.full((*shape, WINDOW_SIZE), NO_TOKEN, dtype=torch.int32),
                f"{name}.values": torch.zeros(*shape, WINDOW_SIZE, dtype=torch.float32),
            }
    return record


class StatisticsCollector:
    """Retains the examples with the largest keys: activations for "top", random for "sampled"."""

    def __init__(self, sae: SAE, examples: int, context: int) -> None:
        self.record = allocate_record(sae.d_sae, examples, sae.W_enc.device)
        self.token_count, self._context = 0, context
        self._generator = torch.Generator(sae.W_enc.device).manual_seed(0)

    def add_batch(self, tokens: TokenBatch, activations: SparseActivations) -> None:
        """Add the `activations` of the unmasked `tokens`, whose `index` numbers the sequences."""
        batch = _ActivationBatch(tokens, activations)
        latents, values = batch.latents, batch.values
        self._update_statistics(latents, values)
        peaks = batch.select_sequence_peaks(self._find_candidates("top", latents, values))
        self._insert_examples("top", batch, peaks, values)
        keys = 1 - torch.rand(len(values), generator=self._generator, device=values.device).float()
        candidates = self._find_candidates("sampled", latents, keys)
        self._insert_examples("sampled", batch, candidates, keys)
        self.token_count += len(tokens.counted)

    def _update_statistics(self, latents: Tensor, values: Tensor) -> None:
        maximum = self.record["maximum"].scatter_reduce_(0, latents, values, "amax")
        self.record["total"] += torch.zeros_like(maximum).scatter_add_(0, latents, values)
        # Bin widths are powers of two, so a new maximum merges bins without approximation.
        histogram, exponent = self.record["histogram"], self.record["log2_bin_width"]
        # The exponent is read from the float's bits, because MPS has no frexp.
        new_exponent = ((maximum / BIN_COUNT).view(torch.int32) >> 23) + _MIN_EXPONENT
        widened = (new_exponent > exponent).nonzero()[:, 0]
        shifts = (new_exponent - exponent)[widened, None].clamp(max=8)
        bins = torch.arange(BIN_COUNT, device=latents.device) >> shifts
        histogram[widened] = torch.zeros_like(bins).scatter_add_(1, bins, histogram[widened])
        exponent.copy_(new_exponent)
        index = (values * (-exponent).float().exp2().index_select(0, latents)).long()
        index.clamp_(max=BIN_COUNT - 1).add_(latents, alpha=BIN_COUNT)
        histogram.view(-1).scatter_add_(0, index, index.new_ones(1).expand_as(index))

    def _find_candidates(self, example_set: str, latents: Tensor, keys: Tensor) -> Tensor:
        minimum_keys = self.record[f"{example_set}.key"].amin(1)
        return (keys > minimum_keys.index_select(0, latents)).nonzero()[:, 0]

    def _insert_examples(
        self, example_set: str, batch: "_ActivationBatch", index: Tensor, keys: Tensor
    ) -> None:
        """Replace each latent's j-th smallest stored key by its j-th largest new key, if larger."""
        stored_keys = self.record[f"{example_set}.key"]
        capacity = stored_keys.shape[1]
        # Positive floats order as their bits do, so one sort orders by latent, then by -key.
        order = ((batch.latents[index] << 32) - keys[index].view(torch.int32)).argsort(stable=True)
        index = index[order]
        latents, group, sizes = batch.latents[index].unique_consecutive(True, True)
        rank = torch.arange(len(index), device=index.device) - (sizes.cumsum(0) - sizes)[group]
        eligible = (rank < capacity).nonzero()[:, 0]
        index, group = index[eligible], group[eligible]
        slot = latents[group] * capacity + stored_keys[latents].argsort(1)[group, rank[eligible]]
        accepted = (keys[index] > stored_keys.view(-1)[slot]).nonzero()[:, 0]
        index, slot = index[accepted], slot[accepted]
        tokens, values = batch.gather_windows(index)
        offsets, width = batch.offsets[index], batch.token_ids.shape[1]
        corpus_offsets = batch.sequence_ids[offsets // width] * self._context + offsets % width
        fields = {"key": keys[index], "place": corpus_offsets, "tokens": tokens, "values": values}
        for name, tensor in fields.items():
            self.record[f"{example_set}.{name}"].flatten(0, 1).index_copy_(0, slot, tensor)


class _ActivationBatch:
    """A batch's nonzero activations, sorted by latent and then by offset in flat `token_ids`."""

    def __init__(self, tokens: TokenBatch, activations: SparseActivations) -> None:
        token_indices, self.latents, self.values = activations
        device = self.values.device
        self.token_ids = copy_to_device_async(
            tokens.ids.where(tokens.counted.mask, NO_TOKEN), device
        )
        self.sequence_ids = copy_to_device_async(torch.from_numpy(tokens.index), device)
        self.offsets = tokens.counted.get_indices(device).index_select(0, token_indices)
        self._sort_keys = self.offsets.add(self.latents, alpha=self.token_ids.numel())

    def select_sequence_peaks(self, index: Tensor) -> Tensor:
        """Reduce `index` to each latent's maximum per sequence, so that top examples differ."""
        pairs, group = (self._sort_keys[index] // self.token_ids.shape[1]).unique_consecutive(True)
        values, sentinel = self.values[index], len(self.values)
        peaks = values.new_zeros(len(pairs)).scatter_reduce_(0, group, values, "amax")
        peak_index = index.where(values == peaks[group], sentinel)
        return torch.full_like(pairs, sentinel).scatter_reduce_(0, group, peak_index, "amin")

    def gather_windows(self, index: Tensor) -> tuple[Int[Tensor, "n w"], Float[Tensor, "n w"]]:
        """Return the tokens around each activation in `index`, and its latent's values on them."""
        sort_keys, width = self._sort_keys, self.token_ids.shape[1]
        centre, offsets = sort_keys[index], self.offsets[index]
        row, position = offsets // width, offsets % width
        padded = F.pad(self.token_ids.int(), (TOKENS_BEFORE, TOKENS_AFTER), value=NO_TOKEN)
        window_starts = row * padded.shape[1] + position
        tokens = padded.flatten().unfold(0, WINDOW_SIZE, 1).index_select(0, window_starts)
        start = torch.searchsorted(sort_keys, centre - position.clamp(max=TOKENS_BEFORE))
        end = torch.searchsorted(sort_keys, centre + (width - position).clamp(max=TOKENS_AFTER + 1))
        window = torch.repeat_interleave(end - start)
        shifts = end - (end - start).cumsum(0)
        entries = torch.arange(len(window), device=index.device) + shifts[window]
        values = self.values.new_zeros(len(index), WINDOW_SIZE)
        values[window, sort_keys[entries] - centre[window] + TOKENS_BEFORE] = self.values[entries]
        return tokens, values
