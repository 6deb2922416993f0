"""The names under which optimizer slots are stored."""

from urllib.parse import unquote

# A variable's name may end in any text, so the mark of a slot has to come first.
_PREFIX = ".slots/"


def slot_key(variable: str | None, slot: str) -> str:
    """Returns the array name of a variable's slot, or with `None`, of one that all share.

    >>> slot_key("dnn/logits/bias", "mu")
    '.slots/mu/dnn/logits/bias'
    """
    key = _PREFIX + slot.replace("%", "%25").replace("/", "%2F")
    return key if variable is None else f"{key}/{variable}"


def split_key(key: str) -> tuple[str | None, str | None]:
    """Returns the variable and the slot that an array name stands for.

    >>> split_key(slot_key("linear/bias", "nu")), split_key(slot_key(None, "count"))
    (('linear/bias', 'nu'), (None, 'count'))
    >>> split_key("linear/bias")
    ('linear/bias', None)
    """
    if not key.startswith(_PREFIX):
        return key, None
    slot, separator, variable = key.removeprefix(_PREFIX).partition("/")
    return variable if separator else None, unquote(slot)
