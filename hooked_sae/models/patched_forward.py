"""Patched forward passes, which run only the blocks that a patch can affect."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

from jaxtyping import Float, Int
from torch import Tensor

from hooked_sae.models.extractor import FINAL_SITE, ActivationExtractor
from hooked_sae.models.fast_model import skip_blocks
from hooked_sae.models.hooks import attach_hook
from hooked_sae.models.sites import (
    ActivationBatch,
    Activations,
    Site,
    SiteMapping,
    capture_sites,
    edit_site,
)
from hooked_sae.models.token_batches import TokenBatch, copy_to_device_async


class ActivationPatch(NamedTuple):
    """Replaces the unmasked tokens' activations at the target sites of `site_mapping`."""

    site_mapping: SiteMapping
    compute_output: Callable[[ActivationBatch], Float[Tensor, "... d_out"]]
    """Receives the unmasked tokens' activations, including the effects of earlier patches."""


class PatchedForward:
    """A batch's clean forward pass, and patched passes that start at the first patched block.

    The clean pass captures `sites` (by default the extractor's), which must include every site
    that a patch reads or writes, and `FINAL_SITE` if `clean_final` is used.
    """

    def __init__(
        self, extractor: ActivationExtractor, batch: TokenBatch, sites: Sequence[Site] = ()
    ) -> None:
        self._extractor, self.batch, self._ids = (
            extractor,
            batch,
            copy_to_device_async(batch.ids, extractor.device),
        )
        layers = {site.layer for site in extractor.sites if site.owner in (None, extractor.model)}
        self._skippable = {layer: extractor.get_skippable_blocks(layer) for layer in layers}
        self._outputs: dict[Any, Any] = {}
        with ExitStack() as stack:
            for blocks in filter(None, self._skippable.values()):
                stack.enter_context(blocks[-1].register_forward_hook(self._store_output))
            activations = extractor.read_activations(self._ids, sites)
        self.clean: ActivationBatch = {
            site: batch.counted.gather_values(x) for site, x in activations.items()
        }
        self._final = activations.get(FINAL_SITE)

    def _store_output(self, block: Any, _: Any, output: Any) -> None:
        self._outputs[block] = output

    @property
    def clean_final(self) -> Float[Tensor, "scored d_model"]:
        assert self._final is not None
        return self.batch.scored.gather_values(self._final)

    @property
    def targets(self) -> Int[Tensor, " scored"]:
        return self.batch.scored.gather_values(self._ids.roll(-1, 1))

    def compute_final(self, patches: Sequence[ActivationPatch]) -> Float[Tensor, "scored d_model"]:
        """Return the unembedding's input at the scored tokens, with all `patches` applied."""
        counted, activations = self.batch.counted, dict(self.clean)
        outputs: dict[int, dict[Site, Tensor]] = {}

        def store_activations(site: Site, tensor: Tensor) -> None:
            if outputs:  # Before the first patch, the clean activations are valid.
                activations[site] = counted.gather_values(site.select_activations(tensor))

        def apply_patch(index: int, site: Site, x: Activations) -> Activations:
            mapping, compute_output = patches[index]
            if outputs:
                activations[site] = counted.gather_values(x)
            if index not in outputs:
                outputs[index] = mapping.split_output(compute_output(activations))
            return counted.scatter_values(x, outputs[index][site])

        targets = [(i, s) for i, patch in enumerate(patches) for s in patch.site_mapping.writes]
        input_sites = {site for patch in patches for site in patch.site_mapping.reads}
        skipped = self._skippable[min(site.layer for _, site in targets)]
        with self._extractor.use_route() as (points, forward), ExitStack() as stack:
            for index, site in targets:
                stack.enter_context(edit_site(points, site, partial(apply_patch, index, site)))
            for site in input_sites if len(patches) > 1 else ():
                stack.enter_context(
                    attach_hook(points(site.name), partial(store_activations, site))
                )
            if skipped:
                stack.enter_context(skip_blocks(skipped, self._outputs[skipped[-1]]))
            final = capture_sites(points, lambda: forward(self._ids), [FINAL_SITE])[FINAL_SITE]
        return self.batch.scored.gather_values(final)
