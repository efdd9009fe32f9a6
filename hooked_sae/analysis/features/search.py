"""Rank latents by how well they separate example texts from the corpus."""

from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from hooked_sae.analysis.encode import iterate_pooled_groups
from hooked_sae.analysis.features.phrases import iter_phrase_peaks
from hooked_sae.analysis.features.statistics import BIN_COUNT
from hooked_sae.analysis.reader import LatentReader
from hooked_sae.analysis.texts import OrderedTexts
from hooked_sae.data import Text
from hooked_sae.io.progress import create_progress_bar

if TYPE_CHECKING:
    from hooked_sae.analysis.features.collection import Features


def iter_peaks(
    features: "Features", text: Text, progress: bool
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield groups of [texts, latents] maximum activations, with each text's unmasked length."""
    reader = LatentReader(features.models, [features.sae], transfer=True)
    texts = OrderedTexts(features.model, [features.sae], text)
    with create_progress_bar(texts.count, "text", progress) as bar:
        for group, (encoding,) in iterate_pooled_groups(reader, texts, "max", bar):
            yield encoding.latents.numpy(), group.counts


def compute_separation(features: "Features", examples: Any, progress: bool) -> pd.DataFrame:
    """Score each latent that is active on any of `examples`, and sort by descending `auc`."""
    if isinstance(examples, str | Iterator):
        examples = [examples] if isinstance(examples, str) else list(examples)
    if _are_phrases(examples, features.model.tokenizer):
        groups = iter_phrase_peaks(features, list(examples), progress)
    else:
        # Without BOS, the first token of each text would be masked.
        text = examples if isinstance(examples, Text) else Text(examples, bos=True)
        groups = iter_peaks(features, text, progress)
    auc_sums, active_counts, peak_sums = np.zeros((3, features.sae.d_sae))
    text_count = 0
    for all_peaks, lengths in groups:
        peaks = all_peaks[lengths > 0]
        auc_sums += _compute_auc(features, peaks, lengths[lengths > 0]).sum(0)
        active_counts += (peaks > 0).sum(0)
        peak_sums += peaks.sum(0)
        text_count += len(peaks)
    if text_count == 0:
        raise ValueError("examples has no text to search by. Pass a list of nonempty strings.")
    scores = pd.DataFrame({"auc": auc_sums, "covers": active_counts}) / text_count
    scores = scores.assign(peak=peak_sums / active_counts.clip(1)).rename_axis("latent")
    return scores[active_counts > 0].sort_values(["auc", "peak"], ascending=False)


def _are_phrases(examples: Any, tokenizer: Any) -> bool:
    """Return whether `examples` has only strings, and none starts with a special token."""
    is_table = isinstance(examples, Mapping | pd.DataFrame)  # These iterate over column names.
    if tokenizer is None or is_table or not isinstance(examples, Collection):
        return False
    special = tuple(t.content for t in tokenizer.added_tokens_decoder.values() if t.special)
    return all(isinstance(text, str) and not text.startswith(special) for text in examples)


def _compute_auc(
    features: "Features",
    peaks: Float[np.ndarray, "texts latents"],
    lengths: Int[np.ndarray, " texts"],
) -> Float[np.ndarray, "texts latents"]:
    """Return the probability that each peak exceeds the maximum over `lengths` random tokens.

    The histograms provide this without rereading the corpus. A tie at zero counts as one half.
    """
    histogram = features.record["histogram"].numpy()
    density = histogram.sum(1) / features.tokens
    auc = (1 - density) ** lengths[:, None] / 2
    text, latent = peaks.nonzero()
    bin_width = 2.0 ** features.record["log2_bin_width"].numpy().astype(np.float64)
    bin_position = (peaks[text, latent] / bin_width[latent]).clip(max=BIN_COUNT)
    index = bin_position.astype(np.int64).clip(max=BIN_COUNT - 1)
    tail_counts = histogram[:, ::-1].cumsum(1)[:, ::-1]
    count_above = tail_counts[latent, index] - (bin_position - index) * histogram[latent, index]
    auc[text, latent] = (1 - count_above / features.tokens) ** lengths[text]
    return auc
