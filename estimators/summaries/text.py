"""Makes users' text safe to show."""

import re

_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spells out the characters that would steer a terminal or turn text around."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
