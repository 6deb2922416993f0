"""Rewrites booleans, whole numbers and times in one of the ways that programs spell them.

A spelling is JSON. Its `rules` are RE2 patterns with their replacements, to apply in order, and a
word that matches `settled` needs none of them. Words of any other form pass unchanged.
"""

import decimal
import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from estimators.data import buffers

Spelling = dict[str, Any]

DIGITS = r"-?(?:0|[1-9]\d*)"
EXPONENT = r"-?\d(?:\.\d+)?e\+\d\d"
DATE = r"\d{4}-\d\d-\d\d"
CLOCK = r"\d\d:\d\d:\d\d"
END = r"($|[Z+-])"
DAY = rf"{DATE}|-?\d+ days"
TO_PLAIN_TIME = [
    [rf"^({DATE}|\d+ days)$", r"\1 00:00:00"],
    [r"^(-\d+ days)$", r"\1 +00:00:00"],
    [rf"^({DATE})T({CLOCK})", r"\1 \2"],
    [rf"({CLOCK})(?:\.0+|(\.\d*[1-9])0+){END}", r"\1\2\3"],
    [rf"({CLOCK}[.\d]*)Z$", r"\1+00:00"],
    [rf"({CLOCK}[.\d]*[+-]\d\d)(\d\d)$", r"\1:\2"],
]
WITHOUT_MIDNIGHT = [rf"^({DAY}) \+?00:00:00$", r"\1"]


def respell(array: pa.Array, spelling: Spelling) -> pa.Array:
    """Returns words, lists of words or a dictionary of words in a spelling."""
    if isinstance(array, pa.DictionaryArray):
        return pa.DictionaryArray.from_arrays(array.indices, respell(array.dictionary, spelling))
    if isinstance(array, pa.ListArray):
        valid = buffers.flags(array.is_valid())
        return buffers.lists(buffers.offsets_of(array), respell(array.values, spelling), valid)
    if _is_settled(array, spelling):
        return array
    coded = array.dictionary_encode()
    words = coded.dictionary
    if spelling["kind"] == "number" and pc.any(matches(words, EXPONENT)).as_py():
        words = pa.array(map(_without_exponent, words.to_pylist()), pa.binary())
    return rewrite(words, spelling).take(coded.indices)


def _is_settled(words: pa.Array, spelling: Spelling) -> bool:
    if spelling["settled"] == DIGITS:  # Ids are common enough to deserve a quicker test.
        offsets, data = buffers.text_of(words)
        text = data[offsets[0] : offsets[-1]]
        return text.max(initial=0) <= ord("9") and ord(".") not in text
    return pc.all(matches(words, spelling["settled"])).as_py() is not False


def matches(words: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(words, f"^(?:{pattern})$")


def rewrite(words: pa.Array, spelling: Spelling) -> pa.Array:
    for pattern, replacement in spelling["rules"]:
        words = pc.replace_substring_regex(words, pattern, replacement)
    return words


def _without_exponent(word: bytes) -> bytes:
    """Writes out `1e+05`, as R and Arrow abbreviate it."""
    number = decimal.Decimal(word.decode()) if re.fullmatch(EXPONENT.encode(), word) else None
    return b"%d" % int(number) if number and number == int(number) else word


def number_spelling(whole: str) -> Spelling:
    """Spells whole numbers like `whole`. Fractions are kept, since 1.10 may be a version."""
    zeros = whole[whole.index(".") :] if "." in whole else ""
    rules = [["^(?i:true)$", "1"], ["^(?i:false)$", "0"]]
    rules += [[rf"^({DIGITS})(?:\.0+)?$", rf"\1{zeros}"]]
    return {"kind": "number", "settled": DIGITS + re.escape(zeros), "rules": rules}
