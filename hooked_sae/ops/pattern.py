"""The sparsity pattern of a batch of latents, and the autograd functions that use it."""

from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from hooked_sae.ops.backend import get_backend
from hooked_sae.ops.indices import CSRIndices, Entries


class SparsityPattern:
    """The positions of the selected `entries` in a [tokens, latents] matrix, ordered by token."""

    def __init__(self, entries: Entries, shape: tuple[int, int]) -> None:
        self.rows, self.columns, self.shape = entries.rows, entries.columns.contiguous(), shape
        self.scores = entries.values.detach()
        """Zero only at padding."""
        self._backend = get_backend(entries.rows.device)
        if torch.is_grad_enabled():  # A traced backward pass cannot fill the caches.
            _ = self.by_token, self.by_latent

    @cached_property
    def by_token(self) -> CSRIndices:
        offsets = self._backend.compute_offsets(self.rows, self.shape[0])
        return CSRIndices(self.rows, self.columns, offsets)

    @cached_property
    def by_latent(self) -> tuple[CSRIndices, Int[Tensor, " entries"]]:
        """The transposed matrix with all padding last, and the permutation of the entries."""
        backend, latent_count, latents = self._backend, self.shape[1], self.columns
        if backend.IS_STATIC:
            latents = latents.masked_fill(self.scores == 0, latent_count)
        latents, order = backend.sort_indices(latents, latent_count)
        offsets = backend.compute_offsets(latents, latent_count)
        return CSRIndices(latents, self.rows.index_select(0, order), offsets), order

    @property
    def tokens(self) -> Int[Tensor, " entries"]:
        """`rows`, with a valid index at padding too."""
        return self.rows.clamp(max=self.shape[0] - 1)

    def compute_spmm(
        self, values: Float[Tensor, " entries"], W: Float[Tensor, "latents d"]
    ) -> Float[Tensor, "tokens d"]:
        values, W = values.detach().contiguous(), W.detach().contiguous()
        return self._backend.compute_spmm(self.by_token, values, W)

    def compute_transposed_spmm(
        self, values: Float[Tensor, " entries"], X: Float[Tensor, "tokens d"]
    ) -> Float[Tensor, "latents d"]:
        csr, order = self.by_latent
        values = values.detach().index_select(0, order)
        return self._backend.compute_spmm(csr, values, X.detach().contiguous())

    def compute_sddmm(
        self, X: Float[Tensor, "tokens d"], W: Float[Tensor, "latents d"]
    ) -> Float[Tensor, " entries"]:
        """Return `X @ W.T` at the selected entries."""
        # By latent, so that W is read sequentially, and only the smaller X at random.
        csr, order = self.by_latent
        values = self._backend.compute_sddmm(csr, W.detach().contiguous(), X.contiguous())
        return torch.empty_like(values).scatter_(0, order, values)

    def sum_by_latent(self, values: Float[Tensor, " entries"]) -> Float[Tensor, " latents"]:
        csr, order = self.by_latent
        return self._backend.sum_rows(csr, values.index_select(0, order))

    def sum_by_token(self, values: Float[Tensor, " entries"]) -> Float[Tensor, " tokens"]:
        return self._backend.sum_rows(self.by_token, values)


class Encode(torch.autograd.Function):
    """Connects precomputed entries of `x @ W.T + b` to the gradients of `W` and `b`."""

    @staticmethod
    def forward(
        ctx: Any, z: Tensor, pattern: SparsityPattern, x: Tensor, W: Tensor, b: Tensor
    ) -> Tensor:
        ctx.pattern = pattern
        ctx.save_for_backward(x)
        return z.view_as(z)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), pattern = ctx.saved_tensors, ctx.pattern
        grad_W = pattern.compute_transposed_spmm(grad, x)
        return None, None, None, grad_W, pattern.sum_by_latent(grad)


class Decode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, pattern: SparsityPattern, W: Tensor) -> Tensor:
        ctx.pattern = pattern
        ctx.save_for_backward(values, W)
        return pattern.compute_spmm(values, W)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (values, W), pattern, grad = ctx.saved_tensors, ctx.pattern, grad.contiguous()
        grad_W = pattern.compute_transposed_spmm(values, grad) if ctx.needs_input_grad[2] else None
        return pattern.compute_sddmm(grad, W), None, grad_W


class GatherByLatent(torch.autograd.Function):
    """`gather` with a deterministic gradient: on CUDA, torch's uses atomic additions."""

    @staticmethod
    def forward(ctx: Any, vector: Tensor, pattern: SparsityPattern) -> Tensor:
        ctx.pattern = pattern
        return vector.gather(0, pattern.columns)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.pattern.sum_by_latent(grad), None
