"""Hook names as recipes and files store them. `models.sites` resolves them to a `Site`."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from hooked_sae.io.sanitize import escape_unprintable


class Hook(NamedTuple):
    name: str
    head: int | None = None
    model: int | None = None
    """The model's index in a list of models."""

    @property
    def label(self) -> str:
        """The name, prefixed by the model index if set: "1:blocks.6.hook_resid_post"."""
        return self.name if self.model is None else f"{self.model}:{self.name}"

    def __str__(self) -> str:
        return escape_unprintable(self.label) + ("" if self.head is None else f" head {self.head}")


def parse_hooks(
    argument_name: str, labels: str | Sequence[str], head: int | None = None
) -> tuple[Hook, ...]:
    label_list: Sequence[Any] = labels if isinstance(labels, list | tuple) else [labels]
    if not label_list or not all(isinstance(label, str) for label in label_list):
        raise TypeError(
            f"{argument_name} must be like 'blocks.6.hook_resid_pre', or a list of them, "
            f"not {labels!r}."
        )
    if len(set(label_list)) < len(label_list):
        raise ValueError(f"{argument_name} names a site twice: {labels!r}.")
    hooks = tuple(_parse_hook(label, head) for label in label_list)
    if len({hook.model is None for hook in hooks}) > 1:
        raise ValueError(f"In {labels!r}, put a model's index before every hook, or before none.")
    return hooks


def _parse_hook(label: str, head: int | None) -> Hook:
    match = re.fullmatch(r"(\d+):(.*)", label)
    return Hook(match[2], head, int(match[1])) if match else Hook(label, head)


def format_hooks(hooks: Sequence[Hook]) -> str | list[str]:
    """The inverse of `parse_hooks`."""
    return hooks[0].label if len(hooks) == 1 else [hook.label for hook in hooks]


def expand_to_models(hooks: Sequence[Hook], model_count: int) -> list[Hook]:
    return [hook._replace(model=index) for index in range(model_count) for hook in hooks]
