"""The increase in cross-entropy when one latent is ablated."""

from dataclasses import dataclass
from typing import Any

import torch

from hooked_sae.data import open_loader_for_saes
from hooked_sae.io.progress import create_progress_bar
from hooked_sae.models.bridge import NO_USABLE_TOKENS, Model, get_model_device
from hooked_sae.models.extractor import FINAL_SITE
from hooked_sae.models.multi_model import build_extractor
from hooked_sae.models.patched_forward import ActivationPatch, PatchedForward
from hooked_sae.models.sites import SiteMapping
from hooked_sae.models.splice import check_no_intervention, copy_sae_to_device
from hooked_sae.models.unembedding import Unembedding
from hooked_sae.sae.module import SAE
from hooked_sae.sae.options import check_number


@dataclass(frozen=True)
class Ablation:
    """The increase in cross-entropy, in nats, when one latent's output is subtracted.

    Args:
        delta_ce: The mean increase over all predictions.
        per_firing: The total increase divided by `firings`.
        firings: The number of scored tokens on which the latent is active.
        tokens: The number of scored tokens.
    """

    delta_ce: float
    per_firing: float
    firings: int
    tokens: int


@torch.no_grad()
def measure_ablation(
    model: Model, sae: SAE, mapping: SiteMapping, latent: int, data: Any, tokens: int
) -> Ablation:
    check_no_intervention(model)
    tokens = check_number("tokens", tokens, whole=True)
    loader = open_loader_for_saes(mapping.get_last_model(model), [sae], data)
    sae = copy_sae_to_device(sae, get_model_device(model))
    extractor = build_extractor(model, [*mapping.sites, FINAL_SITE], loader.sample_probe_ids())
    unembed, batch_size = Unembedding(extractor), extractor.get_batch_size(loader.context)
    ce_increase, active_count, token_count = 0.0, 0, 0
    batches = list(
        loader.read_first_epoch(tokens).iter_batches(batch_size * loader.context, loader.pad)
    )
    for batch in create_progress_bar(len(batches), "batch", items=batches):
        forward, is_scored = PatchedForward(extractor, batch), batch.scored.mask
        token_count += len(batch.scored)
        x, y = (
            mapping.concat_inputs(forward.clean).to(sae.W_enc.device),
            mapping.concat_targets(forward.clean),
        )
        f = torch.cat(
            [sae.encode(chunk)[:, latent, None] for chunk in x.split(4096)]
        ) * sae.compute_gain(x)
        is_active = torch.zeros_like(is_scored).masked_scatter(batch.counted.mask, f.cpu() > 0)
        # Only predictions from a sequence's first active token onwards can change.
        affected = (is_active.cumsum(1) > 0)[is_scored].nonzero()[:, 0]
        if len(affected) == 0:
            continue
        active_count += int(is_active[is_scored].sum())
        y_ablated = y - (f * sae.W_dec[latent]).to(y.device)
        ablated = forward.compute_final([ActivationPatch(mapping, lambda _, y=y_ablated: y)])  # type: ignore[misc]
        final_states = [forward.clean_final[affected], ablated[affected]]
        ce = unembed.compute_losses(final_states, forward.targets[affected]).cpu().double()
        ce_increase += float((ce[1] - ce[0]).sum())
    if token_count == 0:
        raise ValueError(NO_USABLE_TOKENS)
    delta_ce, per_firing = ce_increase / token_count, ce_increase / max(active_count, 1)
    return Ablation(delta_ce, per_firing, active_count, token_count)
