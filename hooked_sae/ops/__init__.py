"""Latent selection, sparse matmuls and the optimizer update, with a backend for each device."""

from hooked_sae.ops.backend import get_backend
from hooked_sae.ops.cpu.memory import keep_heap_mapped
from hooked_sae.ops.dense import PackedLinear, has_fast_bfloat16, has_tf32, use_tf32_matmuls
from hooked_sae.ops.latents import Latents
from hooked_sae.ops.scores import DenseScores, EncoderMode, Scores, is_sparse_faster

__all__ = [
    "DenseScores",
    "EncoderMode",
    "Latents",
    "PackedLinear",
    "Scores",
    "get_backend",
    "has_fast_bfloat16",
    "has_tf32",
    "is_sparse_faster",
    "keep_heap_mapped",
    "use_tf32_matmuls",
]
