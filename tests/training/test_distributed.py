"""Device selection and process group setup, with CUDA and NCCL mocked."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.distributed as dist

from hooked_sae.training import distributed, launch
from hooked_sae.training.settings import Settings

pytestmark = pytest.mark.cpu


@pytest.fixture
def gpus(monkeypatch):
    """Mock four GPUs, in the process with LOCAL_RANK=2."""
    state = SimpleNamespace(current=0)

    def exchange_device(index):
        previous_index, state.current = state.current, index
        return previous_index

    monkeypatch.setenv("LOCAL_RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: state.current)
    monkeypatch.setattr(torch.cuda, "_exchange_device", exchange_device)
    monkeypatch.setattr(torch.cuda, "_maybe_exchange_device", exchange_device)
    return state


@pytest.mark.parametrize("device_name", ["cuda", None])
def test_launch_selects_local_gpu_and_restores_device(gpus, monkeypatch, device_name):
    def init_process_group(backend, device_id):
        calls.append((device_id, gpus.current))
        raise ZeroDivisionError

    calls = []
    monkeypatch.setattr(dist, "init_process_group", init_process_group)
    with pytest.raises(ZeroDivisionError):
        launch.launch(Mock(), None, [], [], Settings(tokens=1, device=device_name))
    assert calls == [(torch.device("cuda:2"), 2)]
    assert gpus.current == 0


def test_existing_nccl_group_is_reused_and_rejects_cpu(gpus, monkeypatch):
    return_values = {
        "is_initialized": True,
        "get_backend": "nccl",
        "get_rank": 2,
        "get_world_size": 4,
    }
    for name, return_value in return_values.items():
        monkeypatch.setattr(dist, name, Mock(return_value=return_value))
    monkeypatch.setattr(dist, "init_process_group", Mock(side_effect=AssertionError))
    context = distributed.DistributedContext.from_environment(torch.device("cuda:2"))
    assert (context.rank, context.world_size) == (2, 4)
    with pytest.raises(ValueError, match="NCCL, which cannot train on cpu"):
        distributed.DistributedContext.from_environment(torch.device("cpu"))
