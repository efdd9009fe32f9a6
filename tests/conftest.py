"""Fixtures, and `pytest --device cuda`, which runs the suite on an accelerator."""

import os
from contextlib import contextmanager

import pytest
import support
import torch
from huggingface_hub.errors import LocalEntryNotFoundError

import hooked_sae as hs

OPTIONAL_PACKAGES = {
    "wandb",
    "playwright",
    "nbclient",
    "nbformat",
    "peft",
    "openai",
    "sae_lens",
    "sparsify",
}


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="device of models and test tensors")


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu: CPU-specific; skipped on any other --device")
    support.use_device(config.getoption("device"))


def pytest_collection_modifyitems(items):
    for item in items:
        support.patch_tensor_factories(item.module)
        if item.get_closest_marker("cpu") and support.DEVICE.type != "cpu":
            item.add_marker(pytest.mark.skip(reason="needs --device cpu"))


@contextmanager
def skip_if_dependency_missing():
    """Skip if an optional package is missing or a model cannot be downloaded. Never in CI."""
    try:
        yield
    except Exception as error:
        cause = None if os.environ.get("CI") else error
        while cause is not None:
            if isinstance(cause, ModuleNotFoundError) and cause.name in OPTIONAL_PACKAGES:
                pytest.skip(f"{cause.name} is not installed", allow_module_level=True)
            if isinstance(cause, LocalEntryNotFoundError) and "couldn't connect" in str(error):
                pytest.skip("needs a model that is not available offline")
            cause = cause.__cause__
        raise


class SkippableModule(pytest.Module):
    def collect(self):
        with skip_if_dependency_missing():
            return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return SkippableModule.from_parent(parent, path=module_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with skip_if_dependency_missing():
        return (yield)


pytest_runtest_setup = pytest_runtest_call


@pytest.fixture(scope="session")
def device():
    return support.DEVICE


@pytest.fixture(scope="session", autouse=True)
def one_thread():
    """Tiny models run fastest on one thread."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


class LazyFamilyDict(dict):
    """Calls `factory(family)` on the first access to each model family."""

    def __init__(self, factory):
        self.factory = factory

    def __missing__(self, family):
        return self.setdefault(family, self.factory(family))

    def get(self, family, default=None):
        return self[family] if family in support.ALL_FAMILIES else default


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """The directory of a tiny random model, by family."""
    root = tmp_path_factory.mktemp("models")
    return LazyFamilyDict(lambda family: support.save_tiny_model(family, root / family))


@pytest.fixture(scope="session")
def models(folders, device):
    return LazyFamilyDict(lambda family: hs.load_model(folders[family], device))


@pytest.fixture(scope="session")
def model(models):
    return models["gpt2"]


@pytest.fixture(scope="session")
def pair(model, tmp_path_factory, device):
    """The tiny GPT-2, and one with the same tokenizer and different weights."""
    directory = support.save_tiny_model("gpt2", tmp_path_factory.mktemp("second"), seed=1)
    return [model, hs.load_model(directory, device)]


@pytest.fixture(scope="session")
def crossed(pair, texts):
    """A finished run of a crosscoder between `pair`. Tests must not mutate it."""
    recipe = hs.Recipe(support.HOOK, 128, hs.BatchTopK(8))
    return hs.train(pair, texts, recipe, tokens=20_000, **support.FAST_SETTINGS)


@pytest.fixture(scope="session")
def pythia(device):
    """The real pythia-14m."""
    return hs.load_model("EleutherAI/pythia-14m", device)


@pytest.fixture(scope="session")
def texts():
    return support.make_corpus(300)


@pytest.fixture(scope="session")
def trained(model, texts):
    """A finished run on the tiny GPT-2. Tests must not mutate it."""
    recipe = hs.Recipe(support.HOOK, 128, hs.ReLU(l0=8))
    return hs.train(model, texts, recipe, tokens=30_000, eval_tokens=2000, progress=False)
