"""`encode`: the latents of a list of texts, per token or pooled per document."""

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, overload

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from tqdm import tqdm

from hooked_sae.analysis.reader import BatchEncoding, LatentReader, SparseActivations
from hooked_sae.analysis.texts import DocumentGroup, OrderedTexts
from hooked_sae.analysis.tokens import Vocabulary, format_token
from hooked_sae.data import RaggedSequences
from hooked_sae.io.progress import create_progress_bar
from hooked_sae.models.multi_model import Models
from hooked_sae.sae.module import SAE

POOLING_MODES = ("mean", "max", "last")
_MAX_POOLED_ELEMENTS = 2**26
"""The maximum element count of a group's dense [documents, latents] matrices."""


@dataclass(frozen=True, eq=False, repr=False)
class Encoded:
    """One encoded document, on the CPU. Position i of each tensor is the same token.

    Args:
        tokens: The token ids.
        latents: The activations as a sparse COO tensor. `to_dense()` converts it.
        counted: False at masked tokens such as BOS, where no latent is active.
        columns: The latent index of each column of `latents`.
    """

    tokens: Int[Tensor, " pos"]
    latents: Float[Tensor, "pos latents"]
    counted: Bool[Tensor, " pos"]
    columns: Sequence[int]
    _vocabulary: Vocabulary = field(kw_only=True)

    @property
    def pieces(self) -> list[str]:
        """Each token's text. A character split over tokens goes to the first; the rest get ""."""
        return self._vocabulary.decode_pieces(self.tokens.tolist())

    def table(self) -> pd.DataFrame:
        """Return one row per nonzero activation, by position and then by decreasing value."""
        positions, columns = self.latents.indices().tolist()
        tokens = self.tokens[positions].tolist()
        result = {
            "position": np.array(positions, np.int64),
            "token": [format_token(self._vocabulary.get_label(token)) for token in tokens],
            "latent": np.array([self.columns[column] for column in columns], np.int64),
            "activation": self.latents.values().numpy(),
        }
        order = {"by": ["position", "activation"], "ascending": [True, False]}
        return pd.DataFrame(result).sort_values(**order, ignore_index=True)

    def __repr__(self) -> str:
        text = format_token("".join(self._vocabulary.decode_pieces(self.tokens[:12].tolist())))
        firings = len(self.latents.values())
        return f"Encoded({len(self.tokens):,} tokens from {text}, {firings:,} firings)"


@overload
def encode(model: Models, sae: SAE, texts: Any, *, pool: str, **options: Any) -> Tensor: ...
@overload
def encode(model: Models, sae: SAE, texts: Any, **options: Any) -> list[Encoded]: ...
def encode(  # type: ignore[misc]
    model: Models,
    sae: SAE,
    texts: Any,
    *,
    latents: Sequence[int] | None = None,
    pool: str | None = None,
    transfer: bool = False,
    progress: bool = True,
) -> list[Encoded] | Float[Tensor, "documents latents"]:
    """Encode each text independently, in order.

    Args:
        model: The model, or the models of a crosscoder between several.
        sae: The SAE.
        texts: Documents, prompts or chats. One longer than the context spans several sequences.
        latents: The latent indices to keep, in column order. Default: all.
        pool: "mean", "max" or "last", to reduce over each document's unmasked tokens.
        transfer: Accept a model other than the one that the SAE was trained on.
        progress: Show a progress bar.

    Returns:
        One `Encoded` per text, or with `pool` a [documents, latents] tensor.

    Raises:
        ValueError: `pool` is unknown, `latents` has a duplicate, or `texts` is a single chat.
        TypeError: `latents` has a value that is not an integer.
        IndexError: `latents` has an index outside the SAE.
        FileNotFoundError: `texts` is a string that matches no file.
    """
    if pool is not None:
        check_pool(pool)
    reader = LatentReader(model, [sae], transfer, exact=True)
    source = OrderedTexts(reader.model, [sae], texts)
    columns = range(sae.d_sae) if latents is None else validate_latent_indices(sae, latents)
    with create_progress_bar(source.count, "text", progress) as bar:
        if pool is None:
            vocabulary, groups = Vocabulary(reader.model), source.iterate_groups(2**62)
            parts = (
                encode_document_group(reader, group, columns, vocabulary, bar) for group in groups
            )
            return [item for part in parts for item in part]
        selection = slice(None) if latents is None else columns
        result = [
            item.latents[:, selection]
            for _, (item,) in iterate_pooled_groups(reader, source, pool, bar)
        ]
    return torch.cat(result) if result else torch.zeros(0, len(columns))


def check_pool(pool: str) -> None:
    if pool not in POOLING_MODES:
        raise ValueError(f"pool must be one of {POOLING_MODES}, not {pool!r}.")


def validate_latent_indices(sae: SAE, latents: Any) -> list[int]:
    """Validate an index, or a list, tensor or Series of indices, and return it as a list."""
    values = latents.tolist() if hasattr(latents, "tolist") else latents
    values = list(values) if hasattr(values, "__iter__") else [values]
    if any(isinstance(item, bool) or not hasattr(item, "__index__") for item in values):
        raise TypeError(f"latents must be a list of integer indices, not {latents!r:.80}.")
    indices = list(map(operator.index, values))
    if invalid := [latent for latent in indices if latent not in range(sae.d_sae)]:
        raise IndexError(f"There is no latent {invalid[0]}: d_sae is {sae.d_sae}.")
    if len(set(indices)) < len(indices):
        raise ValueError("latents contains an index twice. Remove the duplicate.")
    return indices


def _read_unmasked(
    reader: LatentReader, rows: RaggedSequences, bar: tqdm, keep_inputs: bool = False
) -> Iterator[tuple[np.ndarray, np.ndarray, list[BatchEncoding]]]:
    """Yield encodings with each token's row and position. Fully masked sequences are skipped."""
    row_index = np.flatnonzero(np.logical_or.reduceat(rows.counted, rows.starts))
    for batch, readings in (
        reader.encode_rows(rows[row_index], keep_inputs) if len(row_index) else ()
    ):
        row, position = batch.counted.mask.numpy().nonzero()
        yield row_index[batch.index[row]], position, readings
        bar.update(int((rows.offset[row_index[batch.index]] == 0).sum()))


def encode_document_group(
    reader: LatentReader,
    group: DocumentGroup,
    columns: Sequence[int],
    vocabulary: Vocabulary,
    bar: tqdm,
) -> list[Encoded]:
    column_of = torch.full((reader.saes[0].d_sae,), -1)
    column_of[list(columns)] = torch.arange(len(columns))
    row_offsets, keys, values = group.row_offsets, [torch.zeros(0).long()], [torch.zeros(0)]
    for row, position, (reading,) in _read_unmasked(reader, group.rows, bar):
        token, latent, value = (tensor.cpu() for tensor in reading.entries)
        token_index = torch.from_numpy(row_offsets[row] + position)[token]
        column = column_of[latent]
        keys.append((token_index * len(columns) + column)[column >= 0])
        values.append(value[column >= 0])
    key, order = torch.cat(keys).sort()
    value, width = torch.cat(values)[order], max(1, len(columns))
    ends = torch.searchsorted(key, torch.from_numpy(group.starts + group.lengths) * width).tolist()
    ids, counted, results = torch.from_numpy(group.ids), torch.from_numpy(group.counted), []
    spans = zip(group.starts.tolist(), group.lengths.tolist(), [0, *ends], ends, strict=False)
    for start, length, first, last in spans:
        # Clone the slices, so that one result does not retain the storage of the entire group.
        document_keys, span = key[first:last], slice(start, start + length)
        latents = torch.sparse_coo_tensor(
            torch.stack([document_keys // width - start, document_keys % width]),
            value[first:last].clone(),
            (length, len(columns)),
            is_coalesced=True,
            check_invariants=False,
        )
        tokens = (ids[span].clone(), latents, counted[span].clone())
        results.append(Encoded(*tokens, columns, _vocabulary=vocabulary))
    return results


class PooledActivations(NamedTuple):
    """Per-document pooled inputs and latents, on the CPU."""

    input: Float[Tensor, "documents d_in"]
    latents: Float[Tensor, "documents d_sae"]


def iterate_pooled_groups(
    reader: LatentReader, texts: OrderedTexts, pool: str, bar: tqdm
) -> Iterator[tuple[DocumentGroup, list[PooledActivations]]]:
    """Yield each group of documents with one result per SAE of `reader`."""
    width = sum(sae.d_sae + sae.d_in for sae in reader.saes)
    for group in texts.iterate_groups(max(1, _MAX_POOLED_ELEMENTS // width)):
        pools = [_PoolAccumulator(sae, group.size, pool) for sae in reader.saes]
        rows = group.mask_to_last_tokens() if pool == "last" else group.rows
        for row, _, readings in _read_unmasked(reader, rows, bar, keep_inputs=True):
            for accumulator, reading in zip(pools, readings, strict=True):
                accumulator.add_tokens(torch.from_numpy(rows.document[row]), *reading)
        counts = torch.from_numpy(group.counts)[:, None]
        yield group, [item.compute_result(counts) for item in pools]


class _PoolAccumulator:
    def __init__(self, sae: SAE, documents: int, pool: str) -> None:
        self.pool, self.reduce = pool, "amax" if pool == "max" else "sum"
        self.latents = sae.W_enc.new_zeros(documents, sae.d_sae, dtype=torch.float32)
        self.input = self.latents.new_full((documents, sae.d_in), -np.inf if pool == "max" else 0)

    def add_tokens(
        self, document: Int[Tensor, " tokens"], x: Tensor, firings: SparseActivations
    ) -> None:
        document = document.to(x.device)
        self.input.scatter_reduce_(0, document[:, None].expand_as(x), x.float(), self.reduce)
        entry = document[firings.token] * self.latents.shape[1] + firings.latent
        self.latents.view(-1).scatter_reduce_(0, entry, firings.value, self.reduce)

    def compute_result(self, counts: Int[Tensor, "documents 1"]) -> PooledActivations:
        result = PooledActivations(
            self.input.cpu().masked_fill_(counts == 0, 0), self.latents.cpu()
        )
        for tensor in result if self.pool == "mean" else ():
            tensor /= counts.clamp(min=1)
        return result
