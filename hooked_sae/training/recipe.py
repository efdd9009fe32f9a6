"""One SAE to train, and the defaults that follow from `start_from` and the run's length."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from itertools import pairwise
from typing import Any

from hooked_sae.io import serialization
from hooked_sae.sae.activations import DEFAULT_L0, Activation, BatchTopK
from hooked_sae.sae.hook import Hook, expand_to_models, format_hooks, parse_hooks
from hooked_sae.sae.module import SAE
from hooked_sae.sae.options import Option, ValidatedConfig, check_number, define_option
from hooked_sae.training.revival import GhostGrads, Revival
from hooked_sae.training.settings import round_to_power_of_two

DEFAULT_ACTIVATION: Activation = BatchTopK(DEFAULT_L0)
_MAX_ANNEAL, _ANNEALING_FRACTION = 2.5, 0.3
"""A new BatchTopK starts at up to this multiple of k, and is at k after this fraction of a run."""
_MIN_WARM_START_ANGLE = 0.004
"""The `lr * sqrt(d_out)` at which a trained SAE keeps improving and preserves its latents."""


@dataclass(frozen=True)
class Recipe(ValidatedConfig):
    """One SAE to train. Unset fields follow `start_from`, the model and the run's length.

    Args:
        hook: The hook name to read. `*` expands to every layer, and a list makes a crosscoder.
        d_sae: The number of latents.
        activation: The activation function. By default that of `start_from`, or `BatchTopK(32)`.
        revival: How dead latents are revived. None disables revival.
        lr: Adam's peak learning rate for the decoder. Those of other parameters scale with it.
        dead_after: The number of tokens without activating after which a latent is dead.
        seed: The seed of the initial weights.
        start_from: An SAE to warm-start from. It is copied, and must not have `normalize`.
        head: The attention head to read, for `hook_z`.
        target_hook: The hook name to predict, which makes a transcoder.
        skip: Whether a transcoder has a linear path from its input to its output.
        matryoshka: Increasing sizes of latent prefixes that must also reconstruct the target.
        anneal: The multiple of the target L0 at which the run starts.
        dead_lr: Replaces `lr` for each latent that has died during the run.

    Raises:
        TypeError: A field has the wrong type.
        ValueError: A field is out of range, or conflicts with another.
    """

    hook: str | Sequence[str] = field(
        metadata={"help": "such as blocks.6.hook_resid_pre; * is every layer; a+b is a crosscoder"}
    )
    d_sae: int | None = define_option("the number of latents")
    activation: Activation | None = define_option("such as 'TopK(32)' or 'ReLU(l0=32)'")
    revival: Revival | None = define_option(
        "'GhostGrads()', 'AuxK()', 'Resample()' or None", GhostGrads()
    )
    lr: float | None = define_option("Adam's peak learning rate for the decoder")
    dead_after: int | None = define_option("tokens without activating after which a latent is dead")
    seed: int = define_option("seeds the initial weights", 0)
    start_from: SAE | None = define_option("an SAE to warm-start from")
    head: int | None = define_option("one head of hook_z")
    target_hook: str | None = define_option("makes a transcoder that predicts this hook")
    _: KW_ONLY
    skip: bool = define_option("gives a transcoder a linear path from input to output", False)
    matryoshka: tuple[int, ...] | None = define_option(
        "prefixes of the latents that must reconstruct too"
    )
    anneal: float | None = define_option("the multiple of the target L0 at which the run starts")
    dead_lr: float | None = define_option(
        "replaces lr for each latent that has died during the run"
    )

    def __post_init__(self) -> None:
        self._check_numbers("d_sae", "dead_after", whole=True)
        self._check_numbers("seed", "head", whole=True, zero=True)
        self._check_numbers("lr", "anneal", "dead_lr")
        for name, expected_type, example in [
            ("activation", Activation | None, "TopK(32)"),
            ("revival", Revival | None, "GhostGrads()"),
            ("start_from", SAE | None, "SAE.load(path)"),
            ("target_hook", str | None, "'blocks.6.hook_mlp_out'"),
            ("matryoshka", tuple | list | None, "(256, 1024)"),
        ]:
            if not isinstance(getattr(self, name), expected_type):
                raise TypeError(f"{name} must be like {example}, not {getattr(self, name)!r}.")
        hook = format_hooks(self.reads)
        object.__setattr__(self, "hook", hook if isinstance(hook, str) else tuple(hook))
        if len(self.reads) > 1 and self.target_hook is not None:
            raise ValueError("A crosscoder reconstructs its inputs, so it takes no target_hook.")
        if self.matryoshka is not None:
            prefixes = tuple(check_number("Each prefix", n, whole=True) for n in self.matryoshka)
            object.__setattr__(self, "matryoshka", prefixes)
        if self.skip and self.target_hook is None and self.start_from is None:
            raise ValueError("skip=True requires target_hook: an SAE would copy its input.")
        if self.start_from is not None and self.start_from.normalize:
            raise ValueError(
                f"start_from has normalize={self.start_from.normalize!r}, which training does not "
                "support. The SAE can be evaluated and analysed; to train, omit start_from."
            )

    @property
    def reads(self) -> tuple[Hook, ...]:
        return parse_hooks("hook", self.hook, self.head)

    @property
    def writes(self) -> tuple[Hook, ...]:
        return parse_hooks("target_hook", self.target_hook) if self.target_hook else self.reads

    def expand_hooks(self, layer_count: int, model_count: int) -> list["Recipe"]:
        """Expand `*` to one recipe per layer, and a hook that names no model to every model."""
        hooks = self.reads
        if model_count > 1 and hooks[0].model is None:
            hooks = tuple(expand_to_models(hooks, model_count))
        has_wildcard = any("*" in hook.name for hook in (*hooks, *self.writes))
        return [
            replace(
                self,
                hook=[hook.label.replace("*", str(layer)) for hook in hooks],
                target_hook=self.target_hook and self.target_hook.replace("*", str(layer)),
            )
            for layer in range(layer_count if has_wildcard else 1)
        ]

    def inherit_defaults(self) -> "Recipe":
        """Fill in unset fields from `start_from`, or else from the constant defaults."""
        if (sae := self.start_from) is None:
            activation = apply_default_l0(self.activation or DEFAULT_ACTIVATION, DEFAULT_L0)
            return replace(self, activation=activation, matryoshka=self.matryoshka or ())
        activation = self.activation or _clear_fixed_penalty(sae.activation)
        if self.d_sae not in (None, sae.d_sae):
            raise ValueError(f"d_sae is {self.d_sae}, but start_from has {sae.d_sae} latents.")
        if activation.extras(1).keys() != set(sae.extras):
            raise ValueError(f"A {sae.activation} SAE cannot be warm-started as {activation}.")
        saved_prefixes = sae.origin.recipe.get("matryoshka") or ()
        return replace(
            self,
            activation=activation,
            d_sae=sae.d_sae,
            head=sae.head if self.head is None else self.head,
            target_hook=self.target_hook or sae.target_hook,
            skip=self.skip or sae.W_skip is not None,
            matryoshka=saved_prefixes if self.matryoshka is None else self.matryoshka,
        )

    def resolve_defaults(
        self,
        d_in: int,
        d_out: int,
        tokens: int,
        batch_size: int,
        reuse: int = 1,
        finetuning: bool = False,
    ) -> "Recipe":
        """Return the recipe with every default derived from the dimensions and the run's length."""
        recipe = self.inherit_defaults()
        activation, prefixes, sae = recipe.activation, recipe.matryoshka or (), recipe.start_from
        assert activation
        l0 = activation.target_l0 or DEFAULT_L0
        min_d_sae = max(2 * d_in, math.ceil(8 * l0))
        d_sae = recipe.d_sae or round_to_power_of_two(
            tokens / 256, min_d_sae, max(32 * d_in, min_d_sae)
        )
        if (activation.target_l0 or 0) > d_sae:
            raise ValueError(f"{activation} requests more active latents than d_sae={d_sae}.")
        if recipe.anneal not in (None, 1) and not activation.target_l0:
            raise ValueError(f"anneal needs an activation with a k or an l0, not {activation}.")
        if any(a >= b for a, b in pairwise(prefixes)) or any(size > d_sae for size in prefixes):
            raise ValueError(f"matryoshka must be increasing sizes up to d_sae={d_sae}.")
        if sae and (sae.d_in, sae.d_out) != (d_in, d_out):
            raise ValueError(
                f"start_from maps {sae.d_in} to {sae.d_out} dimensions, not {d_in} to {d_out}."
            )
        # Adam rotates a unit row by about lr * sqrt(d) per step. Long runs need smaller angles,
        # and large batches allow larger ones.
        step_count = tokens * reuse / batch_size
        angle = 0.1 * min(1, (2000 / step_count) ** 0.4 * math.sqrt(max(1, batch_size / 1024)))
        # A dead latent has nothing to preserve, so a revival trains it like a new one.
        dead_lr = angle / math.sqrt(d_out) if sae and recipe.revival and not recipe.lr else None
        if sae:
            new_fraction = 0 if finetuning else tokens / (tokens + _count_trained_tokens(sae))
            angle = max(angle * new_fraction**2, _MIN_WARM_START_ANGLE) / reuse
        # Long enough for a latent with 5% of the mean density to activate, and within the run.
        dead_after = min(max(tokens // 40, round(20 * d_sae / l0)), tokens // 4, 10**7)
        # An initial L0 above a third of the dimensions gives a worse dictionary.
        is_annealed = sae is None and type(activation) is BatchTopK
        anneal = min(max(d_out / (3 * l0), 1), _MAX_ANNEAL) if is_annealed else 1
        return replace(
            recipe,
            anneal=recipe.anneal or anneal,
            d_sae=d_sae,
            lr=recipe.lr or angle / math.sqrt(d_out),
            dead_lr=recipe.dead_lr or dead_lr,
            dead_after=recipe.dead_after or max(dead_after, 1),
        )

    def get_annealed_activation(self, progress: float) -> Activation:
        """Return the annealed activation after the fraction `progress` of the run."""
        assert self.activation and self.anneal and self.d_sae
        remaining = 1 - progress / _ANNEALING_FRACTION
        if self.anneal == 1 or remaining <= 0:
            return self.activation
        name = "l0" if hasattr(self.activation, "l0") else "k"
        target = round(getattr(self.activation, name) * (1 + (self.anneal - 1) * remaining))
        return replace(self.activation, **{name: min(max(target, 1), self.d_sae)})

    def to_dict(self) -> dict[str, Any]:
        return {f.name: _serialize_value(getattr(self, f.name)) for f in fields(self)}

    def __repr__(self) -> str:
        values = [(f, getattr(self, f.name)) for f in fields(self)[1:]]
        arguments = "".join(f", {f.name}={value}" for f, value in values if value != f.default)
        return f"Recipe({self.hook!r}{arguments})"


def is_target_unset(activation: Activation) -> bool:
    """Return whether `activation` has a penalty with neither a coefficient nor a target L0."""
    return activation.penalised and activation.target_l0 is None and activation.fixed_weight is None


def apply_default_l0(activation: Activation, l0: float) -> Activation:
    return replace(activation, l0=l0) if is_target_unset(activation) else activation  # type: ignore[call-arg]


def _clear_fixed_penalty(activation: Activation) -> Activation:
    """A fixed penalty does not preserve L0, so a warm start controls it where possible."""
    if {"l0", "l1"} <= {f.name for f in fields(activation)}:
        return replace(activation, l1=None)  # type: ignore[call-arg]
    return activation


def _count_trained_tokens(sae: SAE) -> float:
    """An SAE of unknown or mixed history counts as fully trained."""
    origin = sae.origin
    if origin.training is None or origin.recipe.get("start_from"):
        return math.inf
    return origin.training.tokens or math.inf


def _serialize_value(value: Any) -> Any:
    if isinstance(value, SAE):
        digest = serialization.hash_tensors(value.tensors())
        return {"digest": digest, "training": value.provenance.get("training")}
    if isinstance(value, Option):
        return value.to_dict()
    return list(value) if isinstance(value, tuple) else value
