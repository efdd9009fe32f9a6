from types import SimpleNamespace

import psutil
import pytest
import torch
import transformers

import hooked_sae as hs
from hooked_sae.models import bridge, devices
from hooked_sae.models.devices import resolve_device
from hooked_sae.ops import use_tf32_matmuls

pytestmark = pytest.mark.cpu


@pytest.fixture
def mock_devices(monkeypatch):
    """Returns a function that sets the accelerators that torch reports."""

    def set_devices(gpus=0, mps=False):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
        monkeypatch.setattr(torch.mps, "is_available", lambda: mps)
        monkeypatch.setattr(torch.mps, "device_count", lambda: int(mps))

    monkeypatch.delenv("LOCAL_RANK", raising=False)
    return set_devices


@pytest.mark.parametrize(
    ("gpus", "mps", "expected"), [(2, True, "cuda:0"), (0, True, "mps:0"), (0, False, "cpu")]
)
def test_resolve_device_prefers_cuda_then_mps(mock_devices, gpus, mps, expected):
    mock_devices(gpus, mps)
    assert resolve_device() == torch.device(expected)


def test_resolve_device_uses_local_rank(mock_devices, monkeypatch):
    mock_devices(gpus=4)
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert [resolve_device(device).index for device in (None, "cuda", "cuda:1", 2)] == [3, 3, 1, 2]
    mock_devices(gpus=1)
    assert resolve_device("cuda").index == 0


@pytest.mark.parametrize(
    ("gpus", "device", "message"),
    [
        (0, "cuda", "'cuda' is not available"),
        (0, "mps", "'mps' is not available"),
        (2, "cuda:2", "no cuda:2: the device count is 2"),
        (2, "gpu", "'gpu' is not a device"),
    ],
)
def test_load_model_raises_for_unavailable_device(mock_devices, folders, gpus, device, message):
    directory = folders["gpt2"]
    mock_devices(gpus)
    with pytest.raises(ValueError, match=message):
        hs.load_model(directory, device)


@pytest.mark.parametrize(
    ("stored", "options", "expected"),
    [
        (torch.bfloat16, {}, torch.bfloat16),
        (torch.bfloat16, {"device_map": "auto"}, torch.bfloat16),
        (torch.bfloat16, {"dtype": torch.float32}, torch.float32),
        (torch.bfloat16, {"device": "cpu"}, None),
        (torch.bfloat16, {"device_map": "cpu"}, None),
        (torch.float16, {}, None),
        (torch.float32, {}, None),
    ],
)
def test_load_model_keeps_bfloat16_only_on_accelerator(
    mock_devices, folders, tmp_path, monkeypatch, stored, options, expected
):
    """TransformerLens reads None as float32."""
    transformers.AutoConfig.from_pretrained(folders["llama"], dtype=stored).save_pretrained(
        tmp_path
    )
    mock_devices(gpus=1)
    monkeypatch.setattr(bridge, "_build_bridge", lambda *_, **kwargs: type("Arguments", (), kwargs))
    assert hs.load_model(tmp_path, **options).dtype == expected


@pytest.mark.skipif(not psutil.LINUX, reason="needs cgroups")
def test_free_host_bytes_respects_container_limit(tmp_path, monkeypatch):
    path, usage = tmp_path / "memory.max", psutil.Process().memory_info()
    monkeypatch.setattr(devices, "_CGROUP_LIMIT_FILES", [path])
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=10**9))
    path.write_text("max\n")
    assert devices.get_free_host_bytes() == 10**9
    path.write_text(f"{usage.rss - usage.shared + 10**8}\n")
    assert devices.get_free_host_bytes() == pytest.approx(10**8, rel=0.1)


@pytest.mark.parametrize("inherited", ["none", "ieee", "tf32"])
def test_tf32_block_keeps_settings_readable_and_inherited(inherited, monkeypatch):
    matmul = torch.backends.cuda.matmul
    monkeypatch.setattr(torch.backends, "fp32_precision", inherited)
    with use_tf32_matmuls(True):
        assert matmul.fp32_precision == "tf32"
        if inherited != "tf32":  # With that value, torch's getters raise outside the block too.
            assert torch.get_float32_matmul_precision() == "high" and matmul.allow_tf32
    assert matmul.fp32_precision == inherited
    torch.backends.fp32_precision = "none"
    assert (matmul.fp32_precision, torch.get_float32_matmul_precision()) == ("none", "highest")
