"""Several models that receive the same tokens, for a crosscoder between them."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import TypeAlias

import torch

from hooked_sae.models.bridge import Model, check_model, get_model_device, isolate_hooks
from hooked_sae.models.extractor import ActivationExtractor, Tokens
from hooked_sae.models.sites import (
    Activations,
    Site,
    capture_sites,
    get_hook_points,
    group_by_model,
)

Models: TypeAlias = Model | Sequence[Model]
_SAMPLE_TEXT = "Two  spaces,\n\ttabs, 12345 and café 猫."


def as_models(models: Models) -> list[Model]:
    model_list = list(models) if isinstance(models, list | tuple) else [models]
    if not model_list:
        raise ValueError("The list of models is empty.")
    for model in model_list:
        check_model(model)
    return model_list


def get_last_model(models: Models) -> Model:
    """Return the model that tokenizes. Of a base and a tuned model, it has the chat template."""
    return as_models(models)[-1]


def check_same_tokens(models: Sequence[Model]) -> None:
    *others, last = models
    for other in others:
        if cause := _compare_tokenizers(other, last):
            raise ValueError(
                f"{other.cfg.model_name} and {last.cfg.model_name} cannot receive the same tokens: "
                f"their tokenizers disagree ({cause}). Use models that share a tokenizer."
            )


def _compare_tokenizers(a: Model, b: Model) -> str | None:
    """Special tokens may differ in name, as a chat model's often do, if both models embed them."""
    vocab_size = b.cfg.d_vocab if b.tokenizer is None else len(b.tokenizer)
    if a.cfg.d_vocab < min(vocab_size, b.cfg.d_vocab):
        return f"the first embeds {a.cfg.d_vocab:,} tokens, and the second uses {vocab_size:,}"
    if a.tokenizer is None or b.tokenizer is None:
        return None if a.tokenizer is b.tokenizer else "only one has a tokenizer"
    first, second = a.tokenizer.get_vocab(), b.tokenizer.get_vocab()
    added = {*a.tokenizer.get_added_vocab(), *b.tokenizer.get_added_vocab()}
    if differing := {token for token, _ in first.items() ^ second.items()} - added:
        token = min(differing)
        return f"{token!r} has the id {first.get(token)} and {second.get(token)}"
    ids = [model.tokenizer.encode(_SAMPLE_TEXT, add_special_tokens=False) for model in (a, b)]
    return None if ids[0] == ids[1] else "they split the same text differently"


def capture_prompt(model: Model, tokens: Tokens, sites: Sequence[Site]) -> dict[Site, Activations]:
    """Capture `sites` for one prompt, which does not justify an `ActivationExtractor`."""
    activations: dict[Site, Activations] = {}
    for owner, group in group_by_model(model, sites).items():
        forward = partial(owner, tokens.to(get_model_device(owner)), use_cache=False)
        with isolate_hooks(owner):
            activations |= capture_sites(get_hook_points(owner), forward, group)
    return activations


def build_extractor(model: Model, sites: Sequence[Site], sample: Tokens) -> ActivationExtractor:
    """Return an extractor for `model` that also reads those `sites` that are in other models."""
    is_single = group_by_model(model, sites).keys() == {model}
    return (ActivationExtractor if is_single else MultiModelExtractor)(model, sites, sample)


class MultiModelExtractor(ActivationExtractor):
    """Edits only `model`, and moves the other models' activations to its device."""

    def __init__(self, model: Model, sites: Sequence[Site], sample: Tokens) -> None:
        groups = group_by_model(model, sites)
        self.others = [
            ActivationExtractor(m, group, sample) for m, group in groups.items() if m is not model
        ]
        super().__init__(model, groups[model], sample)
        self.sites, self._full_sample = list(dict.fromkeys(sites)), sample

    def choose_precision(self, precision: str) -> None:
        """Cast all models or none: rounding in only one would appear as a model difference."""
        extractors = [self, *self.others]
        for extractor in extractors:
            ActivationExtractor.choose_precision(extractor, precision)
        if len({extractor.dtype for extractor in extractors}) > 1:
            MultiModelExtractor.__init__(self, self.model, self.sites, self._full_sample)
            for extractor in (self, *self.others):
                ActivationExtractor.choose_precision(extractor, "float32")
            self.dtype = reduce(torch.promote_types, [x.dtype for x in self.others], self.dtype)

    def configure_compilation(self, planned_flops: float, batch_shape: tuple[int, int]) -> None:
        super().configure_compilation(planned_flops, batch_shape)
        for other in self.others:
            other.configure_compilation(planned_flops, batch_shape)

    def read_activations(
        self, tokens: Tokens, sites: Sequence[Site] | None = None
    ) -> dict[Site, Activations]:
        groups = group_by_model(self.model, sites or self.sites)
        activations = (
            super().read_activations(tokens, groups[self.model]) if self.model in groups else {}
        )
        for other in self.others:
            if other.model in groups:
                outputs = other.read_activations(tokens, groups[other.model])
                activations |= {site: x.to(self.device) for site, x in outputs.items()}
        return activations
