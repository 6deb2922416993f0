"""Arrays that are read a block of rows at a time, so that none need fit in memory whole."""

from typing import Any, Protocol

import numpy as np


class LazyArray(Protocol):
    """What a checkpoint is written from and read as. A NumPy array is one.

    `array[start:stop]` gives those rows, and `array[...]` all of it, scalars too.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, rows: Any, /) -> np.ndarray: ...
