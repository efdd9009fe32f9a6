"""The interface of a backend, and the choice of one for a device."""

from functools import cache
from importlib.util import find_spec
from logging import getLogger
from typing import Protocol

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from hooked_sae.ops import cpu, reference
from hooked_sae.ops.indices import CSRIndices, Entries

logger = getLogger(__name__)


class Backend(Protocol):
    """A module with these names. `reference` documents each function."""

    IS_STATIC: bool
    """Whether it is a `StaticBackend`."""
    SCORES_PER_BLOCK: int
    CACHE_FLOATS: int
    """The chunk size for work that makes several passes over a tensor."""

    def sort_indices(self, indices: Tensor, bound: int) -> tuple[Tensor, Tensor]: ...
    def compute_offsets(self, rows: Tensor, row_count: int) -> Tensor: ...
    def compute_spmm(self, csr: CSRIndices, values: Tensor, dense: Tensor) -> Tensor: ...
    def compute_sddmm(self, csr: CSRIndices, left: Tensor, right: Tensor) -> Tensor: ...
    def sum_rows(self, csr: CSRIndices, values: Tensor) -> Tensor: ...
    def update_rows(
        self,
        weight: Float[Tensor, "rows width"],
        grad: Float[Tensor, "rows width"],
        exp_avg: Float[Tensor, "rows width"],
        exp_avg_sq: Float[Tensor, "rows width"],
        norms: Float[Tensor, "rows 1"] | None,
        row_lr_scale: Float[Tensor, " rows"] | None,
        step: Float[Tensor, ""],
        lr: Float[Tensor, ""],
        is_enabled: Bool[Tensor, ""],
    ) -> None: ...


class StaticBackend(Backend, Protocol):
    """Its output shapes do not depend on data, and it never synchronizes with the host."""

    def select_top_k(self, z: Tensor, k: int, limit: Int[Tensor, ""] | None) -> Entries: ...
    def select_batch_top_k(
        self, z: Tensor, capacity: int, count: Int[Tensor, ""], lower_bound: Float[Tensor, ""]
    ) -> Entries: ...
    def select_positive(self, z: Tensor, capacity: int) -> tuple[Entries, Int[Tensor, ""]]: ...


def get_backend(device: torch.device) -> Backend:
    if device.type == "cpu":
        return cpu
    return _load_cuda_backend() if device.type == "cuda" else reference


@cache
def _load_cuda_backend() -> StaticBackend:
    if find_spec("triton") is None:
        logger.warning("Triton is not installed, so the slower torch reference operations run.")
        return reference
    from hooked_sae.ops import triton

    return triton
