"""Direct logit effects and cosine similarities of decoder rows."""

from functools import cached_property

import torch
import torch.nn.functional as F
from jaxtyping import Int
from torch import Tensor

from hooked_sae.models import bridge
from hooked_sae.models.bridge import Model
from hooked_sae.models.direct_path import project_to_unembedding
from hooked_sae.models.sites import Site
from hooked_sae.ops import PackedLinear
from hooked_sae.sae.module import SAE

Rankings = list[list[tuple[int, float]]]
"""Per latent, (id, score) pairs in rank order."""

_TOP_COUNT = 8


class DecoderProjector:
    """Projects decoder rows onto the unembedding and onto each other.

    It stores a packed copy of the unembedding, so release it after use. `other` is a projector
    for the same model whose copy is reused.
    """

    def __init__(
        self, model: Model, sae: SAE, target: Site, other: "DecoderProjector | None" = None
    ) -> None:
        self.model, self.target, self._unembed_owner = model, target, other
        self.directions = F.normalize(sae.W_dec.detach().float())

    @cached_property
    def _cosines(self) -> PackedLinear:
        return PackedLinear(self.directions, None, torch.float32)

    @cached_property
    def _unembed(self) -> PackedLinear:
        if self._unembed_owner:
            return self._unembed_owner._unembed
        # Rows beyond the vocabulary are padding. Centring removes shifts that softmax ignores.
        layer, tokenizer = bridge.load_weights(self.model.unembed), self.model.tokenizer
        weight = layer.weight[: len(tokenizer) if tokenizer else None].detach()
        return PackedLinear(weight - weight.mean(0), None, torch.float32)

    def find_neighbours(self, latents: Int[Tensor, " n"]) -> Rankings:
        """Rank the other latents by the cosine similarity of their decoder rows."""
        latents = latents.to(self.directions.device)
        cosines = self._cosines(self.directions[latents]).scatter_(1, latents[:, None], -2)
        return _rank_scores(cosines, largest=True, limit=-2)

    def rank_logits(self, latents: Int[Tensor, " n"]) -> tuple[Rankings, Rankings]:
        """Rank the promoted and suppressed tokens; empty if `target` has no direct path."""
        directions = self.directions[latents.to(self.directions.device)]
        residuals = project_to_unembedding(self.model, self.target, directions)
        if residuals is None:
            return [[] for _ in latents], [[] for _ in latents]
        logits = self._unembed(residuals.to(self._unembed.weight.device))
        return _rank_scores(logits, largest=True), _rank_scores(logits, largest=False)


def _rank_scores(scores: Tensor, largest: bool, limit: float = 0) -> Rankings:
    """Rank up to `_TOP_COUNT` of the `scores` above `limit`, or below it unless `largest`."""
    values, ids = (t.tolist() for t in scores.topk(min(_TOP_COUNT, scores.shape[1]), 1, largest))
    return [
        [(i, x) for i, x in zip(*row, strict=True) if (x > limit if largest else x < limit)]
        for row in zip(ids, values, strict=True)
    ]
