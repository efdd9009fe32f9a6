"""Device selection, and the host's free memory."""

import os
from pathlib import Path

import psutil
import torch

_CGROUP_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def get_free_host_bytes() -> int:
    """Return the memory that this process can still allocate, within ulimit and its container."""
    process, free = psutil.Process(), [psutil.virtual_memory().available]
    if psutil.LINUX:
        usage = process.memory_info()
        for resource, used in ((psutil.RLIMIT_AS, usage.vms), (psutil.RLIMIT_DATA, usage.data)):
            if (limit := process.rlimit(resource)[0]) != psutil.RLIM_INFINITY:
                free.append(limit - used)
        for path in map(Path, _CGROUP_LIMIT_FILES):
            if os.access(path, os.R_OK) and (text := path.read_text("ascii").strip()).isdigit():
                free.append(int(text) - (usage.rss - usage.shared))
    return max(0, min(free))


def resolve_device(device: str | int | torch.device | None = None) -> torch.device:
    """Return `device` validated and with an index. The default is CUDA, then MPS, then the CPU.

    Under torchrun, "cuda" without an index is the GPU of `LOCAL_RANK`.
    """
    if device is None:
        has_mps = torch.backends.mps.is_available()
        device = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    try:
        parsed = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(
            f'{device!r} is not a device. Use "cpu", "cuda", "cuda:1" or "mps".'
        ) from None
    if parsed.type == "cpu":
        return torch.device("cpu")
    backend = getattr(torch, parsed.type, None)
    if backend is None or not backend.is_available():
        raise ValueError(
            f"The device {str(parsed)!r} is not available: this machine has none, or this build of "
            f"torch ({torch.__version__}) cannot use it. Omit device to select one automatically."
        )
    index = parsed.index
    if index is None and parsed.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
        if backend.device_count() == 1:  # Some launchers expose one GPU per process.
            index = 0
    if (index or 0) >= (count := backend.device_count()):
        raise ValueError(f"There is no {parsed.type}:{index}: the device count is {count}.")
    return torch.device(parsed.type, index or 0)
