"""Typed records of the model, text and run that produced an SAE. None means not recorded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from hooked_sae.sae.tokenization_config import TokenizationConfig

PROCESSING = (
    "fold_ln",
    "center_writing_weights",
    "center_unembed",
    "fold_value_biases",
    "refactor_factored_attn_matrices",
)
"""TransformerLens's weight processing steps, which leave a model's predictions unchanged."""
VERSION_KEYS = ("revision", "checkpoint_value", "checkpoint_index")
"""The arguments of `load_model` that select a version of a repository's weights."""


def check_processing(steps: Sequence[str]) -> tuple[str, ...]:
    if not isinstance(steps, list | tuple) or not all(step in PROCESSING for step in steps):
        raise ValueError(f"processing must be a list out of {list(PROCESSING)}, not {steps!r}.")
    return tuple(step for step in PROCESSING if step in steps)


@dataclass(frozen=True, kw_only=True)
class ModelRecord:
    name: str | None = None
    """None for a local model in a saved SAE: files contain no local paths."""
    revision: str | None = None
    checkpoint_value: int | None = None
    checkpoint_index: int | None = None
    dtype: str | None = None
    weights_processed: bool | None = None
    processing: tuple[str, ...] | None = None
    fingerprints: tuple[dict[str, Any], ...] = ()
    others: tuple[dict[str, Any], ...] = ()
    """For a crosscoder between models, the records of all but the last, which this describes."""

    @property
    def all_records(self) -> list["ModelRecord"]:
        return [*(read_record(ModelRecord, other) for other in self.others), self]

    @property
    def version(self) -> dict[str, Any]:
        """The keyword arguments of `load_model` that select this version of the weights."""
        return {key: value for key in VERSION_KEYS if (value := getattr(self, key)) is not None}


@dataclass(frozen=True, kw_only=True)
class TrainingRecord:
    tokens: int = 0
    planned_tokens: int = 0
    epochs: int = 1
    sparsity_weight: float | None = None
    batch_size: int | None = None
    buffer_tokens: int | None = None
    data_seed: int | None = None
    processes: int | None = None
    objective: str | None = None
    precision: str | None = None
    harvest_precision: str | None = None
    step_precision: str | None = None


@dataclass(frozen=True, kw_only=True)
class Provenance:
    model: ModelRecord = field(default_factory=ModelRecord)
    rule: TokenizationConfig = field(default_factory=TokenizationConfig)
    source: str | None = None
    """The name of the training text."""
    distinct: float | None = None
    """The fraction of the training text that remains without duplicates and near duplicates."""
    order: int | None = None
    """The number of warm starts, each of which shuffled the text in a new order."""
    training: TrainingRecord | None = None
    recipe: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    imported_from: str | None = None

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        data, training = content.get("data", {}), content.get("training")
        return cls(
            model=read_record(ModelRecord, content.get("model", {})),
            rule=read_record(TokenizationConfig, data),
            source=data.get("source"),
            distinct=data.get("distinct"),
            order=data.get("order"),
            training=None if training is None else read_record(TrainingRecord, training),
            recipe=content.get("recipe", {}),
            versions=content.get("versions", {}),
            imported_from=content.get("imported_from"),
        )

    def to_dict(self) -> dict[str, Any]:
        """Convert to an SAE's `provenance`, omitting unrecorded values."""
        text = {"source": self.source, "distinct": self.distinct, "order": self.order}
        content = {
            "imported_from": self.imported_from,
            "model": write_record(self.model),
            "data": write_record(self.rule) | {k: v for k, v in text.items() if v is not None},
            "training": self.training and write_record(self.training),
            "recipe": self.recipe,
            "versions": self.versions,
        }
        return {key: value for key, value in content.items() if value}


def read_record[R](record_class: type[R], content: Mapping[str, Any]) -> R:
    """Build a `record_class` from JSON `content`, ignoring unknown keys."""
    values = {f.name: content[f.name] for f in fields(record_class) if f.name in content}  # type: ignore[arg-type]
    return record_class(**{k: tuple(v) if isinstance(v, list) else v for k, v in values.items()})


def write_record(record: Any) -> dict[str, Any]:
    """Convert `record` to JSON, omitting fields that are None or a default empty tuple."""
    values = {f.name: (getattr(record, f.name), f.default) for f in fields(record)}
    return {
        name: list(value) if isinstance(value, tuple) else value
        for name, (value, default) in values.items()
        if value is not None and not value == default == ()
    }
