"""The file that says what a checkpoint holds and where each block of it lies."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

import google_crc32c

from estimators.checkpoint.arrays import dtype_named
from estimators.checkpoint.base import VanishedCheckpointError, damaged, unreadable
from estimators.errors import CheckpointError

FILE = "checkpoint.json"
FORMAT_VERSION = 1
DATA_FOLDER = re.compile(r"data-[0-9a-f]{16}")

# Every version keeps this envelope, so that a newer format is never mistaken for damage.
_ENVELOPE = re.compile(rb'\{"crc32c": "([0-9a-f]{8})", "contents": (.*)\}\s*', re.DOTALL)


class Block(NamedTuple):
    """Where a block of rows is stored, and the CRC-32C of its bytes."""

    chunk: int
    offset: int
    checksum: int


class Entry(NamedTuple):
    """One array. All its blocks but the last have `block_rows` rows."""

    dtype: str
    shape: tuple[int, ...]
    block_rows: int
    blocks: list[Block]


@dataclasses.dataclass(frozen=True)
class Manifest:
    """A checkpoint's table of contents. `data` names the folder of its chunks."""

    step: int
    data: str
    arrays: dict[str, Entry]
    metadata: dict[str, Any]

    def encode(self) -> bytes:
        """Returns the contents of the file."""
        arrays = {name: entry._asdict() for name, entry in self.arrays.items()}
        fields = {"format_version": FORMAT_VERSION, **vars(self), "arrays": arrays}
        contents = json.dumps(fields).encode()
        return b'{"crc32c": "%08x", "contents": %s}\n' % (google_crc32c.value(contents), contents)


def chunk_file(data: Path, chunk: int) -> Path:
    """Returns the file that holds a chunk's bytes, and nothing else."""
    return data / str(chunk) / "0"


def read_bytes(folder: Path) -> bytes | None:
    """Returns a folder's manifest as it is on disk, or `None`. It differs for every save."""
    try:
        return (folder / FILE).read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise unreadable(folder / FILE, error) from error


def read(folder: Path) -> Manifest:
    """Reads, verifies and parses the manifest of a checkpoint folder."""
    file = folder / FILE
    existed = folder.is_dir()  # It may be committed or pruned while its manifest is read.
    encoded = read_bytes(folder)
    if encoded is None and existed and folder.is_dir():
        raise damaged(file, "it is missing")
    if encoded is None:
        raise VanishedCheckpointError(f"There is no checkpoint at {folder}.")
    envelope = _ENVELOPE.fullmatch(encoded)
    if not envelope or int(envelope[1], 16) != google_crc32c.value(envelope[2]):
        raise damaged(file, "it does not match its checksum")
    try:
        fields = json.loads(envelope[2])
        version = fields["format_version"]
        if version <= FORMAT_VERSION:
            arrays = {name: _entry(**entry) for name, entry in fields["arrays"].items()}
            if not DATA_FOLDER.fullmatch(fields["data"]):
                raise ValueError(f"{fields['data']!r} is not a folder of chunks")
            return Manifest(int(fields["step"]), fields["data"], arrays, dict(fields["metadata"]))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(file, f"it is not a manifest ({error!r})") from error
    raise CheckpointError(
        f"{folder} has format version {version}, and this release reads up to version "
        f"{FORMAT_VERSION}. Upgrade jax-estimators to open it."
    )


def _entry(dtype: str, shape: list[int], block_rows: int, blocks: list[list[int]]) -> Entry:
    if dtype_named(dtype).hasobject:
        raise ValueError(f"an array has the dtype {dtype!r}")
    return Entry(dtype, tuple(shape), block_rows, [Block(*map(int, block)) for block in blocks])
