"""The resolved configuration of a run.

On resume, an omitted value is the saved one, and a specified value must match it. A value equal
to a default other than None, such as `seed=0`, may be either. It counts as specified if the call
that started the run specified that field, so that it never resumes a run with another value.
"""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from hooked_sae.data import Text
from hooked_sae.data.shuffle_buffer import compute_buffer_size
from hooked_sae.sae.options import Option
from hooked_sae.training.recipe import Recipe
from hooked_sae.training.settings import Settings, get_default_reuse

if TYPE_CHECKING:
    from hooked_sae.training.checkpoints import Checkpoint
    from hooked_sae.training.data_source import DataSource

Json = dict[str, Any]
_IDENTITY_FIELDS = ("hook", "head", "target_hook", "start_from")
"""Recipe fields that say which SAE is trained. They are never filled in from a checkpoint."""


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Everything that determines a run's weights. A new field needs a checkpoint migration."""

    planned_tokens: int
    batch_size: int
    buffer_tokens: int
    """Per process. The KL objective has no buffer."""
    data_seed: int
    processes: int
    objective: str
    precision: str
    harvest_precision: str
    reuse: int
    data: Json
    """The tokenization settings and a digest of the content, so that the data may move."""
    recipes: tuple[Recipe, ...]

    @property
    def step_count(self) -> int:
        return self.planned_tokens // self.batch_size * self.reuse

    def count_tokens(self, step: int) -> int:
        """Return the distinct tokens after `step` steps. Each use counts as `1 / reuse`."""
        return step * self.batch_size // self.reuse

    def to_dict(self) -> Json:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return normalize_json(values | {"recipes": self._recipe_dicts})

    @cached_property
    def _recipe_dicts(self) -> list[Json]:
        """Cached, because it hashes the weights of `start_from`."""
        return [recipe.to_dict() for recipe in self.recipes]


SAVED_SETTINGS = sorted({f.name for f in fields(RunConfig)} & {f.name for f in fields(Settings)})
"""The settings that a checkpoint stores."""


def resolve_config(
    source: "DataSource", recipes: Sequence[Recipe], settings: Settings, objective: str
) -> RunConfig:
    """Derive every value that is still unset from the data, the model and the run's length."""
    world_size = source.shard.world_size

    def get_batch_size(reuse: int) -> int:
        if objective != "kl":
            return settings.resolve_batch_size(world_size, reuse)
        unit = world_size * source.description["context"]  # KL needs complete sequences.
        return max(1, settings.resolve_batch_size(world_size, reuse, default=512) // unit) * unit

    def resolve_recipes(reuse: int) -> tuple[Recipe, ...]:
        schedule = (settings.tokens, get_batch_size(reuse), reuse, objective == "kl")
        pairs = zip(recipes, source.site_mappings, strict=True)
        return tuple(
            recipe.resolve_defaults(sites.d_in, sites.d_out, *schedule) for recipe, sites in pairs
        )

    pairs = zip(resolve_recipes(1), source.site_mappings, strict=True)
    encoder_weight_count = sum((recipe.d_sae or 0) * sites.d_in for recipe, sites in pairs)
    reuse = settings.reuse or get_default_reuse(source.model_weight_count, encoder_weight_count)
    batch_size = get_batch_size(reuse)
    planned_tokens = math.ceil(settings.tokens / batch_size) * batch_size
    buffer_tokens = 0
    if objective != "kl":
        limits = settings.buffer_gb, settings.buffer_tokens
        buffer_tokens = compute_buffer_size(source.stream, batch_size // world_size, *limits)
    return RunConfig(
        planned_tokens=planned_tokens,
        batch_size=batch_size,
        buffer_tokens=min(buffer_tokens, planned_tokens // world_size),
        data_seed=settings.data_seed,
        processes=world_size,
        objective=objective,
        precision=settings.precision,
        harvest_precision=str(source.stream.dtype).removeprefix("torch."),
        reuse=reuse,
        data={k: v for k, v in source.description.items() if k != "source"} | source.digests,
        recipes=resolve_recipes(reuse),
    )


def list_specified_fields(data: Any, recipes: Sequence[Recipe], settings: Settings) -> list[str]:
    """Return the path of each value that is not its default, such as `recipes.0.seed`."""

    def iter_paths(options: Any, prefix: str) -> Iterator[str]:
        for field in fields(options):
            if (value := getattr(options, field.name)) != field.default:
                yield prefix + field.name
                if isinstance(value, Option):
                    yield from iter_paths(value, f"{prefix}{field.name}.")

    defaults = {field.name: field.default for field in fields(settings)}
    paths = [name for name in SAVED_SETTINGS if getattr(settings, name) != defaults[name]]
    if isinstance(data, Text):
        paths += iter_paths(data.tokenization, "data.")
    for index, recipe in enumerate(recipes):
        paths += iter_paths(recipe, f"recipes.{index}.")
    return paths


def fill_omitted_values(
    checkpoint: "Checkpoint", recipes: Sequence[Recipe], settings: Settings
) -> tuple[list[Recipe], Settings]:
    """Return `recipes` and `settings` with each omitted value taken from `checkpoint`."""

    def fill_options(options: Any, saved: Json, prefix: str) -> Any:
        changes = {}
        for field in fields(options):
            name, path, value = field.name, prefix + field.name, getattr(options, field.name)
            if name not in saved or (isinstance(options, Recipe) and name in _IDENTITY_FIELDS):
                continue
            kind = saved[name].get("kind") if isinstance(saved[name], dict) else None
            is_unambiguous = field.default is None or path not in checkpoint.specified_fields
            if value == field.default and is_unambiguous:
                changes[name] = Option.from_dict(saved[name]) if kind else saved[name]
            elif kind == type(value).__name__:
                with suppress(ValueError):  # Conflicting values are reported as a difference.
                    changes[name] = fill_options(value, saved[name], f"{path}.")
        return replace(options, **changes)

    config = checkpoint.config
    if len(recipes) == len(config["recipes"]):
        recipes = [
            fill_options(recipe, config["recipes"][index], f"recipes.{index}.")
            for index, recipe in enumerate(recipes)
        ]
    saved_settings = config | {"buffer_tokens": config["buffer_tokens"] or None}
    return list(recipes), fill_options(settings, saved_settings, "")


def list_differences(saved: Any, current: Any, path: str = "") -> list[str]:
    """Describe each value of the JSON `saved` that differs in `current`."""
    if isinstance(saved, list) and isinstance(current, list) and len(saved) == len(current):
        saved, current = dict(enumerate(saved)), dict(enumerate(current))
    if isinstance(saved, dict) and isinstance(current, dict):
        return [
            difference
            for key, value in saved.items()
            for difference in list_differences(value, current.get(key), f"{path}.{key}".lstrip("."))
        ]
    return [] if saved == current else [f"{path} was {saved!r:.200} and is {current!r:.200}"]


def normalize_json(value: Any) -> Any:
    """Return `value` as it would be read back from a file, so that the two can be compared."""
    return json.loads(json.dumps(value))
