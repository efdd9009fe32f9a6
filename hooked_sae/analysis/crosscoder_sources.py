"""Per-source views of an SAE. A source is a written site; only a crosscoder has several."""

from typing import NamedTuple

from hooked_sae.analysis.features.weights import DecoderProjector
from hooked_sae.models.bridge import Model
from hooked_sae.models.sites import SiteMapping, get_site_model
from hooked_sae.sae.module import SAE


class CrosscoderSource(NamedTuple):
    model: Model
    sae: SAE
    placement: SiteMapping

    @classmethod
    def from_index(
        cls, model: Model, sae: SAE, placement: SiteMapping, index: int
    ) -> "CrosscoderSource":
        source_sae, placement = sae.source(index), placement.select_source(index)
        return cls(get_site_model(placement.writes[0], model), source_sae, placement)


def build_source_weights(model: Model, sae: SAE, placement: SiteMapping) -> list[DecoderProjector]:
    first_by_model: dict[Model, DecoderProjector] = {}
    weights: list[DecoderProjector] = []
    for index, site in enumerate(placement.writes):
        source = CrosscoderSource.from_index(model, sae, placement, index)
        weights.append(
            DecoderProjector(source.model, source.sae, site, first_by_model.get(source.model))
        )
        first_by_model.setdefault(source.model, weights[-1])
    return weights
