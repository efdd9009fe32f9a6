"""Device-to-host copies of many small results, with one synchronization for each group."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from hooked_sae.data.shuffle_buffer import check_finite
from hooked_sae.models.sites import ActivationBatch

_BUFFER_SIZE = 2**22
"""The element count of the staging buffer for each device and dtype."""
_Key = tuple[torch.device, torch.dtype]
_Callback = Callable[[Tensor], object]


class ReadbackQueue:
    """Passes host copies of tensors to callbacks, in any order, and by `flush` at the latest."""

    def __init__(self) -> None:
        self._buffers: dict[_Key, Tensor] = {}
        self._pending: list[tuple[_Key, slice, torch.Size, _Callback]] = []
        self._size = 0

    def enqueue(self, tensor: Tensor, callback: _Callback) -> None:
        if tensor.is_cpu or not 0 < tensor.numel() <= _BUFFER_SIZE:
            callback(tensor.cpu())
            return
        if self._size + tensor.numel() > _BUFFER_SIZE:
            self.flush()
        key, span = (tensor.device, tensor.dtype), slice(self._size, self._size + tensor.numel())
        if key not in self._buffers:
            self._buffers[key] = tensor.new_empty(_BUFFER_SIZE)
        self._buffers[key][span].copy_(tensor.flatten())
        self._pending.append((key, span, tensor.shape, callback))
        self._size = span.stop

    def check_finite(self, activations: ActivationBatch) -> None:
        """Raise `FloatingPointError`, by `flush` at the latest, if any value is not finite."""
        for site, x in activations.items():
            if x.numel():
                self.enqueue(torch.stack(x.aminmax()), partial(check_finite, name=site.name))

    def flush(self) -> None:
        copies = {key: buffer[: self._size].cpu() for key, buffer in self._buffers.items()}
        pending, self._buffers, self._pending, self._size = self._pending, {}, [], 0
        for key, span, shape, callback in pending:
            callback(copies[key][span].view(shape))
