"""`Features`: collect, search, label and save the statistics and examples of every latent."""

import operator
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hooked_sae.analysis.comparison.diff import get_exclusive_latents
from hooked_sae.analysis.crosscoder_sources import build_source_weights
from hooked_sae.analysis.encode import encode_document_group, validate_latent_indices
from hooked_sae.analysis.features import statistics, storage
from hooked_sae.analysis.features.feature import Effects, Feature, ModelLabel, SourceEffects
from hooked_sae.analysis.features.sample import SAMPLE_TOKENS, evaluate_sample
from hooked_sae.analysis.features.search import compute_separation
from hooked_sae.analysis.features.statistics import EXAMPLE_SETS, TOKENS_BEFORE, StatisticsCollector
from hooked_sae.analysis.features.weights import DecoderProjector
from hooked_sae.analysis.labels import persistence
from hooked_sae.analysis.labels.naming import Labeller, LanguageModel, build_label_table
from hooked_sae.analysis.pages.dashboard import check_dashboard_path, write_dashboard
from hooked_sae.analysis.reader import LatentReader
from hooked_sae.analysis.texts import DocumentGroup
from hooked_sae.analysis.tokens import (
    Prompt,
    Vocabulary,
    format_token,
    is_one_prompt,
    resolve_token_id,
    tokenize_prompt,
)
from hooked_sae.data import RaggedSequences, open_loader_for_saes
from hooked_sae.evaluation.report import Report
from hooked_sae.io.progress import create_progress_bar
from hooked_sae.io.sanitize import escape_unprintable
from hooked_sae.models.bridge import get_model_device
from hooked_sae.models.fingerprint import resolve_sites
from hooked_sae.models.multi_model import Models, get_last_model
from hooked_sae.models.sites import SiteMapping
from hooked_sae.models.splice import as_sae_list, copy_sae_to_device
from hooked_sae.sae.module import SAE
from hooked_sae.sae.options import check_number

_DEFAULT_TOKENS, _DEFAULT_EXAMPLES = 200_000, 8
_SAVE_INTERVAL_SECONDS = 60


class Features:
    """Examples and statistics of every latent, collected in one pass and in constant memory.

    `features[index]` is a `Feature`. Entries that you add to `labels` (latent index to text) are
    displayed, searched and saved.

    Args:
        model: The model, or the list of models of a crosscoder.
        sae: The SAE. For a list, the result is a list of `Features` from the same pass.
        data: The corpus, in any form that `train` accepts.
        tokens: Maximum number of tokens to read.
        examples: Number of top examples, and of sampled examples, to store per latent.
        transfer: Allow a model other than the one that the SAE was trained on.
        progress: Show a progress bar.

    Raises:
        MemoryError: If `examples` per latent would not fit in memory.
        ValueError: If `sae` does not match `model`, or `data` has no usable tokens.
    """

    record: dict[str, Tensor]
    tokens: int
    context: int
    sample: RaggedSequences | None
    saved_sample: RaggedSequences | None

    def __new__(cls, model: Any = None, sae: Any = None, *arguments: Any, **options: Any) -> Any:
        if not isinstance(sae, list | tuple):
            return super().__new__(cls)
        instances = [object.__new__(cls) for _ in sae]
        _collect_into(instances, model, as_sae_list(sae), *arguments, **options)
        return instances

    def __init__(
        self,
        model: Models,
        sae: SAE | Sequence[SAE],
        data: Any,
        *,
        tokens: int = _DEFAULT_TOKENS,
        examples: int = _DEFAULT_EXAMPLES,
        transfer: bool = False,
        progress: bool = True,
    ) -> None:
        options: dict[str, Any] = {"tokens": tokens, "examples": examples, "transfer": transfer}
        _collect_into([self], model, as_sae_list(sae), data, **options, progress=progress)

    def _attach_model(self, model: Models, sae: SAE, placement: SiteMapping) -> None:
        self.models, self.sae, self.placement = model, sae, placement
        self.model = get_last_model(model)
        self.vocabulary = Vocabulary(self.model)
        self.labels: dict[int, str] = {}
        self.model_labels: dict[int, ModelLabel] = {}
        self._projectors: tuple[DecoderProjector, list[DecoderProjector]] | None = None

    def compute_decoder_effects(self, latents: list[int]) -> list[Effects]:
        """Compute the direct logit effects and nearest neighbours of each of `latents`."""

        def decode_tokens(ranking: list[tuple[int, float]]) -> list[tuple[str, float]]:
            return [(self.vocabulary.get_label(token), value) for token, value in ranking]

        full_projector, projectors = self._projectors or self._build_projectors()
        indices = torch.tensor(latents)
        decoders = self.sae.W_dec.detach()[latents].split(list(self.sae.widths), 1)
        by_source = [
            [
                SourceEffects(str(hook), norm, decode_tokens(promoted), decode_tokens(suppressed))
                for norm, promoted, suppressed in zip(
                    decoder.norm(dim=1).tolist(), *projector.rank_logits(indices), strict=True
                )
            ]
            for hook, decoder, projector in zip(self.sae.writes, decoders, projectors, strict=True)
        ]
        return [
            Effects(last.promoted, last.suppressed, neighbours, (*others, last) if others else ())
            for neighbours, *others, last in zip(
                full_projector.find_neighbours(indices), *by_source, strict=True
            )
        ]

    @torch.no_grad()
    def _build_projectors(self) -> tuple[DecoderProjector, list[DecoderProjector]]:
        """Return a projector for the full decoder rows, and one for each source's slice."""
        sae = copy_sae_to_device(self.sae, get_model_device(self.model))
        by_source = build_source_weights(self.model, sae, self.placement)
        if len(by_source) == 1:
            return by_source[0], by_source
        return DecoderProjector(self.model, sae, self.placement.writes[-1]), by_source

    def __len__(self) -> int:
        return self.sae.d_sae

    def __getitem__(self, latent: int) -> Feature:
        index = operator.index(latent)
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no latent {index}: the range is 0 to {len(self) - 1}.")
        return Feature(self, index % len(self))

    def __iter__(self) -> Iterator[Feature]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        dead_count = int((self.record["maximum"] == 0).sum())
        return (
            f"Features({escape_unprintable(self.sae.site)}, {len(self):,} latents "
            f"on {self.tokens:,} "
            f"tokens, {dead_count:,} never fired)"
        )

    def table(self, latents: Sequence[int] | None = None) -> pd.DataFrame:
        """Tabulate the statistics, with one row per latent.

        Args:
            latents: Indices to include. The default is all.

        Returns:
            Columns `density`, `max`, `mean` (of the nonzero activations), `fires_on` (the tokens
            of the top examples) and `label`.
        """
        totals = self.record["total"].numpy()
        columns = ["latent", "density", "max", "mean", "fires_on", "label"]
        rows = []
        for feature in self if latents is None else map(self.__getitem__, latents):
            mean = float(totals[feature.index]) / max(feature.firings, 1)
            fires_on, label = (
                " ".join(map(format_token, feature.fires_on[:4])),
                escape_unprintable(feature.label),
            )
            rows.append((feature.index, feature.density, feature.max, mean, fires_on, label))
        return pd.DataFrame(rows, columns=columns).astype({"latent": int}).set_index("latent")

    def on_prompt(self, prompt: Prompt | Sequence[Prompt], *, top: int = 3) -> pd.DataFrame:
        """Find the most active latents at each position of a prompt.

        Args:
            prompt: A string, chat messages or token ids. A list of these adds a `prompt` column.
            top: Number of latents per position.

        Returns:
            One row per position and latent. `of_max` is the activation over the latent's `max`.

        Raises:
            ValueError: If a prompt is empty or exceeds the model's context length.
        """
        top, is_single = check_number("top", top, whole=True), is_one_prompt(prompt)
        prompts: Any = [prompt] if is_single else prompt
        rows = RaggedSequences.concat_chunks(
            [tokenize_prompt(self.model, self.sae, text) for text in prompts]
        )
        group = DocumentGroup(replace(rows, document=np.arange(len(rows))), len(rows))
        reader = LatentReader(self.models, [self.sae], transfer=True, exact=True)
        with create_progress_bar(len(rows), "text") as bar:
            encodings = encode_document_group(reader, group, range(len(self)), self.vocabulary, bar)
        tables = dict(enumerate(text.table().groupby("position").head(top) for text in encodings))
        result = pd.concat(tables, names=["prompt"]).reset_index("prompt").reset_index(drop=True)
        latent_table = self.table(result["latent"].unique().tolist())
        result["of_max"] = result["activation"] / result["latent"].map(latent_table["max"])
        result = result.join(latent_table[["density", "fires_on", "label"]], on="latent")
        return result.drop(columns="prompt") if is_single else result

    def search(self, examples: Any, *, top: int = 10, progress: bool = True) -> pd.DataFrame:
        """Find the latents that best separate example texts from the corpus.

        Args:
            examples: Phrases or documents. A string is encoded after excerpts of the corpus, and
                in a chat turn if the SAE has `roles`. A `Text` or a chat is encoded alone.
            top: Number of latents to return.
            progress: Show a progress bar.

        Returns:
            Rows of `table` by descending `auc`, with `covers` (the fraction of examples on which
            the latent is active) and `peak` (its mean maximum on those).

        Raises:
            ValueError: If `examples` has no tokens.
        """
        top = check_number("top", top, whole=True)
        scores = compute_separation(self, examples, progress).head(top)
        return scores.join(self.table(scores.index.tolist()))

    def on_token(self, token: str | int) -> pd.DataFrame:
        """Find the latents that have a stored example on a token.

        Args:
            token: A token's text or id.

        Returns:
            Rows of `table` by descending `top_examples` count, with the `sampled_examples` count.

        Raises:
            ValueError: If `token` is not exactly one token of the vocabulary.
        """
        token_id = resolve_token_id(self.model, token)
        top, sampled = (
            self.record[f"{name}.tokens"][..., TOKENS_BEFORE] == token_id for name in EXAMPLE_SETS
        )
        latents = (top | sampled).any(1).nonzero()[:, 0]
        table = self.table(latents.tolist())
        table.insert(0, "top_examples", top[latents].sum(1).numpy())
        table.insert(1, "sampled_examples", sampled[latents].sum(1).numpy())
        return table.sort_values(["top_examples", "max"], ascending=False)

    def label(
        self,
        llm: LanguageModel,
        latents: Sequence[int] | None = None,
        *,
        out: str | PathLike[str] | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Name latents from their top examples, and score each name on held-out examples.

        Args:
            llm: A `ChatServer`, or any function from chat messages to a reply.
            latents: Indices to name; by default all. Named and never active latents are skipped.
            out: Directory to resume from, and to save into every minute and at the end.
            workers: Number of threads, each of which processes one latent at a time.
            at_once: Number of texts per scoring request.
            progress: Show progress bars.

        Returns:
            One row per latent with the fields of `ModelLabel`, also stored in `model_labels`.

        Raises:
            FileExistsError: If `out` contains other features.
            ValueError: If ten consecutive replies, or all of them, contain no final answer.
            Exception: The error from `llm`, after five consecutive latents have failed.
        """
        labeller = Labeller(self, llm, **options)
        indices = (
            range(len(self)) if latents is None else validate_latent_indices(self.sae, latents)
        )
        persistence.sync_labels(self, out)  # A write error then precedes any request.
        pending = [i for i in indices if self[i].firings and not self[i].model_label]
        # Latents with an earlier unusable reply go last, so that they cannot stop every call.
        pending.sort(key=lambda latent: latent in self.model_labels)
        last_save_time = time.monotonic()

        def save_if_due() -> None:
            nonlocal last_save_time
            if time.monotonic() - last_save_time > _SAVE_INTERVAL_SECONDS:
                persistence.sync_labels(self, out)
                last_save_time = time.monotonic()

        try:
            labeller.label_latents(dict.fromkeys(pending), self.model_labels, save_if_due)
        finally:
            persistence.sync_labels(self, out)
        return build_label_table(self.model_labels, indices)

    def score(self, llm: LanguageModel, names: Mapping[int, str], **options: Any) -> pd.DataFrame:
        """Score existing names as `label` does, without storing the results.

        Args:
            llm: A `ChatServer`, or any function from chat messages to a reply.
            names: Latent index to name, such as `labels` or a shuffled control.
            **options: `workers`, `at_once` and `progress`, as in `label`.

        Returns:
            One row per latent that was ever active, with the fields of `ModelLabel`.
        """
        pairs = zip(
            validate_latent_indices(self.sae, names.keys()), dict(names).values(), strict=True
        )
        active_names = {latent: str(name) for latent, name in pairs if self[latent].firings}
        results: dict[int, ModelLabel] = {}
        Labeller(self, llm, **options).label_latents(active_names, results)
        return build_label_table(results, active_names)

    def dashboard(
        self,
        path: str | PathLike[str],
        *,
        report: Report | None = None,
        diff: pd.DataFrame | None = None,
        progress: bool = True,
    ) -> Path:
        """Write every latent's card into one HTML file that works offline.

        Args:
            path: The output file.
            report: The SAE's evaluation, for the overview. By default, the SAE is evaluated on
                the first 4,096 tokens that were read.
            diff: A crosscoder's table from `hooked_sae.diff`, to filter by exclusive source.
            progress: Show a progress bar.

        Returns:
            The path of the file.

        Raises:
            FileExistsError: If `path` is an existing file other than a dashboard.
            ValueError: If `report` is not one `Report` of this SAE.
        """
        check_dashboard_path(path := Path(path).expanduser())
        if report is None:
            report = evaluate_sample(self, progress)
        elif not isinstance(report, Report) or not report.name.startswith(
            f"{self.sae.site}, {len(self):,} latents"
        ):
            actual = getattr(report, "name", type(report).__name__)
            raise ValueError(f"report must be one Report of {self.sae}, not {actual}.")
        only_in = None if diff is None else get_exclusive_latents(diff, self.sae)
        # Cached for this call only, because a projector stores a copy of the unembedding.
        self._projectors = self._build_projectors()
        try:
            return write_dashboard(self, path, progress, only_in, report)
        finally:
            self._projectors = None

    def save(self, path: str | PathLike[str], *, overwrite: bool = False) -> None:
        """Save the statistics, examples and labels atomically.

        Args:
            path: The output directory.
            overwrite: Allow replacing other features, or dropping labels saved there.

        Raises:
            FileExistsError: If that needs `overwrite`, or would replace another program's file.
        """
        labels = {self[latent].index: str(text) for latent, text in self.labels.items()}
        model_labels = self.model_labels.copy()  # Labelling threads may be adding entries.
        saved = storage.SavedFeatures(self.record, self.tokens, self.context, labels, model_labels)
        saved = saved._replace(sample=self.saved_sample)
        storage.write_features(saved, Path(path).expanduser(), self.sae, overwrite)

    @classmethod
    def load(
        cls, path: str | PathLike[str], model: Models, sae: SAE, *, transfer: bool = False
    ) -> Self:
        """Load saved features.

        Args:
            path: The directory that `save` wrote.
            model: The model, or list of models, that the features were collected from.
            sae: The SAE that the features were collected from.
            transfer: Allow a model other than the one that the SAE was trained on.

        Returns:
            The features, with their labels.

        Raises:
            FileNotFoundError: If `path` contains no features.
            ValueError: If the files are corrupt or belong to another SAE.
        """
        self = cls.__new__(cls)
        self._attach_model(model, sae, resolve_sites(model, sae, transfer))
        saved = storage.read_features(Path(path).expanduser(), sae)
        self.record, self.tokens, self.context, self.labels, self.model_labels, self.sample = saved
        self.saved_sample = self.sample
        return self


def _collect_into(
    instances: list[Features],
    model: Models,
    saes: list[SAE],
    data: Any,
    *,
    tokens: int = _DEFAULT_TOKENS,
    examples: int = _DEFAULT_EXAMPLES,
    transfer: bool = False,
    progress: bool = True,
) -> None:
    """Initialize one of `instances` per SAE, from one pass over `data`."""
    tokens = check_number("tokens", tokens, whole=True)
    examples = check_number("examples", examples, whole=True)
    reader = LatentReader(model, saes, transfer)
    statistics.check_record_memory(reader.saes, examples)
    loader = open_loader_for_saes(reader.model, saes, data)
    collectors = [StatisticsCollector(sae, examples, loader.context) for sae in reader.saes]
    sample = RaggedSequences.concat_chunks([])

    def extend_sample(rows: RaggedSequences) -> None:
        nonlocal sample
        if (remaining := SAMPLE_TOKENS - len(sample.ids)) > 0:
            sample = RaggedSequences.concat_chunks([sample, rows.take_prefix(remaining)])

    for batch, readings in reader.encode_corpus(loader, tokens, progress, False, extend_sample):
        for collector, reading in zip(collectors, readings, strict=True):
            collector.add_batch(batch, reading.entries)
    for features, sae, placement, collector in zip(
        instances, saes, reader.placements, collectors, strict=True
    ):
        features._attach_model(model, sae, placement)
        features.record = {name: tensor.cpu() for name, tensor in collector.record.items()}
        features.tokens, features.context = collector.token_count, loader.context
        features.sample = sample
        # Whole chats include the turns that `roles` excludes, which must not be written to disk.
        features.saved_sample = None if loader.tokenization.roles else sample
