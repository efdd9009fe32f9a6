"""Checks the package's import graph, including relative, function-level and dynamic imports."""

import ast
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import hooked_sae

LAYERS = ["ops", "io", "sae", "models", "data", "evaluation", "training", "analysis", "cli"]
ROOT = "hooked_sae"


def build_import_graph(package_directory):
    """Map each module to its imports. A public name resolves to the module that defines it."""
    files = {
        ".".join((ROOT, *path.relative_to(package_directory).with_suffix("").parts)): path
        for path in [*package_directory.rglob("*.py"), *package_directory.glob("__init__.pyi")]
    }
    modules = {name.removesuffix(".__init__") for name in files}
    imports_by_module = {
        name.removesuffix(".__init__"): set(iter_imports(path, name.rpartition(".")[0]))
        for name, path in files.items()
    }
    public_names = {
        f"{ROOT}.{name.rpartition('.')[2]}": name for name in imports_by_module.pop(ROOT, ())
    }

    def resolve_module(name):
        name = name if name in modules else public_names.get(name, name)
        while name not in modules and "." in name:
            name = name.rpartition(".")[0]
        return name

    return {
        module: {resolve_module(name) for name in names if name != f"{ROOT}.__version__"} - {module}
        for module, names in imports_by_module.items()
    }


def iter_imports(path, package):
    tree = ast.parse(path.read_text("utf-8"))
    # Imports under TYPE_CHECKING are never executed.
    tree.body = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING")]
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                parent = resolve_name("." * level + (module or ""), package)
                yield from (f"{parent}.{alias.name}" for alias in names)
            case ast.Call(
                ast.Name("import_module" | "__import__") | ast.Attribute(attr="import_module"),
                [ast.Constant(name), *_],
            ):
                yield resolve_name(name, package)


def find_layer_violations(graph):
    def is_allowed(module, target):
        module_layer, target_layer = (f"{name}.".split(".")[1] for name in (module, target))
        if target == ROOT:  # The root package exports names from every layer.
            return module_layer == LAYERS[-1]
        if module_layer not in LAYERS or (module_layer, target_layer) == ("analysis", "training"):
            return False
        return target_layer in LAYERS[: LAYERS.index(module_layer) + 1]

    return sorted(
        (module, target)
        for module, targets in graph.items()
        for target in targets
        if target.split(".")[0] == ROOT and not is_allowed(module, target)
    )


@pytest.fixture(scope="module")
def graph():
    return build_import_graph(Path(hooked_sae.__file__).parent)


def test_layers_import_only_lower_layers(graph):
    assert find_layer_violations(graph) == []


def test_import_graph_is_acyclic(graph):
    assert set(TopologicalSorter(graph).static_order()) >= set(graph)


def test_only_bridge_imports_transformer_lens(graph):
    importers = [module for module, targets in graph.items() if "transformer_lens" in targets]
    assert importers == ["hooked_sae.models.bridge"]


@pytest.mark.parametrize(
    "line",
    [
        "import hooked_sae.models.high as high",
        "from hooked_sae.models import high",
        "from hooked_sae.models.high import High",
        "from hooked_sae import High",
        "from ..models import high",
        "def f():\n    from ..models.high import High",
        "importlib.import_module('hooked_sae.models.high')",
    ],
)
def test_import_graph_detects_every_import_form(line, tmp_path):
    for name, text in {
        "__init__.pyi": "from .models.high import High as High",
        "sae/low.py": line,
        "models/high.py": "from hooked_sae.sae import low",
    }.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    graph = build_import_graph(tmp_path)
    assert find_layer_violations(graph) == [("hooked_sae.sae.low", "hooked_sae.models.high")]
    with pytest.raises(CycleError):
        TopologicalSorter(graph).prepare()
