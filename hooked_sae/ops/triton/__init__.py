"""The CUDA backend: Triton kernels, each verified against `reference` on its first calls."""

from hooked_sae.ops import reference
from hooked_sae.ops.reference import CACHE_FLOATS as CACHE_FLOATS
from hooked_sae.ops.reference import IS_STATIC as IS_STATIC
from hooked_sae.ops.reference import SCORES_PER_BLOCK as SCORES_PER_BLOCK
from hooked_sae.ops.reference import compute_offsets as compute_offsets
from hooked_sae.ops.reference import sort_indices as sort_indices
from hooked_sae.ops.triton import adam, matmuls, selection
from hooked_sae.ops.triton.verification import VerifiedKernel, VerifiedUpdate

select_top_k = VerifiedKernel(selection.select_top_k, reference.select_top_k)
select_batch_top_k = VerifiedKernel(selection.select_batch_top_k, reference.select_batch_top_k)
select_positive = VerifiedKernel(selection.select_positive, reference.select_positive)
compute_spmm = VerifiedKernel(matmuls.compute_spmm, reference.compute_spmm)
compute_sddmm = VerifiedKernel(matmuls.compute_sddmm, reference.compute_sddmm)
sum_rows = VerifiedKernel(matmuls.sum_rows, reference.sum_rows)
update_rows = VerifiedUpdate(adam.update_rows, reference.update_rows)
