"""A simulated accelerator, "strict:0" and "strict:1", backed by CPU memory.

Like CUDA, it raises if an operation mixes devices. It also records each host synchronization.
It runs CPU kernels and has no autocast, so it tests neither speed nor rounding.
`install_backend` patches torch irreversibly, so use it only through `pytest --device strict`.
"""

import functools
import threading
import traceback
from contextlib import contextmanager

import torch
from torch.utils import _device, backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

NAME, CPU = "strict", torch.device("cpu")
_INDEXING_OPS = {"index", "index_put", "index_put_", "_index_put_impl_"}
_DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_MPS_UNSUPPORTED_OPS = {"frexp"}
_is_emulating_mps, _syncs = False, None


@contextmanager
def emulate_mps():
    """Raise on float64, and on the operations that MPS is known to lack."""
    global _is_emulating_mps
    _is_emulating_mps = True
    try:
        yield
    finally:
        _is_emulating_mps = False


@contextmanager
def record_syncs():
    """Yield a list that collects the operation and package line of each host synchronization."""
    global _syncs
    _syncs = []
    try:
        yield _syncs
    finally:
        _syncs = None


def _record_sync(name):
    if _syncs is not None:
        package_frames = [f for f in traceback.extract_stack() if "/hooked_sae/" in f.filename]
        if package_frames:
            name += f" at {package_frames[-1].filename}:{package_frames[-1].lineno}"
        _syncs.append(name)


class StrictTensor(torch.Tensor):
    """Wraps the CPU tensor `host`, and reports a strict device."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host, device):
        if _is_emulating_mps and host.dtype == torch.float64:
            raise TypeError("MPS has no float64.")
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, host.shape, dtype=host.dtype, device=device, **layout
        )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _dispatch_op(op, args, kwargs or {})

    # torch implements the following methods outside its dispatcher.

    def __repr__(self):
        return f"{self.host} on {self.device}"

    def __format__(self, spec):
        return format(self.cpu(), spec)

    def __deepcopy__(self, memo):
        copied = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(copied) if isinstance(self, torch.nn.Parameter) else copied

    def __getitem__(self, index):
        return super().__getitem__(_convert_lists_to_tensors(index))

    def __setitem__(self, index, value):
        if not isinstance(value, torch.Tensor):
            value = torch.full((), value, dtype=self.dtype, device=self.device)
        super().__setitem__(_convert_lists_to_tensors(index), value)

    def tolist(self):
        return self.cpu().tolist()

    def new_tensor(self, data, dtype=None):
        return torch.tensor(data, dtype=dtype or self.dtype, device=self.device)


def _convert_lists_to_tensors(index):
    if isinstance(index, tuple):
        return tuple(map(_convert_lists_to_tensors, index))
    if not isinstance(index, list):
        return index
    return torch.tensor(index, dtype=None if index else torch.long)


def _check_devices_and_record_syncs(op, args, kwargs, tensors):
    name = op.overloadpacket.__name__
    if _is_emulating_mps and name in _MPS_UNSUPPORTED_OPS:
        raise NotImplementedError(f"MPS has no {name}.")
    if name == "copy_":
        is_blocking = not (args[2] if len(args) > 2 else kwargs.get("non_blocking"))
        if is_blocking and args[0].is_cpu != args[1].is_cpu:
            _record_sync(name)
        return
    if name in _INDEXING_OPS:  # Indices may be on the CPU.
        indices = [index for index in args[1] if index is not None]
        tensors = [args[0], *args[2:3], *(index for index in indices if not index.is_cpu)]
        if any(index.is_cpu or index.dtype == torch.bool for index in indices):
            _record_sync(name)
    elif _DATA_DEPENDENT_TAGS & set(op.tags) and kwargs.get("output_size") is None:
        _record_sync(name)
    # A CPU scalar is compatible with any device, unless the operation mutates it.
    mutated_tensor = args[0] if op._schema.is_mutable else None
    devices = {t.device for t in tensors if t.ndim or not t.is_cpu or t is mutated_tensor}
    if len(devices) > 1:
        raise RuntimeError(f"{op} got tensors on {' and '.join(sorted(map(str, devices)))}.")


def _map_tensors(function, value):
    if isinstance(value, list | tuple):
        return type(value)(_map_tensors(function, item) for item in value)
    return function(value) if isinstance(value, torch.Tensor) else value


@functools.cache
def _is_composite(op):
    return op.has_kernel_for_dispatch_key(_COMPOSITE)


def _dispatch_op(op, args, kwargs):
    name = op.overloadpacket.__name__
    if name == "_has_compatible_shallow_copy_type":
        return False
    if _is_composite(op):  # Inference mode dispatches these without decomposing them.
        with _FactoryMode():
            return op._op_dk(_COMPOSITE, *args, **kwargs)
    tensors = []

    def unwrap_tensor(tensor):
        tensors.append(tensor)
        return tensor.host if isinstance(tensor, StrictTensor) else tensor

    host_args = _map_tensors(unwrap_tensor, args)
    host_kwargs = {key: _map_tensors(unwrap_tensor, value) for key, value in kwargs.items()}
    _check_devices_and_record_syncs(op, args, kwargs, tensors)
    source_device = target_device = next((t.device for t in tensors if not t.is_cpu), CPU)
    if kwargs.get("device") is not None:
        target_device = torch.device(kwargs["device"])
        target_device = (
            torch.device(NAME, target_device.index or 0)
            if target_device.type == NAME
            else target_device
        )
        if (
            name == "_to_copy"
            and source_device.type != target_device.type
            and not kwargs.get("non_blocking")
        ):
            _record_sync("copy")
        host_kwargs["device"] = CPU if target_device.type == NAME else target_device
    if name == "histc":  # Only an accelerator's kernel takes integers.
        host_args = (host_args[0].float(), *host_args[1:])
    inputs_by_host_id = (
        {id(getattr(t, "host", t)): t for t in tensors} if op._schema.is_mutable else {}
    )

    def wrap_tensor(host):
        if id(host) in inputs_by_host_id:
            return inputs_by_host_id[id(host)]
        if target_device.type != NAME:
            return host
        if not torch.is_inference_mode_enabled() or host.is_inference():
            return StrictTensor(host, target_device)
        with torch.inference_mode(False):  # A view is an inference tensor only if its base is.
            return StrictTensor(host, target_device)

    return _map_tensors(wrap_tensor, op(*host_args, **host_kwargs))


class _FactoryMode(TorchDispatchMode):
    """Intercepts operations that have a strict `device` argument but no strict input tensor."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        targets_strict_device = getattr(kwargs.get("device"), "type", None) == NAME
        if types or targets_strict_device or op.overloadpacket is torch.ops.aten.to:
            return _dispatch_op(op, args, kwargs)
        return op(*args, **kwargs)


class _Backend(backend_registration._DummyBackendModule):
    def device_count(self):
        return 2

    def get_rng_state(self, device):
        return None

    def set_rng_state(self, state, device):
        pass

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]


class _Generator(torch.Generator):
    """A CPU generator, regardless of `device`."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls, CPU)


def _create_via_cpu(factory):
    def create_tensor(data, dtype=None, device=None, **options):
        if device is None or torch.device(device).type != NAME:
            return factory(data, dtype=dtype, device=device, **options)
        return factory(data, dtype=dtype, **options).to(device)

    return create_tensor


def _disable_autograd_threads(differentiate):
    """Autograd has a thread for only the first device of a backend that is written in Python."""

    def run_single_threaded(*args, **options):
        with torch.autograd.set_multithreading_enabled(False):
            return differentiate(*args, **options)

    return run_single_threaded


def _wrap_in_factory_mode(run):
    def run_thread(thread):
        with _FactoryMode():
            run(thread)

    return run_thread


def install_backend():
    global _no_autocast
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    _no_autocast = torch.library.Library("_", "IMPL")
    _no_autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    _device._device_constructors()  # `with torch.device(...)` must cache the unpatched functions.
    torch.tensor, torch.as_tensor = map(_create_via_cpu, (torch.tensor, torch.as_tensor))
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.Generator = _Generator
    torch.accelerator.empty_cache = lambda: None
    torch.autograd.grad, torch.autograd.backward = map(
        _disable_autograd_threads, (torch.autograd.grad, torch.autograd.backward)
    )
    threading.Thread.run = _wrap_in_factory_mode(threading.Thread.run)
    _FactoryMode().__enter__()
