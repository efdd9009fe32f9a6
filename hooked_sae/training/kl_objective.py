"""The objective of `finetune`: the spliced model's KL divergence on complete sequences."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from hooked_sae.data.activation_streams import extract_unmasked_activations
from hooked_sae.data.shuffle_buffer import check_finite
from hooked_sae.data.token_loader import LoaderState, TokenLoader
from hooked_sae.models.bridge import NO_USABLE_TOKENS
from hooked_sae.models.extractor import FINAL_SITE, ActivationExtractor
from hooked_sae.models.patched_forward import ActivationPatch, PatchedForward
from hooked_sae.models.sites import ActivationBatch
from hooked_sae.models.token_batches import TokenBatch
from hooked_sae.models.unembedding import Unembedding
from hooked_sae.training.data_source import ModelDataSource

_MAX_SAMPLE_TOKENS = 2**13


class KLLoss:
    """The KL divergence from the clean predictions, on the batches in `patched_forwards`."""

    patched_forwards: list[PatchedForward]

    def __init__(self, source: ModelDataSource) -> None:
        (self.site_mapping,) = source.site_mappings
        sites = [*self.site_mapping.sites, FINAL_SITE]
        self.extractor = ActivationExtractor(
            source.model, sites, source.sample_tokens, differentiable=True
        )
        self._unembedding = Unembedding(self.extractor)

    def __call__(self, output: Float[Tensor, "tokens d_out"]) -> Float[Tensor, ""]:
        """Each batch is differentiated at once, so that only one graph of the model is stored."""
        forwards, loss = self.patched_forwards, output.new_zeros(())
        scored_count = sum(len(forward.batch.scored) for forward in forwards)
        chunks = output.split([len(forward.batch.counted) for forward in forwards])
        for forward, chunk in zip(forwards, chunks, strict=True):
            leaf = chunk.detach().requires_grad_()
            kl = self._compute_kl(forward, leaf) * (len(forward.batch.scored) / scored_count)
            (gradient,) = torch.autograd.grad(kl, leaf)
            loss = loss + kl.detach() + ((chunk - chunk.detach()) * gradient).sum()
        return loss

    def _compute_kl(self, forward: PatchedForward, output: Tensor) -> Float[Tensor, ""]:
        spliced = forward.compute_final([ActivationPatch(self.site_mapping, lambda _: output)])
        return self._unembedding.compute_mean_kl(forward.clean_final, spliced).to(output.device)


class SequenceLoader:
    """Yields the activations of complete sequences, and passes their clean passes to `loss`.

    A step has `batch_size` unmasked tokens on average: its surplus is deducted from the next.
    """

    def __init__(
        self, loader: TokenLoader, batch_size: int, loss: KLLoss, device: torch.device
    ) -> None:
        self._loader, self._loss, self._device = loader, loss, device
        self._batch_size, self._surplus = batch_size, 0
        self._sites, self._position = loss.site_mapping.sites, LoaderState()

    @property
    def epochs(self) -> int:
        return self._position.epoch + 1

    def state_dict(self) -> dict[str, Any]:
        return {"position": self._position, "surplus": self._surplus}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._position, self._surplus = LoaderState.from_json(state["position"]), state["surplus"]

    def fill(self) -> Iterator[float]:
        return iter(())

    def peek(self, tokens: int) -> ActivationBatch:
        batches, _ = self._read_batches(min(tokens, _MAX_SAMPLE_TOKENS))
        extractor = self._loss.extractor
        return self._concat_chunks(
            [extract_unmasked_activations(extractor, b, self._sites) for b in batches]
        )

    def __next__(self) -> ActivationBatch:
        batches, position = self._read_batches(self._batch_size - self._surplus)
        forwards = [PatchedForward(self._loss.extractor, batch) for batch in batches]
        activations = self._concat_chunks([forward.clean for forward in forwards])
        self._loss.patched_forwards, self._position = forwards, position
        self._surplus += sum(len(batch.counted) for batch in batches) - self._batch_size
        return activations

    def _read_batches(self, token_count: int) -> tuple[list[TokenBatch], LoaderState]:
        """Read `token_count` unmasked tokens, and less than one context more."""
        batches, position, last_epoch = [], self._position, self._position.epoch
        while token_count > 0:
            sequence_count = math.ceil(min(token_count, self._batch_size) / self._loader.context)
            batch, position = self._loader.read_batch(position, sequence_count)
            if len(batch.scored):
                batches.append(batch)
                token_count, last_epoch = token_count - len(batch.counted), position.epoch
            elif position.epoch > last_epoch + 1:
                raise ValueError(NO_USABLE_TOKENS)
        return batches, position

    def _concat_chunks(self, chunks: list[ActivationBatch]) -> ActivationBatch:
        batch = {site: torch.cat([chunk[site] for chunk in chunks]) for site in self._sites}
        for site, x in batch.items():
            check_finite(x, site.name)
        return {site: x.to(self._device, torch.float32) for site, x in batch.items()}
