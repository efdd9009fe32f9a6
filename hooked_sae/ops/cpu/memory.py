"""Reuse of heap memory on a CPU, where torch has no caching allocator."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_BLOCK_BYTES = 31 * 2**20
"""Just under the largest block that glibc allocates from its heap."""


@contextmanager
def keep_heap_mapped() -> Iterator[None]:
    """Keep freed tensors' pages mapped, without changing a setting of the process.

    Mapping new pages in every step costs a small model a tenth of its throughput. glibc releases
    only the top of its heap, so a block is held there, above room for a step's temporaries. It is
    never written to, and therefore uses no physical memory.
    """

    def allocate_block() -> Tensor:
        return torch.empty(_BLOCK_BYTES, dtype=torch.uint8, device="cpu")

    allocate_block()  # Once one is freed, glibc allocates blocks of this size from the heap.
    top_block = max([allocate_block() for _ in range(16)], key=Tensor.data_ptr)
    yield
    del top_block
