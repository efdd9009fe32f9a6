"""Name latents and score the names, in a thread pool."""

import random
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import asdict, fields
from functools import partial
from itertools import batched
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from hooked_sae.analysis.features.feature import Feature, ModelLabel
from hooked_sae.analysis.labels import examples, prompts, replies
from hooked_sae.io.progress import create_progress_bar
from hooked_sae.io.sanitize import escape_unprintable
from hooked_sae.sae.options import check_number

if TYPE_CHECKING:
    from hooked_sae.analysis.features.collection import Features

LanguageModel = Callable[[prompts.Messages], str]

_MAX_ATTEMPTS, _MAX_CONSECUTIVE_FAILURES, _MAX_CONSECUTIVE_UNUSABLE_REPLIES = 6, 5, 10
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.5, 60


class _ReplyMonitor:
    """Counts replies per stage, "naming" or "scoring", to detect an `llm` that cannot do one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._consecutive_unusable: Counter[str] = Counter()
        self._parsed_stages: set[str] = set()
        self._last_unparsed: dict[str, str] = {}
        self._last_errors: dict[str, Exception] = {}
        self.fatal_error: Exception | None = None

    def record_reply(self, stage: str, reply: str, is_parsed: bool) -> None:
        with self._lock:
            self._consecutive_unusable[stage] = 0
            if is_parsed:
                self._parsed_stages.add(stage)
            else:
                self._last_unparsed[stage] = reply

    def record_error(self, stage: str, error: replies.UnusableReplyError) -> None:
        with self._lock:
            self._last_errors[stage] = error
            self._consecutive_unusable[stage] += 1
            if self._consecutive_unusable[stage] >= _MAX_CONSECUTIVE_UNUSABLE_REPLIES:
                self.fatal_error = self.fatal_error or error

    def check_stages(self) -> None:
        """Raise if a stage had only unusable replies, and warn if it had only unparsed ones."""
        for stage in sorted(self._last_unparsed.keys() - self._parsed_stages):
            cause = f"No {stage} reply was a list of answers, so there are no scores."
            error = replies.UnusableReplyError(cause, self._last_unparsed[stage])
            warnings.warn(str(error), stacklevel=4)
        for stage, last_error in self._last_errors.items():
            if stage not in self._parsed_stages and stage not in self._last_unparsed:
                raise last_error


class Labeller:
    """Per latent, one request generates a name, and each other classifies `at_once` texts."""

    def __init__(
        self,
        features: "Features",
        llm: LanguageModel,
        *,
        workers: int = 8,
        at_once: int = 4,
        progress: bool = True,
    ) -> None:
        if not callable(llm):
            raise TypeError(
                "llm must be ChatServer(url, model), or a function from chat messages to a reply, "
                f"got {llm!r:.80}."
            )
        self.features, self.llm, self.progress = features, llm, progress
        self.worker_count = check_number("workers", workers, whole=True)
        self.batch_size = check_number("at_once", at_once, whole=True)
        self._stopped = threading.Event()
        self._monitor = _ReplyMonitor()

    def label_latents(
        self,
        names: Mapping[int, str | None],
        results: dict[int, ModelLabel],
        after_latent: Callable[[], None] = lambda: None,
    ) -> None:
        """Score each of `names`, first generating those that are None.

        The threads write each finished latent into `results`, so an interruption loses none.
        """
        if not names:
            return
        negatives = examples.NegativePool(self.features, self.progress)
        executor = ThreadPoolExecutor(self.worker_count)

        def process_latent(latent: int) -> None:
            label = self._label_feature(self.features[latent], names[latent], negatives)
            if not self._stopped.is_set():
                results[latent] = label

        errors, consecutive_failures = [], 0
        failure_limit = min(_MAX_CONSECUTIVE_FAILURES, len(names))
        try:
            futures = [executor.submit(process_latent, latent) for latent in names]
            with create_progress_bar(len(names), "latent", self.progress) as bar:
                for future in as_completed(futures):
                    error = self._monitor.fatal_error or future.exception()
                    consecutive_failures = consecutive_failures + 1 if error else 0
                    if error is not None:
                        errors.append(error)
                        is_fatal = self._monitor.fatal_error or not isinstance(error, Exception)
                        if is_fatal or consecutive_failures >= failure_limit:
                            error.add_note("Finished labels are retained: call again to resume.")
                            raise error
                    bar.update()
                    after_latent()
        finally:
            self._stopped.set()
            executor.shutdown(wait=False, cancel_futures=True)
        self._monitor.check_stages()
        if errors:
            warnings.warn(
                f"{len(errors)} of {len(names)} latents failed; call again to retry them. The "
                f"first error: {escape_unprintable(repr(errors[0])):.300}",
                stacklevel=3,
            )

    def _label_feature(
        self, feature: Feature, name: str | None, negatives: examples.NegativePool
    ) -> ModelLabel:
        naming_examples, held_out = examples.split_examples(feature)
        reply_count = unparsed = 0
        if name is None:
            texts = [examples.mark_example(example) for example in naming_examples]
            name = self._query_llm("naming", prompts.build_naming_prompt(texts), replies.parse_name)
            if name is None:
                return ModelLabel(replies=1, unparsed=1)
            reply_count = 1
        scores = {}
        tasks = examples.build_trials(held_out, negatives.get_negatives(feature), feature.index)
        for task, trials in tasks.items():
            outcomes: dict[bool, list[bool]] = {False: [], True: []}
            for batch in batched(trials, self.batch_size):
                messages = prompts.build_scoring_prompt(task, name, [trial.text for trial in batch])
                parse = partial(replies.parse_answers, count=len(batch))
                answers = self._query_llm("scoring", messages, parse)
                reply_count, unparsed = reply_count + 1, unparsed + (answers is None)
                for trial, answer in zip(batch, answers or [], strict=False):
                    outcomes[trial.is_positive].append(answer == trial.is_positive)
            # Balanced accuracy: 0.5 for constant answers, whichever replies were unparsed.
            if all(outcomes.values()):
                scores[task] = float(np.mean([np.mean(correct) for correct in outcomes.values()]))
        text_count = len(tasks["detection"])
        return ModelLabel(name, **scores, texts=text_count, replies=reply_count, unparsed=unparsed)

    def _query_llm[T](
        self, stage: str, messages: prompts.Messages, parse: Callable[[str], T]
    ) -> T | None:
        """Return the parsed reply to `messages`, or None if it is unusable."""
        try:
            result = parse(reply := self._fetch_reply(messages))
        except replies.UnusableReplyError as error:
            self._monitor.record_error(stage, error)
            if self._monitor.fatal_error:
                self._stopped.set()
            return None
        self._monitor.record_reply(stage, reply, is_parsed=result is not None)
        return result

    def _fetch_reply(self, messages: prompts.Messages) -> str:
        """Call `llm` with retries, except after errors that indicate an invalid request."""
        attempt = 0
        while not self._stopped.is_set():
            try:
                reply = self.llm(messages)
            except Exception as error:
                attempt += 1
                if attempt == _MAX_ATTEMPTS or isinstance(error, ValueError | TypeError):
                    raise
                self._stopped.wait(_compute_backoff(error, attempt))
                continue
            if not isinstance(reply, str | None):
                raise TypeError(f"llm must return the reply as a string, got {reply!r:.80}.")
            return reply or ""
        raise CancelledError


def _compute_backoff(error: Exception, attempt: int) -> float:
    """Return an exponential delay of at least Retry-After. Jitter desynchronizes the threads."""
    retry_after = 0.0
    with suppress(AttributeError, LookupError, TypeError, ValueError):
        retry_after = float(error.response.headers["retry-after"])  # type: ignore[attr-defined]
    delay = _INITIAL_BACKOFF_SECONDS * 2 ** (attempt - 1) * random.SystemRandom().uniform(1, 1.5)
    return min(max(delay, retry_after), _MAX_BACKOFF_SECONDS)


def build_label_table(labels: Mapping[int, ModelLabel], latents: Iterable[int]) -> pd.DataFrame:
    """Tabulate those of `latents` that are in `labels`."""
    labels = {latent: labels[latent] for latent in latents if latent in labels}
    columns = [field.name for field in fields(ModelLabel)]
    rows = [asdict(label) | {"name": escape_unprintable(label.name)} for label in labels.values()]
    table = pd.DataFrame(rows, pd.Index(list(labels), name="latent"), columns)
    return table.astype(dict.fromkeys(prompts.QUESTIONS, float))
