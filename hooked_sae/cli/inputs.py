"""The model, the text and the SAE that most commands take."""

from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import torch

from hooked_sae.cli import config, flags
from hooked_sae.cli.flags import Arguments
from hooked_sae.data import Text
from hooked_sae.models.bridge import Model, load_model
from hooked_sae.models.multi_model import Models
from hooked_sae.sae.module import SAE
from hooked_sae.sae.provenance import VERSION_KEYS, ModelRecord


def add_input_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--model", help="a model's name or directory; default: the SAE's")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], help="the model's")
    parser.add_argument("--revision", help="the model's")
    help_text = "the model's training step, where it has checkpoints"
    parser.add_argument("--checkpoint-value", type=flags.parse_value, help=help_text)
    help_text = "for a crosscoder between models, the one that comes before --model"
    parser.add_argument("--base-model", help=help_text)
    parser.add_argument("--base-revision", help="the base model's")
    help_text = "a file, directory, glob or data set's name; repeat it to read several"
    parser.add_argument("--data", action="append", help=help_text)
    flags.add_fields(parser, Text, "text", repeatable=["roles"])


def add_sae_flags(parser: ArgumentParser, **options: Any) -> None:
    parser.add_argument("sae", help="an SAE's directory, file or Hub repository", **options)
    add_input_flags(parser)
    parser.add_argument("--tokens", type=flags.parse_value, help="how many tokens to read")
    help_text = "use the SAE even if the model is not the one it was trained on"
    parser.add_argument("--transfer", action="store_true", help=help_text)


def pop_text(args: Arguments) -> Text:
    if "data" not in args:
        raise ValueError("Pass --data with the text to read.")
    return Text(resolve_paths(args.pop("data")), **flags.pop_fields(args, Text))


def resolve_paths(paths: list[str]) -> str | list[Path]:
    """Convert several names to `Path`, since a list of strings would be read as documents."""
    return paths[0] if len(paths) == 1 else [Path(path) for path in paths]


def load_models(args: Arguments, sae: SAE | None = None, path: str | None = None) -> Models:
    """Load one model, or `[base, model]` for a crosscoder between two. Pops their flags."""
    base = {key: args.pop(f"base_{key}") for key in ("model", "revision") if f"base_{key}" in args}
    count = len({hook.model for hook in sae.reads}) if sae else 1
    if count > 2:
        raise ValueError(f"This crosscoder is between {count} models. Use it from Python.")
    if not base and count == 1:
        return load_single_model(args, sae, path)
    base |= {"dtype": args["dtype"]} if "dtype" in args else {}
    return [load_single_model(base, sae, path, is_base=True), load_single_model(args, sae, path)]


def load_single_model(
    args: Arguments, sae: SAE | None = None, path: str | None = None, is_base: bool = False
) -> Model:
    """Load a model and pop its flags. Omitted ones default to those of `sae`, from `path`."""
    if args.keys() & {"base_model", "base_revision"}:
        raise ValueError("This command takes one model. Omit --base-model and --base-revision.")
    key = "base_model" if is_base else "model"
    record = sae.origin.model.all_records[0 if is_base else -1] if sae else ModelRecord()
    name = args.pop("model", None) or record.name or (path and _find_run_model(Path(path), key))
    if not name:
        cause = "This SAE does not name its model (files omit local paths). " if sae else ""
        raise ValueError(f"{cause}Pass --{key.replace('_', '-')}.")
    version = {key: args.pop(key) for key in VERSION_KEYS if key in args}
    return load_model(
        name,
        dtype=getattr(torch, args.pop("dtype")) if "dtype" in args else None,
        processing=(record.processing or sae.processing) if sae else (),
        **version or (record.version if name == record.name else {}),
    )


def _find_run_model(directory: Path, key: str) -> str | None:
    """Return the local model path in the config of the run that wrote `directory`, if any."""
    directory = directory.expanduser().absolute()
    # A sweep's config is in the parent directory.
    for file in (directory / config.FILENAME, directory.parent / config.FILENAME):
        if file.is_file():
            name = str(config.load_config(file).get(key))
            return name if Path(name).expanduser().is_dir() else None
    return None
