import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest
from support import has_same_weights, make_random_sae

import hooked_sae as hs
from hooked_sae.sae.files import WRITERS

pytestmark = pytest.mark.cpu
KILLS = Path(__file__).parents[2] / "experiments" / "kills.py"


def build_sae_pair():
    """The SAEs differ in weights and config, so a mixture matches neither."""
    return make_random_sae(hs.TopK(4)), make_random_sae(hs.TopK(5), seed=1)


def find_matching_index(loaded, saes):
    (index,) = (
        index
        for index, sae in enumerate(saes)
        if has_same_weights(loaded, sae) and loaded.activation == sae.activation
    )
    return index


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("format", WRITERS)
@pytest.mark.parametrize("overwrite", [False, True])
def test_save_never_replaces_unrelated_file(format, overwrite, tmp_path):
    for index, name in enumerate([WRITERS[format].config_name, WRITERS[format].weights_name] * 2):
        (directory := tmp_path / str(index)).mkdir()
        user_content = b'{"my": "notes"}' if index < 2 else b"\xff"
        (directory / name).write_bytes(user_content)
        with pytest.raises(FileExistsError, match=f"{name} exists.*never replaced"):
            build_sae_pair()[0].save(directory, format, overwrite=overwrite)
        assert read_files(directory) == {name: user_content}


def test_save_raises_when_parent_is_file(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(NotADirectoryError, match="notes is not a directory"):
        make_random_sae().save(tmp_path / "notes" / "sae")


@pytest.mark.parametrize("name", ["sae.json", "weights.safetensors"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"{")])
def test_save_overwrites_corrupt_sae(name, damage, tmp_path):
    (sae := make_random_sae()).save(tmp_path)
    before = read_files(tmp_path)
    damage(tmp_path / name)
    sae.save(tmp_path, overwrite=True)
    assert read_files(tmp_path) == before


def test_save_respects_umask(tmp_path):
    make_random_sae().save(tmp_path)
    (tmp_path / "mine").touch()
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize("format", WRITERS)
def test_killed_save_loads_as_old_or_new_sae(format, tmp_path, monkeypatch):
    saes, loaded_indices = build_sae_pair(), []
    names = {WRITERS[format].config_name, WRITERS[format].weights_name}

    class Killed(BaseException):
        pass

    def wrap_with_kill(call):
        def call_or_raise(*args, **options):
            if next(calls) >= call_limit:  # Later calls, including cleanup, also fail.
                raise Killed
            return call(*args, **options)

        return call_or_raise

    for call_limit in count():
        directory, calls = tmp_path / str(call_limit), count()
        saes[0].save(directory, format)
        with monkeypatch.context() as patch:
            for name in ("rename", "replace", "unlink", "rmdir", "fsync"):
                patch.setattr(os, name, wrap_with_kill(getattr(os, name)))
            try:
                saes[1].save(directory, format, overwrite=True)
                break
            except Killed:
                pass
        loaded_indices.append(find_matching_index(hs.SAE.load(directory), saes))
        if names <= set(os.listdir(directory)):  # The files that another library would read.
            (copy := tmp_path / f"copy{call_limit}").mkdir()
            for name in names:
                (copy / name).write_bytes((directory / name).read_bytes())
            find_matching_index(hs.SAE.load(copy), saes)
        saes[loaded_indices[-1]].save(directory, format)
        assert set(os.listdir(directory)) == names
    assert loaded_indices == sorted(loaded_indices) and set(loaded_indices) == {0, 1}


@pytest.mark.parametrize("format", ["hooked_sae", "saelens"])
def test_load_is_consistent_during_concurrent_saves(format, tmp_path):
    saes, done = build_sae_pair(), threading.Event()
    saes[0].save(tmp_path, format)

    def save_repeatedly(sae):
        for _ in range(10):
            sae.save(tmp_path, format, overwrite=True)

    def load_until_done():
        while not done.is_set():
            find_matching_index(hs.SAE.load(tmp_path), saes)

    with ThreadPoolExecutor(3) as pool:
        reader = pool.submit(load_until_done)
        try:
            list(pool.map(save_repeatedly, saes))
        finally:
            done.set()
        reader.result()
    assert len(os.listdir(tmp_path)) == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Needs fork and SIGKILL.")
def test_sigkill_leaves_loadable_sae_and_next_save_cleans_up():
    counts = json.loads(subprocess.check_output([sys.executable, KILLS, "10"]))
    assert counts["loadable"] == counts["clean_after_next_save"] == 10
    assert counts["killed_in_mid_save"] > 0
