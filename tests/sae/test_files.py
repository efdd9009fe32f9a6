import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import D_MODEL, HOOK, has_same_weights, make_random_sae, randn

import hooked_sae as hs
from hooked_sae.io import serialization
from hooked_sae.io.serialization import CorruptFileError

pytestmark = pytest.mark.cpu
ACTIVATIONS = [hs.ReLU(l0=4), hs.TopK(4), hs.BatchTopK(4), hs.JumpReLU(4, 0.1), hs.Gated()]
FORMATS = ["hooked_sae", "saelens", "sparsify"]
NEW_PROCESS = """
import json, sys, time, torch
from pathlib import Path
root, start = Path(sys.argv[1]), time.process_time()
import hooked_sae as hs
hs.SAE.load(root / "0")
seconds = time.process_time() - start
x = torch.load(root / "x.pt")
torch.save({p.name: hs.SAE.load(p)(x).detach() for p in root.glob("*/")}, root / "y.pt")
print(json.dumps([seconds, list(sys.modules)]))
"""


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def edit_config(directory, **changes):
    path = directory / "sae.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_load_in_new_process_matches_without_heavy_imports(tmp_path, record_property):
    saes = [make_random_sae(activation) for activation in ACTIVATIONS]
    saes += [
        make_random_sae(normalize="layer_norm"),
        make_random_sae(target_hook="b", W_skip=randn(32, 32)),
    ]
    for index, sae in enumerate(saes):
        sae.save(tmp_path / str(index))
    torch.save(x := randn(20, D_MODEL), tmp_path / "x.pt")
    stdout = subprocess.check_output([sys.executable, "-c", NEW_PROCESS, tmp_path])
    outputs, (seconds, modules) = torch.load(tmp_path / "y.pt"), json.loads(stdout)
    assert all(torch.equal(outputs[str(index)], sae(x)) for index, sae in enumerate(saes))
    assert not {"transformer_lens", "transformers", "datasets", "pandas"} & set(modules)
    record_property("seconds_over_torch", seconds)
    assert seconds < 0.5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_save_and_load_round_trip(activation, dtype, tmp_path):
    settings = {"head": 2, "subtract_b_dec": False, "provenance": {"note": "猫"}}
    sae = make_random_sae(activation, dtype=dtype, **settings)
    sae.save(tmp_path)
    loaded = hs.SAE.load(str(tmp_path))
    assert has_same_weights(loaded, sae) and loaded.get_config() == sae.get_config()
    assert {tensor.dtype for tensor in loaded.parameters()} == {dtype}


def test_load_reads_run_directory_and_checkpoints(model, texts, tmp_path):
    options = {"eval_tokens": 256, "eval_every": 0, "progress": False, "save_every": 512}
    run = hs.train(model, texts, hs.Recipe(HOOK, 64), tokens=1024, out=tmp_path, **options)
    saved = [hs.SAE.load(path.parent) for path in sorted(tmp_path.rglob("learner.safetensors"))]
    assert has_same_weights(saved[-1], run.sae) and not has_same_weights(saved[0], run.sae)
    assert has_same_weights(hs.SAE.load(tmp_path), run.sae)
    assert has_same_weights(hs.SAE.load(tmp_path / "weights.safetensors"), run.sae)


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.write_bytes(path.read_bytes()[:-9] + bytes(9)),
        Path.unlink,
    ],
)
def test_load_raises_on_corrupt_weights(damage, tmp_path):
    make_random_sae().save(tmp_path)
    damage(tmp_path / "weights.safetensors")
    with pytest.raises(
        CorruptFileError, match=r"weights\.safetensors is missing, truncated or altered"
    ):
        hs.SAE.load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format_version": 3}, "version 3.*Upgrade"),
        ({"format_version": None}, "no format_version"),
        ({"activation": {"kind": "os.system"}}, "Unknown activation 'os.system'"),
        ({"activation": {}}, "missing or wrong fields"),
    ],
)
def test_load_raises_on_invalid_config(changes, cause, tmp_path):
    make_random_sae().save(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=cause):
        hs.SAE.load(tmp_path)


@pytest.mark.parametrize("format", FORMATS)
def test_save_raises_without_overwrite(format, tmp_path):
    sae = make_random_sae(hs.TopK(4))
    sae.save(tmp_path, format)
    sae.save(tmp_path, format)
    before = read_files(tmp_path)
    for other in [make_random_sae(hs.TopK(4), seed=1), sae.replace(activation=hs.TopK(5))]:
        with pytest.raises(FileExistsError, match="overwrite=True"):
            other.save(tmp_path, format)
    for other_format in set(FORMATS) - {format}:
        with pytest.raises(FileExistsError, match="new directory"):
            sae.save(tmp_path, other_format)
    assert read_files(tmp_path) == before
    other.save(tmp_path, format, overwrite=True)
    assert hs.SAE.load(tmp_path).activation == hs.TopK(5)


@pytest.mark.parametrize("format", FORMATS)
def test_failed_save_preserves_existing_sae(format, tmp_path, monkeypatch):
    sae = make_random_sae(hs.TopK(4))
    sae.save(tmp_path, format)
    before = read_files(tmp_path)
    for value in (torch.nan, -torch.inf):
        with pytest.raises(ValueError, match="b_dec holds NaN or infinity"):
            sae.replace(b_dec=torch.full([D_MODEL], value)).save(tmp_path, format, overwrite=True)

    def raise_disk_full(tensors, path):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(serialization, "save_file", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        sae.save(tmp_path, format, overwrite=True)
    assert read_files(tmp_path) == before


def test_save_and_load_raise_on_invalid_arguments(tmp_path):
    with pytest.raises(ValueError, match="hooked_sae, saelens, sparsify"):
        make_random_sae().save(tmp_path, "pickle")
    with pytest.raises(ValueError, match="plain JSON"):
        make_random_sae(provenance={"loss": float("nan")}).save(tmp_path)
    make_random_sae().save(tmp_path / "layer_0")
    with pytest.raises(FileNotFoundError, match="name its subfolder: there are layer_0"):
        hs.SAE.load(tmp_path)
    with pytest.raises(FileNotFoundError, match="No SAE at"):
        hs.SAE.load(tmp_path / "absent")
    with pytest.raises(ValueError, match="scale= does not apply"):
        hs.SAE.load(tmp_path, "layer_0", scale=2)
    with pytest.raises(ValueError, match="revision is for Hub"):
        hs.SAE.load(tmp_path, "layer_0", revision="main")
    with pytest.raises(TypeError, match="hok"):
        hs.SAE.load(tmp_path, "layer_0", hok=HOOK)


class TouchOnUnpickle:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", ["ae.pt", "params.npz"])
def test_loading_never_runs_code(name, tmp_path):
    path, content = tmp_path / name, {"W_enc": TouchOnUnpickle(tmp_path / "ran")}
    torch.save(content, path) if name == "ae.pt" else np.savez(path, **content)
    with pytest.raises(CorruptFileError, match="never loaded"):
        hs.SAE.load(tmp_path, hook=HOOK)
    assert not (tmp_path / "ran").exists()
    for broken in (path.read_bytes()[:99], b"", b"version https://git-lfs"):
        path.write_bytes(broken)
        with pytest.raises(CorruptFileError, match=name):
            hs.SAE.load(tmp_path, hook=HOOK)


def test_v0_1_0_files_load_and_can_be_overwritten(tmp_path):
    released = Path(__file__).parents[1] / "fixtures" / "v0.1.0"
    directory = shutil.copytree(released / "finished", tmp_path / "run")
    expected = torch.tensor(json.loads((released / "expected.json").read_text())["latents"])
    for path in (directory, *directory.glob("checkpoints/*")):
        torch.testing.assert_close(hs.SAE.load(path).encode(randn(2, 16)), expected)
    hs.SAE.load(directory).save(directory)
    make_random_sae().save(directory, overwrite=True)
    assert has_same_weights(hs.SAE.load(directory), make_random_sae())


def test_load_saes_reads_sweep_in_numeric_order(tmp_path):
    for index in (10, 0, 2):
        make_random_sae(hs.TopK(index + 1)).save(tmp_path / str(index))
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "config.yaml").write_text("unrelated: !custom tag")
    assert [sae.activation.k for sae in hs.load_saes(tmp_path)] == [1, 3, 11]
    assert [sae.activation.k for sae in hs.load_saes(tmp_path, "2")] == [3]
    for name in ("checkpoints", "absent"):
        with pytest.raises(FileNotFoundError, match="No SAE at"):
            hs.load_saes(tmp_path / name)


@pytest.mark.parametrize("name", ["mine.safetensors", "layer_0.safetensors", "ae.pt"])
def test_load_explains_unknown_layout(tmp_path, name):
    tensors = make_random_sae().tensors() | {"gain": randn(3)}
    write = torch.save if name == "ae.pt" else lambda t, path: serialization.write_tensors(path, t)
    write({key: tensor.detach() for key, tensor in tensors.items()}, tmp_path / name)
    with pytest.raises(ValueError, match=r"unknown layout.*SAE\.from_weights"):
        hs.SAE.load(tmp_path / name)
