"""`hooked-sae train`."""

import os
from argparse import ArgumentParser
from dataclasses import fields
from itertools import product
from pathlib import Path

from hooked_sae.cli import config, flags, inputs
from hooked_sae.cli.flags import Arguments
from hooked_sae.sae.module import SAE
from hooked_sae.sae.tokenization_config import TokenizationConfig
from hooked_sae.training.checkpoints import RunRecord
from hooked_sae.training.data_source import ModelDataSource
from hooked_sae.training.launch import launch
from hooked_sae.training.recipe import Recipe
from hooked_sae.training.run import Run
from hooked_sae.training.run_config import SAVED_SETTINGS
from hooked_sae.training.run_directory import RunDirectory
from hooked_sae.training.settings import Settings


def add_flags(parser: ArgumentParser) -> None:
    help_text = f"a YAML file of these flags, such as a run's {config.FILENAME}; flags override it"
    parser.add_argument("--config", help=help_text)
    _add_run_flags(parser)


def _add_run_flags(parser: ArgumentParser) -> None:
    inputs.add_input_flags(parser)
    _add_recipe_flags(parser)
    flags.add_fields(parser, Settings, "run", repeatable=["eval_data"])


def _add_recipe_flags(parser: ArgumentParser) -> None:
    flags.add_fields(parser, Recipe, "recipe", repeatable=[f.name for f in fields(Recipe)])


def run_command(args: Arguments) -> None:
    args, entries = _merge_config(args)
    for required in ("tokens", "out"):
        if required not in args:
            raise ValueError(f"Pass --{required}, or put it in the config.")
    paths = dict.fromkeys(path for entry in entries for path in entry.get("start_from", []) if path)
    initial_saes = {path: SAE.load(path) for path in paths}
    recipes = [recipe for entry in entries for recipe in _expand_recipes(entry, initial_saes)]
    original_args = dict(args)
    if "eval_data" in args:
        args["eval_data"] = inputs.resolve_paths(args["eval_data"])
    settings, text = Settings(**flags.pop_fields(args, Settings)), inputs.pop_text(args)
    directory = RunDirectory(original_args["out"])
    is_new = not directory.list_checkpoints()
    if is_new:
        config.check_config_overwrite(directory.path)
    first = next(iter(initial_saes), None)
    model = inputs.load_models(args, initial_saes[first] if first else None, first)

    def write_config(record: RunRecord, planned: list[Recipe]) -> None:
        if is_new:
            content = _build_repeat_config(original_args, record, planned, initial_saes)
            config.write_config(directory.path, content)

    print_run(
        launch(ModelDataSource, model, text, recipes, settings, write_config), original_args["out"]
    )


def _merge_config(args: Arguments) -> tuple[Arguments, list[Arguments]]:
    """Merge --config with the flags. Return the run's arguments and each recipe entry's."""
    from_file: Arguments = {}
    entries: list[Arguments] = [{}]
    if "config" in args:
        path = Path(args.pop("config")).expanduser()
        content = config.load_config(path)
        raw_entries = content.pop("recipes", None) or [{}]
        if not isinstance(raw_entries, list):
            raise ValueError(f"In {path}, recipes must be a list, with a '-' before each.")
        entries = [config.parse_config(entry, _add_recipe_flags, path) for entry in raw_entries]
        from_file = config.parse_config(content, _add_run_flags, path)
    # A version in the file describes the file's model, not one that a flag selects.
    if args.keys() & {"model", "revision", "checkpoint_value"}:
        from_file.pop("revision", None)
        from_file.pop("checkpoint_value", None)
    if "base_model" in args:
        from_file.pop("base_revision", None)
    shared, overriding = flags.pop_fields(from_file, Recipe), flags.pop_fields(args, Recipe)
    entries = [_drop_nulls(shared | entry | overriding) for entry in entries]
    if overriding:  # Entries may have differed only in an overridden field, such as `hook`.
        entries = [entry for index, entry in enumerate(entries) if entry not in entries[:index]]
    return _drop_nulls(from_file) | args, entries


def _drop_nulls(args: Arguments) -> Arguments:
    return {name: value for name, value in args.items() if value is not None}


def _expand_recipes(entry: Arguments, initial_saes: dict[str, SAE]) -> list[Recipe]:
    """Return a recipe for every combination of the repeated flags."""
    if "hook" not in entry:
        raise ValueError("Pass --hook, or put it in the config.")
    choices = {name: value if isinstance(value, list) else [value] for name, value in entry.items()}
    choices["hook"] = [flags.parse_hooks(text) for text in choices["hook"]]
    if "start_from" in choices:
        choices["start_from"] = [initial_saes.get(path) for path in choices["start_from"]]
    names = [field.name for field in fields(Recipe) if field.name in choices]
    combinations = product(*(choices[name] for name in names))
    return [Recipe(**dict(zip(names, values, strict=True))) for values in combinations]


def _build_repeat_config(
    original_args: Arguments, record: RunRecord, recipes: list[Recipe], initial_saes: dict[str, SAE]
) -> Arguments:
    """Return the flags with defaults resolved, so that a later version cannot change them."""
    run_config, paths_by_sae = record.config, {sae: path for path, sae in initial_saes.items()}
    derived = {name: getattr(run_config, name) for name in SAVED_SETTINGS}
    derived |= {f.name: run_config.data.get(f.name) for f in fields(TokenizationConfig)}
    del derived["date"]  # It has no flag.
    derived["dtype"] = record.models[0]["dtype"]
    if "checkpoint_value" not in original_args:
        derived["revision"] = record.models[0]["revision"]
    for base in record.models[0].get("others", ()):
        derived["base_revision"] = base["revision"]
    entries = []
    for recipe in recipes:
        entry = {f.name: getattr(recipe, f.name) for f in fields(Recipe)}
        entry["hook"] = "+".join(hook.label for hook in recipe.reads)
        entry["start_from"] = recipe.start_from and paths_by_sae[recipe.start_from]
        entries.append({k: v for k, v in entry.items() if v is not None or k == "revival"})
    resolved = {name: value for name, value in derived.items() if value is not None}
    return original_args | resolved | {"recipes": entries}


def print_run(run: Run, out: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(run.report if len(run.saes) == 1 else run.reports)
        print(f"{run.tokens:,} tokens, epochs: {run.epochs}. Saved in {out}")
