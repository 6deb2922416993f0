"""What the report shows of a model that recommends."""

from typing import Any

import numpy as np

from estimators.estimator import manager_of
from estimators.report import figures
from estimators.report.figures import Chart, Series
from estimators.retrieval import measuring
from estimators.retrieval.models import RetrievalEstimator, recommender_of

_LONGEST_LIST = 100


def measured(estimator: RetrievalEstimator, data: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns what `evaluate` would, and the page's charts by the length of a list and examples."""
    topn = estimator.params["topn"]
    recommender = recommender_of(estimator)
    longest = max(_LONGEST_LIST, *topn)
    outcome = measuring.measure(recommender, recommender.dataset(data), longest)
    step = int(manager_of(estimator).read(lambda arrays: arrays["global_step"][...]))
    lengths = np.unique(
        np.linspace(1, min(longest, len(outcome.best_ranks)), _LONGEST_LIST).round()
    )
    by_length = outcome.metrics(lengths.astype(int).tolist())

    def chart(title: str, metric: str, note: str) -> Chart:
        series = [
            Series("line", lengths, [by_length[f"{prefix}{metric}@{k:.0f}"] for k in lengths], name)
            for prefix, name in (("", "model"), ("popularity/", "most popular"))
            if f"{prefix}{metric}@1" in by_length
        ]
        return figures.chart(title, "k", f"{metric}@k", series, note, whole_x=True)

    charts = [
        chart("Hit rate", "hit_rate", "The share of events whose item is among the first k."),
        chart("NDCG", "ndcg", "Likewise, but a hit counts for less the later it comes."),
        chart("Catalogue coverage", "coverage", "The share of items that are in some list of k."),
    ]
    metrics = outcome.metrics(topn) | {"global_step": step}
    return metrics, {"count": len(outcome.ranks), "by_length": charts, "lists": outcome.examples}
