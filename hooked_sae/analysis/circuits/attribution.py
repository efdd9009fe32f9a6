"""`attribute`: the effect of each latent, at each position, on a metric of one prompt."""

import html
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from tqdm import tqdm

from hooked_sae.analysis.crosscoder_sources import CrosscoderSource
from hooked_sae.analysis.tokens import (
    Prompt,
    Vocabulary,
    build_prompt_batch,
    format_token,
    resolve_token_id,
)
from hooked_sae.io.progress import create_progress_bar
from hooked_sae.models.bridge import Model, get_model_device, isolate_hooks
from hooked_sae.models.extractor import Tokens
from hooked_sae.models.fingerprint import resolve_sites
from hooked_sae.models.multi_model import Models, capture_prompt, get_last_model
from hooked_sae.models.sites import Activations, Site, SiteMapping, edit_site, get_hook_points
from hooked_sae.models.splice import as_sae_list, copy_sae_to_device
from hooked_sae.sae.module import SAE
from hooked_sae.sae.options import check_number

Metric = Callable[[Float[Tensor, "1 pos vocab"]], Tensor]
MetricSpec = Metric | str | int | tuple[str | int, str | int]

_RELATIVE_TOLERANCE = 0.01
_GAUSS_NODES, _GAUSS_WEIGHTS = np.polynomial.legendre.leggauss(6)
_INTERVAL_STEPS = len(_GAUSS_NODES) + 2
_TOKENS_PER_BATCH = 256


@dataclass(frozen=True, repr=False, eq=False)
class Attribution:
    """The result of `attribute` for one SAE.

    Args:
        table: One row per active latent and position, and one per position for the SAE's error,
            whose `kind` is "error" and whose `latent` is missing.
        value: The metric on the prompt.
        baseline: The metric with every row of `table` at its baseline.
        steps: The number of integration steps.
    """

    table: pd.DataFrame
    value: float
    baseline: float
    steps: int

    @property
    def change(self) -> float:
        return self.value - self.baseline

    def _format_summary(self) -> str:
        integrated, is_error = self.table["integrated"], self.table["kind"] == "error"
        return (
            f"The metric is {self.value:.3f}, and {self.baseline:.3f} at the baseline. Of the "
            f"{self.change:+.3f}, integrated gradients assign {integrated[~is_error].sum():+.3f} "
            f"to latents and {integrated[is_error].sum():+.3f} to the error."
        )

    def __repr__(self) -> str:
        return f"{self._format_summary()}\n{_get_top_rows(self.table).to_string(index=False)}"

    def _repr_html_(self) -> str:
        return _render_table(self.table, f"<p>{html.escape(self._format_summary())}</p>")


class Attributions(list[Attribution]):
    """One result per SAE. Each explains the metric alone, with the rest of the model unchanged."""

    @property
    def table(self) -> pd.DataFrame:
        """The rows of all results, ranked together. The column `sae` is the index in the list."""
        table = pd.concat({i: result.table for i, result in enumerate(self)}, names=["sae"])
        table = table.sort_values("integrated", key=abs, ascending=False, kind="stable")
        return table.reset_index("sae").reset_index(drop=True)

    def __repr__(self) -> str:
        return _get_top_rows(self.table).to_string(index=False)

    def _repr_html_(self) -> str:
        return _render_table(self.table)


def _get_top_rows(table: pd.DataFrame) -> pd.DataFrame:
    return table.head(10).round(3)


def _render_table(table: pd.DataFrame, header_html: str = "") -> str:
    table_html = _get_top_rows(table).to_html(index=False, border=0)
    return f'<div class="tex2jax_ignore">{header_html}{table_html}</div>'


def attribute(
    model: Models,
    sae: SAE | Sequence[SAE],
    prompt: Prompt,
    metric: MetricSpec,
    *,
    baseline: Prompt | None = None,
    verify: int = 10,
    max_steps: int = 256,
    source: int = -1,
    transfer: bool = False,
    progress: bool = True,
) -> Attribution | Attributions:
    """Rank latents and the SAE's error by their integrated gradients on `metric`.

    Args:
        model: The model, or the list of a crosscoder's models.
        sae: An SAE, or a list of SAEs.
        prompt: A string, chat messages or token ids.
        metric: A token (its log-probability at the last position), a pair of tokens (their logit
            difference there), or a function from logits `[1, pos, vocab]` to a scalar tensor.
        baseline: A prompt of equal length whose latents and error are the baseline, or else zero.
        verify: How many of the top rows to ablate in the real model.
        max_steps: The limit on integration steps, which stop within 1% of the metric's change.
        source: The crosscoder source that the latents act through. The metric is of its model.
        transfer: Allow an SAE that was trained on another model.
        progress: Show a progress bar.

    Returns:
        An `Attribution`, or for a list of SAEs an `Attributions`.

    Raises:
        ValueError: If `metric` is not a differentiable scalar, or `baseline` differs in length.
    """
    verify = check_number("verify", verify, whole=True, zero=True)
    max_steps = check_number("max_steps", max_steps, whole=True)
    main_model = get_last_model(model)
    sources = [
        CrosscoderSource.from_index(main_model, s, resolve_sites(model, s, transfer), source)
        for s in as_sae_list(sae)
    ]
    with create_progress_bar(None, "pass", progress) as pbar:
        metric, results = _resolve_metric(main_model, metric), Attributions()
        for s in sources:
            results.append(_attribute_source(s, prompt, metric, baseline, verify, max_steps, pbar))
    return results[0] if isinstance(sae, SAE) else results


def _attribute_source(
    source: CrosscoderSource,
    prompt: Prompt,
    metric: Metric,
    baseline: Prompt | None,
    verify: int,
    max_steps: int,
    pbar: tqdm,
) -> Attribution:
    model, sae, mapping = source
    (site,), device, main_model = (
        mapping.writes,
        get_model_device(model),
        mapping.get_last_model(model),
    )
    with torch.inference_mode(False), torch.no_grad(), isolate_hooks(model):
        sae, batch = copy_sae_to_device(sae, device), build_prompt_batch(main_model, sae, prompt)
        tokens, mask = batch.ids.to(device), batch.counted.mask[0].to(sae.W_enc.device)
        patched_metric = _PatchedMetric(model, tokens, site, metric, pbar)
        f, coefficients, y, y_baseline = _encode_prompt(model, sae, mapping, tokens)
        if baseline is not None:
            other = build_prompt_batch(main_model, sae, baseline)
            if not torch.equal(other.counted.mask, batch.counted.mask):
                raise ValueError(
                    f"baseline ({other.ids.shape[1]} tokens) must be as long as the prompt "
                    f"({tokens.shape[1]}), with any BOS, EOS and padding at the same positions."
                )
            _, subtrahend, y_baseline, _ = _encode_prompt(model, sae, mapping, other.ids.to(device))
            coefficients = coefficients - subtrahend
        path = (y - y_baseline) * mask[:, None]
        mean_gradient, full_interval, steps = _integrate_path(patched_metric, y, path, max_steps)
        baseline_value, value = full_interval.values

        # One row per term of `path`: first the latents that change, then the errors.
        latent_positions, latents = (coefficients * mask[:, None]).nonzero(as_tuple=True)
        W_dec, error_positions = sae.W_dec.to(y), mask.nonzero()[:, 0]
        errors = (path - coefficients @ W_dec)[error_positions]
        terms = torch.cat([coefficients[latent_positions, latents, None] * W_dec[latents], errors])
        positions = torch.cat([latent_positions, error_positions])
        integrated = (terms * mean_gradient[positions]).sum(1)
        order = integrated.abs().argsort(descending=True, stable=True)
        ablation = torch.full_like(integrated, torch.nan)
        for rows in order[:verify].split(patched_metric.batch_size) if verify else ():
            ablated = y.repeat(len(rows), 1, 1)
            ablated[torch.arange(len(rows)), positions[rows]] -= terms[rows]
            ablation[rows] = value - patched_metric.compute_values(ablated)

    vocabulary, token_ids = Vocabulary(main_model), tokens[0, positions.tolist()].tolist()
    columns = {
        "position": positions.tolist(),
        "token": [format_token(vocabulary.get_label(token_id)) for token_id in token_ids],
        "kind": ["latent"] * len(latents) + ["error"] * len(errors),
        "latent": pd.Series(latents.tolist() + [None] * len(errors), dtype="Int64"),
        "activation": f[latent_positions, latents].tolist() + [np.nan] * len(errors),
        "gradient": (terms * full_interval.end_gradient[positions]).sum(1).tolist(),
        "integrated": integrated.tolist(),
        "ablation": ablation.tolist(),
    }
    table = pd.DataFrame(columns).iloc[order.tolist()].reset_index(drop=True)
    total, change = table["integrated"].sum(), value - baseline_value
    if not abs(total - change) <= 2 * _RELATIVE_TOLERANCE * abs(change):
        warnings.warn(
            f"After {steps} steps the attributions sum to {total:.4g}, but the metric changes by "
            f"{change:.4g}. Raise max_steps, or use a float32 model. In a mixture of experts, the "
            "metric also jumps where routing changes, which only the ablation column includes.",
            stacklevel=3,
        )
    return Attribution(table, value, baseline_value, steps)


def _resolve_metric(model: Model, metric: MetricSpec) -> Metric:
    if callable(metric):
        return metric
    if not isinstance(metric, tuple | list):
        token_id = resolve_token_id(model, metric)
        return lambda logits: logits[0, -1].float().log_softmax(0)[token_id]
    if len(metric) != 2:
        raise ValueError(f"metric needs two tokens for a logit difference, got {len(metric)}.")
    correct, incorrect = (resolve_token_id(model, token) for token in metric)
    return lambda logits: logits[0, -1, correct].float() - logits[0, -1, incorrect].float()


def _encode_prompt(model: Model, sae: SAE, mapping: SiteMapping, tokens: Tokens) -> list[Tensor]:
    """Return the latents, their decoder coefficients, the target, and the latent-free output."""
    cache = capture_prompt(model, tokens, mapping.sites)
    x, y = (
        t[0].to(sae.W_enc.device)
        for t in (mapping.concat_inputs(cache), mapping.concat_targets(cache))
    )
    f, dtype = sae.encode(x), torch.promote_types(y.dtype, torch.float32)
    return [tensor.to(dtype) for tensor in (f, f * sae.compute_gain(x), y, sae.compute_offset(x))]


class _PatchedMetric:
    """`metric` as a function of the activations that are patched in at `site`."""

    def __init__(self, model: Model, tokens: Tokens, site: Site, metric: Metric, pbar: tqdm):
        self.model, self.tokens, self.site, self.metric = model, tokens, site, metric
        self.batch_size, self._pbar = max(1, _TOKENS_PER_BATCH // tokens.shape[1]), pbar

    def compute_values(self, patches: Activations) -> Float[Tensor, " batch"]:
        with edit_site(get_hook_points(self.model), self.site, lambda _: patches.clone()):
            logits = self.model(self.tokens.expand(len(patches), -1), use_cache=False)
        self._pbar.update(len(patches))
        values = [self.metric(row) for row in logits.split(1)]
        for value in values:
            if not isinstance(value, Tensor) or value.numel() != 1 or not value.isfinite():
                raise ValueError(
                    "metric must map logits [1, pos, vocab] to a tensor of one finite number, "
                    f"got {value!r:.80}."
                )
        return torch.stack([value.reshape(()) for value in values]).to(patches)

    @torch.enable_grad()
    def compute_values_and_gradients(self, patches: Activations) -> tuple[Tensor, Activations]:
        values, gradients = [], []
        for batch in patches.split(self.batch_size):
            leaf = batch.detach().requires_grad_()
            value = self.compute_values(leaf)
            if not value.requires_grad:
                raise ValueError("metric has no gradient: avoid argmax, detach and item in it.")
            gradients += torch.autograd.grad(value.sum(), leaf)  # Does not write to any .grad.
            values.append(value.detach())
        return torch.cat(values), torch.cat(gradients)


class _Interval(NamedTuple):
    """An interval of the path. The metric's `values` at its `bounds` give the exact `error`."""

    bounds: tuple[float, float]
    values: tuple[float, float]
    integral: Tensor
    end_gradient: Tensor
    error: float


def _integrate_path(
    metric: _PatchedMetric, y: Tensor, path: Tensor, max_steps: int
) -> tuple[Tensor, _Interval, int]:
    """Average the gradient from `y - path` to `y` by adaptive Gauss-Legendre quadrature."""

    def integrate_interval(a: float, b: float) -> _Interval:
        alphas = y.new_tensor([a, *(a + (b - a) * (_GAUSS_NODES + 1) / 2), b])[:, None, None]
        values, gradients = metric.compute_values_and_gradients(y - (1 - alphas) * path)
        weights = y.new_tensor(_GAUSS_WEIGHTS * (b - a) / 2)[:, None, None]
        integral = (weights * gradients[1:-1]).sum(0)
        first, last = float(values[0]), float(values[-1])
        error = abs(float((integral * path).sum()) - (last - first))
        return _Interval((a, b), (first, last), integral, gradients[-1], error)

    full_interval = integrate_interval(0, 1)
    intervals, steps = [full_interval], _INTERVAL_STEPS
    tolerance = _RELATIVE_TOLERANCE * abs(full_interval.values[1] - full_interval.values[0])
    while sum(i.error for i in intervals) > tolerance and steps + 2 * _INTERVAL_STEPS <= max_steps:
        intervals.sort(key=lambda interval: interval.error)
        a, b = intervals.pop().bounds
        intervals += [integrate_interval(a, (a + b) / 2), integrate_interval((a + b) / 2, b)]
        steps += 2 * _INTERVAL_STEPS
    return torch.stack([interval.integral for interval in intervals]).sum(0), full_interval, steps
