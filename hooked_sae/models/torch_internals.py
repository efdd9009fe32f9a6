"""The private torch APIs that this package needs for models. None has a public equivalent."""

import copy
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from hooked_sae.ops import PackedLinear

USE_GELU_EPILOGUE = True
"""Whether cuBLASLt applies a tanh GELU inside the preceding 16-bit matmul."""


def get_forward_hooks(module: nn.Module) -> OrderedDict[int, Any]:
    """Return the mutable mapping from hook id to forward hook, in call order."""
    return module._forward_hooks  # type: ignore[return-value]


def get_next_hook_id() -> int:
    return RemovableHandle.next_id


def get_tensor_version(tensor: Tensor) -> int | None:
    """Return the count of in-place updates, which an inference tensor does not track."""
    return None if tensor.is_inference() else tensor._version


def filter_forward_hooks(
    module: nn.Module, get_filter: Callable[[], Callable[[int], bool] | None], stack: ExitStack
) -> None:
    """Until `stack` closes, each call runs only the hook ids that `get_filter()` accepts.

    The other hooks stay registered, for other threads. A filter of None accepts all.
    """

    def call_module(*args: Any, **kwargs: Any) -> Any:
        target = module
        if (accepts := get_filter()) is not None:
            hooks = list(module._forward_hooks.items())
            if not (hooks or module._backward_hooks or module._forward_pre_hooks):
                return module.forward(*args, **kwargs)
            target = copy.copy(module)
            target._forward_hooks = OrderedDict(item for item in hooks if accepts(item[0]))
        return nn.Module._call_impl(target, *args, **kwargs)

    vars(module)["_call_impl"] = call_module
    stack.callback(vars(module).pop, "_call_impl")


def clone_module(module: nn.Module) -> Any:
    """Return a shallow copy with independent hook and child dicts, and detached parameters."""
    clone = copy.copy(module)
    vars(clone).update({k: copy.copy(v) for k, v in vars(clone).items() if isinstance(v, dict)})
    vars(clone)["_parameters"] = {
        name: None if weight is None else weight.detach()
        for name, weight in module._parameters.items()
    }
    return clone


def get_children(module: nn.Module) -> dict[str, Any]:
    """Return the mutable dict of submodules. `named_children` omits duplicates."""
    return module._modules


class PackedLinearGelu(PackedLinear):
    """A matmul fused with a GELU, which as a separate kernel can cost as much as the matmul."""

    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, approximate: str):
        super().__init__(weight, bias, dtype)
        self.approximate = approximate

    def __call__(self, x: Tensor) -> Tensor:
        x, W, b = x.detach().to(self.dtype), self.weight, self.bias
        if self.is_packed:
            return torch.ops.mkldnn._linear_pointwise(x, W, b, "gelu", [], self.approximate)
        has_epilogue = x.is_cuda and self.approximate == "tanh" and x.element_size() == 2
        if USE_GELU_EPILOGUE and has_epilogue and b is not None:
            output = torch._addmm_activation(b, x.flatten(0, -2), W.T, use_gelu=True)
            return output.unflatten(0, x.shape[:-1])
        return nn.functional.gelu(super().__call__(x), approximate=self.approximate)
