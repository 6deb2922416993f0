"""The bytes of a file, whatever it is compressed with or encoded in."""

import bz2
import codecs
import dataclasses
import functools
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import Any

import pyarrow as pa

from estimators.data import paths
from estimators.errors import DataError
from estimators.files import AnyPath, RemoteError, RemotePath

_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # Or a skippable frame.
    "zip": rb"PK(\x03\x04|\x05\x06)",
}
UNAVAILABLE = (RemoteError, FileNotFoundError)
"""The errors that say nothing about a file's content."""
# `zipfile` raises the last two for encrypted members and for unknown methods.
_DAMAGE = (
    *(OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException),
    *(UnicodeError, RuntimeError, NotImplementedError),
)


@dataclasses.dataclass(frozen=True)
class Stream:
    """A file, or a member of a zip file. Text in another `encoding` comes out as UTF-8.

    `blocks` leaves out the last `footer` lines. Every read checks that the file still has the size
    and the time of change, its `stamp`, that it had when the stream was made.
    """

    path: AnyPath
    compression: str | None = None
    member: str | None = None
    encoding: str | None = None
    footer: int = 0
    stamp: tuple[int, int] = (0, 0)

    def __post_init__(self) -> None:
        if self.stamp == (0, 0):
            object.__setattr__(self, "stamp", _stamp(self.path))

    @property
    def size(self) -> int:
        return self.stamp[0]

    @property
    def name(self) -> str:
        return f"{self.path}:{self.member}" if self.member else str(self.path)

    @property
    def is_remote(self) -> bool:
        return isinstance(self.path, RemotePath)

    @property
    def seekable(self) -> bool:
        """Whether small reads from all over it are quick. An object store takes long over each."""
        return not (self.compression or self.encoding or self.footer or self.is_remote)

    def check_unchanged(self) -> None:
        if _stamp(self.path) != self.stamp:
            raise DataError(
                f"{self.name} was changed or removed while it was being read. "
                "Start again once nothing writes to it."
            )

    def unavailable(self, error: OSError) -> DataError:
        self.check_unchanged()
        return DataError(f"{self.name}: {error.strerror}. Start again once it can be read.")

    def blocks(self, size: int) -> Iterator[tuple[bytes, bool, str | None]]:
        """Yields `size` bytes or more at a time, whether they end the file, and any damage.

        Damage comes with the bytes that precede it, so that the reader can name the line.
        """
        reads: list[bytes] = []
        length = 0
        damage = None
        try:
            with self.open() as file:
                # `read1` hands over what precedes any damage, which `read` would discard.
                raw = iter(functools.partial(getattr(file, "read1", file.read), size), b"")
                text = _transcode(raw, self.encoding) if self.encoding else raw
                for data in _without_footer(text, self.footer) if self.footer else text:
                    reads.append(data)
                    length += len(data)
                    if length >= size:
                        self.check_unchanged()
                        yield b"".join(reads), False, None
                        reads.clear()
                        length = 0
        except UNAVAILABLE as error:
            raise self.unavailable(error) from None
        except _DAMAGE as error:
            damage = self._describe(error)
        self.check_unchanged()
        yield b"".join(reads), damage is None, damage

    def _describe(self, error: Exception) -> str:
        if isinstance(error, UnicodeError):
            return f"the text is not valid {self.encoding}. Pass the right `encoding=`."
        if self.compression:
            return f"the {self.compression} data is cut off or damaged ({error}). Fetch it again."
        return f"the file cannot be read ({error})."

    def head(self, size: int) -> tuple[bytes, bool]:
        """Returns up to `size` bytes, and whether that is all. Later damage is not reported yet."""
        data, whole, damage = next(self.blocks(size))
        if damage and not data:
            raise DataError(f"{self.name}: {damage}")
        return data[:size], whole

    def read(self, offset: int, size: int) -> bytes:
        """Reads from the middle of a seekable file."""
        try:
            with self.path.open("rb", buffering=0) as file:
                file.seek(offset)
                data = file.read(size)
        except OSError as error:
            raise DataError(f"{self.name} can no longer be read ({error}).") from None
        self.check_unchanged()
        if len(data) < size:
            raise DataError(f"{self.name} was shortened while it was being read. Start again.")
        return data

    def estimated_size(self, sample_bytes: int) -> float:
        """Guesses how many bytes `blocks` yields, from how its first ones would be stored."""
        stored = head = self.head(sample_bytes)[0]
        if self.encoding:
            stored = head.decode(errors="ignore").encode(self.encoding, errors="ignore")
        if self.member:
            with zipfile.ZipFile(self.source()) as archive:
                return archive.getinfo(self.member).file_size * len(head) / len(stored)
        if self.compression:
            stored = zlib.compress(stored)
        return self.size * len(head) / len(stored)

    def open(self) -> Any:
        """Returns a binary file that is decompressed, but not transcoded."""
        match self.compression:
            case "gzip":
                return gzip.open(self.source())
            case "bz2":
                return io.BufferedReader(_Members(self.path, bz2.BZ2Decompressor))
            case "xz":
                return io.BufferedReader(_Members(self.path, lzma.LZMADecompressor))
            case "zlib" | "zstd":
                # Arrow's gzip decoder takes zlib's framing too.
                codec = "gzip" if self.compression == "zlib" else "zstd"
                return pa.input_stream(self.source(), compression=codec)
            case "zip":
                with zipfile.ZipFile(self.source()) as archive:
                    return archive.open(str(self.member))
        return self.path.open("rb")

    def source(self, *, read_ahead: bool = True) -> Any:
        """Returns the stored bytes as other libraries take them: by name, or else as a file."""
        return self.path.open("rb", -1 if read_ahead else 0) if self.is_remote else str(self.path)


def _stamp(path: AnyPath) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError:
        return 0, -1
    return status.st_size, status.st_mtime_ns


class _Members(io.RawIOBase):
    """Reads all the members of a bzip2 or xz file.

    Python's own readers stop without a word at padding, or at a member whose start is damaged.
    """

    def __init__(self, path: AnyPath, decompressor: Callable[[], Any]) -> None:
        self._file = path.open("rb")
        self._next_member = decompressor
        self._member = decompressor()

    def readable(self) -> bool:
        return True

    def close(self) -> None:
        self._file.close()
        super().close()

    def readinto(self, buffer: Any) -> int:
        while True:
            packed = b""
            if self._member.eof:
                packed = self._member.unused_data
                while not (packed := packed.lstrip(b"\0")):
                    if not (packed := self._file.read(1 << 16)):
                        return 0
                self._member = self._next_member()
            elif self._member.needs_input and not (packed := self._file.read(1 << 16)):
                raise EOFError("it ends within a member")
            if data := self._member.decompress(packed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)


def streams_of(path: AnyPath) -> list[Stream]:
    """Recognises compression by content. A zip file gives a stream for each file of data in it."""
    head, _ = Stream(path).head(1024)
    if is_tfrecord(head):
        return [Stream(path)]
    found = (name for name, signature in _SIGNATURES.items() if re.match(signature, head))
    compression = next(found, "zlib" if _is_zlib(head) else None)
    if compression != "zip":
        return [Stream(path, compression)]
    try:
        with zipfile.ZipFile(Stream(path).source()) as archive:
            names = sorted(name for name in archive.namelist() if not name.endswith("/"))
    except _DAMAGE as error:
        raise DataError(f"{path}: the zip file is cut off or damaged ({error}).") from None
    if "[Content_Types].xml" in names or "content.xml" in names:
        kind = "an OpenDocument file (ods)" if "content.xml" in names else "an Office file (xlsx)"
        raise DataError(f"{path} is {kind}, a format that is not read. Save it as CSV.")
    if len(set(names)) < len(names):
        raise DataError(f"{path} holds several files of one name. Zip it again with each once.")
    return [Stream(path, "zip", name) for name in names if paths.is_data(PurePosixPath(name))]


def is_tfrecord(head: bytes) -> bool:
    """Whether the bytes start with a length and its masked checksum."""
    if len(head) < 12 or any(head[5:8]):
        return False
    import google_crc32c

    crc = google_crc32c.value(head[:8])
    masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
    return masked == int.from_bytes(head[8:12], "little")


def _is_zlib(head: bytes) -> bool:
    # Its signature is so short that text can start with it, so the rest must decode as well.
    if not re.match(rb"\x78[\x01\x5e\x9c\xda]", head) or (head.isascii() and head[1] != 1):
        return False
    try:
        zlib.decompressobj().decompress(head, 1024)
    except zlib.error:
        return False
    return True


def _without_footer(reads: Iterator[bytes], lines: int) -> Iterator[bytes]:
    held = b""
    for data in reads:
        text = held + data
        held = b"".join(text.splitlines(keepends=True)[-lines:])
        yield text[: len(text) - len(held)]


def _transcode(reads: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)()
    for data in reads:
        state = decoder.getstate()
        try:
            yield decoder.decode(data).encode()
        except UnicodeDecodeError as error:
            decoder.setstate(state)
            yield decoder.decode(data[: max(0, error.start - len(state[0]))]).encode()
            raise
    yield decoder.decode(b"", final=True).encode()
