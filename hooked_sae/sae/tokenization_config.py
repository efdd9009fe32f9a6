"""The settings that convert text to token sequences."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self


@dataclass(frozen=True, kw_only=True)
class TokenizationConfig:
    """A field that is None is unset, and is resolved from the model and the data."""

    bos: bool | None = None
    context: int | None = None
    pack: bool | None = None
    roles: tuple[str, ...] | None = None
    date: str | None = None
    """The ISO date that the chat template is given as today's, if it reads one."""

    def fill_unset(self, defaults: Self) -> Self:
        """Return this config with its unset fields taken from `defaults`."""
        return replace(defaults, **{k: v for k, v in asdict(self).items() if v is not None})

    @classmethod
    def merge_configs(cls, configs: Sequence[Self], specified: Self) -> Self:
        """Return the values common to `configs`, which may differ only in `specified` fields.

        Of several dates, the latest is used.
        """
        merged = {}
        for name, value in asdict(specified).items():
            values = {getattr(config, name) for config in configs} - {None}
            if name == "date":
                values = set(sorted(values)[-1:])
            elif len(values) > 1 and value is None:
                raise ValueError(
                    f"These SAEs were trained with different tokenization settings: {name} is "
                    f"{' and '.join(sorted(map(str, values)))}. Use them separately, or specify "
                    f"Text(..., {name}=...)."
                )
            merged[name] = values.pop() if len(values) == 1 else None
        return cls(**merged)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"roles": None if self.roles is None else list(self.roles)}

    def __str__(self) -> str:
        parts = [
            self.context and f"context {self.context}",
            {True: "BOS", False: "no BOS", None: ""}[self.bos],
            {True: "packed", False: "unpacked", None: ""}[self.pack],
            self.roles and f"roles {', '.join(self.roles)}",
            self.date and f"date {self.date}",
        ]
        return ", ".join(str(part) for part in parts if part)


UNSET_TOKENIZATION = TokenizationConfig()
