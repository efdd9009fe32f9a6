"""`steer`: adding, clamping or ablating latents while the model runs."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Real
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from hooked_sae.analysis.features.feature import Feature
from hooked_sae.models.bridge import Model, check_model
from hooked_sae.models.fingerprint import resolve_sites
from hooked_sae.models.sites import Activations, SiteMapping, group_by_model
from hooked_sae.models.splice import Intervention, SpliceFunction, apply_interventions
from hooked_sae.sae.module import SAE

MODES = ("add", "clamp", "ablate")


@contextmanager
def steer(
    model: Model,
    feature: Feature | Sequence[Feature],
    strength: float | Sequence[float] | None = None,
    *,
    mode: str = "add",
    control: bool = False,
    seed: int = 0,
    transfer: bool = False,
) -> Iterator[Model]:
    """Change latents inside the context, except on BOS, EOS, padding and each first token.

    Only the change is added to the activations, so the SAE's error is preserved.

    Args:
        model: The model to steer; for a crosscoder, one of its models.
        feature: `features[i]`, or a list of them.
        strength: A multiple of the latent's maximum, or one per feature. Default: 1.
        mode: `"add"` the strength, `"clamp"` the latent to it, or `"ablate"` the latent.
        control: Replace each decoder row with a random direction of equal norm.
        seed: The seed of the `control` directions.
        transfer: Allow an SAE that was trained on another model.

    Returns:
        A context manager that yields `model`.

    Raises:
        TypeError: If `feature` is not a `Feature` or a list of them.
        ValueError: If `mode` or `strength` is invalid, or a latent is repeated or never active.
    """
    features = cast(list[Feature], feature if isinstance(feature, list | tuple) else [feature])
    if not features or not all(isinstance(feature, Feature) for feature in features):
        raise TypeError("feature must be features[i], or a list of them: steer needs each maximum.")
    if mode not in MODES:
        raise ValueError(f"mode must be one of {MODES}, got {mode!r}.")
    if mode == "ablate" and strength is not None:
        raise ValueError('mode="ablate" takes no strength. To set a value, use mode="clamp".')
    strength = float(mode != "ablate") if strength is None else strength
    strengths: Any = strength if isinstance(strength, list | tuple) else [strength] * len(features)
    is_finite = all(isinstance(s, Real) and math.isfinite(s) for s in strengths)
    if len(strengths) != len(features) or not is_finite:
        raise ValueError(f"strength must be a number, or one for each feature, got {strength!r}.")

    values_by_sae: dict[SAE, dict[int, float]] = {}
    for feature, multiplier in zip(features, strengths, strict=True):
        if multiplier and not feature.max:
            raise ValueError(
                f"Latent {feature.index} never fired, so it has no maximum to scale by. Collect "
                "Features on more text."
            )
        if feature.index in (values := values_by_sae.setdefault(feature.features.sae, {})):
            raise ValueError(f"Latent {feature.index} is listed twice. Pass it with one strength.")
        values[feature.index] = multiplier * feature.max
    generator = torch.Generator().manual_seed(seed) if control else None
    interventions = []
    for sae, feature in {feature.features.sae: feature for feature in features}.items():
        mapping = _resolve_feature_sites(model, feature, transfer)
        edit = _build_edit(sae, values_by_sae[sae], mode, generator)
        interventions.append(Intervention(sae, mapping, edit, is_additive=mode == "add"))
    with apply_interventions(model, interventions):
        yield model


def _resolve_feature_sites(model: Model, feature: Feature, transfer: bool) -> SiteMapping:
    check_model(model)
    features = feature.features
    if model in group_by_model(features.model, features.placement.writes):
        return features.placement
    if features.sae.reads[0].model is not None:
        raise ValueError("model must be one of the models passed to the crosscoder's Features.")
    return resolve_sites(model, features.sae, transfer)


def _build_edit(
    sae: SAE, values: dict[int, float], mode: str, rng: torch.Generator | None
) -> SpliceFunction:
    latents, directions = list(values), sae.W_dec.detach()[list(values)]
    targets = directions.new_tensor(list(values.values()))
    if rng is not None:
        random = F.normalize(torch.randn(directions.shape, generator=rng)).to(directions)
        directions = random * directions.norm(dim=1, keepdim=True)

    def apply_edit(sae: SAE, x: Activations, y: Activations, mask: Tensor) -> Activations:
        nonlocal targets, directions
        x, targets, directions = (tensor.to(sae.W_dec) for tensor in (x, targets, directions))
        change = targets if mode == "add" else targets - sae.encode(x)[..., latents]
        return y + (change @ directions * sae.compute_gain(x)).to(y) * mask

    return apply_edit
