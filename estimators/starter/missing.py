"""Says which words in the data are read as missing, since `NA` may be Namibia."""

import collections
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from estimators.data import Dataset, Field
from estimators.data.text import DEFAULT_NA_VALUES
from estimators.encoding.values import flatten


def missing_words(data: Dataset, keys: Sequence[str]) -> list[str]:
    """Returns a comment for each of the usual spellings that some row has in these fields."""
    usual = DEFAULT_NA_VALUES.intersection(data.options().get("na_values", DEFAULT_NA_VALUES))
    wanted = pa.array(usual, pa.string())
    found: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for records in data.replace(na_values=[]).blocks([Field(key, "string") for key in keys]):
        for field, column in records.columns.items():
            words = pc.ascii_trim_whitespace(flatten(column)[0].view(pa.string()))
            for counted in pc.value_counts(words.filter(pc.is_in(words, wanted))).to_pylist():
                found[counted["values"]][field.key] += counted["counts"]
    return [
        f"{word!r} is read as missing, in "
        + ", ".join(f"{key!r} ({count:,})" for key, count in counts.items())
        + ". If it is a value, set `na_values` under `data` to a list without it."
        for word, counts in sorted(found.items())
    ]
