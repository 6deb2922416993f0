"""Parts: runs of blocks, each stored as one uncompressed Orbax array of bytes."""

import os
import re
from pathlib import Path

import numpy as np


def part_file(data: Path, part: int) -> Path:
    """Returns the part's only Zarr chunk which, being uncompressed, is just its bytes."""
    return data / str(part) / "0"


def write_part(data: Path, part: int, content: np.ndarray) -> None:
    """Writes flat `uint8` content and syncs it to disk, or raises `OSError`."""
    import tensorstore
    from etils import epath
    from orbax.checkpoint import type_handlers

    # Orbax's own handler of NumPy arrays writes in process 0 alone, so this does what its
    # custom handlers do: Orbax lays the array out, and its storage engine writes it.
    context = type_handlers.get_ts_context(use_ocdbt=False)
    info = type_handlers.ParamInfo(
        name=str(part), parent_dir=epath.Path(data), use_compression=False, ts_context=context
    )
    spec = type_handlers.get_json_tspec_write(
        info,
        use_ocdbt=False,
        global_shape=content.shape,
        local_shape=content.shape,
        dtype=content.dtype,
    )
    try:
        array = tensorstore.open(spec, create=True, context=context).result()
        array.write(content, can_reference_source_data_indefinitely=True).result()
    except ValueError as error:
        # The engine reports a failed system call as text.
        code = re.search(r"os_error_code='(\d+)'", str(error))
        cause = (int(code[1]), os.strerror(int(code[1]))) if code else (str(error),)
        raise OSError(*cause) from error
