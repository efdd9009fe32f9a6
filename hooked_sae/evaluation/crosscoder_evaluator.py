"""Crosscoder evaluation: each `sae.source(index)` is spliced alone into its model."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol

from hooked_sae.evaluation.report import Report, Reports
from hooked_sae.models.bridge import Model
from hooked_sae.models.sites import SiteMapping, get_site_model
from hooked_sae.sae.module import SAE

if TYPE_CHECKING:
    from hooked_sae.evaluation.evaluate import SpliceEvaluator


class Evaluator(Protocol):
    def compute_reports(self, saes: Sequence[SAE]) -> Reports: ...
    def evaluate_subset(self, saes: Sequence[SAE], tokens: int) -> list[dict[str, float]]: ...


class CrosscoderEvaluator:
    """Averages each SAE's metrics over its sources, with one evaluator per model."""

    def __init__(
        self,
        model: Model,
        placements: Sequence[SiteMapping],
        build_evaluator: Callable[[Model, list[SiteMapping]], "SpliceEvaluator"],
    ) -> None:
        groups: dict[Model, list[tuple[int, int]]] = {}
        for index, placement in enumerate(placements):
            for source, site in enumerate(placement.writes):
                groups.setdefault(get_site_model(site, model), []).append((index, source))
        self._evaluators = [
            (build_evaluator(owner, [placements[i].select_source(s) for i, s in group]), group)
            for owner, group in groups.items()
        ]

    def compute_reports(self, saes: Sequence[SAE], *, progress: bool = False) -> Reports:
        results = self._measure_sources(
            saes, lambda e, sources: e.compute_reports(sources, progress=progress)
        )
        return Reports(map(Report.from_sources, saes, results))

    def evaluate_subset(self, saes: Sequence[SAE], tokens: int) -> list[dict[str, float]]:
        results = self._measure_sources(saes, lambda e, sources: e.evaluate_subset(sources, tokens))
        return [{key: sum(m[key] for m in ms) / len(ms) for key in ms[0]} for ms in results]

    def _measure_sources[T](
        self, saes: Sequence[SAE], measure: Callable[["SpliceEvaluator", list[SAE]], Sequence[T]]
    ) -> list[list[T]]:
        results: dict[tuple[int, int], T] = {}
        for evaluator, group in self._evaluators:
            sources = [saes[index].source(source) for index, source in group]
            results.update(zip(group, measure(evaluator, sources), strict=True))
        return [[results[i, s] for s in range(len(sae.writes))] for i, sae in enumerate(saes)]
