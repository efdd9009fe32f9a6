"""The collected statistics and examples of one latent, and the effects of its decoder row."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from hooked_sae.analysis.crosscoder_sources import CrosscoderSource
from hooked_sae.analysis.features.statistics import NO_TOKEN, TOKENS_BEFORE
from hooked_sae.analysis.interventions.ablation import Ablation, measure_ablation
from hooked_sae.analysis.pages import card
from hooked_sae.analysis.tokens import format_token
from hooked_sae.io.sanitize import escape_unprintable

if TYPE_CHECKING:
    from hooked_sae.analysis.features.collection import Features


@dataclass(frozen=True, repr=False)
class Example:
    """An activation in its context window, which ends at masked tokens such as BOS and EOS."""

    row: int
    position: int
    tokens: list[int]
    pieces: list[str]
    """Each token's text. A multi-token character is in its first token; the others are ""."""
    activations: list[float]
    index: int
    """Index of the target token in `tokens`, `pieces` and `activations`."""

    @property
    def activation(self) -> float:
        return self.activations[self.index]

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    def get_spans(self) -> tuple[list[tuple[str, float]], int]:
        """Return (text, maximum activation) spans that split no character, and the target index."""
        if all(self.pieces):
            return list(zip(self.pieces, self.activations, strict=True)), self.index
        spans: list[tuple[str, float]] = []
        for index, (piece, value) in enumerate(zip(self.pieces, self.activations, strict=True)):
            if piece or not spans:
                spans.append((piece, value))
            spans[-1] = (spans[-1][0], max(spans[-1][1], value))
            if index == self.index:
                target_index = len(spans) - 1
        return spans, target_index

    def __repr__(self) -> str:
        spans, target_index = self.get_spans()
        texts = [text for text, _ in spans]
        texts[target_index] = f"[[{texts[target_index]}]]"
        return f"{self.activation:.3g}  {escape_unprintable(''.join(texts))}"


@dataclass(frozen=True)
class SourceEffects:
    """A crosscoder latent's decoder norm and direct logit effects at one site."""

    site: str
    norm: float
    promoted: list[tuple[str, float]]
    suppressed: list[tuple[str, float]]


@dataclass(frozen=True)
class Effects:
    promoted: list[tuple[str, float]]
    suppressed: list[tuple[str, float]]
    neighbours: list[tuple[int, float]]
    sources: tuple[SourceEffects, ...] = ()
    """Only for a crosscoder, whose `promoted` and `suppressed` are those of the last source."""


@dataclass(frozen=True)
class ModelLabel:
    """A language model's name for a latent, with its scores.

    Args:
        name: Empty if the reply could not be parsed.
        detection: Balanced accuracy at identifying, from `name`, the texts that activate it.
        fuzzing: Balanced accuracy at identifying the tokens that activate it.
        texts: Number of texts in each of the two tasks.
        replies: Number of replies received.
        unparsed: Number of replies that could not be parsed.
    """

    name: str = ""
    detection: float | None = None
    fuzzing: float | None = None
    texts: int = 0
    replies: int = 0
    unparsed: int = 0


class Feature:
    """One latent of a `Features`, displayed as a card in a notebook.

    It is active on `firings` tokens, a fraction `density` of all, with a maximum of `max`.
    """

    def __init__(self, features: "Features", index: int) -> None:
        self.features, self.index = features, index
        self.firings = int(self._get_field("histogram").sum())
        self.density = self.firings / features.tokens
        self.max = float(self._get_field("maximum"))

    def _get_field(self, name: str) -> np.ndarray:
        return self.features.record[name].numpy()[self.index]

    @property
    def label(self) -> str:
        """The user's label, or else the language model's with the suffix "(model-labelled)"."""
        model_label = self.model_label
        return self.user_label or (f"{model_label.name} (model-labelled)" if model_label else "")

    @property
    def user_label(self) -> str:
        return str(self.features.labels.get(self.index, ""))

    @property
    def model_label(self) -> ModelLabel | None:
        label = self.features.model_labels.get(self.index)
        return label if label and label.name else None

    @cached_property
    def top(self) -> list[Example]:
        """The largest activations, at most one per sequence."""
        return self._build_examples("top")

    @cached_property
    def quantiles(self) -> list[tuple[float, Example]]:
        """A uniform sample of the nonzero activations, descending, with estimated quantiles."""
        examples, (counts, edges) = self._build_examples("sampled"), self.histogram
        cdf = np.append(0, counts.cumsum()) / max(self.firings, 1)
        activations = [example.activation for example in examples]
        quantiles = np.interp(activations, edges.clip(max=self.max), cdf)
        return list(zip(quantiles.tolist(), examples, strict=True))

    @property
    def examples(self) -> list[Example]:
        """The top examples, followed by the sampled ones."""
        return [*self.top, *(example for _, example in self.quantiles)]

    @cached_property
    def histogram(self) -> tuple[np.ndarray, np.ndarray]:
        """The counts and bin edges of the nonzero activations, as from `numpy.histogram`."""
        counts = np.trim_zeros(self._get_field("histogram"), "b").copy()
        return counts, np.arange(len(counts) + 1) * 2.0 ** int(self._get_field("log2_bin_width"))

    def _build_examples(self, example_set: str) -> list[Example]:
        names = ("key", "place", "tokens", "values")
        columns = [self._get_field(f"{example_set}.{name}").tolist() for name in names]
        examples = []
        for key, corpus_offset, tokens, values in zip(*columns, strict=True):
            if key > 0:
                index = [*reversed(tokens[:TOKENS_BEFORE]), NO_TOKEN].index(NO_TOKEN)
                end = [*tokens, NO_TOKEN].index(NO_TOKEN, TOKENS_BEFORE)
                span = slice(TOKENS_BEFORE - index, end)
                row, position = divmod(corpus_offset, self.features.context)
                pieces = self.features.vocabulary.decode_pieces(tokens[span])
                examples.append(Example(row, position, tokens[span], pieces, values[span], index))
        return sorted(examples, key=lambda e: (-e.activation, e.row, e.position))

    @property
    def fires_on(self) -> list[str]:
        """The target tokens of the top examples, most frequent first."""
        order = (-self._get_field("top.key")).argsort(kind="stable")
        counts = Counter(self._get_field("top.tokens")[order, TOKENS_BEFORE].tolist())
        return [
            self.features.vocabulary.get_label(t) for t, _ in counts.most_common() if t != NO_TOKEN
        ]

    @cached_property
    def effects(self) -> Effects:
        """`promoted`, `suppressed`, `neighbours`, and a crosscoder's per-source `sources`."""
        return self.features.compute_decoder_effects([self.index])[0]

    @property
    def promoted(self) -> list[tuple[str, float]]:
        """The tokens whose logits the latent increases most, directly through the final norm."""
        return self.effects.promoted

    @property
    def suppressed(self) -> list[tuple[str, float]]:
        """The tokens whose logits the latent decreases most, directly through the final norm."""
        return self.effects.suppressed

    @property
    def neighbours(self) -> list[tuple[int, float]]:
        """The nearest latents, with the cosine similarity of their decoder rows."""
        return self.effects.neighbours

    def ablation(self, data: Any, *, tokens: int = 20_000, source: int = -1) -> Ablation:
        """Measure the cross-entropy increase without this latent, retaining the SAE's error term.

        Args:
            data: The corpus, in any form that `train` accepts.
            tokens: Maximum number of tokens to read.
            source: For a crosscoder, the index of the source in which to ablate the latent.

        Returns:
            The increase per token (`delta_ce`) and per nonzero activation (`per_firing`).
        """
        features = self.features
        model, sae, placement = CrosscoderSource.from_index(
            features.model, features.sae, features.placement, source
        )
        return measure_ablation(model, sae, placement, self.index, data, tokens)

    def __repr__(self) -> str:
        title = f"Latent {self.index}" + (
            f" ({escape_unprintable(self.label)})" if self.label else ""
        )
        if not self.firings:
            return f"{title}: never fired on {self.features.tokens:,} tokens"
        density = card.format_percent(self.density)
        lines = [f"{title}: fires on {density} of tokens, max {self.max:.3g}"]
        if self.promoted:
            lines.append("promotes " + " ".join(format_token(token) for token, _ in self.promoted))
        return "\n  ".join([*lines, *map(repr, self.top[:5])])

    def _repr_html_(self) -> str:
        body = card.render_card(self, self.effects, lambda i: card.render_summary(self.features[i]))
        return f"<style>{card.read_asset('card.css')}</style>{body}"
