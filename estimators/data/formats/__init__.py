"""File formats: each recognizes its files and reads their rows as Arrow.

`Format` is the base class of all of them, ours and those of plug-ins.
"""

from estimators.data.formats.base import Format

__all__ = ["Format"]
