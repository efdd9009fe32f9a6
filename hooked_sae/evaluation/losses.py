"""The model's next-token losses under edits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

from hooked_sae.data import RaggedSequences, TokenLoader
from hooked_sae.evaluation.readback import ReadbackQueue
from hooked_sae.evaluation.row_sums import RowSums
from hooked_sae.models.extractor import FINAL_SITE, ActivationExtractor
from hooked_sae.models.patched_forward import ActivationPatch, PatchedForward
from hooked_sae.models.unembedding import Unembedding

_MAX_PASSES_PER_FULL_BATCH = 8
"""Batches shrink beyond this, because all passes' final activations are in memory together."""
_MIN_ROWS, _MIN_TOKENS, _MAX_RELATIVE_ERROR = 16, 2048, 0.05
"""A baseline's minimum sample, which grows until standard error / mean is within the maximum."""

Edits = Sequence[ActivationPatch]
"""The edits of one forward pass. Empty for the clean pass."""


@dataclass
class Losses:
    """Each pass's losses on the scored predictions. `kl[i]` compares pass `i + 1` with pass 0."""

    ce: list[RowSums]
    kl: list[RowSums]
    ce_by_position: Float[np.ndarray, "passes pos"]


class LossComputer:
    """`runner` must read `FINAL` and every site that an edit reads or writes."""

    def __init__(self, runner: ActivationExtractor, text: TokenLoader) -> None:
        self.runner, self.pad = runner, text.pad
        self.batch_tokens = runner.get_batch_size(text.context) * text.context
        self._unembed = Unembedding(runner)

    @torch.no_grad()
    def compute_losses(
        self,
        rows: RaggedSequences,
        passes: Sequence[Edits],
        with_kl: bool = False,
        on_batch: Callable[[PatchedForward], Any] = lambda _: None,
    ) -> Losses:
        """Run each of `passes` on `rows`. `on_batch` receives each batch's clean forward pass."""
        pass_count, kl_count = len(passes), len(passes) - 1 if with_kl else 0
        by_row = np.zeros((len(rows.segment_starts), pass_count + kl_count + 1))
        by_position = np.zeros((rows.lengths.max() - 1, pass_count + kl_count + 1))
        needs_final = not all(passes)
        sites = [site for site in self.runner.sites if needs_final or site != FINAL_SITE]
        queue = ReadbackQueue()

        def accumulate_scores(row: np.ndarray, position: np.ndarray, host: torch.Tensor) -> None:
            scores = torch.cat([host, torch.ones_like(host[:1])]).double().numpy().T
            np.add.at(by_row, row, scores)
            np.add.at(by_position, position, scores)

        batch_tokens = self.batch_tokens // math.ceil(pass_count / _MAX_PASSES_PER_FULL_BATCH)
        for batch in rows.iter_batches(batch_tokens, self.pad):
            forward = PatchedForward(self.runner, batch, sites)
            on_batch(forward)
            finals = [
                forward.compute_final(edits) if edits else forward.clean_final for edits in passes
            ]
            scores = self._unembed.compute_losses(finals, forward.targets, kl_count)
            row, position = batch.scored.mask.numpy().nonzero()
            segment = rows.find_segments(batch.index[row], position)
            queue.enqueue(scores, partial(accumulate_scores, segment, position))
        queue.flush()
        metrics = [RowSums(sums, by_row[:, -1]) for sums in by_row.T[:-1]]
        with np.errstate(invalid="ignore"):  # A position can have no scored token.
            ce_by_position = by_position.T[:pass_count] / by_position[:, -1]
        return Losses(metrics[:pass_count], metrics[pass_count:], ce_by_position)

    def compute_ce_increases(
        self,
        rows: RaggedSequences,
        clean: RowSums,
        passes: Sequence[Edits],
        exact: bool,
        update_progress: Callable[[int], object],
    ) -> list[RowSums]:
        """Return each pass's CE minus `clean`, on a sample of `rows`, or on all if `exact`."""
        order = np.random.default_rng(0).permutation(len(rows))
        min_rows = max(_MIN_ROWS, len(rows[order].take_prefix(_MIN_TOKENS)))
        increases = [RowSums(*np.zeros((2, len(clean.sums)))) for _ in passes]
        row_count = 0
        while row_count < len(rows):
            index = order if exact else order[row_count : row_count + max(min_rows, row_count // 2)]
            losses = self.compute_losses(
                rows[index],
                passes,
                on_batch=lambda forward: update_progress(forward.batch.token_count),
            )
            segments = rows.list_segments(index)
            for increase, ce in zip(increases, losses.ce, strict=True):
                increase.sums[segments] = ce.sums - clean.sums[segments]
                increase.counts[segments] = ce.counts
            row_count += len(index)
            if all(x.standard_error <= _MAX_RELATIVE_ERROR * abs(x.mean) for x in increases):
                break
        return increases
