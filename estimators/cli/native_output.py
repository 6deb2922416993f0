"""Keeps standard output for results, whatever native libraries print."""

import contextlib
import io
import os
import sys

_OUTPUT, _ERROR = 1, 2


def divert_native_output() -> None:
    """From now on only `sys.stdout` reaches standard output, and C and C++ reach standard error.

    Gloo prints a line for each group of devices that it connects, and has no setting to stop that.
    """
    old = sys.stdout
    with contextlib.suppress(io.UnsupportedOperation):  # A stream in memory is safe as it is.
        if old.fileno() == _OUTPUT:
            old.flush()
            sys.stdout = os.fdopen(os.dup(_OUTPUT), "w", encoding=old.encoding, errors=old.errors)
            os.dup2(_ERROR, _OUTPUT)
