"""The logits that a graph explains."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from hooked_sae.analysis.tokens import resolve_token_id
from hooked_sae.models.bridge import Model, load_weights
from hooked_sae.models.unembedding import are_logits_close, compute_model_logits

Target = str | int | tuple[str | int, str | int] | None

_TOP_P, _TOP_K = 0.95, 10


class LogitTargets(NamedTuple):
    token_ids: list[int]
    contrast_id: int | None
    """The token whose logit is subtracted. `None` subtracts the mean over the vocabulary."""
    directions: Float[Tensor, "n d_model"]
    values: Float[Tensor, " n"]
    probabilities: Float[Tensor, " n"]


def resolve_target_ids(model: Model, target: Target) -> list[int]:
    if not isinstance(target, tuple | list):
        return [] if target is None else [resolve_token_id(model, target)]
    ids = [resolve_token_id(model, token) for token in target]
    if len(ids) != 2 or ids[0] == ids[1]:
        raise ValueError(f"target needs two different tokens for a difference, got {target!r}.")
    return ids


def select_logits(model: Model, final: Float[Tensor, " d_model"], ids: list[int]) -> LogitTargets:
    """Select the token or pair in `ids`, or else the most probable. Values precede any soft cap."""
    unembed, scale = load_weights(model.unembed), model.adapter.output_logits_scale()
    weight, expected = unembed.weight, compute_model_logits(model, final[None])
    logits = torch.nn.functional.linear(final.to(weight)[None], weight, unembed.bias)
    transformed = model.adapter.apply_output_logits_transform(logits)
    if not are_logits_close(transformed, expected, weight.dtype):
        raise ValueError(
            f"{model.cfg.model_name} changes its logits after the unembedding in a way that its "
            "TransformerLens adapter does not declare, so edges would not sum to the logits."
        )
    p = expected[0].float().softmax(0).cpu()
    logits, top = scale * logits[0].float().cpu(), p.topk(min(_TOP_K, len(p)))
    token_ids = ids[:1] or top.indices[top.values.cumsum(0) - top.values < _TOP_P].tolist()
    contrast_id = ids[1] if len(ids) == 2 else None
    contrast = slice(None) if contrast_id is None else slice(contrast_id, contrast_id + 1)
    directions = weight[token_ids].float() - weight[contrast].mean(0, dtype=torch.float32)
    values = logits[token_ids] - logits[contrast].mean()
    return LogitTargets(token_ids, contrast_id, scale * directions, values, p[token_ids])
