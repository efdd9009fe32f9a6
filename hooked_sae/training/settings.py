"""The settings that all SAEs of a run share, and their defaults."""

import math
from dataclasses import dataclass, field, fields
from os import PathLike
from typing import Any, Self

import torch

from hooked_sae.models.devices import resolve_device
from hooked_sae.models.extractor import check_precision
from hooked_sae.sae.options import ValidatedConfig, check_number, define_option


def round_to_power_of_two(value: float, low: int, high: int) -> int:
    return min(max(2 ** round(math.log2(max(value, 1))), low), high)


def get_default_reuse(model_weight_count: int, encoder_weight_count: int) -> int:
    """Return the `reuse` that gives the best SAE per unit of time, from the matmul costs.

    For r <= 4, r passes are worth about r^(3/4) times the tokens and cost extraction + r * step.
    The optimum is r = 3 * extraction / step.
    """
    return min(max(round(3 * model_weight_count / encoder_weight_count), 1), 4)


@dataclass(frozen=True, kw_only=True)
class Settings(ValidatedConfig):
    """The keyword arguments of `train` and `finetune`, documented in `train`."""

    tokens: int = field(metadata={"help": "how many distinct activations to train on"})
    reuse: int | None = define_option("how many times each activation is trained on")
    batch_size: int | None = define_option("tokens per step, over all processes")
    precision: str = define_option("auto, bfloat16 or float32", "auto")
    out: str | PathLike[str] | None = define_option("a directory for checkpoints and results")
    save_every: int | None = define_option("tokens between checkpoints; 0 for only the last")
    wandb: str | None = define_option("a wandb project to log to")
    eval_data: Any = define_option("text for the report, instead of a held-out part of the data")
    eval_tokens: int | None = define_option("tokens to report on")
    eval_every: int | None = define_option("tokens between evaluations in the history; 0 for none")
    buffer_gb: float = define_option("the shuffle buffer's memory budget", 2.0)
    buffer_tokens: int | None = define_option("the shuffle buffer's size, instead of the budget")
    micro_batch: int | None = define_option("tokens per chunk in the dense parts of a step")
    data_seed: int = define_option("seeds the order of the data", 0)
    device: str | torch.device | None = define_option(
        "for the SAEs and the buffer; by default the model's"
    )
    transfer: bool = define_option("allows start_from with an SAE of another model or hook", False)
    progress: bool = define_option("shows a progress bar", True)

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokens", check_number("tokens", self.tokens, whole=True))
        self._check_numbers("batch_size", "eval_tokens", "buffer_tokens", "micro_batch", whole=True)
        self._check_numbers("reuse", whole=True)
        self._check_numbers("save_every", "eval_every", "data_seed", whole=True, zero=True)
        self._check_numbers("buffer_gb")
        check_precision(self.precision)
        if self.device is not None:
            resolve_device(self.device)
        if self.save_every and self.out is None:
            raise ValueError("save_every requires an output directory: pass out=.")
        if not isinstance(self.wandb, str | None):
            raise TypeError(f"wandb must be a project name, not {self.wandb!r}.")

    @classmethod
    def from_options(cls, **options: Any) -> Self:
        names = [field.name for field in fields(cls)]
        if unknown := sorted(options.keys() - set(names)):
            raise TypeError(
                f"Unknown options {unknown}. A run takes {', '.join(names)}; an option of one "
                "SAE goes in its Recipe, and an option of the data in Text."
            )
        return cls(**options)

    def resolve_batch_size(self, world_size: int, reuse: int, default: int | None = None) -> int:
        """Return the batch size. It and the step count grow as the square root of `tokens`.

        A step of under 512 tokens spends most of its time in Adam. So up to that size, a higher
        `reuse` gives larger batches rather than more steps.
        """
        if self.batch_size is None:
            base_size = math.sqrt(self.tokens) / 1.6
            ideal_size = max(base_size, min(base_size * reuse, 512))
            size = default or round_to_power_of_two(ideal_size, 128, 4096)
            return -(-min(size, self.buffer_tokens or size) // world_size) * world_size
        if self.batch_size % world_size:
            raise ValueError(
                f"batch_size={self.batch_size} must be divisible among {world_size} processes."
            )
        return self.batch_size

    @property
    def held_out_tokens(self) -> int:
        return self.eval_tokens or min(max(self.tokens // 20, 2**14), 2**20)

    @property
    def ce_tokens(self) -> int:
        """CE costs about ten times as much per token as training, so the default is small."""
        return self.eval_tokens or max(self.held_out_tokens // 8, 2**13)

    @property
    def quick_tokens(self) -> int:
        """Per evaluation in the history. By default at most 1% of the run's tokens."""
        quarter = math.ceil(self.ce_tokens / 4)
        return quarter if self.eval_tokens else min(quarter, math.ceil(self.tokens / 100))
