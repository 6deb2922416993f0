"""Reports the fields of requests that the model does not know, which are often misspelled."""

import collections
import json
import logging
from collections.abc import Collection

from estimators.errors import printable, suggest

_logger = logging.getLogger(__name__)
_MOST_NAMES, _LONGEST_NAME, _OTHERS = 100, 100, "(others)"
_METRIC = "estimators_unknown_field_requests_total"


class UnknownFields:
    """Logs each name once, and counts the requests that have it, for a bounded number of names."""

    def __init__(self) -> None:
        self._counts: collections.Counter[str] = collections.Counter()

    def add(self, unknown: Collection[str], known: Collection[str]) -> None:
        """Counts one request."""
        counted = set()
        for name in sorted(unknown)[: _MOST_NAMES + 1]:
            name = printable(name[:_LONGEST_NAME])
            if name not in self._counts and len(self._counts) >= _MOST_NAMES:
                name = _OTHERS
            if name not in self._counts:
                self._counts[name] = 0
                message = "Requests have the field %r, which the model does not use. %s"
                _logger.warning(message, name, suggest(name, known))
            counted.add(name)
        self._counts.update(counted)

    def prometheus_text(self) -> str:
        lines = [
            f"{_METRIC}{{field={json.dumps(name, ensure_ascii=False)}}} {count}\n"
            for name, count in self._counts.items()
        ]
        return "".join([f"# TYPE {_METRIC} counter\n", *lines])
