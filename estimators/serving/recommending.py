"""The JSON of `:recommend`, whose instances are those of `:predict`."""

import json
from typing import Any

from estimators.data import Records
from estimators.errors import ConfigError, DataError, suggest
from estimators.retrieval.events import name_field
from estimators.retrieval.queries import by_row
from estimators.retrieval.recommender import Recommender

_OPTIONS = ("k", "exclude_seen", "exclude", "candidates")
_OTHER_KEYS = ("instances", "inputs", "context", "signature_name")
_MOST_PICKS = 1 << 20


def warm_up(recommender: Recommender) -> None:
    """Builds the indexes and loads the kernels, so that the first request need not."""
    log = recommender.log
    user = Records({name_field(log.keys.user): log.users.words[:1]}, 1, str)
    seen = by_row(user, log.keys, ()).queries(log, slice(1)).seen
    log.items.find(log.items.words[:1])
    recommender.popular(1, seen)


def options_of(body: bytes) -> dict[str, Any]:
    """Returns what a body, which has been parsed once already, says beside its instances."""
    given = json.loads(body)
    # A misspelt `exclude` must not show a user what was to be kept from them.
    if unknown := sorted(given.keys() - {*_OPTIONS, *_OTHER_KEYS}):
        hint = suggest(unknown[0], _OPTIONS)
        raise DataError(f"A recommend request has no key {unknown[0]!r:.200}. {hint}")
    return {name: given[name] for name in _OPTIONS if given.get(name) is not None}


def answer(recommender: Recommender, records: Records, k: Any = 10, **options: Any) -> Any:
    """Returns a list for each instance."""
    if isinstance(k, int) and records.size * min(k, len(recommender.log.items)) > _MOST_PICKS:
        raise DataError(f"The lists would hold over {_MOST_PICKS:,} items. Lower 'k'.")
    given = by_row(records, recommender.log.keys, recommender.fields)
    try:
        blocks = recommender.lists(given, k, **options)
    except ConfigError as error:
        raise DataError(str(error)) from None
    return {"recommendations": [own for block in blocks for own in block.one_by_one()]}
