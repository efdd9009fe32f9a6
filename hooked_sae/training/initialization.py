"""Initializes an SAE from another SAE, or from sampled tokens and principal directions."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from hooked_sae.models import fingerprint
from hooked_sae.models.bridge import Model
from hooked_sae.models.multi_model import Models
from hooked_sae.models.sites import SiteMapping
from hooked_sae.models.special_tokens import get_tokenization_config
from hooked_sae.ops import EncoderMode
from hooked_sae.sae.activations import DEFAULT_L0, Activation
from hooked_sae.sae.module import SAE
from hooked_sae.sae.tokenization_config import TokenizationConfig
from hooked_sae.training.decoder_constraints import compute_summed_norms
from hooked_sae.training.loss import compute_outlier_scale, compute_sae_loss
from hooked_sae.training.normalizer import Normalizer
from hooked_sae.training.recipe import Recipe, apply_default_l0, is_target_unset

_NOISE_SCALE = 0.2
_TOKEN_LATENTS_FRACTION = 0.5
"""The fraction of the output that token latents write when principal pairs write the rest."""


def check_start_compatible(
    model: Models, recipe: Recipe, placement: SiteMapping, transfer: bool
) -> None:
    """Raise if `start_from` belongs to another model or other sites, unless `transfer`."""
    sae = recipe.start_from
    if sae is not None and not transfer and fingerprint.resolve_sites(model, sae) != placement:
        raise ValueError(
            f"start_from was trained at {sae.site}, and this recipe is for another place. To move "
            "it there all the same, pass transfer=True."
        )


def resolve_start_tokenization(
    model: Model, recipes: Sequence[Recipe], specified: TokenizationConfig
) -> TokenizationConfig:
    """Return the tokenization settings of the `start_from` SAEs, overridden by `specified`."""
    configs = [
        get_tokenization_config(model, recipe.start_from) for recipe in recipes if recipe.start_from
    ]
    return TokenizationConfig.merge_configs(configs, specified)


def resolve_target_l0(recipe: Recipe, x: Float[Tensor, "n d_in"]) -> Activation:
    """Return the recipe's activation. Without a target L0, it gets that of `start_from` on `x`."""
    assert recipe.activation
    if recipe.start_from is None or not is_target_unset(recipe.activation):
        return recipe.activation
    sae = recipe.start_from.replace().to(x.device, torch.float32)
    active = torch.cat([(sae.encode(chunk) > 0).sum(1) for chunk in x.split(256)]).float()
    # An outlier token can activate most latents, and would dominate the mean.
    l0 = float(active.clamp(max=10 * active.median().clamp(min=1)).mean())
    return apply_default_l0(recipe.activation, max(round(l0, 1), 1))


def initialize_sae(
    recipe: Recipe,
    normalizer: Normalizer,
    x: Float[Tensor, "n d_in"],
    y: Float[Tensor, "n d_out"],
    widths: Sequence[int],
) -> SAE:
    """`x` and `y` are in training units. Training keeps the decoder norms that this returns."""
    if recipe.start_from is None:
        return _initialize_new_sae(recipe, x, y, widths, normalizer.directions.flip(0))
    sae = normalizer.from_raw(recipe.start_from, activation=recipe.activation)
    if recipe.skip and sae.W_skip is None:
        sae = sae.replace(W_skip=x.new_zeros(sae.d_in, sae.d_out))
    return sae


def initialize_sparsity_coefficient(
    recipe: Recipe, latent_scale: float, start: tuple[SAE, Tensor, Tensor]
) -> float:
    """`latent_scale` is the magnitude of a typical active latent, in training units.

    `start` is the initial SAE with a sample of its inputs and targets, in the same units.
    """
    assert recipe.activation
    if recipe.activation.fixed_weight is not None:
        return recipe.activation.fixed_weight
    default = 0.5 * latent_scale
    if recipe.start_from is None or not recipe.activation.penalised:
        return default
    previous_run = recipe.start_from.origin.training
    if previous_run and previous_run.sparsity_weight:
        return previous_run.sparsity_weight
    estimate = _estimate_coefficient(*start)
    # An SAE that is far from any optimum has no such coefficient.
    return estimate if default / 100 < estimate < default * 10 else default


def _estimate_coefficient(
    sae: SAE, x: Float[Tensor, "n d_in"], y: Float[Tensor, "n d_out"]
) -> float:
    """Return the sparsity coefficient at which the loss is stationary in the threshold."""
    raised = sae.replace()
    with torch.no_grad():
        sae.activation.raise_bar(raised, x.new_ones(()))
    tensors = sae.tensors()
    directions = {n: (t - tensors[n]).detach() for n, t in raised.tensors().items() if t.ndim == 1}

    @torch.enable_grad()
    def compute_slope(weight: float) -> Tensor:
        total = x.new_zeros(())
        for x_chunk, y_chunk in zip(x[:4096].split(256), y[:4096].split(256), strict=True):
            scores = EncoderMode(x.dtype, False).build_scores(x_chunk, sae.W_enc.T, sae.b_enc)
            scale = compute_outlier_scale(x_chunk, y_chunk)
            loss = compute_sae_loss(sae, scores, x_chunk, y_chunk, scale, x.new_tensor(weight)).loss
            grads = torch.autograd.grad(
                loss, [tensors[n] for n in directions], materialize_grads=True
            )
            total += sum(
                grad @ direction for grad, direction in zip(grads, directions.values(), strict=True)
            )
        return total

    unpenalized_slope, unit_slope = compute_slope(0), compute_slope(1)
    return float(unpenalized_slope / (unpenalized_slope - unit_slope))


@torch.no_grad()
def _initialize_new_sae(
    recipe: Recipe,
    x: Float[Tensor, "n d_in"],
    y: Float[Tensor, "n d_out"],
    widths: Sequence[int],
    principal: Float[Tensor, "rank d_in"],
) -> SAE:
    """`principal` holds the principal directions of `x`, by descending variance."""
    assert recipe.d_sae and recipe.activation
    rng = torch.Generator().manual_seed(recipe.seed)
    d_sae, activation = recipe.d_sae, recipe.activation
    l0 = min(activation.target_l0 or DEFAULT_L0, d_sae / 2)
    pairs = int(min(l0 / 2, d_sae / 32, len(principal) / 4)) if activation.affords_dense else 0
    encoders, decoders = _build_principal_pairs(principal[:pairs], x, y, widths)
    token_indices = torch.randperm(max(d_sae, len(x)), generator=rng)[:d_sae].to(x.device) % len(x)

    def sample_rows(
        sample: Tensor,
    ) -> Tensor:  # The noise separates the latents of a repeated token.
        noise = F.normalize(torch.randn(d_sae, sample.shape[1], generator=rng)).to(sample)
        return F.normalize(F.normalize(sample[token_indices]).add_(noise, alpha=_NOISE_SCALE))

    W_enc = sample_rows(x)
    if len(widths) > 1:
        W_enc /= compute_summed_norms(W_enc, widths)
    sae = SAE.from_weights(
        W_enc=W_enc.T,
        b_enc=x.new_zeros(d_sae),
        W_dec=W_enc if recipe.target_hook is None else sample_rows(y),
        b_dec=y.new_zeros(y.shape[1]),
        W_skip=x.new_zeros(x.shape[1], y.shape[1]) if recipe.skip else None,
        hook=recipe.hook,
        head=recipe.head,
        target_hook=recipe.target_hook,
        activation=activation,
        subtract_b_dec=False,
        widths=widths,
        **activation.extras(d_sae),
    )
    x, y = x[-512:], y[-512:]
    if activation.penalised or activation.whole_batch:
        z = sae.pre_activations(x).flatten()
        count = round(len(x) * (l0 - pairs))
        activation.raise_bar(sae, z.topk(max(count, 1), sorted=False).values.min().relu())

    # Similar latents are active together and overshoot, so all are scaled to the median token.
    y_hat = sae(x)
    scale = (y.norm(dim=1) / y_hat.norm(dim=1)).nan_to_num(1, 1).median().clamp(1e-3, 1)
    tensors = sae.tensors()
    for name in ("W_enc", "b_enc", *activation.scales_with_latents):
        tensors[name].mul_(scale * _TOKEN_LATENTS_FRACTION if pairs else scale)
    pair_rows = slice(len(encoders))
    sae.W_enc.T[pair_rows], sae.b_enc[pair_rows], sae.W_dec[pair_rows] = encoders, 0, decoders
    return sae


def _build_principal_pairs(
    directions: Float[Tensor, "pairs d_in"],
    x: Float[Tensor, "n d_in"],
    y: Float[Tensor, "n d_out"],
    widths: Sequence[int],
) -> tuple[Float[Tensor, "latents d_in"], Float[Tensor, "latents d_out"]]:
    """Return, per sign and direction, a latent that writes the least-squares fit of `y` to it.

    Training converges to such dense latents anyway, but slowly, and until then distorts the other
    latents to compensate.
    """
    coordinates = x @ directions.T
    squares = coordinates.square().sum(0)
    slopes = coordinates.T @ y / squares[:, None]
    norms = compute_summed_norms(slopes, widths)
    # Exclude directions where `x` varies only by rounding, or is uncorrelated with `y`.
    is_useful = (squares > 1e-4 * squares.sum()) & (norms[:, 0] > 0)
    encoders, decoders = (directions * norms)[is_useful], (slopes / norms)[is_useful]
    return torch.cat([encoders, -encoders]), torch.cat([decoders, -decoders])
