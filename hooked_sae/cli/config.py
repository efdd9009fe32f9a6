"""Config files: YAML whose keys are the flags of `train`."""

from argparse import SUPPRESS, ArgumentError, ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from hooked_sae.cli.flags import Arguments
from hooked_sae.io import atomic_io
from hooked_sae.io.yaml_io import read_yaml
from hooked_sae.sae.options import Option

FILENAME = "repeat.yaml"
_HEADER = f"# Written by hooked_sae. Repeat this run with: hooked-sae train --config {FILENAME}\n"


class _Scalar(str):
    """A scalar as typed, such as 1.10. The `repr` is of its YAML value, for use inside literals."""

    value: Any

    def __repr__(self) -> str:
        return repr(self.value)


class _ConfigLoader(yaml.SafeLoader):
    """Rejects duplicate keys, and leaves the interpretation of each scalar to its flag."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if node.tag.endswith(":timestamp"):
            return str(node.value)
        value = super().construct_object(node, deep)
        if not isinstance(value, int | float):
            return value
        scalar = _Scalar(node.value)
        scalar.value = value
        return scalar

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        keys = [str(key.value).replace("-", "_") for key, _ in node.value]
        if repeated := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"{repeated[0]} is a duplicate key. Use a list of values.")
        return super().construct_mapping(node, deep)


def load_config(path: Path) -> dict[str, Any]:
    content = read_yaml(path, _ConfigLoader)
    if not isinstance(content, dict):
        raise ValueError(f"{path} must contain lines such as 'tokens: 5M', one for each flag.")
    return content


def parse_config(
    content: Any, add_flags: Callable[[ArgumentParser], None], path: Path
) -> Arguments:
    """Parse `content` with the flags' parser, so that a file and a command line are equivalent.

    A null becomes None, the default of every flag except `revival`.
    """
    if not isinstance(content, dict):
        raise ValueError(f"In {path}, expected keys with values, not {content!r:.60}.")
    parser = ArgumentParser(
        argument_default=SUPPRESS, allow_abbrev=False, add_help=False, exit_on_error=False
    )
    add_flags(parser)
    args: Arguments = {}
    for key, value in content.items():
        name = str(key).replace("-", "_")
        is_repeated = isinstance(value, list)
        if is_repeated and name == "matryoshka":  # One value is itself a list.
            is_repeated = any(isinstance(item, list) for item in value)
        for item in value if is_repeated else [value]:
            try:
                parsed = _parse_item(parser, name, item)
            except ArgumentError as error:
                raise ValueError(f"In {path}, {error}") from error
            if not parsed:
                raise ValueError(f"In {path}, '{key}: {value}' is not a setting. See train --help.")
            ((field, result),) = parsed.items()  # `no_bos` sets the field `bos`.
            if item is None and field != "revival":
                result = [None] if is_repeated and isinstance(result, list) else None
            if field in args and not (isinstance(result, list) and is_repeated):
                raise ValueError(f"In {path}, {key} takes one value, not a list.")
            args[field] = args[field] + result if field in args else result
    return args


def _parse_item(parser: ArgumentParser, name: str, item: Any) -> Arguments:
    """Parse one occurrence of the flag `name`. The result is empty if there is no such flag."""
    flag = name.replace("_", "-")
    argument = f"--{flag}={item}"
    is_switch = not parser.parse_known_args([f"--no-{flag}"])[1]
    if is_switch and isinstance(value := getattr(item, "value", item), bool | None):
        argument = f"--{flag}" if value else f"--no-{flag}"
    try:
        return vars(parser.parse_known_args([argument])[0])
    except ArgumentError:
        if item is None:  # The flag exists, but "None" is not among its choices.
            return {name: None}
        raise


def check_config_overwrite(directory: Path) -> None:
    path = directory / FILENAME
    atomic_io.check_overwrite(
        [path], "a run", ours=lambda: path.read_text(encoding="utf-8").startswith(_HEADER)
    )


def write_config(directory: Path, args: Arguments) -> None:
    with atomic_io.replace_file(directory / FILENAME) as temporary:
        text = yaml.safe_dump(_to_yaml(args), sort_keys=False, allow_unicode=True)
        temporary.write_text(_HEADER + text, encoding="utf-8")


def _to_yaml(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _to_yaml(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_yaml(item) for item in value]
    return repr(value) if isinstance(value, Option) else value
