"""What the benchmark and the GPU check record besides their measurements."""

import json
import logging
import platform
from importlib.metadata import PackageNotFoundError, version

import torch

PACKAGES = ("torch", "triton", "transformers", "transformer-lens", "sae-lens", "eai-sparsify")


def get_version(package):
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def describe_environment(device):
    is_cuda = torch.device(device).type == "cuda"
    return {
        "machine": torch.cuda.get_device_name(device) if is_cuda else platform.machine(),
        "python": platform.python_version(),
    } | {package: get_version(package) for package in PACKAGES}


def describe_exception(error):
    """The type and message of `error` on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:500]


def collect_warnings():
    """Return a list that receives each distinct warning that the library logs from now on."""
    messages = []

    class Collector(logging.StreamHandler):
        def emit(self, record):
            super().emit(record)
            if record.getMessage() not in messages:
                messages.append(record.getMessage())

    handler = Collector()
    handler.setLevel(logging.WARNING)
    logging.getLogger("hooked_sae").addHandler(handler)
    return messages


def write_json(path, content):
    """Replace `path` atomically, so that a killed process leaves valid JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(".tmp")
    temporary_path.write_text(json.dumps(content, indent=1) + "\n")
    temporary_path.replace(path)
