"""The server's figures for Prometheus: requests, latencies, and the drift of its traffic."""

import logging
from collections.abc import Callable, Collection, Iterator

import prometheus_client
from prometheus_client.core import GaugeMetricFamily

from estimators.errors import printable, suggest
from estimators.serving.servable import Servable

_logger = logging.getLogger(__name__)
_MOST_NAMES = 100
_LONGEST_NAME = 100
_OTHERS = "(others)"
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_DRIFT_GAUGES = {
    "shift": ("field_shift", "Jensen-Shannon divergence of recent examples from training."),
    "missing": ("field_missing_ratio", "Share of recent examples that have no value."),
    "unknown": ("field_unknown_ratio", "Share of recent values that the vocabulary lacks."),
    "missing_in_training": ("field_missing_in_training_ratio", "The missing share in training."),
    "unknown_in_training": ("field_unknown_in_training_ratio", "The unknown share in training."),
}


class Monitor:
    """Holds the figures of one application, in a registry of its own.

    Args:
        current: Returns the version that is being served.
    """

    def __init__(self, current: Callable[[], Servable]) -> None:
        self._current = current
        self._unknown_names: set[str] = set()
        self._registry = registry = prometheus_client.CollectorRegistry()
        self._requests = prometheus_client.Counter(
            "estimators_requests", "Inference requests.", ["method", "status"], registry=registry
        )
        self._seconds = prometheus_client.Histogram(
            "estimators_request_duration_seconds",
            "Time from a request's headers to its answer.",
            ["method"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._examples = prometheus_client.Counter(
            "estimators_examples", "Examples that got a prediction.", registry=registry
        )
        self._unknown_fields = prometheus_client.Counter(
            "estimators_unknown_field_requests",
            "Requests with a field that the model does not use.",
            ["field"],
            registry=registry,
        )
        registry.register(self)

    def count_request(self, method: str, status: int, seconds: float) -> None:
        self._requests.labels(method, status).inc()
        self._seconds.labels(method).observe(seconds)

    def count_examples(self, count: int) -> None:
        self._examples.inc(count)

    def count_unknown_fields(self, unknown: Collection[str], known: Collection[str]) -> None:
        """Logs each name once, since it is often misspelled, and counts one request for it."""
        counted = set()
        for name in sorted(unknown)[: _MOST_NAMES + 1]:
            name = printable(name[:_LONGEST_NAME])
            if name not in self._unknown_names and len(self._unknown_names) >= _MOST_NAMES:
                name = _OTHERS
            if name not in self._unknown_names:
                self._unknown_names.add(name)
                message = "Requests have the field %r, which the model does not use. %s"
                _logger.warning(message, name, suggest(name, known))
            counted.add(name)
        for name in sorted(counted):
            self._unknown_fields.labels(name).inc()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yields the figures that are worked out when Prometheus asks for them."""
        servable = self._current()
        yield GaugeMetricFamily("estimators_model_version", "The version in use.", servable.number)
        drift = servable.drift()
        for figure, (name, meaning) in _DRIFT_GAUGES.items():
            gauge = GaugeMetricFamily(f"estimators_{name}", meaning, labels=["field"])
            for field, own in drift.items():
                if (value := own[figure]) is not None:
                    gauge.add_metric([printable(field)], value)
            yield gauge

    def text(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)
