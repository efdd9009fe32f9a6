"""`diff`: the latents that are exclusive to one of a crosscoder's two sources."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor

from hooked_sae.analysis.reader import LatentReader
from hooked_sae.data import open_loader_for_saes
from hooked_sae.data.shuffle_buffer import check_finite
from hooked_sae.evaluation.reconstruction import get_chunk_token_count
from hooked_sae.models.bridge import NO_USABLE_TOKENS
from hooked_sae.models.multi_model import Models, as_models
from hooked_sae.models.splice import check_no_intervention
from hooked_sae.sae.module import SAE, check_sae
from hooked_sae.sae.options import check_number

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# The thresholds of Minder et al., arXiv 2504.02922.
_MIN_RELATIVE_NORM, _MAX_ERROR_RATIO, _MAX_RECONSTRUCTION_RATIO = 0.9, 0.2, 0.5


@torch.no_grad()
def diff(
    models: Models | None,
    crosscoder: SAE,
    data: Any,
    *,
    tokens: int = 200_000,
    transfer: bool = False,
    progress: bool = True,
) -> pd.DataFrame:
    """Find the latents that are exclusive to one source of a crosscoder.

    Args:
        models: The crosscoder's model or models, or `None` if `data` is activations.
        crosscoder: A crosscoder of two sources of equal width.
        data: Text, or with `models=None` a dict of tensors by hook.
        tokens: The maximum number of tokens to read.
        transfer: Allow a crosscoder that was trained on other models.
        progress: Show a progress bar.

    Returns:
        One row per latent. `relative_norm` is 0 for a decoder in the first source only, and 1 for
        the second. `error_ratio` and `reconstruction_ratio` are near 0 if the latent explains
        none of the other source's error and reconstruction. `only_in` is the source of a latent
        that passes all three tests, and otherwise missing. `density` is its activation frequency.

    Raises:
        ValueError: If `crosscoder` has other sources, or `data` has no usable tokens.
        TypeError: If `models` is `None` and `data` lacks a tensor for a hook.
    """
    tokens = check_number("tokens", tokens, whole=True)
    _check_comparable(crosscoder)
    if models is None:
        batches: Iterable[Tensor] = [_concat_sources(crosscoder, data, tokens)]
    else:
        for model in as_models(models):
            check_no_intervention(model)
        reader = LatentReader(models, [crosscoder], transfer)
        loader, (crosscoder,) = open_loader_for_saes(reader.model, [crosscoder], data), reader.saes
        samples = reader.encode_corpus(loader, tokens, progress, keep_inputs=True)
        batches = (reading.input for _, (reading,) in samples)
    moments = _Moments(crosscoder)
    for batch in batches:
        for x in batch.split(get_chunk_token_count(crosscoder)):
            moments.add_batch(x)
    return moments.build_table()


def _check_comparable(sae: SAE) -> None:
    check_sae(sae)
    if len(sae.reads) != 2 or sae.reads != sae.writes or len(set(sae.widths)) > 1:
        raise ValueError(
            f"diff needs a crosscoder of two equally wide sources, got {sae}. For any other, "
            "compare sae.decoder_norms."
        )


def _concat_sources(sae: SAE, data: Any, tokens: int) -> Tensor:
    names = [hook.label for hook in sae.reads]
    if not isinstance(data, Mapping) or not all(isinstance(data.get(n), Tensor) for n in names):
        raise TypeError(f"With models=None, data must be a dict with a tensor for each of {names}.")
    if data[names[0]].shape != data[names[1]].shape:
        raise ValueError(f"The tensors for {names} must have the same shape.")
    x = torch.cat([data[name].flatten(0, -2)[:tokens] for name in names], 1)
    check_finite(x, sae.site)
    return x


class _Moments:
    """Sums over tokens, from which each latent's regressions follow in closed form.

    A latent's direction depends on the sources' scales, which are known only at the end, so the
    sums cover both of its decoders on both sources.
    """

    def __init__(self, sae: SAE) -> None:
        self.sae, self.token_count = sae, 0
        dtype = torch.promote_types(sae.W_dec.dtype, torch.float32)
        self.decoders = rearrange(sae.W_dec.detach().to(dtype), "latent (s d) -> latent s d", s=2)
        zeros = self.decoders.new_zeros
        self.active_counts = zeros(sae.d_sae, dtype=torch.long)
        self.f_sum, self.f_squared_sum = zeros(sae.d_sae), zeros(sae.d_sae)
        # y is the concatenation of the error and the reconstruction.
        self.y_sum, self.fy_sum = zeros(2 * sae.d_out), zeros(sae.d_sae, 2 * sae.d_out)
        self.scale_sum = zeros(2)
        self.shift: Tensor | None = None

    def add_batch(self, x: Float[Tensor, "tokens d_in"]) -> None:
        if len(x) == 0:
            return
        x = x.to(self.decoders)
        if self.shift is None:  # Shifting by the mean avoids catastrophic cancellation.
            self.shift = x.mean(0)
        latents = self.sae.compute_latents(x)
        x_hat = self.sae.compute_output(latents.decode(self.sae.W_dec), x).to(x)
        f, y = latents.to_dense().to(x), torch.cat([x - x_hat, x_hat - self.shift], 1)
        self.token_count += len(x)
        self.active_counts += latents.count_by_latent()
        self.f_sum += f.sum(0)
        self.f_squared_sum += f.square().sum(0)
        self.y_sum += y.sum(0)
        self.fy_sum.addmm_(f.T, y)
        # Use the median, since a few tokens may have outlier norms in only one model.
        norms = (x - self.shift).unflatten(1, (2, -1)).norm(dim=2)
        self.scale_sum += len(x) * norms.sort(0).values[(len(x) - 1) // 2]

    def build_table(self) -> pd.DataFrame:
        if self.token_count == 0:
            raise ValueError(NO_USABLE_TOKENS)
        # Normalize each source by its scale.
        scales = self.scale_sum[:, None] / self.token_count
        decoders = self.decoders / scales
        norms, index = decoders.norm(dim=2), torch.arange(len(decoders), device=decoders.device)
        main_source = (norms[:, 1] > norms[:, 0]).long()
        v = decoders[index, main_source]

        # Center the sums, since a constant component of a source is no evidence of the latent.
        centered = self.fy_sum - torch.outer(self.f_sum, self.y_sum / self.token_count)
        centered = rearrange(centered, "latent (y s d) -> y latent s d", y=2, s=2) / scales
        error, reconstruction = einsum(centered, v, "y latent s d, latent d -> y latent s")
        scatter = self.f_squared_sum - self.f_sum.square() / self.token_count
        error = error + scatter[:, None] * einsum(decoders, v, "latent s d, latent d -> latent s")

        def compute_ratio(slopes: Float[Tensor, "latent 2"]) -> np.ndarray:
            main_slope, other_slope = slopes[index, main_source], slopes[index, 1 - main_source]
            return torch.where(main_slope > 0, other_slope / main_slope, torch.nan).cpu().numpy()

        relative_norm = (1 + (norms[:, 1] - norms[:, 0]) / norms.amax(1)) / 2
        columns = {
            "relative_norm": relative_norm.cpu().numpy(),
            "error_ratio": compute_ratio(error),
            "reconstruction_ratio": compute_ratio(reconstruction),
            "density": self.active_counts.cpu().numpy() / self.token_count,
        }
        table = pd.DataFrame(columns).rename_axis("latent")
        is_exclusive = (
            ((table["relative_norm"] - 0.5).abs() > _MIN_RELATIVE_NORM - 0.5)
            & (table["error_ratio"] < _MAX_ERROR_RATIO)
            & (table["reconstruction_ratio"] < _MAX_RECONSTRUCTION_RATIO)
        )
        only_in = pd.Series(main_source.cpu().numpy(), dtype="Int64").where(is_exclusive)
        table.insert(3, "only_in", only_in)
        return table


def get_exclusive_latents(table: pd.DataFrame, sae: SAE) -> dict[int, int]:
    """Map each exclusive latent to its source. `table` is the complete `diff` result for `sae`."""
    _check_comparable(sae)
    is_table = isinstance(table, pd.DataFrame) and "only_in" in table
    if not is_table or sorted(table.index) != list(range(sae.d_sae)):
        raise ValueError(f"diff must be hs.diff's table, with all {sae.d_sae:,} latents' rows.")
    sources = table["only_in"].dropna()
    return dict(zip(sources.index.tolist(), map(int, sources), strict=True))


def plot_diff(table: pd.DataFrame) -> "Figure":
    """Plot the histogram of `relative_norm` over the latents that were active.

    Args:
        table: The result of `diff`.

    Returns:
        A matplotlib figure.
    """
    from hooked_sae.evaluation.plots import plot_relative_norms

    active = table[table["density"] > 0]
    exclusive = [active.loc[active["only_in"].eq(source).fillna(False)] for source in (0, 1)]
    return plot_relative_norms(*(rows["relative_norm"].to_numpy() for rows in (active, *exclusive)))
