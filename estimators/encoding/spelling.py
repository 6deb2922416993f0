"""Gives a value the spelling that it had in training, whatever file or request now carries it.

Writers disagree on how to write a boolean, a whole number or a time: `True` or `true`, `7` or
`7.0`, a space or a `T`. A column of words would give each spelling an id of its own. So a model
learns which of these kinds a field holds, and how its training data spells it.

A spelling is JSON. Its `rules` are RE2 patterns with their replacements, to apply in order, and a
word that matches `settled` needs none of them. Words of any other form pass unchanged.
"""

import dataclasses
import decimal
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from estimators.data import Records, buffers
from estimators.encoding.values import as_arrow

Spelling = dict[str, Any]

KEY = "spellings"
"""The key under which a model stores the spelling of each field."""

_SAMPLE = 1000
_DIGITS = r"-?(?:0|[1-9]\d*)"
_EXPONENT = r"-?\d(?:\.\d+)?e\+\d\d"
_WHOLE, _NUMBER = rf"{_DIGITS}(?:\.0+)?", rf"{_DIGITS}(?:\.\d+)?|{_EXPONENT}"
_DATE, _CLOCK, _END = r"\d{4}-\d\d-\d\d", r"\d\d:\d\d:\d\d", r"($|[Z+-])"
_DAY = rf"{_DATE}|-?\d+ days"
_TIME = rf"{_DAY}|(?:{_DATE}[ T]|-?\d+ days \+?)?{_CLOCK}(?:\.\d+)?(?:Z|[+-]\d\d:?\d\d)?"
_TO_PLAIN_TIME = [
    [rf"^({_DATE}|\d+ days)$", r"\1 00:00:00"],
    [r"^(-\d+ days)$", r"\1 +00:00:00"],
    [rf"^({_DATE})T({_CLOCK})", r"\1 \2"],
    [rf"({_CLOCK})(?:\.0+|(\.\d*[1-9])0+){_END}", r"\1\2\3"],
    [rf"({_CLOCK}[.\d]*)Z$", r"\1+00:00"],
    [rf"({_CLOCK}[.\d]*[+-]\d\d)(\d\d)$", r"\1:\2"],
]


def learn(words: pa.Array, listed: Sequence[str] = ()) -> Spelling | None:
    """Returns the spelling of a `listed` vocabulary, or else of `words`, if they have only one.

    >>> spelling = learn(pa.array([b"7.0", b"12.0"]))
    >>> respell(pa.array([b"7", b"007", b"seven"]), spelling).to_pylist()
    [b'7.0', b'007', b'seven']
    """
    if listed and learn(as_arrow(listed[:_SAMPLE], "string")):
        words = as_arrow(listed, "string")
    words = words.drop_null()
    words = words.filter(pc.binary_length(words).cast(pa.bool_()))
    for pattern, spelling in _candidates(words) if len(words) else ():
        known = pa.concat_arrays([words, as_arrow(listed, "string")])
        if pc.all(_matches(words, pattern)).as_py() and _rewrite(known, spelling).equals(known):
            return spelling
    return None


def respell_records(records: Records, spellings: Mapping[str, Spelling]) -> Records:
    """Returns the records with the text of each field in its learned spelling."""
    respelled = {
        field: respell(array, spellings[field.key])
        for field, array in (records.columns.items() if spellings else ())
        if field.kind == "string" and field.key in spellings and not (field.label or field.verbatim)
    }
    return dataclasses.replace(records, columns={**records.columns, **respelled})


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
    if spelling["kind"] == "number" and pc.any(_matches(words, _EXPONENT)).as_py():
        words = pa.array(map(_without_exponent, words.to_pylist()), pa.binary())
    return _rewrite(words, spelling).take(coded.indices)


def _is_settled(words: pa.Array, spelling: Spelling) -> bool:
    if spelling["settled"] == _DIGITS:  # Ids are common enough to deserve a quicker test.
        offsets, data = buffers.text_of(words)
        text = data[offsets[0] : offsets[-1]]
        return text.max(initial=0) <= ord("9") and ord(".") not in text
    return pc.all(_matches(words, spelling["settled"])).as_py() is not False


def _matches(words: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(words, f"^(?:{pattern})$")


def _rewrite(words: pa.Array, spelling: Spelling) -> pa.Array:
    for pattern, replacement in spelling["rules"]:
        words = pc.replace_substring_regex(words, pattern, replacement)
    return words


def _without_exponent(word: bytes) -> bytes:
    """Writes out `1e+05`, as R and Arrow abbreviate it."""
    number = decimal.Decimal(word.decode()) if re.fullmatch(_EXPONENT.encode(), word) else None
    return b"%d" % int(number) if number and number == int(number) else word


def _candidates(words: pa.Array) -> Iterator[tuple[str, Spelling]]:
    """Yields the spellings that the first word may have, each with the pattern of its kind."""
    first = words[0].as_py().decode("latin-1")
    if first.lower() in ("true", "false"):
        case = str.upper if first.isupper() else str.lower if first.islower() else str.title
        true, false = case("true"), case("false")
        rules = [[r"^(?i:true|1(?:\.0+)?)$", true], [r"^(?i:false|0(?:\.0+)?)$", false]]
        yield "(?i:true|false)", {"kind": "boolean", "settled": f"{true}|{false}", "rules": rules}
    elif re.fullmatch(_NUMBER, first):
        whole = words.filter(_matches(words, _WHOLE))
        if len(whole):
            yield _NUMBER, _number_spelling(whole[0].as_py().decode())
    elif re.fullmatch(_TIME, first):
        fractions = pc.extract_regex(words, r"\.(?P<digits>\d+)").flatten()[0]
        for digits in dict.fromkeys([pc.max(pc.binary_length(fractions)).as_py() or 0, 0]):
            yield _TIME, _time_spelling(words, first, digits)
        yield _TIME, _padded_to_threes(_time_spelling(words, first, 0))


def _padded_to_threes(unpadded: Spelling) -> Spelling:
    """Writes whole milliseconds, microseconds or nanoseconds, as Polars and Java do in JSON."""
    rule = [rf"({_CLOCK}\.(?:\d{{3}})*\d\d?){_END}", r"\10\2"]
    return unpadded | {"settled": "", "rules": [*unpadded["rules"], rule, rule]}


def _number_spelling(whole: str) -> Spelling:
    """Spells whole numbers like `whole`. Fractions are kept, since 1.10 may be a version."""
    zeros = whole[whole.index(".") :] if "." in whole else ""
    rules = [["^(?i:true)$", "1"], ["^(?i:false)$", "0"]]
    rules += [[rf"^({_DIGITS})(?:\.0+)?$", rf"\1{zeros}"]]
    return {"kind": "number", "settled": _DIGITS + re.escape(zeros), "rules": rules}


def _time_spelling(words: pa.Array, first: str, digits: int) -> Spelling:
    """`digits` is the length that fractions of a second are padded to; 0 for no padding."""
    rules = list(_TO_PLAIN_TIME)
    if re.fullmatch(_DAY, first):
        rules += [[rf"^({_DAY}) \+?00:00:00$", r"\1"]]
        return {"kind": "time", "settled": _DAY, "rules": rules}
    separator, fraction, zone = "T" if "T" in first else " ", r"(?:\.\d*[1-9])?", r"[+-]\d\d:\d\d"
    rules += [[rf"^({_DATE}) ({_CLOCK})", rf"\1{separator}\2"]]
    if digits:
        # Python leaves out a fraction of zero, where other writers pad it like any other.
        always = pc.all(pc.match_substring(words, ".")).as_py()
        given = r"(?:\.(\d+))?" if always else r"\.(\d+)"
        rules += [[rf"({_CLOCK}){given}{_END}", rf"\1.\2{'0' * digits}\3"]]
        rules += [[rf"({_CLOCK}\.\d{{{digits}}}\d*?)0*{_END}", r"\1\2"]]
        fraction = rf"\.\d{{{digits}}}" if always else ""
    if pc.any(_matches(words, ".*Z")).as_py():
        zone = "Z"
        rules += [[rf"({_CLOCK}[.\d]*)\+00:00$", r"\1Z"]]
    if pc.any(_matches(words, r".*:.*[+-]\d{4}")).as_py():
        zone = "Z" if zone == "Z" else r"[+-]\d{4}"
        rules += [[rf"({_CLOCK}[.\d]*[+-]\d\d):(\d\d)$", r"\1\2"]]
    settled = rf"(?:{_DATE}{separator})?{_CLOCK}{fraction}(?:{zone})?"
    return {"kind": "time", "settled": settled, "rules": rules}
