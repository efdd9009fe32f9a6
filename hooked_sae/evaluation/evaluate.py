"""`evaluate`: splice reconstructions into a model and measure the change in its loss."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, overload

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from hooked_sae.data import RaggedSequences, TokenLoader, open_loader_for_saes
from hooked_sae.data.activation_streams import extract_unmasked_activations
from hooked_sae.evaluation.crosscoder_evaluator import CrosscoderEvaluator
from hooked_sae.evaluation.losses import Edits, LossComputer, Losses
from hooked_sae.evaluation.readback import ReadbackQueue
from hooked_sae.evaluation.reconstruction import ReconstructionStatistics, compute_reconstruction
from hooked_sae.evaluation.report import Report, Reports
from hooked_sae.evaluation.row_sums import Bootstrap, RowSums
from hooked_sae.evaluation.samples import read_sample
from hooked_sae.io.progress import create_progress_bar
from hooked_sae.models.bridge import NO_USABLE_TOKENS, Model, get_model_device
from hooked_sae.models.extractor import FINAL_SITE
from hooked_sae.models.fingerprint import resolve_sites
from hooked_sae.models.multi_model import Models, build_extractor, get_last_model
from hooked_sae.models.patched_forward import ActivationPatch, PatchedForward
from hooked_sae.models.sites import ActivationBatch, Site, SiteMapping
from hooked_sae.models.splice import as_sae_list, check_no_intervention, copy_sae_to_device
from hooked_sae.models.token_batches import TokenBatch
from hooked_sae.ops import keep_heap_mapped
from hooked_sae.sae.module import SAE
from hooked_sae.sae.options import check_number

SpliceGroup = tuple[int, ...]
"""The indices of the SAEs that are spliced into the same forward pass."""
WrittenSites = tuple[Site, ...]


@overload
def evaluate(model: Models, sae: SAE, data: Any, **options: Any) -> Report: ...
@overload
def evaluate(
    model: Model, sae: Sequence[SAE], data: Any, *, together: Literal[True], **options: Any
) -> Report: ...
@overload
def evaluate(model: Models, sae: Sequence[SAE], data: Any, **options: Any) -> Reports: ...
def evaluate(  # type: ignore[misc]
    model: Models,
    sae: SAE | Sequence[SAE],
    data: Any,
    *,
    tokens: int = 100_000,
    ce_tokens: int | None = None,
    exact_baselines: bool = False,
    together: bool = False,
    transfer: bool = False,
    progress: bool = True,
) -> Report | Reports:
    """Measure an SAE, or a list of SAEs against shared baselines.

    Args:
        model: The model, or the models of a crosscoder between several.
        sae: An SAE or a list of SAEs.
        data: Text or token ids, in any form that `train` accepts.
        tokens: The maximum number of tokens to read.
        ce_tokens: Limits the CE and KL metrics, by far the slowest, to the first `ce_tokens`.
        exact_baselines: Run zero and mean ablation on all `ce_tokens`, not on a sufficient sample.
        together: Splice all SAEs into one pass, where each reads the earlier ones' output.
        transfer: Accept a model other than the one that the SAE was trained on.
        progress: Show a progress bar.

    Returns:
        A `Report` for one SAE or with `together=True`, and otherwise `Reports`.

    Raises:
        ValueError: An SAE does not match `model`, `data` has no usable token, or `together=True`
            with a crosscoder or with two SAEs that write the same site.
    """
    saes = as_sae_list(sae)
    tokens = check_number("tokens", tokens, whole=True)
    ce_tokens = tokens if ce_tokens is None else check_number("ce_tokens", ce_tokens, whole=True)
    placements = [resolve_sites(model, item, transfer) for item in saes]
    if together:
        _check_disjoint_sites(placements)
    model = get_last_model(model)
    text = open_loader_for_saes(model, saes, data)
    rows = read_sample(text, tokens, is_held_out=False)
    evaluator = build_evaluator(model, text, rows, placements, ce_tokens, exact_baselines)
    with torch.no_grad(), keep_heap_mapped():
        saes = [copy_sae_to_device(item, get_model_device(model)) for item in saes]
        if isinstance(evaluator, SpliceEvaluator):
            reports = evaluator.compute_reports(saes, together, progress)
        else:
            reports = evaluator.compute_reports(saes, progress=progress)
    return reports[0] if together or isinstance(sae, SAE) else reports


def _check_disjoint_sites(placements: Sequence[SiteMapping]) -> None:
    if any(placement.is_crosscoder for placement in placements):
        raise ValueError("A crosscoder is spliced one source at a time. Leave out together=True.")
    written = Counter(site for placement in placements for site in placement.writes)
    site, count = written.most_common(1)[0]
    if count > 1:
        raise ValueError(
            f"{count} of these SAEs write {site.name}, so they cannot be spliced in together. "
            "Pass one SAE per site, or omit together=True to compare them."
        )


class SpliceEvaluator:
    """Measures SAEs on fixed `rows` of `text`, in the model's dtype."""

    def __init__(
        self,
        model: Model,
        placements: Sequence[SiteMapping],
        text: TokenLoader,
        rows: RaggedSequences,
        ce_tokens: int,
        exact_baselines: bool,
    ) -> None:
        check_no_intervention(model)
        self.rule, self.rows, self.placements = text.tokenization, rows, placements
        self._exact_baselines = exact_baselines
        counts = np.add.reduceat(rows.counted, rows.starts)
        # A sequence whose only unmasked token is its last has no prediction to score.
        scorable = np.flatnonzero(counts > rows.counted[rows.starts + rows.lengths - 1])
        self._ce_index = scorable[: len(rows[scorable].take_prefix(ce_tokens))]
        if len(self._ce_index) == 0:
            raise ValueError(NO_USABLE_TOKENS)
        self._sites = list(dict.fromkeys(site for p in placements for site in p.sites))
        runner = build_extractor(
            model, [*self._sites, FINAL_SITE], rows.take_prefix(256).build_batch(text.pad).ids
        )
        self._computer = LossComputer(runner, text)
        self._quick_baselines: dict[WrittenSites, np.float64] = {}
        self._quick_clean = np.float64(math.nan)

    def compute_reports(
        self, saes: Sequence[SAE], together: bool = False, progress: bool = False
    ) -> Reports:
        """Return one report per SAE, or a single report if `together`."""
        groups = [tuple(range(len(saes)))] if together else _group_individually(saes)
        computer, ce_rows = self._computer, self.rows[self._ce_index]
        totals = _Accumulator(saes, self.placements, self.rows)
        with create_progress_bar(len(self.rows.ids), "tok", progress) as bar:

            def record_batch(forward: PatchedForward) -> None:
                totals.add_batch(forward.batch, forward.clean, self._ce_index)
                bar.update(forward.batch.token_count)

            passes = [[], *self._build_splice_edits(saes, groups)]
            losses = computer.compute_losses(ce_rows, passes, True, record_batch)
            remaining = np.setdiff1d(np.arange(len(self.rows)), self._ce_index)
            for batch in self.rows[remaining].iter_batches(computer.batch_tokens, computer.pad):
                activations = extract_unmasked_activations(computer.runner, batch, self._sites)
                totals.add_batch(batch, activations, remaining)
                bar.update(batch.token_count)
        totals.queue.flush()
        zeros = self._build_zero_edits(groups)
        means = self._build_constant_edits(groups, [stat.all.mean for stat in totals.stats])
        with create_progress_bar(None, "tok", progress) as bar:
            increases = {
                writes: computer.compute_ce_increases(
                    ce_rows, losses.ce[0], [zero, means[writes]], self._exact_baselines, bar.update
                )
                for writes, zero in zeros.items()
            }
        return Reports(
            self._build_report(i, group, totals, losses, increases[self._get_written_sites(group)])
            for i, group in enumerate(groups)
        )

    def evaluate_subset(self, saes: Sequence[SAE], tokens: int) -> list[dict[str, float]]:
        """Return the main metrics on the first `tokens`. The first call caches the baselines."""
        index = self._ce_index[: len(self.rows[self._ce_index].take_prefix(tokens))]
        groups = _group_individually(saes)
        rows, totals = self.rows[index], _Accumulator(saes, self.placements, self.rows)
        if not self._quick_baselines:
            zeros = self._build_zero_edits(groups)
            clean, *ces = self._computer.compute_losses(rows, [[], *zeros.values()]).ce
            self._quick_clean = clean.mean
            self._quick_baselines = {w: ce.mean for w, ce in zip(zeros, ces, strict=True)}
        losses = self._computer.compute_losses(
            rows,
            self._build_splice_edits(saes, groups),
            on_batch=lambda forward: totals.add_batch(forward.batch, forward.clean, index),
        )
        totals.queue.flush()
        results = []
        for ce, stat, placement in zip(losses.ce, totals.stats, self.placements, strict=True):
            delta = ce.mean - self._quick_clean
            increase = self._quick_baselines[placement.writes] - self._quick_clean
            metrics = {"delta_ce": delta, "ce_recovered": _compute_ce_recovered(delta, increase)}
            metrics |= {
                name: x for name, x in stat.compute_metrics().items() if name in ("fvu", "l0")
            }
            results.append({name: float(value) for name, value in metrics.items()})
        return results

    def _build_splice_edits(self, saes: Sequence[SAE], groups: list[SpliceGroup]) -> list[Edits]:
        edits = list(map(build_splice_edit, saes, self.placements))
        return [[edits[i] for i in group] for group in groups]

    def _build_zero_edits(self, groups: list[SpliceGroup]) -> dict[WrittenSites, Edits]:
        zeros = [torch.zeros(p.d_out, device=self._computer.runner.device) for p in self.placements]
        return self._build_constant_edits(groups, zeros)

    def _build_constant_edits(
        self, groups: list[SpliceGroup], values: list[Tensor]
    ) -> dict[WrittenSites, Edits]:
        """Groups that write the same sites share a baseline."""
        edits = list(map(_build_constant_edit, self.placements, values))
        return {self._get_written_sites(group): [edits[i] for i in group] for group in groups}

    def _get_written_sites(self, group: SpliceGroup) -> WrittenSites:
        return tuple(site for index in group for site in self.placements[index].writes)

    def _build_report(
        self,
        index: int,
        group: SpliceGroup,
        totals: "_Accumulator",
        losses: Losses,
        increases: list[RowSums],
    ) -> Report:
        """`increases` has the CE increases of zero and of mean ablation."""
        by_row = [losses.ce[0], losses.ce[1 + index], losses.kl[index], *increases]
        starts, active = self.rows.segment_starts, totals.active[list(group)].sum(0)
        clusters = self.rows.origin[starts]
        l0_sums = RowSums(active, np.add.reduceat(self.rows.counted, starts))
        all_bootstrap = Bootstrap(clusters, l0_sums.counts)
        ce_clusters = clusters[self.rows.list_segments(self._ce_index)]
        ce_bootstrap = Bootstrap(ce_clusters, losses.ce[0].counts)
        clean, spliced, kl, zero, mean = ce_bootstrap.draw_means(by_row)
        (l0,) = all_bootstrap.draw_means([l0_sums])
        metrics = {
            "delta_ce": spliced - clean,
            "ce_recovered": _compute_ce_recovered(spliced - clean, zero),
            "ce_recovered_mean": _compute_ce_recovered(spliced - clean, mean),
            "kl": kl,
        }
        intervals = {}
        if ce_bootstrap.cluster_count > 1:
            intervals = {name: ce_bootstrap.compute_interval(x) for name, x in metrics.items()}
            intervals["l0"] = all_bootstrap.compute_interval(l0)
        metrics |= {"ce_clean": clean, "ce_spliced": spliced}
        metrics |= {"ce_zero": clean + zero, "ce_mean": clean + mean}
        by_position = losses.ce_by_position[1 + index] - losses.ce_by_position[0]
        return Report.from_group(
            [(totals.stats[i].sae, totals.stats[i].compute_metrics()) for i in group],
            rule=self.rule,
            **{name: float(draws[0]) for name, draws in metrics.items()},
            ce_tokens=losses.ce[0].token_count,
            baseline_tokens=increases[0].token_count,
            intervals=intervals,
            delta_ce_by_position=torch.from_numpy(by_position),
        )


class _Accumulator:
    """Each SAE's reconstruction statistics, and its active latent count per segment."""

    def __init__(
        self, saes: Sequence[SAE], placements: Sequence[SiteMapping], rows: RaggedSequences
    ) -> None:
        self.placements, self.rows, self.queue = placements, rows, ReadbackQueue()
        self.stats = [ReconstructionStatistics(sae, self.queue) for sae in saes]
        self.active = np.zeros((len(saes), len(rows.segment_starts)))

    def add_batch(
        self, batch: TokenBatch, activations: ActivationBatch, index: Int[np.ndarray, " rows"]
    ) -> None:
        """Accumulate `batch`, which was drawn from the sequences at `index`."""
        self.queue.check_finite(activations)
        row, position = batch.counted.mask.numpy().nonzero()
        segment = self.rows.find_segments(index[batch.index][row], position)
        for stat, placement, active in zip(self.stats, self.placements, self.active, strict=True):
            counts = stat.add_batch(
                placement.concat_inputs(activations), placement.concat_targets(activations)
            )
            self.queue.enqueue(counts, partial(_add_by_index, active, segment))


def _add_by_index(totals: np.ndarray, index: np.ndarray, counts: Tensor) -> None:
    np.add.at(totals, index, counts.numpy())


def build_evaluator(
    model: Model,
    text: TokenLoader,
    rows: RaggedSequences,
    placements: Sequence[SiteMapping],
    ce_tokens: int,
    exact_baselines: bool = False,
) -> SpliceEvaluator | CrosscoderEvaluator:
    build = partial(
        SpliceEvaluator, text=text, rows=rows, ce_tokens=ce_tokens, exact_baselines=exact_baselines
    )
    if any(placement.is_crosscoder for placement in placements):
        return CrosscoderEvaluator(model, placements, build)
    return build(model, placements)


def build_splice_edit(sae: SAE, placement: SiteMapping) -> ActivationPatch:
    return ActivationPatch(
        placement,
        lambda activations: compute_reconstruction(sae, placement.concat_inputs(activations)),
    )


def _build_constant_edit(placement: SiteMapping, value: Tensor) -> ActivationPatch:
    return ActivationPatch(placement, lambda _: value)


def _group_individually(saes: Sequence[SAE]) -> list[SpliceGroup]:
    return [(index,) for index in range(len(saes))]


def _compute_ce_recovered(delta_ce: Any, increase: Any) -> Any:
    """Return the fraction of a baseline's CE `increase` that the SAE avoids."""
    with np.errstate(divide="ignore", invalid="ignore"):
        fraction = 1 - delta_ce / increase
    return np.where(np.isfinite(fraction), fraction, np.nan)
