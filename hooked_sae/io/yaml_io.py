"""Reading YAML without code execution or unbounded expansion of aliases."""

from pathlib import Path
from typing import Any

import yaml

_MAX_NODES, _MAX_CHARACTERS = 100_000, 10_000_000


def read_yaml(path: Path, loader_class: type[yaml.SafeLoader] = yaml.SafeLoader) -> Any:
    try:
        content = path.read_bytes()
        _check_expanded_size(yaml.compose(content, loader_class))
        return yaml.load(content, loader_class)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(f"{path} is not a valid YAML config: {error}") from error


def _check_expanded_size(root: yaml.Node | None) -> None:
    """Count each node once per alias, as merge keys and `str` would expand it."""
    pending, node_count, character_count = [root], 1, 0
    while pending:
        match pending.pop():
            case yaml.MappingNode(value=pairs):
                children = [child for pair in pairs for child in pair]
            case yaml.SequenceNode(value=children):
                pass
            case node:
                children, character_count = [], character_count + len(node.value if node else "")
        pending += children
        node_count += len(children)
        if node_count > _MAX_NODES or character_count > _MAX_CHARACTERS:
            raise yaml.YAMLError(
                f"it expands to over {_MAX_NODES:,} values or {_MAX_CHARACTERS:,} characters. "
                "Remove its nested or recursive aliases."
            )
