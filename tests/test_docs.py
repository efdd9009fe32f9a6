"""Runs each page's examples on pythia-14m with few tokens, and checks the reference."""

import inspect
import json
import re
import shlex
from collections import defaultdict
from operator import attrgetter
from pathlib import Path

import pytest
import support

import hooked_sae as hs
import hooked_sae.training.recipe  # Registers the options before a test copies the registry.
from hooked_sae.cli import main
from hooked_sae.sae.options import Option

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SIZE_REDUCTIONS = {
    r'gpt2(?=["\s])': "EleutherAI/pythia-14m",
    r"blocks\.[4-9]": "blocks.2",
    r"(?<=\btokens=)[\d_]+|(?<=--tokens )\S+": "4000",
    r"\b(4096|6144|8192|12288|16384)\b": "1024",
}


def iter_examples(page, language):
    for block in re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S):
        for pattern, replacement in SIZE_REDUCTIONS.items():
            block = re.sub(pattern, replacement, block)
        yield block


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Option, "_known", dict(Option._known))
    for seed, name in enumerate(["corpus.jsonl", "held-out.jsonl"]):
        rows = ({"text": text} for text in support.make_corpus(100 if seed == 0 else 15, seed))
        Path(name).write_text("\n".join(map(json.dumps, rows)))
    namespace = {"__name__": __name__}
    for block in iter_examples(page, "python"):
        exec(compile(block, str(page), "exec"), namespace)
    for block in iter_examples(page, "sh"):
        for command in re.findall(r"^hooked-sae (.*)", block.replace("\\\n", ""), re.M):
            assert main(shlex.split(command)) == 0
    text = page.read_text("utf-8")
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def test_reference_lists_public_names_and_readme_lists_pages():
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    assert [name for name in hs.__all__ if not re.search(rf"`{name}\b", reference)] == []
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_custom_activation_example_is_one_short_class():
    block = next(iter_examples(ROOT / "docs" / "extending.md", "python"))
    assert len(re.findall(r"^class ", block, re.M)) == 1
    assert len(block.splitlines()) < 40


def iter_reference_rows():
    """Yield the first header cell of each table in the reference with each of its rows' cells."""
    reference = (ROOT / "docs" / "reference.md").read_text("utf-8")
    for table in re.findall(r"(?:^\|.*\n)+", reference, re.M):
        header, _, *rows = (line.split("|")[1:-1] for line in table.splitlines())
        for cells in rows:
            yield header[0].strip(), cells


def iter_signature_parameters(cells):
    """Yield (qualified name, parameter) for the signatures in one table row.

    A name that is not in `hs.__all__` is a member of the class last named in the row.
    """
    class_name = None
    for code in re.findall(r"`([^`]+)`", "".join(cells)):
        name, _, parameters = code.partition("(")
        prefix, dot, member = name.partition(".")
        prefix = {"sae": "SAE", "features": "Features"}.get(prefix, prefix)
        if prefix in hs.__all__:
            class_name = prefix
            name = "SAE.forward" if name == "sae" else prefix + dot + member
        else:
            name = f"{class_name}.{name}"
        without_nested = re.sub(r"\([^()]*\)", "", parameters)
        for parameter in re.findall(r"(?:^|, )\**(\w+)", without_nested):
            yield name, parameter


def iter_reference_parameters():
    """Yield (qualified name, parameter) for each parameter, field and setting in the reference."""
    table_owners = {"`Recipe` field": "Recipe", "Setting": "train"}
    for header, cells in iter_reference_rows():
        if header == "Name":
            yield from iter_signature_parameters(cells)
        else:
            yield from ((table_owners[header], name) for name in re.findall(r"`(\w+)`", cells[0]))


def get_documented_parameters(qualified_name):
    """Return the names under `Args:` in its docstring, or for a class also in `__init__`'s."""
    target = attrgetter(qualified_name)(hs)
    documented = set()
    for member in [target, target.__init__] if inspect.isclass(target) else [target]:
        docstring = (inspect.getdoc(member) or "") + "\n"
        for section in re.findall(r"^Args:\n((?: .*\n|\n)*)", docstring, re.M):
            for names in re.findall(r"^ +(\**\w+(?:, \w+)*)(?: \(.*?\))?:", section, re.M):
                documented.update(re.findall(r"\w+", names))
    return documented


def test_reference_parser_finds_signatures_fields_and_settings():
    assert set(iter_reference_parameters()) >= {
        ("load_model", "options"),
        ("probe", "folds"),
        ("SAE.forward", "x"),
        ("SAE.decode", "f"),
        ("Features.search", "top"),
        ("Graph.check", "on"),
        ("Recipe", "dead_after"),
        ("train", "save_every"),
    }


def test_docstrings_document_every_reference_parameter():
    missing = defaultdict(list)
    for name, parameter in iter_reference_parameters():
        if parameter not in get_documented_parameters(name):
            missing[name].append(parameter)
    lines = [f"hs.{name}: {', '.join(parameters)}" for name, parameters in missing.items()]
    if lines:
        pytest.fail("In docs/reference.md but not under `Args:`:\n" + "\n".join(lines))
